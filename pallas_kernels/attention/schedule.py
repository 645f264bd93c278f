"""Turns the lengths of a batch into a list of work, on the device.

This is plain XLA and a pure function of the lengths, so a model computes it once for all its
layers. It is also where traced lengths are made harmless: the kernels trust the list.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from pallas_kernels.attention.items import Item, piece_size
from pallas_kernels.attention.problem import Problem, Schedule
from pallas_kernels.attention.tuning import Tiling
from pallas_kernels.common.integers import Ints, cdiv, div, rem
from pallas_kernels.common.target import MMA_ROWS

_SLOTS_PER_WORKER = 4  # bounds the workspace for partial results
_ITEM_COST = 1.0  # of starting and finishing an item, in KV tiles
_SPLIT_COST = 1.5  # of writing and combining a partial result, in KV tiles
_MIN_SPLIT = 2  # in KV tiles; shorter splits cost more than they save


class _Rows(NamedTuple):
    row: Ints
    first_token: Ints
    prefix: Ints
    queries: Ints
    kv_len: Ints

    def take(self, index: Ints) -> "_Rows":
        return jax.tree.map(lambda column: _take(column, index), self)


def _take(values: Ints, index: Ints) -> Ints:
    return values.at[index].get(mode="clip", wrap_negative_indices=False)


def _locate(ends: Ints, index: Ints) -> Ints:
    """The range that each index falls in, given the ranges' running ends."""
    # Both methods fuse; the default would be a loop with a kernel launch an iteration.
    method = "compare_all" if ends.size <= 1024 else "scan_unrolled"
    return jnp.searchsorted(ends, index, side="right", method=method).astype(jnp.int32)


def _tile(problem: Problem, tiling: Tiling, rows: _Rows, kv_head: Ints, first_query: Ints) -> Item:
    """A tile against every key that it sees."""
    queries = jnp.clip(rows.queries - first_query, 0, tiling.queries)
    piece = piece_size(problem, tiling)
    last = rows.prefix + div(first_query + queries - 1, problem.group)
    # Rounding outwards keeps ragged edges, which cost a little, to the two ends of the row.
    key_stop = jnp.minimum(cdiv(jnp.maximum(last + 1, 0), piece) * piece, rows.kv_len)
    origin = key_start = zero = jnp.zeros_like(queries)
    if problem.window is not None:
        row_start = jnp.maximum(rows.prefix - problem.window + 1, 0)
        start = rows.prefix + div(first_query, problem.group) - problem.window + 1
        origin = div(jnp.maximum(start, 0), piece) * piece
        key_start = jnp.maximum(origin, row_start)
    return Item(
        rows.row, kv_head, rows.first_token, rows.prefix, first_query, queries,
        origin, key_start, key_stop, split=zero, slot=zero - 1, successor=zero,
    )  # fmt: skip


def _cut(item: Item, tiling: Tiling, first_step: Ints, steps: Ints) -> Item:
    """Narrows an item to `steps` of its KV tiles."""
    origin = item.origin + first_step * tiling.keys
    return item._replace(
        origin=origin,
        key_start=jnp.maximum(item.key_start, origin),
        key_stop=jnp.minimum(item.key_stop, origin + steps * tiling.keys),
    )


