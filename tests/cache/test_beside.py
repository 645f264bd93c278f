"""Summaries and token arrays follow their pages through everything that a cache does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import CacheSpec
from pkvjax.cache import capacity
from pkvjax.cache.model_checks import check_model
from tests.cache.rows import NUM_TOKENS, PAGE_SIZE, ROWS, flags, keys_of, new_cache, packed, padded
from tests.marks import exhaustive
from tests.sharding.meshes import AUTO, EXPLICIT, cpu_mesh


def mean_and_count(k, v, is_held):
    count = is_held.sum(dtype=jnp.float32)
    return jnp.stack([k.sum(0) / count, v.sum(0) + count])


PLAIN = CacheSpec(3, 2, 2, 2, windows=[None, 6, None], borrows=[None, None, 0])
SPEC = PLAIN.with_arrays(summaries={"mean": mean_and_count}, token_arrays={"index": 3})
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@jax.jit
def _store(cache, q_lens, keys, parents):
    cache, batch = cache.extend(q_lens, num_tokens=NUM_TOKENS)
    batch = batch if parents is None else batch.as_tree(parents)
    for layer, k in enumerate(keys):
        own = {"index": k.reshape(-1, 4)[:, :3] * 2} if "index" in cache.arrays(layer) else None
        cache = cache.write(layer, k, -k, batch, token_arrays=own)
    return cache, batch


def append(cache, *rows, parents=None):
    return _store(cache, *packed(rows), parents)


def assert_holds(cache, *rows):
    rows = [*map(list, rows), *[[]] * (ROWS - len(rows))]
    assert cache.lengths.tolist() == list(map(len, rows))
    batch = cache.extend([0] * ROWS, num_tokens=1)[1]
    for layer, source in enumerate([0, 1, 0]):
        arrays, tables = jax.device_get(
            (cache.arrays(layer), cache.view(layer, batch)[1].block_tables)
        )
        for row, table in zip(rows, tables, strict=True):
            for page, start in zip(table, range(0, len(row), PAGE_SIZE), strict=False):
                k = keys_of(row[start : start + PAGE_SIZE], source)
                if page >= 0:
                    wanted = np.stack([k.mean(0), len(k) - k.sum(0)], axis=1)
                    np.testing.assert_allclose(arrays["mean"][page], wanted, rtol=1e-6)
                    assert (arrays["index"][page, : len(k)] == k.reshape(-1, 4)[:, :3] * 2).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, exhaustive({"free_windows": True}), exhaustive({"mesh": AUTO}), slow({"mesh": EXPLICIT})],
    ids=str,
)
def test_they_fork_swap_and_are_reused(options):
    if "mesh" in options:
        options = {"mesh": cpu_mesh(options["mesh"], model=2)}
    cache = append(new_cache(SPEC, **options), range(10), [7])[0]
    assert_holds(cache, range(10), [7])
    cache = append(cache.fork(np.array([0, 1, 0, 3])), [20], [], [30, 31, 32])[0]
    assert_holds(cache, [*range(10), 20], [7], [*range(10), 30, 31, 32])
    cache, saved = cache.truncate([9, 1, 11, 0]).publish(*padded(range(9))).swap_out(2)
    cache = append(cache.release([True, True, False, False]), [], range(50, 56))[0]
    cache = cache.swap_in(saved, 3).attach(*padded(range(12)))
    assert_holds(cache, range(8), range(50, 56), [], [*range(10), 30])


@pytest.mark.slow
def test_they_follow_tokens_that_move():
    cache = append(new_cache(SPEC), range(11), range(6))[0].fork([0, 1, 0, 3])
    cache = cache.retain(*padded([0, 1, 2, 3, 4, 6, 8, 9, 10], range(5), range(11)))
    rows = [0, 1, 2, 3, 4, 6, 8, 9, 10], [*range(5)], [*range(11)]
    assert_holds(cache, *rows)
    parents = np.resize([-1, 0, 0, 2, 3], NUM_TOKENS)
    cache, batch = append(cache, [], range(20, 25), parents=parents)
    assert_holds(
        cache.accept(batch, flags([0, 2, 3, 4])), rows[0], [*rows[1], 20, 22, 23, 24], rows[2]
    )


@pytest.mark.slow
@pytest.mark.exhaustive
def test_summaries_follow_each_heads_own_tokens():
    cache = append(new_cache(PLAIN.with_arrays(summaries={"mean": mean_and_count})), range(8))[0]
    indices = np.zeros((3, ROWS, 2, 2), np.int32)
    indices[:, 0] = [[0, 2], [3, 7]]
    cache = cache.retain(indices, [2, 0, 0, 0])
    means = cache.arrays(0)["mean"][cache.block_tables[0, 0], :, 0]
    np.testing.assert_array_equal(means, [[1, 1.125], [5.25, 5.375]])


def test_an_fp8_pool_is_summarized_at_its_scale():
    spec = CacheSpec(1, 1, 1, 2).with_arrays(summaries={"mean": mean_and_count})
    cache, batch = new_cache(spec, dtype=jnp.float8_e4m3fn, k_scale=4, v_scale=2).extend(
        [2, 0, 0, 0]
    )
    k = jnp.full((2, 1, 2), 16.0)
    found = cache.write(0, k, k, batch).arrays(0)["mean"][batch.block_tables[0, 0], 0]
    assert found.dtype == jnp.bfloat16 and found.tolist() == [[16, 16], [34, 34]]


def test_they_are_counted_in_a_caches_size():
    cache = new_cache(SPEC)
    total = sum(x.nbytes for x in jax.tree.leaves(cache.layers))
    (size,) = capacity.token_bytes(cache._layout, PAGE_SIZE, jnp.float32, None)
    assert size * PAGE_SIZE * cache.num_pages == total
    assert capacity.format_bytes(total) in repr(cache) and "keeping mean and index" in repr(SPEC)


def test_mistakes_are_refused_by_name():
    (cache, batch), k = new_cache(SPEC).extend([1, 0, 0, 0]), jnp.ones((1, 2, 2))
    stacked, by_head = CacheSpec(1, 1, 1, 2, stacked=True), np.zeros((3, ROWS, 2, 1), int)
    for call, message in [
        (lambda: cache.write(0, k, k, batch), r"token_arrays is None, but this layer keeps \['in"),
        (lambda: cache.write(0, k, k, batch, token_arrays={"index": k[0]}), r"make \(1, 3\)"),
        (lambda: cache.retain(by_head, [1, 0, 0, 0]), "one vector for all heads"),
        (lambda: check_model(cache, PLAIN), "arrays beside its pages"),
        (lambda: stacked.with_arrays(token_arrays={"a": 1}), "Leave stacked out"),
        (lambda: PLAIN.with_arrays(summaries={"a": min}, token_arrays={"a": 1}), "in both"),
        (lambda: PLAIN.with_arrays(summaries={"a": 1}), r"summaries\['a'\] must be a function"),
        (lambda: PLAIN.with_arrays(summaries=[min]), "summaries must be a dict"),
        (lambda: new_cache(PLAIN.with_arrays(summaries={"a": lambda *x: x})), "one array of fl"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
