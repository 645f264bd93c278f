"""The page table: which row lists which pages, and the one allocator.

A page is in use exactly when some row lists it. The stack of free pages is worked out afresh from
the rows whenever they give pages up, so there are no counts to drift, and taking pages, which
happens on every decode step, is a pop that needs no search.

Every operation is all or nothing. One that cannot be done changes no row and returns a `Failure`.
"""

import dataclasses
import functools
from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt32

from pkvjax._checks import INT32_MAX
from pkvjax.cache.device.hashing import KEY_WORDS
from pkvjax.cache.failure import Failure, Reason, failure_if, first_failure
from pkvjax.cache.sizes import TableSizes, first_column, pages_for
from pkvjax.pages.batch import Batch


class Copies(NamedTuple):
    """The page that each row needs copied, or -1."""

    src: Int[Array, " rows"]
    dst: Int[Array, " rows"]


class Counts(NamedTuple):
    """What a row has besides its pages and its length. It goes wherever the row does."""

    # How many of its first tokens the last layer has stored.
    written: Int[Array, " rows"]
    # How many of those have the keys that causal attention over all earlier tokens gives.
    publishable: Int[Array, " rows"]
    # How many tokens `retain` has dropped, which positions go on counting.
    evicted: Int[Array, " rows"]
    # 0, or one more than the index of the first token whose keys depend on more than the tokens, as
    # on a `score_fn`. From there on, pages are published only under a salt.
    altered: Int[Array, " rows"]
    # The length that it was known to reach when it started, if that has been noted.
    planned: Int[Array, " rows"]

    def cut(self, lengths: Array | int) -> "Counts":
        """The counts once only the first `lengths` tokens are as they were."""
        return self._replace(
            written=jnp.minimum(self.written, lengths),
            publishable=jnp.minimum(self.publishable, lengths),
            altered=jnp.where(self.altered > lengths, 0, self.altered),
        )

    def altering(self, rows: Bool[Array, " rows"], starts: Array | int) -> "Counts":
        """The counts once those rows are altered from `starts` on."""
        is_first = rows & ((self.altered == 0) | (self.altered > starts))
        return self._replace(altered=jnp.where(is_first, starts + 1, self.altered))

    def emptied(self, mask: Bool[Array, " rows"]) -> "Counts":
        return Counts(*(jnp.where(mask, 0, count) for count in self))

    def after_write(self, starts: Array, stops: Array, *, is_causal: bool) -> "Counts":
        """The counts once the tokens `starts` to `stops` are stored. None count beyond a gap."""

        def reach(count: Array) -> Array:
            return jnp.where(starts <= count, jnp.maximum(count, stops), count)

        if is_causal:
            publishable = jnp.where(self.evicted == 0, reach(self.publishable), self.publishable)
        else:
            publishable = self.cut(jnp.where(starts < stops, starts, INT32_MAX)).publishable
        return self._replace(written=reach(self.written), publishable=publishable)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PageTable:
    """Everything about some layers of a cache but their K and V, or their states.

    With a `window`, a row's entries may be -1 up to its `first_column`. With a `chunk`, a row's one
    page is its slot in the recurrent layers.
    """

    block_tables: Int[Array, "rows width"]
    lengths: Int[Array, " rows"]
    counts: Counts
    # The first num_free entries are a stack. Pages without a key are on top, and below them the
    # published ones in the order of their last use, so that eviction is only popping further.
    free: Int[Array, " pages"]
    num_free: Int[Array, ""]
    keys: UInt32[Array, "pages key_words"]
    published: Bool[Array, " pages"]
    altered: Bool[Array, " pages"]  # whether a published page has tokens that are, as in `Counts`
    # How often the prefixes were cleared, so that a row swapped out before that is not published.
    epoch: Int[Array, ""]
    failure: Failure
    page_size: int = dataclasses.field(metadata={"static": True})
    max_seq_len: int = dataclasses.field(metadata={"static": True})
    window: int | None = dataclasses.field(metadata={"static": True})
    chunk: int | None = dataclasses.field(metadata={"static": True})

    @classmethod
    @functools.partial(jax.jit, static_argnums=(0, 1))  # or each array would be compiled apart
    def create(cls, sizes: TableSizes) -> Self:
        num_pages, max_seqs = sizes.num_pages, sizes.max_seqs
        return cls(
            block_tables=jnp.full((max_seqs, sizes.width), -1, jnp.int32),
            lengths=jnp.zeros(max_seqs, jnp.int32),
            counts=Counts(*(jnp.zeros(max_seqs, jnp.int32) for _ in Counts._fields)),
            free=jnp.arange(num_pages - 1, -1, -1, dtype=jnp.int32),
            num_free=jnp.array(num_pages, jnp.int32),
            keys=jnp.zeros((num_pages, KEY_WORDS), jnp.uint32),
            published=jnp.zeros(num_pages, bool),
            altered=jnp.zeros(num_pages, bool),
            epoch=jnp.array(0, jnp.int32),
            failure=jnp.zeros(3, jnp.int32),
            page_size=sizes.page_size,
            max_seq_len=sizes.max_seq_len,
            window=sizes.window,
            chunk=sizes.chunk,
        )

    @property
    def sizes(self) -> TableSizes:
        rows, group = self.lengths.shape[0], (self.window, self.chunk)
        return TableSizes(self.num_pages, rows, self.max_seq_len, self.page_size, *group)

    @property
    def num_pages(self) -> int:
        return self.free.shape[0]

    @property
    def columns(self) -> Int[Array, "1 width"]:
        return jnp.arange(self.block_tables.shape[1], dtype=jnp.int32)[None]

    def noting(self, failure: Failure) -> Self:
        """The table with its flag set, unless an earlier failure already holds it."""
        return replace(self, failure=first_failure(self.failure, failure))