def _stream_k(problem: Problem, tiling: Tiling, rows: _Rows) -> tuple[Ints, Ints, int]:
    """Stream-K: lays the KV tiles of all rows and heads end to end, and shares them out equally.

    Only the first and the last query tile of a worker's share can be split. Line `w` is where
    worker `w` starts, which may be in the middle of a query tile's keys. Line `workers + t` is the
    beginning of query tile `t`, and is the successor of the item that finishes tile `t - 1`.
    """
    workers, heads = tiling.workers, problem.kv_heads
    max_tiles = min(rows.row.size, problem.tokens) * heads
    zero = jnp.int32(0)
    active = (rows.queries > 0).astype(jnp.int32)
    steps = active * _tile(problem, tiling, rows, zero, zero).steps(tiling)
    tile_ends, step_ends = heads * jnp.cumsum(jnp.stack([active, steps]), axis=1)
    total = step_ends[-1]
    share = jnp.maximum(cdiv(total, workers), 1)

    line = jnp.arange(workers + max_tiles + 1, dtype=jnp.int32)
    at_cut = line < workers
    row = jnp.concatenate(
        [_locate(step_ends, line[:workers] * share), _locate(tile_ends, line[workers:] - workers)]
    )
    length = jnp.maximum(_take(steps, row), 1)
    row_start = _take(step_ends, row) - heads * length
    first_tile = _take(tile_ends, row) - heads
    head = jnp.where(at_cut, div(line * share - row_start, length), line - workers - first_tile)
    tile, tile_start = first_tile + head, row_start + head * length
    start = jnp.where(at_cut, line * share, tile_start)
    worker, first_worker = div(start, share), div(tile_start, share)
    run_end, tile_end = (worker + 1) * share, tile_start + length
    splits = div(tile_end - 1, share) - first_worker + 1
    live = row < rows.row.size

    item = _tile(problem, tiling, rows.take(row), head, zero)
    item = _cut(item, tiling, start - tile_start, run_end - start)._replace(
        queries=jnp.where(live, item.queries, 0),
        split=worker - first_worker,
        slot=jnp.where(splits > 1, worker + tile, -1),
        successor=jnp.where(tile_end < run_end, workers + tile + 1, line.size - 1),
    )
    combines = item._replace(slot=first_worker + tile, split=splits * (live & (item.split == 1)))
    return item.table(), combines.table()[:workers], workers + max_tiles


def _choose_splits(tiling: Tiling, tiles: Ints, longest: Ints, mean: Array, slots: int) -> Ints:
    """The number of KV splits for each row's tiles with which the last worker finishes soonest."""
    workers = tiling.workers
    share = (tiles * mean).sum() / workers
    # Candidates for the longest split, as fractions of a worker's share. Those just above 1, 1/2,
    # 1/3 and 1/4 let every worker take the same number of items.
    fractions = np.array([np.inf, 1.5, 1.04, 0.7, 0.52, 0.35, 0.26], np.float32)
    limit = jnp.maximum(jnp.maximum(share, 1) * fractions, _MIN_SPLIT)[:, None]
    splits = jnp.maximum(jnp.ceil(longest[None] / limit), 1)
    counts, overhead = tiles[None] * splits, _ITEM_COST + _SPLIT_COST * (splits > 1)
    items = jnp.maximum(counts.sum(axis=1), 1)
    work = share * workers + (counts * overhead).sum(axis=1)
    slowest = (jnp.ceil(longest[None] / splits) + overhead).max(axis=1)
    finish = jnp.maximum(jnp.ceil(items / workers) * work / items, slowest)
    fits = (counts * (splits > 1)).sum(axis=1) <= slots
    return splits[jnp.argmin(jnp.where(fits, finish, jnp.inf))].astype(jnp.int32)


def _interleave(line: Ints, prefill: Ints, decode: Ints) -> Ints:
    """Reorders `prefill` items followed by `decode` items so that the two kinds alternate.

    Prefill is bound by arithmetic and decode by memory, so running them together uses both. A
    tenth of the decode items, which are shorter, stay at the end so that workers finish together.
    """
    rate = (0.9 * 256 * decode / jnp.maximum(prefill + decode, 1)).astype(jnp.int32)

    def decode_before(line: Ints) -> Ints:
        return jnp.maximum(jnp.minimum(div(line * rate, 256), decode), line - prefill)

    before = decode_before(line)
    return jnp.where(decode_before(line + 1) > before, prefill + before, line - before)


