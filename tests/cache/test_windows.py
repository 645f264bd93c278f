"""Caches that give back the pages behind their layers' windows."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import CacheSpec, KVCache, OutOfPagesError, paged_attention
from pkvjax.cache.internals import usage
from tests.cache.rows import (
    MAX_LEN,
    PAGE_SIZE,
    ROWS,
    append,
    assert_holds,
    flags,
    new_cache,
    num_layers,
    packed,
    padded,
    store,
    store_tree,
)
from tests.marks import exhaustive

HYBRID = CacheSpec(2, 2, 2, 2, windows=[4, None])
KINDS = {
    "hybrid": HYBRID,
    "stacked": CacheSpec(2, 2, 2, 2, windows=[5, 5], stacked=True),
    "mixed": CacheSpec(
        4,
        2,
        [2, 1, 1, 1],
        [2, 4, 8, 4],
        windows=[None, 1, 2, 6],
        latent_dim=[None, None, 4, None],
        borrows=[None] * 3 + [1],
    ),
}


def windowed(spec=HYBRID, **changes):
    return new_cache(spec, free_windows=True, **changes)


@pytest.fixture(scope="module")
def slid():
    """Row 0 has 17 tokens, and has freed the first 8 in layer 0."""
    return append(append(windowed(), range(16)), [16])


def test_extend_frees_what_lies_behind_the_window(slid):
    assert_holds(slid, range(17))
    assert [usage(slid, table).used.sum() for table in (0, 1)] == [5, 3]
    np.testing.assert_array_equal(slid.gather(1, 0)[0][:, 0, 0], np.arange(17) + 0.5)


def test_what_needs_a_freed_page_is_refused(slid):
    with pytest.raises(ValueError, match="layer 0, the first 8 tokens of row 0 have been freed"):
        slid.gather(0, 0)
    with pytest.raises(ValueError, match="without free_windows"):
        slid.retain(*padded([0, 1]))
    assert_holds(slid.truncate([12, 0, 0, 0]), range(12))
    with pytest.raises(ValueError, match="free_windows"):
        slid.truncate([10, 0, 0, 0])
    traced = jax.jit(KVCache.truncate)(slid, jnp.array([10, 0, 0, 0]))
    assert_holds(traced, range(17))
    with pytest.raises(ValueError, match="free_windows"):
        traced.check()


def test_attention_refuses_a_batch_or_a_window_that_would_read_freed_pages(slid):
    (cache, batch), q = slid.extend([1, 0, 0, 0]), jnp.ones((1, 2, 2))
    with pytest.raises(ValueError, match=r"cache\.view"):
        paged_attention(q, cache.layers[0], batch, window=4)
    for window in (None, 5):
        with pytest.raises(ValueError, match="window"):
            paged_attention(q, *cache.view(0, batch), window=window)


def test_a_full_window_pool_is_named_and_changes_no_table():
    cache = append(windowed(num_window_pages=2), range(8))
    with pytest.raises(OutOfPagesError, match="num_window_pages"):
        append(cache, [], [1])
    after = jax.jit(store)(cache, *packed([[], [1]]))
    assert_holds(after, range(8))
    assert after.num_free_pages == cache.num_free_pages


def test_a_prefix_is_found_only_if_its_last_window_was_kept(slid):
    cache = slid.publish(*padded(range(17))).release(np.ones(ROWS, bool))
    found = cache.attach(*padded(range(17), range(13), range(9)))
    assert_holds(found, range(16), range(12), [])


def test_bad_options():
    with pytest.raises(ValueError, match="num_window_pages is 3"):
        new_cache(HYBRID, num_window_pages=3)
    with pytest.raises(ValueError, match="stacked=True"):
        windowed(dataclasses.replace(HYBRID, stacked=True))


def test_long_rows_of_gemma_3_take_a_quarter_of_the_bytes():
    spec = CacheSpec(62, 32, 16, 128, windows=([1024] * 5 + [None]) * 10 + [1024] * 2)
    sizes = {"num_pages": 8 * 2048, "max_seqs": 8, "max_seq_len": 32768}

    def size(**options):
        cache = jax.eval_shape(functools.partial(KVCache.create, spec, **sizes, **options))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache))

    assert size(free_windows=True) <= size() / 4
    # The same tables, with the smallest of pools, do hold such rows.
    tiny = CacheSpec(2, 1, 1, 1, windows=[1024, None])
    cache = KVCache.create(tiny, **sizes, free_windows=True)
    for _ in range(16):
        cache = cache.extend([2048] * 8)[0]
    assert cache.lengths.tolist() == [32768] * 8


class Walk:
    """Random operations and the rows that they should give. Keys depend on the whole prefix."""

    OPERATIONS = "extend", "extend", "draft", "fork", "cut", "release", "publish", "attach", "swap"

    def __init__(self, cache):
        self.cache, self.rows, self.swapped = cache, [[]] * ROWS, []
        self.rng, self.seen = np.random.default_rng(0), collections.Counter()

    def continued(self, row, count):
        """A token's value tells its place, and whether the row has left the common text."""
        strays = bool(row and row[-1] >= 100) or self.rng.random() < 0.15
        first = 100 * int(self.rng.integers(1, 99)) * strays + len(row)
        return list(range(first, first + min(count, MAX_LEN - len(row))))

    def extend(self):
        new = [self.continued(row, self.rng.choice([0, 1, 1, 3, 6])) for row in self.rows]
        cache = jitted(store)(self.cache, *packed(new, num_layers(self.cache)))
        return cache, [row + more for row, more in zip(self.rows, new, strict=True)]

    def draft(self):
        """The first row that has room gets three guesses at its next token, and takes the last."""
        row = next((i for i, row in enumerate(self.rows) if len(row) + 3 <= MAX_LEN), None)
        if row is None:
            return self.cache, self.rows
        new = [[]] * row + [[-1, -2, *self.continued(self.rows[row], 1)]]
        arguments = *packed(new, num_layers(self.cache)), np.full(flags([]).shape, -1)
        cache, batch = jitted(store_tree)(self.cache, *arguments)
        rows = [x + new[-1][2:] * (i == row) for i, x in enumerate(self.rows)]
        return jitted(KVCache.accept)(cache, batch, flags([2])), rows

    def fork(self):
        parents = self.rng.integers(ROWS, size=ROWS)
        return jitted(KVCache.fork)(self.cache, parents), [self.rows[i] for i in parents]

    def cut(self):
        rows = [row[: max(len(row) - self.rng.choice([0, 0, 2, 11]), 0)] for row in self.rows]
        return jitted(KVCache.truncate)(self.cache, padded(*rows)[1]), rows

    def release(self):
        mask = self.rng.random(ROWS) < 0.4
        rows = [[] if gone else row for row, gone in zip(self.rows, mask, strict=True)]
        return self.cache.release(mask), rows

    def publish(self):
        return self.cache.publish(*padded(*self.rows)), self.rows

    def attach(self):
        texts = [range(0 if row else self.rng.integers(5, MAX_LEN)) for row in self.rows]
        cache = self.cache.attach(*padded(*texts))
        rows = [x or list(range(n)) for x, n in zip(self.rows, cache.lengths.tolist(), strict=True)]
        self.seen["hit"] += rows != self.rows
        return cache, rows

    def swap(self):
        row, rows = int(self.rng.integers(ROWS)), list(self.rows)
        if self.swapped and not rows[row]:
            saved, rows[row] = self.swapped.pop()
            self.seen["swapped in"] += bool(rows[row])
            return jitted(KVCache.swap_in)(self.cache, saved, row), rows
        cache, saved = self.cache.swap_out(row)
        self.swapped.append((saved, rows[row]))
        rows[row] = []
        return cache, rows

    def step(self):
        name = self.rng.choice(self.OPERATIONS)
        cache, rows = getattr(self, name)()
        try:
            cache.check()
        except OutOfPagesError:
            self.seen["out of pages"] += 1
            assert_holds(cache, *self.rows)
        except ValueError:
            assert name == "cut"
            self.seen["cut refused"] += 1
            assert_holds(cache, *self.rows)
        else:
            self.cache, self.rows = cache, rows
            self.seen[name] += 1
            assert_holds(cache, *rows)
        for index, table in enumerate(cache._tables):
            unused = np.flatnonzero(~usage(cache, index).used).tolist()
            assert sorted(table.free.tolist()[: table.num_free]) == unused


jitted = functools.cache(jax.jit)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "num_pages"), [("hybrid", 24), ("stacked", 11), exhaustive("mixed", 14)]
)
def test_random_operations(kind, num_pages):
    is_tight = num_pages < ROWS * -(-MAX_LEN // PAGE_SIZE)
    window_pages = 10 if kind == "mixed" else None
    walk = Walk(windowed(KINDS[kind], num_pages=num_pages, num_window_pages=window_pages))
    for _ in range(800):
        walk.step()
    assert {*Walk.OPERATIONS, "hit", "swapped in", "cut refused"} <= set(+walk.seen)
    assert bool(walk.seen["out of pages"]) == is_tight