def at_pages(per_page: Array, ids: Array, values: Array | int, op: str = "set") -> Array:
    """Scatters `values` to the pages `ids`, skipping -1, which JAX would take for the last."""
    update = getattr(per_page.at[ids], op)
    return update(values, mode="drop", wrap_negative_indices=False)


def _pop(table: PageTable, count: Array) -> PageTable:
    """Takes `count` pages off the stack. Forgetting their keys is all that eviction is."""
    place = jnp.arange(table.num_pages, dtype=jnp.int32)
    taken = (place >= table.num_free - count) & (place < table.num_free)
    published = at_pages(table.published, jnp.where(taken, table.free, -1), False)
    return replace(table, num_free=table.num_free - count, published=published)


def _from_top(table: PageTable, depth: Array) -> Array:
    return table.free.at[table.num_free - 1 - depth].get(mode="clip", wrap_negative_indices=False)


def take_free(table: PageTable, wanted: Bool[Array, "..."]) -> tuple[PageTable, Array, Failure]:
    """Takes a page for each true entry. The other entries of the pages returned mean nothing."""
    total = wanted.sum(dtype=jnp.int32)
    fresh = _from_top(table, jnp.cumsum(wanted, dtype=jnp.int32).reshape(wanted.shape) - 1)
    failure = failure_if(total > table.num_free, Reason.PAGES, total, table.num_free)
    return _pop(table, total), fresh, failure


def or_unchanged(new: PageTable, old: PageTable, failure: Failure) -> PageTable:
    """`new`, or after a failure `old` with its flag set."""
    chosen = jax.tree.map(lambda after, before: jnp.where(failure[0] == 0, after, before), new, old)
    return chosen.noting(failure)


def relist(table: PageTable, block_tables: Array, lengths: Array, counts: Counts) -> PageTable:
    """Gives the rows new lists of pages, and rebuilds the free stack to match."""
    pages = jnp.arange(table.num_pages, dtype=jnp.int32)
    # From the bottom of the stack up: pages in use until now, the deepest last so that a prefix
    # outlives its continuation; pages that were free already; pages without a key. Each page
    # takes the highest place at which it is named.
    candidates = jnp.concatenate(
        [
            table.block_tables.T.ravel(),
            jnp.where(pages < table.num_free, table.free, -1),
            jnp.where(table.published, -1, pages)[::-1],
        ]
    )
    places = jnp.arange(candidates.size, dtype=jnp.int32)
    place_of = at_pages(jnp.full_like(pages, -1), candidates, places, "max")
    place_of = at_pages(place_of, block_tables, -1)
    kept = (candidates >= 0) & (place_of[candidates] == places)
    height = jnp.cumsum(kept, dtype=jnp.int32)
    return replace(
        table,
        block_tables=block_tables,
        lengths=lengths,
        counts=counts,
        free=at_pages(table.free, jnp.where(kept, height - 1, -1), candidates),
        num_free=height[-1],
    )


def free_behind_window(table: PageTable) -> PageTable:
    """Gives back the pages that no later token sees. One is spared, for a row that is cut."""
    if table.window is None:
        return table
    first = first_column(table.lengths - table.page_size, table.page_size, table.window)
    kept = jnp.where(table.columns < first[:, None], -1, table.block_tables)
    return relist(table, kept, table.lengths, table.counts)