def _work_queue(problem: Problem, tiling: Tiling, rows: _Rows) -> tuple[Ints, Ints, int]:
    """Lists tiles longest first, for workers to take as they become free.

    The tiles of one row and head are neighbours, so workers find each other's keys in L2.
    """
    heads, size, zero = problem.kv_heads, tiling.queries, jnp.int32(0)
    max_rows = min(rows.row.size, problem.tokens)
    max_tiles = heads * (problem.tokens * problem.group // size + max_rows)
    max_splits = -(-problem.width * problem.page_size // (_MIN_SPLIT * tiling.keys))
    slots = min(_SLOTS_PER_WORKER * tiling.workers, max_tiles * max_splits * (max_splits > 1))

    is_decode = rows.queries <= MMA_ROWS
    order = jnp.argsort(jnp.where(is_decode, 0, -(2**30)) - rows.kv_len).astype(jnp.int32)
    rows, is_decode = rows.take(order), _take(is_decode, order)
    tiles = cdiv(rows.queries, size)
    shortest, longest = (
        (tiles > 0) * _tile(problem, tiling, rows, zero, first_query).steps(tiling)
        for first_query in (zero, (tiles - 1) * size)
    )
    splits = _choose_splits(tiling, heads * tiles, longest, (shortest + longest) / 2, slots)
    items, is_split = heads * tiles * splits, splits > 1
    item_ends, slot_ends, combine_ends, decode_ends = jnp.cumsum(
        jnp.stack([items, items * is_split, heads * tiles * is_split, items * is_decode]), axis=1
    )
    total, decode = item_ends[-1], decode_ends[-1]

    line = jnp.arange(max(max_tiles + slots, tiling.workers) + 1, dtype=jnp.int32)
    rank = _interleave(line, total - decode, decode)
    row = _locate(item_ends, rank)
    count, row_splits = jnp.maximum(_take(tiles, row), 1), _take(splits, row)
    # Within a row: head by head, then split by split, then from the last tile to the first.
    index = rank - _take(item_ends - items, row)
    head, split = div(index, count * row_splits), rem(div(index, count), row_splits)
    tile = count - 1 - rem(index, count)
    item = _tile(problem, tiling, rows.take(row), head, tile * size)
    steps = cdiv(item.steps(tiling), row_splits)
    slot = _take(slot_ends - items, row) + (head * count + tile) * row_splits + split
    item = _cut(item, tiling, split * steps, steps)._replace(
        queries=jnp.where(rank < total, item.queries, 0),
        split=split,
        slot=jnp.where(row_splits > 1, slot, -1),
        successor=line[-1],
    )

    # The first split of each split tile writes the tile's line for the combine kernel.
    combine = _take(combine_ends - heads * tiles, row) + head * count + tile
    opens = (item.queries > 0) & (item.slot >= 0) & (item.split == 0)
    combines = jnp.zeros((max(slots // 2, 1), len(Item._fields)), jnp.int32)
    combines = combines.at[jnp.where(opens, combine, len(combines))].set(
        item._replace(split=row_splits).table(), mode="drop"
    )
    return item.table(), combines, slots


def build(
    problem: Problem, tiling: Tiling, kv_lens: Int32[Array, "rows"], q_lens: Int32[Array, "rows"]
) -> tuple[Schedule, int]:
    """The schedule, and how many slots for partial results it may use."""
    kv_lens = jnp.clip(kv_lens, 0, problem.width * problem.page_size)
    wanted = jnp.clip(q_lens, 0, problem.tokens)
    starts = jnp.minimum(jnp.cumsum(wanted) - wanted, problem.tokens)
    starts = jnp.where(starts < 0, problem.tokens, starts)  # the sum overflowed
    q_lens = jnp.minimum(wanted, problem.tokens - starts)
    row = jnp.arange(kv_lens.size, dtype=jnp.int32)
    rows = _Rows(row, starts, kv_lens - wanted, q_lens * problem.group, kv_lens)
    items, combines, slots = (_stream_k if tiling.one_query_tile else _work_queue)(
        problem, tiling, rows
    )
    return Schedule(items, combines, (starts + q_lens)[-1:]), slots
