"""The schedule for batches with prompts: a queue of tiles, split where that ends sooner."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels.attention.items import Combine, Partials, slot_size
from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.schedule.rows import Rows, cut, locate, take, whole_tile
from pallas_kernels.attention.tuning import Tiling
from pallas_kernels.common.integers import Ints, cdiv, div, rem
from pallas_kernels.common.target import MMA_ROWS

_SLOTS_PER_WORKER = 4  # bounds the workspace for partial results
_ITEM_COST = 1.0  # of starting and finishing an item, in KV tiles
_SPLIT_COST = 1.5  # of writing and combining a partial result, in KV tiles
_MIN_SPLIT = 2  # in KV tiles; shorter splits cost more than they save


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


def work_queue(problem: Problem, tiling: Tiling, rows: Rows) -> tuple[Ints, Ints, Ints, int]:
    """Lists tiles longest first, for workers to take as they become free.

    The tiles of one row and head are neighbours, so workers find each other's keys in L2.
    """
    heads, size, zero = problem.kv_heads, tiling.queries, jnp.int32(0)
    room = slot_size(problem, tiling)
    max_rows = min(rows.row.size, problem.tokens)
    max_tiles = heads * (problem.tokens * problem.group // size + max_rows)
    max_splits = -(-problem.width * problem.page_size // (_MIN_SPLIT * tiling.keys))
    slots = min(_SLOTS_PER_WORKER * tiling.workers, max_tiles * max_splits * (max_splits > 1))

    is_decode = rows.queries <= MMA_ROWS
    order = jnp.argsort(jnp.where(is_decode, 0, -(2**30)) - rows.kv_len).astype(jnp.int32)
    rows, is_decode = rows.take(order), take(is_decode, order)
    tiles = cdiv(rows.queries, size)
    shortest, longest = (
        (tiles > 0) * whole_tile(problem, tiling, rows, zero, first_query).steps(tiling)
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
    row = locate(item_ends, rank)
    count, row_splits = jnp.maximum(take(tiles, row), 1), take(splits, row)
    # Within a row: head by head, then split by split, then from the last tile to the first.
    index = rank - take(item_ends - items, row)
    head, split = div(index, count * row_splits), rem(div(index, count), row_splits)
    tile = count - 1 - rem(index, count)
    item = whole_tile(problem, tiling, rows.take(row), head, tile * size)
    steps = cdiv(item.steps(tiling), row_splits)
    slot = take(slot_ends - items, row) + (head * count + tile) * row_splits + split
    item = cut(item, tiling, split * steps, steps)._replace(
        queries=jnp.where(rank < total, item.queries, 0),
        split=split,
        slot=jnp.where(row_splits > 1, slot * room, -1),
        successor=line[-1],
    )

    # The first split of each split tile writes the tile's line for the combine kernel.
    combine = take(combine_ends - heads * tiles, row) + head * count + tile
    opens = (item.queries > 0) & (item.slot >= 0) & (item.split == 0)
    lines = Combine(item, (Partials(item.slot, item.slot + room, row_splits),)).table()
    combines = jnp.zeros((max(slots // 2, 1), lines.shape[1]), jnp.int32)
    combines = combines.at[jnp.where(opens, combine, len(combines))].set(lines, mode="drop")
    return item.table(), combines, combine_ends[-1], max(slots, 1) * room
