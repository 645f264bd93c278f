"""Hopper's pipeline of K and V: ring buffers in shared memory, and the warps that fill them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import fp8
from pallas_kernels.attention.items import Item, piece_size
from pallas_kernels.attention.problem import Inputs, Problem
from pallas_kernels.attention.tuning import Tiling
from pallas_kernels.common.integers import Ints, div, rem
from pallas_kernels.common.types import Ref

K, V = 0, 1


class Ring(NamedTuple):
    """Tiles of K and of V on their way from a writer to its readers.

    Both sides count the KV tiles that they have handled, and tile `n` lies in stage `n % stages`.
    `half` is `K` or `V`, which have stages and barriers of their own.
    """

    buffers: Ref  # [2 * stages, keys, head_dim]
    full: Ref  # the writer arrives, readers wait
    empty: Ref  # readers arrive, the writer waits

    @property
    def stages(self) -> int:
        return self.buffers.shape[0] // 2

    def stage(self, half: Ints | int, n: Ints) -> Ints:
        return half * self.stages + rem(n, self.stages)

    def claim(self, half: Ints | int, n: Ints) -> Ints:
        """Waits until KV tile `n` may be written."""
        stage = self.stage(half, n)
        pl.when(n >= self.stages)(lambda: plgpu.barrier_wait(self.empty.at[stage]))
        return stage

    def buffer(self, half: Ints | int, n: Ints) -> Ref:
        return self.buffers.at[self.stage(half, n)]

    def wait(self, half: Ints | int, n: Ints) -> Ref:
        """Waits until KV tile `n` is there."""
        plgpu.barrier_wait(self.full.at[self.stage(half, n)])
        return self.buffer(half, n)

    def release(self, half: Ints | int, n: Ints) -> None:
        plgpu.barrier_arrive(self.empty.at[self.stage(half, n)])

    def drain(self, half: Ints | int, written: Ints) -> None:
        """Waits for the last releases: every phase of a barrier must be observed."""

        @pl.loop(written, written + self.stages)
        def _(n: Ints) -> None:
            self.claim(half, n)


def fetch(
    problem: Problem, tiling: Tiling, inputs: Inputs, ring: Ring, item: Item, n: Ints
) -> None:
    """Copies an item's pages into the ring, from KV tile `n` on. Two warps take K, and two V."""
    piece = piece_size(problem, tiling)
    pieces = tiling.keys // piece // 2  # for each warp
    # TMA fills what lies outside the pool with zeros, and reads no memory for it.
    outside = inputs.pool.shape[0]
    steps = item.steps(tiling)

    @plgpu.warp_map
    def _(warp: Ints) -> None:
        half, offset = div(warp, 2), rem(warp, 2) * (pieces * piece)

        def source(key: Ints) -> tuple[Ints, Ints | int]:
            entry = jnp.minimum(div(key, problem.page_size), problem.width - 1)
            page = inputs.block_tables[item.row * problem.width + entry]
            wanted = (key < item.key_stop) & (page >= 0) & (page < problem.pages)
            slab = (page * 2 + half) * problem.kv_heads + item.kv_head
            within = rem(key, problem.page_size) if piece < problem.page_size else 0
            return lax.select(wanted, slab, jnp.int32(outside)), within

        @pl.loop(0, steps)
        def _(step: Ints) -> None:
            first_key = item.origin + step * tiling.keys + offset
            # Reading the table first hides its latency behind the wait for an empty stage.
            sources = [source(first_key + i * piece) for i in range(pieces)]
            stage = ring.claim(half, n + step)
            for i, (slab, within) in enumerate(sources):
                plgpu.copy_gmem_to_smem(
                    inputs.pool.at[slab, pl.ds(within, piece)],
                    ring.buffers.at[stage, pl.ds(offset + i * piece, piece)],
                    ring.full.at[stage],
                )


def dequantize(fp8_ring: Ring, ring: Ring, half: Ints | int, n: Ints) -> None:
    """Moves KV tile `n` from the fp8 ring to the 16-bit one."""
    source = fp8_ring.wait(half, n)
    stage = ring.claim(half, n)
    fp8.dequantize_tile(source, ring.buffers.at[stage])
    plgpu.commit_smem()
    fp8_ring.release(half, n)
    plgpu.barrier_arrive(ring.full.at[stage])
