"""Random operations on a pool small enough to run out, against a dense shadow model."""

import collections
import zlib

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from pkvjax import KVCache, OutOfPagesError
from tests.cache.rows import (
    MAX_LEN,
    PAGE_SIZE,
    PAGES,
    ROWS,
    assert_holds,
    new_cache,
    packed,
    padded,
    store,
)

OPERATIONS = {
    "store": store,
    "fork": KVCache.fork,
    "truncate": KVCache.truncate,
    "release": KVCache.release,
    "publish": lambda cache, tokens, lengths, salt: cache.publish(tokens, lengths, salt=salt),
    "attach": lambda cache, tokens, lengths, salt: cache.attach(tokens, lengths, salt=salt),
    "swap_in": KVCache.swap_in,
}
JITTED = {name: jax.jit(operation) for name, operation in OPERATIONS.items()}
# Few texts, so that rows often begin alike.
TEXTS = [[0] * MAX_LEN, [0] * 6 + [1] * (MAX_LEN - 6), [2] * MAX_LEN]
Token = collections.namedtuple("Token", "id value weights")


def each_row(strategy):
    return st.lists(strategy, min_size=ROWS, max_size=ROWS)


def continued(row, ids, weights):
    """Like a model's, a token's K and V depend on the weights and on all that came before."""
    row = list(row)
    for token in ids:
        value = zlib.crc32(repr((row[-1:], token, weights)).encode()) % 2**16
        row.append(Token(token, value, weights))
    return row


def ids_of(row):
    return tuple(token.id for token in row)


