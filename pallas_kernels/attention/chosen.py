"""Hopper's producer for chosen blocks, which gathers KV tiles from the union of a tile's lists.

The union's blocks lie end to end, and here an item's range of keys counts places among those. A
thread works out one key of each KV tile: where it lies, and which of the tile's tokens see it, by
their lists and their mask. All threads then copy with `cp.async`, which unlike TMA takes single
keys, and writes zeros for those that no token sees.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import addresses, unions
from pallas_kernels.attention.addresses import K, V
from pallas_kernels.attention.pipeline import Ring
from pallas_kernels.common import Ref, gathers, ptx
from pallas_kernels.common.assembly import Layout
from pallas_kernels.common.integers import Ints, cdiv, div, rem
from pallas_kernels.common.layouts import for_copies, one_each, row_numbers, swizzled
from pallas_kernels.plan import mask
from pallas_kernels.plan.items import Item
from pallas_kernels.plan.problem import Inputs, Problem
from pallas_kernels.plan.tuning import Tiling


class Labels(NamedTuple):
    """What the consumers must know of each key of a KV tile. The tile's K brings them."""

    viewers: Ref  # bit `i` is set if the item's `i`-th token sees the key
    positions: Ref | None

    @classmethod
    def scratch(cls, problem: Problem, tiling: Tiling) -> Self:
        # The producer writes a tile's labels before it waits for a stage, and so one tile sooner.
        ring = plgpu.SMEM((tiling.stages + tiling.fp8_stages + 1, tiling.keys), jnp.int32)
        return cls(ring, ring if problem.has_bias else None)

    def of_tile(self, n: Ints) -> Self:
        place = rem(n, len(self.viewers))
        return type(self)(*(None if ring is None else ring.at[place] for ring in self))


def narrow(problem: Problem, tiling: Tiling, inputs: Inputs, item: Item) -> Item:
    """Gives an item its split of its tile's union."""
    assert inputs.unions is not None
    place = jnp.where(item.queries > 0, unions.place_of(problem, item), 0)
    keys, start = inputs.unions.counts[place] * problem.block_size, jnp.int32(0)
    if tiling.may_split:
        share = cdiv(cdiv(keys, tiling.keys), inputs.schedule.counts[2]) * tiling.keys
        start = item.split * share
        keys = jnp.minimum(keys, start + share)
    return item._replace(origin=start, key_start=start, key_stop=keys)


def fetch(
    problem: Problem,
    tiling: Tiling,
    inputs: Inputs,
    ring: Ring,
    labels: Labels,
    item: Item,
    n: Ints,
) -> None:
    """Copies an item's keys and values into the ring, from KV tile `n` on."""
    assert inputs.unions is not None
    tables, size, layout = inputs.unions[:2], problem.block_size, one_each(tiling.keys).reduce(1)
    first_entry = unions.place_of(problem, item) * problem.list_length
    sight = _Sight(problem, inputs, item, layout)

    def places(step: Ints | int) -> Ints:
        first = item.first_key(problem, tiling, step)
        return row_numbers(tiling.keys, one_each(tiling.keys)) + first

    def read_union(step: Ints | int) -> list[Ints]:
        place = places(step)
        is_own = (place >= item.key_start) & (place < item.key_stop)
        entry = jnp.where(is_own, first_entry + div(place, size), -1)
        return [ptx.gather(table, entry, layout) for table in tables]

    def read_pages(step: Ints | int, block: Ints, listers: Ints) -> tuple[Ints, Ints, Ints]:
        key = block * size + (places(step) & (size - 1))
        return key, listers, addresses.find_pages(problem, inputs, item, key, listers != 0, layout)

    def take_step(step: Ints, carry: tuple[tuple[Ints, ...], list[Ints]]) -> tuple[object, ...]:
        # A load waits for the copies before it, so each is issued a step before it is needed.
        (key, listers, page), entries = carry
        ahead = read_pages(step + 1, *entries), read_union(step + 2)
        position = sight.position(key)
        viewers = sight.viewers(key, position, listers)
        own = labels.of_tile(n + step)
        # The addresses reach the threads that copy by way of the labels' memory.
        own.viewers[...] = addresses.key_vectors(problem, item, page, key, viewers != 0)
        ptx.sync()
        item_bytes = inputs.pool.dtype.itemsize
        copying = for_copies(tiling.keys, problem.head_dim, item_bytes)
        vectors = plgpu.load(own.viewers, layout=copying.reduce(1), optimized=False)
        ptx.sync()
        own.viewers[...] = viewers
        if own.positions is not None:
            own.positions[...] = position
        for half in (K, V):
            stage = ring.claim(half, n + step)
            source = addresses.half_at(problem, inputs.pool, half, vectors)
            tile = ring.at(half, stage)
            transforms = () if problem.fp8 else swizzled(tile.shape[1])
            gathers.start_gather(*source, tile, copying, transforms)
            gathers.land_gathers(ring.landings, stage)
            plgpu.barrier_arrive(ring.full.at[stage])
        return ahead

    first, second = read_union(0), read_union(1)
    lax.fori_loop(0, item.steps(tiling), take_step, (read_pages(0, *first), second))


