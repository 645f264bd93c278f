"""Hopper's pipeline of K and V: ring buffers in shared memory, and the warps that fill them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import addresses, fp8
from pallas_kernels.attention.addresses import K, V
from pallas_kernels.common import Ref, gathers, ptx
from pallas_kernels.common.integers import Ints, div, rem
from pallas_kernels.common.layouts import swizzled
from pallas_kernels.plan.items import Item, piece_size
from pallas_kernels.plan.problem import Inputs, Problem
from pallas_kernels.plan.tuning import Tiling


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ring:
    """Tiles of K and of V on their way from a writer to its readers.

    Both sides count the KV tiles that they have handled, and tile `n` lies in stage `n % stages`.
    `half` is `K` or `V`, which have stages and barriers of their own. A latent pool has only K.
    """

    buffers: Ref  # [halves * stages, keys, head_dim]
    full: Ref  # the writer arrives, readers wait
    empty: Ref  # readers arrive, the writer waits
    halves: int = dataclasses.field(metadata={"static": True})
    values: Ref = None  # V's buffers, if it has another width; `buffers` then has only K's
    landings: Ref = None  # if the writer gathers, readers wait for these too

    @classmethod
    def scratch(
        cls,
        stages: int,
        tile: tuple[int, int],
        dtype: Any,
        writers: int,
        readers: int,
        transforms: tuple[Any, ...] = (),
        halves: int = 2,
        *,
        value_dim: int | None = None,
        gathered: bool = False,
    ) -> "Ring":
        """What a kernel must allocate for a ring."""
        buffers = functools.partial(plgpu.SMEM, dtype=dtype, transforms=transforms)
        return cls(
            buffers((stages * (1 if value_dim else halves), *tile)),
            plgpu.Barrier(num_arrivals=writers, num_barriers=halves * stages),
            plgpu.Barrier(num_arrivals=readers, num_barriers=halves * stages),
            halves,
            buffers((stages, tile[0], value_dim)) if value_dim else None,
            plgpu.SMEM((2 * halves * stages,), jnp.int32) if gathered else None,
        )

    @property
    def stages(self) -> int:
        return self.full.shape[0] // self.halves

    def stage(self, half: Ints | int, n: Ints) -> Ints:
        return half * self.stages + rem(n, self.stages)

    def claim(self, half: Ints | int, n: Ints) -> Ints:
        """Waits until KV tile `n` may be written."""
        stage = self.stage(half, n)
        pl.when(n >= self.stages)(lambda: plgpu.barrier_wait(self.empty.at[stage]))
        return stage

    def for_half(self, half: Ints | int, work: Callable[[Ints | int], None]) -> None:
        """Runs `work(half)`, with a static `half` if the two have buffers of different shapes."""
        if self.values is None or isinstance(half, int):
            return work(half)
        for each in (K, V):
            pl.when(half == each)(functools.partial(work, each))

    def at(self, half: Ints | int, stage: Ints) -> Ref:
        if self.values is not None and half == V:
            return self.values.at[stage - self.stages]
        return self.buffers.at[stage]

    def buffer(self, half: Ints | int, n: Ints) -> Ref:
        return self.at(half, self.stage(half, n))

    def wait(self, half: Ints | int, n: Ints) -> Ref:
        """Waits until KV tile `n` is there."""
        plgpu.barrier_wait(self.full.at[self.stage(half, n)])
        if self.landings is not None:
            gathers.await_landing(self.landings, self.stage(half, n), div(n, self.stages))
        return self.buffer(half, n)

    def release(self, half: Ints | int, n: Ints) -> None:
        plgpu.barrier_arrive(self.empty.at[self.stage(half, n)])

    def drain(self, half: Ints | int, written: Ints) -> None:
        """Waits for the last releases: every phase of a barrier must be observed."""

        @pl.loop(written, written + self.stages)
        def _(n: Ints) -> None:
            self.claim(half, n)


def copies_per_tile(problem: Problem, tiling: Tiling) -> int:
    return tiling.keys // piece_size(problem, tiling)


def _in_fetching_warps(ring: Ring, work: Callable[[Ints], None]) -> None:
    """Two warps take K, and two take V if the ring has it."""
    if ring.halves == 2:
        plgpu.warp_map(work)
    else:
        plgpu.warp_map(lambda warp: pl.when(warp < 2)(lambda: work(warp)))


def fetch(
    problem: Problem, tiling: Tiling, inputs: Inputs, ring: Ring, item: Item, n: Ints
) -> None:
    """Copies an item's pages into the ring, from KV tile `n` on."""
    piece = piece_size(problem, tiling)
    pieces = copies_per_tile(problem, tiling) // 2  # for each warp
    steps = item.steps(tiling)

    def copy(offset: Ints, half: Ints | int) -> None:
        @pl.loop(0, steps)
        def _(step: Ints) -> None:
            first_key = item.first_key(problem, tiling, step) + offset
            # Reading the table first hides its latency behind the wait for an empty stage.
            sources = [
                addresses.find_piece(problem, inputs, item, half, first_key + i * piece, piece)
                for i in range(pieces)
            ]
            stage = ring.claim(half, n + step)
            for i, found in enumerate(sources):
                plgpu.copy_gmem_to_smem(
                    addresses.piece(problem, inputs.pool, half, found, piece),
                    ring.at(half, stage).at[pl.ds(offset + i * piece, piece)],
                    ring.full.at[stage],
                )

    def in_warp(warp: Ints) -> None:
        half, offset = div(warp, 2), rem(warp, 2) * (pieces * piece)
        ring.for_half(half, functools.partial(copy, offset))

    _in_fetching_warps(ring, in_warp)


def finish_fetching(ring: Ring, written: Ints) -> None:
    _in_fetching_warps(ring, lambda warp: ring.drain(div(warp, 2), written))


def zero_edges(
    problem: Problem,
    tiling: Tiling,
    item: Item,
    step: Ints,
    tiles: list[Ref],
    zeroed: Ref,
    me: Ints | int,
) -> None:
    """The first consumer zeroes what the item cannot see of `tiles`, and all wait for `zeroed`."""
    piece, keys = piece_size(problem, tiling), tiling.keys
    first_key = item.first_key(problem, tiling, step)
    left = jnp.maximum(item.key_start - first_key, 0)
    end = jnp.clip(item.key_stop - first_key, 0, keys)
    right = rem(keys - end, piece)  # whole pieces past the end arrive as zeros

    @pl.when(left + right > 0)
    def _() -> None:
        @pl.when(me == 0)
        def _() -> None:
            @pl.loop(0, left + right)
            def _(i: Ints) -> None:
                row = jnp.where(i < left, i, end + i - left)
                for tile in tiles:
                    ptx.zero_row(tile, row, swizzled(problem.head_dim))

            plgpu.commit_smem()
            plgpu.barrier_arrive(zeroed)

        plgpu.barrier_wait(zeroed)


def dequantize(fp8_ring: Ring, ring: Ring, half: Ints | int, n: Ints) -> None:
    """Moves KV tile `n` from the fp8 ring to the 16-bit one."""
    source = fp8_ring.wait(half, n)
    stage = ring.claim(half, n)
    fp8.dequantize_tile(source, ring.at(half, stage))
    plgpu.commit_smem()
    fp8_ring.release(half, n)
    plgpu.barrier_arrive(ring.full.at[stage])
