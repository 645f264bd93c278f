"""Under x64 and under strict dtype promotion, calls give what they give in JAX's default mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import (
    CausalLM,
    KVPages,
    copy_blocks,
    merge_attention,
    paged_attention,
    swap_blocks,
    write_kv,
)
from tests.cache.rows import append, assert_holds, new_cache
from tests.cases import BF16, FP8, Shape, every_option, make_case
from tests.marks import exhaustive
from tests.models import tiny
from tests.models.driving import teacher_forced
from tests.modes import in_each_mode

slow = pytest.mark.slow
SHAPE = Shape(rows=3, tokens=24, max_q_len=24, max_kv_len=48, head_dim=16)


def assert_unchanged(mode, function):
    """`function()` has the same dtypes and values in `mode` as outside it."""

    def compare(got, want):
        assert got.dtype == want.dtype
        got, want = (np.asarray(x, np.float64) for x in (got, want))
        np.testing.assert_array_equal(got, want)

    want = jax.device_get(function())
    with mode():
        got = jax.device_get(function())
    jax.tree.map(compare, got, want)


@in_each_mode
@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=slow)], ids=["bfloat16", "fp8"])
def test_attention_and_its_gradient(mode, fp8):
    shape = SHAPE.but(fp8=fp8)
    case = make_case(shape, [40, 13, 5], [17, 1, 5], **every_option(shape, window=20))

    def attend(q, pool):
        pages = KVPages(jax.lax.stop_gradient(pool) if fp8 else pool, **case.scales)
        result = paged_attention(q, pages, case.batch, return_lse=True, **case.options)
        return merge_attention(*result, *result)

    def with_gradients():
        result, vjp = jax.vjp(attend, case.q, case.pool)
        return result, vjp(jax.tree.map(jnp.ones_like, result))

    assert_unchanged(mode, jax.jit(with_gradients))


@in_each_mode
@pytest.mark.parametrize("dtype", [BF16, pytest.param(FP8, marks=slow)])
def test_writes_copies_and_swaps(mode, dtype):
    case = make_case(SHAPE, [40, 13, 5], [17, 1, 5])
    k = np.random.default_rng(0).standard_normal((24, 2, 16)).astype(BF16)
    sizes = {"num_pages": 10, "page_size": 16, "num_kv_heads": 2, "head_dim": 16, "dtype": dtype}

    def operations():
        pages = write_kv(KVPages.create(**sizes), k, -k, case.batch)
        pages = copy_blocks(write_kv(pages, -k, k, np.arange(24) - 2), [0, 1, -1], [1, 9, -1])
        pinned = pages.data.sharding.with_memory_kind("pinned_host")
        host = swap_blocks(pages, jax.device_put(KVPages.create(**sizes), pinned), [1, 9], [2, 3])
        traced = jax.jit(swap_blocks)(host, pages, np.array([2, 3]), np.array([0, 4]))
        return pages, swap_blocks(host, pages, [3, 2], [5, 6]), traced

    assert_unchanged(mode, operations)


@in_each_mode
def test_a_cache_forks_and_swaps_its_rows(mode):
    with mode():
        cache = append(new_cache(), [1, 2, 3, 4, 5]).fork([0, 0, 2, 3])
        cache, saved = append(cache, [6], [7]).swap_out(1)
        assert_holds(cache.swap_in(saved, 2), [1, 2, 3, 4, 5, 6], [], [1, 2, 3, 4, 5, 7])


@in_each_mode
def test_a_cache_shares_prefixes_and_truncates(mode):
    tokens = np.tile(np.arange(1, 10), (4, 1))
    with mode():
        cache = append(new_cache(), list(range(1, 10))).publish(tokens, [9, 0, 0, 0])
        cache = cache.attach(tokens, [0, 9, 0, 0]).truncate([6, 8, 0, 0])
        assert_holds(cache.clear_prefixes(), [1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6, 7, 8])


@slow
@in_each_mode
@pytest.mark.parametrize("family", [exhaustive("llama2"), "gemma2"])
def test_a_model_decodes_and_scores(mode, family):
    config = tiny.references()[family]["config"]
    rows = [[5, 9, 2, 7, 11], [8, 1, 3, 4, 6]]

    def results():
        model = CausalLM.from_config(config, dtype=BF16)
        return teacher_forced(model, rows, (3, 3), 8), model.score(rows, [5, 3])

    assert_unchanged(mode, results)