def grow(table: PageTable, q_lens: Array, veto: Failure) -> tuple[PageTable, Failure]:
    """Lengthens each row by `q_lens` (none negative), unless `veto` is itself a failure."""
    lengths = table.lengths + jnp.minimum(q_lens, INT32_MAX // 2)
    held = pages_for(table.lengths, table.page_size)
    wanted = pages_for(lengths, table.page_size) - held
    total = wanted.sum(dtype=jnp.int32)
    failure = first_failure(
        veto,
        failure_if(
            lengths.max() > table.max_seq_len, Reason.MAX_SEQ_LEN, lengths.max(), table.max_seq_len
        ),
        failure_if(total > table.num_free, Reason.PAGES, total, table.num_free),
    )
    ok = failure[0] == 0
    nth = table.columns - held[:, None]
    fresh = _from_top(table, (jnp.cumsum(wanted) - wanted)[:, None] + nth)
    is_fresh = ok & (nth >= 0) & (nth < wanted[:, None])
    table = replace(
        _pop(table, jnp.where(ok, total, 0)),
        block_tables=jnp.where(is_fresh, fresh, table.block_tables),
        lengths=jnp.where(ok, lengths, table.lengths),
    )
    return table.noting(failure), failure


def extend(
    table: PageTable, q_lens: Array, num_tokens: int, max_q_len: int
) -> tuple[PageTable, Batch, Failure]:
    """Grows the rows for a batch of the given sizes, which after a failure is all padding."""
    q_lens = jnp.maximum(q_lens, 0)
    total, longest = q_lens.sum(dtype=jnp.int32), q_lens.max()
    # Tokens that the batch cannot carry would be counted in the row but never written.
    veto = first_failure(
        failure_if(total > num_tokens, Reason.NUM_TOKENS, total, num_tokens),
        failure_if(longest > max_q_len, Reason.MAX_Q_LEN, longest, max_q_len),
    )
    table, failure = grow(table, q_lens, veto)
    granted = jnp.where(failure[0] == 0, q_lens, 0)
    # As outputs of their own, the batch's arrays stay valid when the cache is donated beside them.
    arrays = table.block_tables, table.lengths, granted
    batch = Batch(*arrays, num_tokens, max_q_len, _position_offsets=table.counts.evicted)
    return table, batch, failure


@functools.partial(jax.jit, static_argnames="is_causal")
def counts_after(table: PageTable, kv_lens: Array, q_lens: Array, is_causal: bool) -> Counts:
    """`table.counts` once the last layer has stored a batch."""
    stops = jnp.minimum(kv_lens, table.lengths)
    return table.counts.after_write(kv_lens - q_lens, stops, is_causal=is_causal)


@jax.jit
def release(table: PageTable, mask: Array) -> PageTable:
    return relist(
        table,
        jnp.where(mask[:, None], -1, table.block_tables),
        jnp.where(mask, 0, table.lengths),
        table.counts.emptied(mask),
    )


def rearrange(
    table: PageTable, parents: Array, limits: Array, keeps_states: bool = True
) -> tuple[PageTable, Copies, Failure]:
    """Makes row `i` the first `limits[i]` tokens of row `parents[i]`: a fork and a truncation.

    A row will write into its partial last page, so it must hold that page alone. Those that do not
    get a fresh page, which the caller fills by making the returned copies simultaneously.
    Unless it `keeps_states`, the caller must replace the state of any row that is cut.
    """
    rows = jnp.arange(parents.size, dtype=jnp.int32)
    parents = jnp.where((parents >= 0) & (parents < rows.size), parents, rows)
    lengths = jnp.clip(limits, 0, table.lengths[parents])
    inherited = table.block_tables[parents]
    num_full = (lengths // table.page_size)[:, None]
    full = jnp.where(table.columns < num_full, inherited, -1)
    is_tail = (table.columns == num_full) & (lengths % table.page_size > 0)[:, None]
    tails = jnp.where(is_tail, inherited, -1).max(axis=1)

    # Of the rows that want a page, one keeps it, by preference the row that had it. None does if
    # the page is published or is a full page of some row.
    claims = jnp.where(parents == rows, rows + rows.size, rows)
    barred = jnp.int32(2 * rows.size)
    best = at_pages(jnp.where(table.published, barred, -1), full, barred)
    best = at_pages(best, tails, claims, "max")
    copied = (tails >= 0) & (best[tails] != claims)

    kept = jnp.where(is_tail & ~copied[:, None], inherited, full)
    counts = Counts(*(count[parents] for count in table.counts)).cut(lengths).emptied(limits <= 0)
    new, fresh, failure = take_free(relist(table, kept, lengths, counts), copied)
    new = replace(new, block_tables=jnp.where(is_tail & copied[:, None], fresh[:, None], kept))
    if table.window is not None:
        failure = first_failure(_needs_freed_pages(new), failure)
    if table.chunk is not None and keeps_states:
        failure = first_failure(past_checkpoint(table, table.lengths[parents], lengths), failure)

    ok = failure[0] == 0
    copies = Copies(jnp.where(ok & copied, tails, -1), jnp.where(ok & copied, fresh, -1))
    return or_unchanged(new, table, failure), copies, failure


def past_checkpoint(table: PageTable, before: Array, after: Array) -> Failure:
    """Refuses to cut recurrent rows from the lengths `before` further than they can go."""
    shortest = before - before % (table.chunk or 1)
    is_too_far = (after > 0) & (after < shortest)
    row = jnp.argmax(is_too_far)
    return failure_if(is_too_far[row], Reason.PAST_CHECKPOINT, row, shortest[row])


def _needs_freed_pages(table: PageTable) -> Failure:
    first = first_column(table.lengths, table.page_size, table.window)
    end = pages_for(table.lengths, table.page_size)
    is_needed = (first[:, None] <= table.columns) & (table.columns < end[:, None])
    lacks = (is_needed & (table.block_tables < 0)).any(axis=1)
    row = jnp.argmax(lacks)
    return failure_if(lacks[row], Reason.FREED_WINDOW, row, table.lengths[row])