class Machine(RuleBasedStateMachine):
    def __init__(self, operations, seen):
        super().__init__()
        self.operations, self.seen = operations, seen
        self.cache, self.rows = new_cache(), [[] for _ in range(ROWS)]
        self.weights, self.swapped, self.index = 0, [], {}

    def tables(self):
        return [[page for page in row if page >= 0] for row in self.cache.block_tables.tolist()]

    def listed(self):
        return {page for row in self.tables() for page in row}

    def tails(self):
        pairs = zip(self.tables(), self.rows, strict=True)
        return [pages[-1] for pages, row in pairs if len(row) % PAGE_SIZE]

    def apply(self, name, rows, *args, fits=True):
        """Runs an operation that should lead to `rows`, or fail and change nothing."""
        if not fits:
            self.seen[f"failed {name}"] += 1
            with pytest.raises(OutOfPagesError):
                after = self.operations[name](self.cache, *args)
                np.testing.assert_array_equal(after.block_tables, self.cache.block_tables)
                assert after.num_free_pages == self.cache.num_free_pages
                assert_holds(after, *[[token.value for token in row] for row in self.rows])
                after.check()
            return
        self.seen[name] += 1
        before = self.listed()
        self.cache, self.rows = self.operations[name](self.cache, *args), rows
        self.cache.check()
        if name != "attach":
            evicted = ((self.listed() - before) | set(self.tails())) & set(self.index)
            self.index = {page: key for page, key in self.index.items() if page not in evicted}
            if evicted:
                self.seen["evicted"] += 1
                assert self.listed() | set(self.index) == set(range(PAGES)), (
                    "an empty page was left"
                )

    def has_room(self, rows):
        pages = [sum(-(-len(row) // PAGE_SIZE) for row in state) for state in (rows, self.rows)]
        return max(map(len, rows)) <= MAX_LEN and pages[0] - pages[1] <= PAGES - len(self.listed())

    def has_room_for_tails(self, parents, rows):
        tables = self.tables()
        pairs = zip(parents, rows, strict=True)
        full = {page for parent, row in pairs for page in tables[parent][: len(row) // PAGE_SIZE]}
        return len(full) + sum(len(row) % PAGE_SIZE > 0 for row in rows) <= PAGES

    @initialize(kept=st.none() | each_row(st.booleans()))
    def begin(self, kept):
        """Many runs start with a pool full of published pages, so that eviction is common."""
        if kept is not None:
            self.extend_and_write([12, 12, 8, 8], [*TEXTS, TEXTS[0]])
            self.publish(0)
            self.release([not keep for keep in kept])

    @rule(
        counts=each_row(st.sampled_from([0, 0, 1, 3, 4, 9, 12])),
        texts=each_row(st.sampled_from(TEXTS)),
    )
    def extend_and_write(self, counts, texts):
        rows = [
            continued(row, (text * 2)[len(row) : len(row) + count], self.weights)
            for row, count, text in zip(self.rows, counts, texts, strict=True)
        ]
        new = [[t.value for t in row[len(old) :]] for row, old in zip(rows, self.rows, strict=True)]
        self.apply("store", rows, *packed(new), fits=self.has_room(rows))

    @rule(parents=each_row(st.integers(0, ROWS - 1)))
    def fork(self, parents):
        rows = [self.rows[parent] for parent in parents]
        self.apply("fork", rows, np.array(parents), fits=self.has_room_for_tails(parents, rows))

    @rule(cuts=each_row(st.integers(0, 6)))
    def truncate(self, cuts):
        rows = [row[: max(len(row) - cut, 0)] for row, cut in zip(self.rows, cuts, strict=True)]
        lengths = np.array([len(row) for row in rows])
        self.apply("truncate", rows, lengths, fits=self.has_room_for_tails(range(ROWS), rows))

    @rule(mask=each_row(st.booleans()))
    def release(self, mask):
        rows = [[] if gone else row for row, gone in zip(self.rows, mask, strict=True)]
        self.apply("release", rows, np.array(mask))

    @rule(salt=st.sampled_from([0, 0, 0, 1]))
    def publish(self, salt):
        self.apply("publish", self.rows, *padded(*map(ids_of, self.rows)), salt)
        for pages, row in zip(self.tables(), self.rows, strict=True):
            for i in range(len(row) // PAGE_SIZE):
                if row[0].weights == self.weights:
                    self.index[pages[i]] = salt, ids_of(row[: (i + 1) * PAGE_SIZE])

    @precondition(lambda self: self.index and not all(self.rows))
    @rule(
        text=st.sampled_from(TEXTS),
        length=st.sampled_from([MAX_LEN, 9, 8]),
        salt=st.sampled_from([0, 0, 1]),
    )
    def attach(self, text, length, salt):
        hit, known = 0, set(self.index.values())
        while hit + PAGE_SIZE < length and (salt, tuple(text[: hit + PAGE_SIZE])) in known:
            hit += PAGE_SIZE
        self.seen["hit"] += hit > 0
        rows = [row or continued([], text[:hit], self.weights) for row in self.rows]
        self.apply(
            "attach", rows, *padded(*[[] if row else text[:length] for row in self.rows]), salt
        )

    @precondition(lambda self: self.index and self.weights < 1)
    @rule()
    def change_weights(self):
        self.cache, self.index, self.weights = self.cache.clear_prefixes(), {}, self.weights + 1

    @precondition(lambda self: any(self.rows) and len(self.swapped) < 2)
    @rule(row=st.integers(0, ROWS - 1))
    def swap_out(self, row):
        self.cache, saved = self.cache.swap_out(row)
        self.swapped.append((saved, self.rows[row]))
        self.rows = [[] if i == row else tokens for i, tokens in enumerate(self.rows)]

    @precondition(lambda self: self.swapped and not all(self.rows))
    @rule(data=st.data())
    def swap_in(self, data):
        target = data.draw(st.sampled_from([i for i, row in enumerate(self.rows) if not row]))
        saved, tokens = self.swapped.pop(0)
        rows = [tokens if i == target else row for i, row in enumerate(self.rows)]
        self.apply("swap_in", rows, saved, target, fits=self.has_room(rows))

    @invariant()
    def every_live_token_reads_back(self):
        assert_holds(self.cache, *[[token.value for token in row] for row in self.rows])

    @invariant()
    def pages_add_up(self):
        assert self.cache.num_free_pages == PAGES - len(self.listed())
        holders = collections.Counter(page for row in self.tables() for page in row)
        assert all(holders[page] == 1 for page in self.tails())

    def teardown(self):
        cache = self.cache.release(np.ones(ROWS, bool))
        assert cache.num_free_pages == PAGES
        cache = cache.extend([12, 12, 8, 8])[0]
        assert set(np.asarray(cache.block_tables).ravel()) == {-1, *range(PAGES)}


@pytest.mark.parametrize("operations", [OPERATIONS, JITTED], ids=["eager", "jitted"])
@pytest.mark.slow
def test_cache_follows_its_shadow(operations):
    seen = collections.Counter()
    run_state_machine_as_test(
        lambda: Machine(operations, seen),
        settings=settings(
            max_examples=40,
            stateful_step_count=50,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert {*OPERATIONS, "failed store", "evicted", "hit"} <= set(+seen)
