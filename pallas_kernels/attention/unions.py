"""The kernel that turns the lists of a tile's tokens into their union, with no sort.

A thread block has a word of shared memory for each block of the row, in which every token sets its
own bit if it lists that block. The words that are not zero are then written out end to end. Their
order is not the row's, but depends on nothing else than which blocks they are.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from pallas_kernels.common import Ref, ptx
from pallas_kernels.common.assembly import Layout
from pallas_kernels.common.integers import Ints, cdiv, div, rem
from pallas_kernels.common.launch import launch
from pallas_kernels.common.layouts import filled, one_each, row_numbers
from pallas_kernels.plan.items import Item
from pallas_kernels.plan.mask import WORD_BITS
from pallas_kernels.plan.problem import Problem, Unions
from pallas_kernels.plan.tuning import Tiling, most_tiles

_THREADS = 128
_AT_ONCE = 4  # accesses that a thread has in flight
_CHUNK = _THREADS * _AT_ONCE
_MAX_WORDS = 8192  # a row with more blocks takes several passes
_LAYOUT = one_each(_THREADS).reduce(1)


def place_of(problem: Problem, item: Item) -> Ints:
    """Of a tile's union in `Unions.counts`. Its entries start at `list_length` times that."""
    head = item.kv_head if problem.list_heads > 1 else 0
    return head * problem.tokens + item.token(problem, jnp.int32(0))


def _zeros() -> Ints:
    return filled((_THREADS,), 0, _LAYOUT, jnp.int32)


def _load(ref: Ref, start: Ints | int, layout: Layout = _LAYOUT) -> Ints:
    return plgpu.load(ref.at[pl.ds(start, _THREADS)], layout=layout, optimized=False)


def _running_sum(values: Ints, sums: Ref) -> tuple[Ints, Ints]:
    """Over the threads, and the total. The first half of `sums` holds zeros."""
    # Mosaic GPU reads `_LAYOUT` with `ldmatrix`, which faults off a 16-byte boundary.
    by_words = plgpu.Layout.WG_STRIDED((_THREADS,), vec_size=1)

    def share(values: Ints) -> None:
        ptx.sync()
        sums[pl.ds(_THREADS, _THREADS)] = values
        ptx.sync()

    share(values)
    for bit in range(_THREADS.bit_length() - 1):
        share(_load(sums, _THREADS, by_words) + _load(sums, _THREADS - (1 << bit), by_words))
    return _load(sums, _THREADS), sums[2 * _THREADS - 1]


def _unite(problem: Problem, item: Item, lists: Ref, unions: Unions, words: Ref, sums: Ref) -> None:
    k, size, thread = (
        problem.list_length,
        problem.block_size,
        row_numbers(_THREADS, one_each(_THREADS)),
    )
    first_token, entries = item.token(problem, jnp.int32(0)), div(item.queries, problem.group) * k
    first_block, end = div(item.key_start, size), cdiv(item.key_stop, size)
    place = place_of(problem, item)
    sums[pl.ds(0, _THREADS)] = _zeros()

    def each_chunk(count: Ints, work: Callable[[list[Ints], Any], Any], carry: Any = None) -> Any:
        def take(chunk: Ints, carry: Any) -> Any:
            return work([chunk * _CHUNK + i * _THREADS for i in range(_AT_ONCE)], carry)

        return lax.fori_loop(0, cdiv(count, _CHUNK), take, carry)

    def take_pass(number: Ints, written: Ints) -> Ints:
        first = first_block + number * len(words)
        blocks = jnp.minimum(end - first, len(words))

        def clear(starts: list[Ints], _: None) -> None:
            for start in starts:
                words[pl.ds(start, _THREADS)] = _zeros()

        def read(entry: Ints) -> Ints:
            line = (first_token + div(entry, k)) * problem.list_heads + item.kv_head
            address = jnp.where(entry < entries, line * k + rem(entry, k), -1)
            return ptx.gather(lists, address, _LAYOUT)

        def mark(starts: list[Ints], _: None) -> None:
            for entry, block in [(thread + start, read(thread + start)) for start in starts]:
                is_here = (entry < entries) & (block >= first) & (block < first + blocks)
                bit = (_zeros() + 1) << (div(entry, k) & (WORD_BITS - 1))
                ptx.set_bits(words, jnp.where(is_here, block - first, -1), bit, _LAYOUT)

        def count(starts: list[Ints], found: Ints) -> Ints:
            return found + sum((_load(words, start) != 0).astype(jnp.int32) for start in starts)

        def write(starts: list[Ints], entry: Ints) -> Ints:
            for start, listers in [(start, _load(words, start)) for start in starts]:
                address = jnp.where(listers != 0, entry, -1)
                ptx.scatter(unions.blocks, address, thread + (first + start), _LAYOUT)
                ptx.scatter(unions.listers, address, listers, _LAYOUT)
                entry += (listers != 0).astype(jnp.int32)
            return entry

        each_chunk(blocks, clear)
        ptx.sync()
        each_chunk(entries, mark)
        ptx.sync()
        own = each_chunk(blocks, count, _zeros())
        ends, total = _running_sum(own, sums)
        each_chunk(blocks, write, ends - own + (place * k + written))
        return written + total

    passes = cdiv(jnp.maximum(end - first_block, 0), len(words))
    total = lax.fori_loop(0, passes, take_pass, jnp.int32(0))
    ptx.scatter(unions.counts, jnp.where(thread == 0, place, -1), _zeros() + total, _LAYOUT)


def run(
    problem: Problem, tiling: Tiling, items: Array, lists: Int32[Array, "tokens heads k"]
) -> Unions:
    def unite_lists(items: Ref, lists: Ref, unions: Unions, *shared: Ref) -> None:
        item = Item.read(items, lax.axis_index("line"))
        is_first = (item.queries > 0) & (item.split == 0) & (item.kv_head < problem.list_heads)
        pl.when(is_first)(functools.partial(_unite, problem, item, lists, unions, *shared))

    blocks = pl.cdiv(problem.width * problem.page_size, problem.block_size)
    entries = jax.ShapeDtypeStruct((lists.size,), jnp.int32)
    lines = problem.list_heads * most_tiles(problem, tiling)
    return launch(
        unite_lists,
        (items, lists.ravel()),
        Unions(entries, entries, jax.ShapeDtypeStruct((lists[..., 0].size,), jnp.int32)),
        plgpu.SMEM((min(pl.cdiv(blocks, _CHUNK) * _CHUNK, _MAX_WORDS),), jnp.int32),
        plgpu.SMEM((2 * _THREADS,), jnp.int32),
        grid={"line": max(lines, tiling.workers * tiling.may_split)},
        feeds_our_kernel=True,
    )
