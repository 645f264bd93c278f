"""Pools are never copied, and may be larger than 32-bit offsets reach."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import Batch, KVPages, write_kv
from tests.cases import BF16, DECODE, F32, FP8, RAGGED, typical_case
from tests.marks import quick_only


def abstract_call(pool_dtype, rows, q_len):
    """Arguments for a pool of 2^30 elements and contexts of up to 128k. Nothing is allocated."""
    create = functools.partial(
        KVPages.create, num_pages=2**17, page_size=16, num_kv_heads=2, head_dim=128
    )
    pages = jax.eval_shape(lambda: create(dtype=pool_dtype))
    q = jax.ShapeDtypeStruct((rows * q_len, 8, 128), F32 if pool_dtype == F32 else BF16)
    return q, pages, Batch.create(np.zeros((rows, 8192), int), [q_len] * rows, [q_len] * rows)


def size_of(array):
    return array.size * array.dtype.itemsize


def check_decode_loop_is_in_place(attend, pool_dtype):
    def decode(q, pages, batch):
        def step(i, carry):
            q, pages = carry
            now = Batch.create(batch.block_tables, batch.kv_lens + i)
            # Reading the carry and then updating it is the order that tempts XLA to copy.
            q = attend(q, pages, batch)
            pages = write_kv(pages, q[:, :2], q[:, 2:4], now)
            return attend(q, pages, now), pages

        return jax.lax.fori_loop(0, batch.kv_lens[0], step, (q, pages))

    q, pages, batch = abstract_call(pool_dtype, rows=8, q_len=1)
    memory = jax.jit(decode, donate_argnums=1).lower(q, pages, batch).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= size_of(pages.data)
    assert memory.temp_size_in_bytes < size_of(pages.data) / 4


@pytest.mark.parametrize("pool_dtype", quick_only([BF16], [BF16, FP8]), ids=["bfloat16", "fp8"])
def test_a_donated_pool_is_never_copied_in_a_loop(attend, pool_dtype):
    check_decode_loop_is_in_place(attend, pool_dtype)


def test_nor_is_a_float32_pool(attending):
    with attending("xla") as attend:
        check_decode_loop_is_in_place(attend, F32)


def test_a_long_prefill_and_its_gradient_hold_no_score_matrix(attend):
    """The scores of 8k tokens against 128k keys would take 32 GiB."""
    q, pages, batch = abstract_call(BF16, rows=1, q_len=8192)
    gradient = jax.jit(jax.grad(lambda *args: attend(*args).astype(F32).sum()))
    memory = gradient.lower(q, pages, batch).compile().memory_analysis()
    assert memory.temp_size_in_bytes < size_of(pages.data) / 2


@pytest.mark.gpu
def test_a_pool_of_more_than_2_to_the_32_elements(attending):
    """One test for all back ends, so that parallel workers do not each allocate such a pool."""
    page_shape = (2, DECODE.kv_heads, DECODE.page_size, DECODE.head_dim)
    boundary = 2**32 // int(np.prod(page_shape))
    write = jax.jit(write_kv, donate_argnums=0)
    count_written = jax.jit(lambda data: (~jnp.isnan(data)).sum(axis=(1, 2, 3, 4)))
    for shape in (DECODE, RAGGED):
        case = typical_case(shape)
        small = len(case.pool)
        pages = None  # frees the last pool first
        pages = KVPages(jnp.full((boundary + small, *page_shape), jnp.nan, BF16))
        # Pages lie just past element 0, 2^31 and 2^32, so a wrapped offset lands among NaNs.
        ids = 1 + np.random.default_rng(0).permutation(small - 1)[: case.tables.size]
        ids = ids.reshape(case.tables.shape)
        case.tables = ids + np.choose(ids % 3, [0, boundary // 2, boundary])
        everything = Batch.create(case.tables, case.kv_lens, case.kv_lens)
        k, v = (np.concatenate(x).astype(BF16) for x in (case.keys, case.values))
        pages = write(pages, k, v, everything)

        expected = np.zeros(pages.num_pages, int)
        starts = shape.page_size * np.arange(case.tables.shape[1])
        expected[case.tables] = np.clip(case.kv_lens[:, None] - starts, 0, shape.page_size)
        np.testing.assert_array_equal(count_written(pages.data), expected * 2 * k[0].size)
        for backend in ("xla", "hopper", "portable"):
            with attending(backend) as attend:
                case.check(*attend(case.q, pages, case.batch, return_lse=True))
