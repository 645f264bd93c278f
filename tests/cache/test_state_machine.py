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
from pkvjax.cache.internals import num_evicted, usage
from tests.cache.rows import (
    MAX_LEN,
    MIXED,
    NUM_TOKENS,
    PAGE_SIZE,
    PAGES,
    ROWS,
    SPEC,
    STACKED,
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

OPERATIONS = {
    "store": store,
    "fork": KVCache.fork,
    "truncate": KVCache.truncate,
    "release": KVCache.release,
    "publish": lambda cache, tokens, lengths, salt: cache.publish(tokens, lengths, salt=salt),
    "attach": lambda cache, tokens, lengths, salt: cache.attach(tokens, lengths, salt=salt),
    "swap_in": KVCache.swap_in,
    "retain": KVCache.retain,
    "accept": KVCache.accept,
}
JITTED = {name: jax.jit(operation) for name, operation in OPERATIONS.items()}
jitted_store_tree = jax.jit(store_tree)
# Few texts, so that rows often begin alike.
TEXTS = [[0] * MAX_LEN, [0] * 6 + [1] * (MAX_LEN - 6), [2] * MAX_LEN]
Token = collections.namedtuple("Token", "id value weights")


def each_row(strategy):
    return st.lists(strategy, min_size=ROWS, max_size=ROWS)


def continued(row, ids, weights):
    """Like a model's, a token's K and V depend on the weights and on all that came before."""
    row = row.holding(row)
    for token in ids:
        value = zlib.crc32(repr((row[-1:], row.evicted, token, weights)).encode()) % 2**16
        row.append(Token(token, value, weights))
    return row


class Row(list):
    """Tokens, how many were evicted, and how many of the first are as a plain prompt's would be."""

    def __init__(self, tokens=(), evicted=0, intact=MAX_LEN):
        super().__init__(tokens)
        self.evicted, self.intact = evicted, intact

    def holding(self, tokens):
        return Row(tokens, self.evicted, min(self.intact, len(tokens)) if self.evicted else MAX_LEN)


def num_in_place(indices):
    return sum(index == place for place, index in enumerate(indices))


def ids_of(row):
    return tuple(token.id for token in row)


class Machine(RuleBasedStateMachine):
    def __init__(self, spec, operations, seen):
        super().__init__()
        self.operations, self.seen = operations | {"draft": lambda _, drafted: drafted}, seen
        self.cache, self.rows = new_cache(spec), [Row() for _ in range(ROWS)]
        self.weights, self.swapped, self.index = 0, [], {}

    def tables(self):
        return [[page for page in row if page >= 0] for row in self.cache.block_tables.tolist()]

    def listed(self):
        return {page for row in self.tables() for page in row}

    def tails(self):
        pairs = zip(self.tables(), self.rows, strict=True)
        return [pages[-1] for pages, row in pairs if len(row) % PAGE_SIZE]

    def apply(self, name, rows, *args, fits=True, written=()):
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
        before, num_empty = self.listed(), PAGES - len(self.listed() | set(self.index))
        self.cache, self.rows = self.operations[name](self.cache, *args), rows
        self.cache.check()
        if name != "attach":
            taken = self.listed() - before
            changed = {self.tables()[row][column] for row, column in written}
            evicted = (taken | changed | set(self.tails())) & set(self.index)
            self.index = {page: key for page, key in self.index.items() if page not in evicted}
            if evicted:
                self.seen["evicted"] += 1
                if written:  # pages are taken before any are freed
                    assert len(taken - evicted) == num_empty, "an empty page was left"
                else:
                    assert self.listed() | set(self.index) == set(range(PAGES))

    def has_room(self, rows):
        pages = [sum(-(-len(row) // PAGE_SIZE) for row in state) for state in (rows, self.rows)]
        return max(map(len, rows)) <= MAX_LEN and pages[0] - pages[1] <= PAGES - len(self.listed())

    def has_room_for_tails(self, parents, rows):
        tables = self.tables()
        pairs = zip(parents, rows, strict=True)
        full = {page for parent, row in pairs for page in tables[parent][: len(row) // PAGE_SIZE]}
        return len(full) + sum(len(row) % PAGE_SIZE > 0 for row in rows) <= PAGES

    def compact(self, name, rows, in_place, *args):
        """Runs an operation that rewrites row `i` from its token `in_place[i]` on."""
        tables, firsts = self.tables(), [count // PAGE_SIZE for count in in_place]
        written = [
            (i, column)
            for i, row in enumerate(rows)
            for column in range(firsts[i], -(-len(row) // PAGE_SIZE))
        ]
        intact = {page for pages, n in zip(tables, firsts, strict=True) for page in pages[:n]}
        readers = {page: i for i, _ in written for page in tables[i]}
        copies = sum(tables[i][c] in intact or readers[tables[i][c]] != i for i, c in written)
        self.seen[f"copying {name}"] += copies > 0
        self.apply(name, rows, *args, fits=copies <= PAGES - len(self.listed()), written=written)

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
        self.apply("store", rows, *packed(new, num_layers(self.cache)), fits=self.has_room(rows))

    @precondition(lambda self: any(self.rows))
    @rule(
        dropped=each_row(st.sampled_from([(), (), (0,), (5,), (2, 3, 8), (9, 10, 11), range(7)])),
        shares=st.booleans(),
    )
    def retain(self, dropped, shares):
        if shares:
            self.fork([np.argmax(list(map(len, self.rows)))] * ROWS)
        rows, kept = [], []
        for row, gone in zip(self.rows, dropped, strict=True):
            kept.append(indices := [i for i in range(len(row)) if i not in gone])
            evicted = row.evicted + len(row) - len(indices)
            intact = min(row.intact, num_in_place(indices))
            rows.append(Row(row, evicted, intact).holding([row[i] for i in indices]))
        self.compact("retain", rows, list(map(num_in_place, kept)), *padded(*kept))

    @rule(
        paths=each_row(st.sampled_from([None, (), (0,), (0, 1), (0, 2, 3), (4,)])),
        sources=st.just(range(ROWS)) | each_row(st.integers(0, ROWS - 1)),
    )
    def draft_and_accept(self, paths, sources):
        """Rows of one length may fork in between, so that the tree's pages are shared."""
        parents, ids, starts = [-1, 0, 0, 2, -1], [0, 1, 0, 0, 2], self.rows
        drafts = []
        for row, path in zip(starts, paths, strict=True):
            ends = []
            for parent, token in zip(parents, ids, strict=True) if path is not None else ():
                ends.append(continued(ends[parent] if parent >= 0 else row, [token], self.weights))
            drafts.append([end[-1] for end in ends])
        rows = [row.holding(row + new) for row, new in zip(starts, drafts, strict=True)]
        if not self.has_room(rows):
            return
        new = packed([[token.value for token in draft] for draft in drafts], num_layers(self.cache))
        cache, batch = jitted_store_tree(self.cache, *new, np.resize(parents, NUM_TOKENS))
        self.apply("draft", rows, cache)
        shapes = [(len(row), len(draft)) for row, draft in zip(starts, drafts, strict=True)]
        self.fork(
            [source if shapes[source] == shapes[i] else i for i, source in enumerate(sources)]
        )

        accepted, rows, in_place, first = [], [], [], 0
        for row, (prefix, count), path in zip(self.rows, shapes, paths, strict=True):
            accepted += [first + node for node in path or ()]
            rows.append(row.holding(row[:prefix] + [row[prefix + node] for node in path or ()]))
            in_place.append(prefix + num_in_place(path or ()))
            first += count
        self.compact("accept", rows, in_place, batch, flags(accepted))
        if self.rows is not rows:  # out of pages, so the drafts are still there
            self.release([path is not None for path in paths])

    @rule(parents=each_row(st.integers(0, ROWS - 1)))
    def fork(self, parents):
        rows = [self.rows[parent] for parent in parents]
        self.apply("fork", rows, np.array(parents), fits=self.has_room_for_tails(parents, rows))

    @rule(cuts=each_row(st.integers(0, 6)))
    def truncate(self, cuts):
        rows = [row[: max(len(row) - cut, 0)] for row, cut in zip(self.rows, cuts, strict=True)]
        rows = [
            old.holding(row) if row else Row() for old, row in zip(self.rows, rows, strict=True)
        ]
        lengths = np.array([len(row) for row in rows])
        self.apply("truncate", rows, lengths, fits=self.has_room_for_tails(range(ROWS), rows))

    @rule(mask=each_row(st.booleans()))
    def release(self, mask):
        rows = [Row() if gone else row for row, gone in zip(self.rows, mask, strict=True)]
        self.apply("release", rows, np.array(mask))

    @rule(salt=st.sampled_from([0, 0, 0, 1]))
    def publish(self, salt):
        self.apply("publish", self.rows, *padded(*map(ids_of, self.rows)), salt)
        for pages, row in zip(self.tables(), self.rows, strict=True):
            for i in range(min(len(row), row.intact) // PAGE_SIZE):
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
        rows = [row or continued(Row(), text[:hit], self.weights) for row in self.rows]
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
        self.rows = [Row() if i == row else tokens for i, tokens in enumerate(self.rows)]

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
    def evicted_tokens_are_counted(self):
        assert num_evicted(self.cache).tolist() == [row.evicted for row in self.rows]

    @invariant()
    def just_the_indexed_pages_are_published(self):
        assert set(np.flatnonzero(usage(self.cache).published)) == set(self.index)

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


@pytest.mark.parametrize(
    ("spec", "operations"),
    [(SPEC, OPERATIONS), (SPEC, JITTED), exhaustive(STACKED, JITTED), (MIXED, JITTED)],
    ids=["eager", "jitted", "stacked", "mixed"],
)
@pytest.mark.slow
def test_cache_follows_its_shadow(spec, operations):
    seen = collections.Counter()
    run_state_machine_as_test(
        lambda: Machine(spec, operations, seen),
        settings=settings(
            max_examples=30,
            stateful_step_count=50,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert {*OPERATIONS, "failed store", "copying retain", "evicted", "hit"} <= set(+seen)