def start_fetching(ring: Ring) -> None:
    for stage in range(ring.halves * ring.stages):
        gathers.open_landing(ring.landings, stage)


def finish_fetching(ring: Ring, written: Ints) -> None:
    for half in (K, V):
        ring.drain(half, written)


class _Sight:
    """What the mask and the window allow an item's tokens, as a bit for each."""

    def __init__(self, problem: Problem, inputs: Inputs, item: Item, layout: Layout) -> None:
        self.problem, self.item, self.layout = problem, item, layout
        self.visibility = visibility = inputs.schedule.visibility
        self.first_token = item.token(problem, jnp.int32(0))
        self.end_token = self.first_token + div(item.queries, problem.group)
        # The keys that all the tokens see, where that takes a loop to tell.
        self.common = jnp.int32(0), item.prefix
        if problem.has_ranges:

            def intersect(token: Ints, both: tuple[Ints, Ints]) -> tuple[Ints, Ints]:
                start, stop = visibility.starts[token], visibility.stops[token]
                return jnp.maximum(both[0], start), jnp.minimum(both[1], stop)

            everything = jnp.int32(0), jnp.int32(2**31 - 1)
            self.common = lax.fori_loop(self.first_token, self.end_token, intersect, everything)
        elif problem.tree_words and problem.window is not None:
            deepest = item.position(problem, item.queries - 1)
            self.common = mask.window_start(deepest, problem.window), item.prefix

    def position(self, key: Ints) -> Ints:
        if not (self.problem.tree_words and self.problem.uses_positions):
            return key
        node = key - self.item.prefix
        token = jnp.where(node < 0, -1, self.item.first_token + node)
        return jnp.where(node < 0, key, ptx.gather(self.visibility.positions, token, self.layout))

    def viewers(self, key: Ints, position: Ints, listers: Ints) -> Ints:
        """Those of a key's `listers` that see it."""
        problem = self.problem
        if not (problem.has_ranges or problem.tree_words):
            return listers & self._in_order(key)

        def ask(token: Ints, viewers: Ints) -> Ints:
            bit = jnp.int32(1) << (token - self.first_token)
            return jnp.where(self._sees(token, key, position), viewers, viewers & ~bit)

        is_in_doubt = (listers != 0) & ((key < self.common[0]) | (key >= self.common[1]))
        end = jnp.where(ptx.any_in_warp(is_in_doubt, self.layout), self.end_token, 0)
        viewers = lax.fori_loop(self.first_token, end, ask, listers)
        return viewers & self._in_order(key, windowed=False) if problem.tree_words else viewers

    def _in_order(self, key: Ints, *, windowed: bool = True) -> Ints:
        first = jnp.minimum(key - self.item.position(self.problem, jnp.int32(0)), mask.WORD_BITS)
        if self.problem.window is None or not windowed:
            return mask.bits_from(first)
        return mask.bits_from(first) & ~mask.bits_from(first + self.problem.window)

    def _sees(self, token: Ints, key: Ints, position: Ints) -> addresses.Flags:
        problem, visibility = self.problem, self.visibility
        if problem.has_ranges:
            return (key >= visibility.starts[token]) & (key < visibility.stops[token])
        node = key - self.item.prefix
        entry = token * problem.tree_words + mask.word_of(jnp.maximum(node, 0))
        is_seen = mask.is_ancestor(node, ptx.gather(visibility.ancestors, entry, self.layout))
        if problem.window is None:
            return is_seen
        return is_seen & (
            position >= mask.window_start(visibility.positions[token], problem.window)
        )
