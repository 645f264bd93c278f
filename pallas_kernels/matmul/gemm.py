"""The GEMM kernel: 2 to 64 tokens times a large matrix, with a fused prologue and epilogue.

Such a matmul is bound by reading the matrix and by kernel launches. XLA launches a split-K GEMM, a
reduction, and more kernels for the elementwise work on either side. This one kernel does it all.

A thread block is one warpgroup, which both copies and computes, for some columns of the result.
With split-K, the two thread blocks of a cluster divide the inputs, and each finishes half of the
columns. They exchange their partial sums through distributed shared memory.

    barrier     at it arrive
    `full`      the TMA copies of a stage
    `idle`      both thread blocks, once they have read their last stage
    `received`  the other thread block's partial sums
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.common import Ref, gathers, ptx
from pallas_kernels.common.assembly import Layout
from pallas_kernels.common.integers import Ints, rem
from pallas_kernels.common.launch import await_inputs, launch
from pallas_kernels.common.layouts import (
    ACCUMULATOR,
    PER_ROW,
    broadcast_rows,
    contiguous,
    cut_columns,
    filled,
    row_numbers,
    swizzled,
)
from pallas_kernels.common.target import MMA_ROWS
from pallas_kernels.common.tracing import default_dtypes
from pallas_kernels.matmul.fusion import Fusion
from pallas_kernels.matmul.tuning import GemmTiling

# The accumulators, a gate's before its value's, and the sum of squares of each token's inputs.
_Sums = tuple[list[Array], Array]
_NARROW = 8  # the columns of the narrowest accumulator


class _Operands(NamedTuple):
    """`ptx` addresses whole rows, so arrays are viewed in rows of the width that is wanted."""

    x: Ref  # [tokens * inputs / depth, depth]
    matrix: Ref  # [outputs, halves * inputs]: a gate's row, then its value's
    gain: Ref | None  # [inputs]
    residual: Ref | None  # like the result


class _Shared(NamedTuple):
    x: Ref  # [stages, MMA_ROWS, depth]
    matrix: Ref  # [stages, halves * columns, depth]
    gain: Ref  # [stages, depth]
    full: Ref


class _Exchange(NamedTuple):
    inboxes: list[Ref]  # for each accumulator and the squares, in the place of the matrix's stages
    idle: Ref
    received: Ref


@dataclasses.dataclass(frozen=True)
class _Kernel:
    tiling: GemmTiling
    tokens: int
    inputs: int
    fusion: Fusion
    operands: _Operands
    out: Ref  # [tokens * outputs / share, share]
    shared: _Shared
    exchange: _Exchange | None
    tile: Ints
    split: Ints

    @property
    def steps(self) -> int:
        return self.inputs // self.tiling.depth // self.tiling.splits

    def address(self, index: Ints, per_token: int, layout: Layout) -> Ints:
        """Each token's `index`-th row of an array that has `per_token` for each, or -1."""
        token = row_numbers(MMA_ROWS, layout)
        return jnp.where(token < self.tokens, token * per_token + index, -1)

    def k_tile(self, step: Ints) -> Ints:
        """Tiles start at different inputs, which spreads their reads over the memory's channels."""
        return rem(step + self.tile, self.steps) * self.tiling.splits + self.split

    def fetch_weights(self, step: Ints) -> None:
        tiling, shared, operands = self.tiling, self.shared, self.operands
        stage, columns, depth = rem(step, tiling.stages), tiling.columns, tiling.depth
        first, full = self.k_tile(step) * depth, shared.full.at[stage]

        @pl.when(step < self.steps)
        def _() -> None:
            for half in range(self.fusion.halves):
                plgpu.copy_gmem_to_smem(
                    operands.matrix.at[
                        pl.ds(self.tile * columns, columns),
                        pl.ds(half * self.inputs + first, depth),
                    ],
                    shared.matrix.at[stage, pl.ds(half * columns, columns)],
                    full,
                )
            if operands.gain is not None:
                gain = operands.gain.at[pl.ds(first, depth)]
                plgpu.copy_gmem_to_smem(gain, shared.gain.at[stage], full)

    def fetch_tokens(self, step: Ints) -> None:
        depth, layout = self.tiling.depth, contiguous(64)

        @pl.when(step < self.steps)
        def _() -> None:
            rows = self.address(self.k_tile(step), self.inputs // depth, layout)
            tile = self.shared.x.at[rem(step, self.tiling.stages)]
            gathers.start_gather(self.operands.x, rows, tile, layout, swizzled(depth))

        gathers.commit_gathers()

    def multiply(self) -> _Sums:
        tiling, shared = self.tiling, self.shared

        def accumulate(step: Ints, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            total, squares = carry
            # All warps meet here, so none still reads the stage that the next fetch overwrites.
            gathers.await_gathers(tiling.stages - 2)
            self.fetch_weights(step + tiling.stages - 1)
            self.fetch_tokens(step + tiling.stages - 1)
            stage = rem(step, tiling.stages)
            x = plgpu.load(shared.x.at[stage], layout=ACCUMULATOR)
            plgpu.barrier_wait(shared.full.at[stage])
            if self.operands.gain is not None:
                wide = x.astype(jnp.float32)
                squares += (wide * wide).sum(axis=1)
                gain = plgpu.load(
                    shared.gain.at[stage], layout=ACCUMULATOR.reduce(0), optimized=False
                )
                gain = lax.broadcast_in_dim(self.fusion.gain(gain), x.shape, [1])
                x = (wide * plgpu.layout_cast(gain, ACCUMULATOR)).astype(x.dtype)
            total = pl.run_state(lambda total: plgpu.wgmma(total, x, shared.matrix.at[stage].T))(
                plgpu.ACC.init(total)
            )
            return total, squares

        zeros = (
            filled((MMA_ROWS, self.fusion.halves * tiling.columns), 0.0, ACCUMULATOR),
            filled((MMA_ROWS,), 0.0, PER_ROW),
        )
        total, squares = lax.fori_loop(0, self.steps, accumulate, zeros)
        return cut_columns(total, self.fusion.halves), squares

    def reduce_split_k(self, exchange: _Exchange, halves: list[Array], squares: Array) -> _Sums:
        """From this split's partial sums of all columns to the whole sums of its half of them."""
        parts = [*(cut_columns(half, 2) for half in halves), [broadcast_rows(squares, _NARROW)] * 2]
        is_first, pairs = self.split == 0, list(zip(parts, exchange.inboxes, strict=True))
        ptx.sync()  # one warp arrives for all
        plgpu.barrier_arrive(exchange.idle)
        plgpu.barrier_wait(exchange.idle)
        for (left, right), inbox in pairs:
            plgpu.async_store_smem(
                jnp.where(is_first, right, left), inbox, exchange.received,
                cluster_idx=1 - self.split, cluster_dim="split", optimized=False,
            )  # fmt: skip
        plgpu.barrier_wait(exchange.received)
        *halves, squares = (
            jnp.where(is_first, a, b) + plgpu.load(inbox, layout=ACCUMULATOR, optimized=False)
            for (a, b), inbox in pairs
        )
        return halves, squares.max(axis=1)

    def run(self) -> None:
        operands, out, splits = self.operands, self.out, self.tiling.splits
        pl.loop(0, self.tiling.stages - 1)(self.fetch_weights)
        await_inputs()
        pl.loop(0, self.tiling.stages - 1)(self.fetch_tokens)
        rows = self.address(
            self.tile * splits + self.split, out.shape[0] // self.tokens, ACCUMULATOR
        )
        residual = None
        if operands.residual is not None:
            residual = ptx.gather(
                operands.residual, rows, ACCUMULATOR
            )  # early, to hide its latency
        halves, squares = self.multiply()
        if self.exchange is not None:
            halves, squares = self.reduce_split_k(self.exchange, halves, squares)
        scale = None
        if operands.gain is not None:
            scale = broadcast_rows(self.fusion.scale(squares, self.inputs), out.shape[1])
        value = self.fusion.epilogue(halves, scale, residual)
        ptx.scatter(out, rows, value.astype(out.dtype), ACCUMULATOR)


@default_dtypes()
def run(
    tiling: GemmTiling,
    fusion: Fusion,
    x: Array,
    matrix: Array,
    gain: Array | None,
    residual: Array | None,
) -> Array:
    (tokens, inputs), halves = x.shape, fusion.halves
    outputs, stages, depth = len(matrix) // halves, tiling.stages, tiling.depth
    share = tiling.columns // tiling.splits
    out_type = jax.ShapeDtypeStruct((tokens * outputs // share, share), x.dtype)
    operands = _Operands(
        x.reshape(-1, depth),
        matrix.reshape(outputs, halves * inputs),
        gain,
        None if residual is None else residual.reshape(out_type.shape),
    )
    stage_of_x, stage_of_matrix = (
        plgpu.SMEM((stages, rows, depth), x.dtype, transforms=swizzled(depth))
        for rows in (MMA_ROWS, halves * tiling.columns)
    )
    full = plgpu.Barrier(num_arrivals=halves + (gain is not None), num_barriers=stages)
    shared = _Shared(stage_of_x, stage_of_matrix, plgpu.SMEM((stages, depth), x.dtype), full)
    exchange = None
    if tiling.splits > 1:
        inboxes = [
            plgpu.SMEM((MMA_ROWS, width), jnp.float32, transforms=swizzled(_NARROW, 4))
            for width in (*[share] * halves, _NARROW)
        ]
        shared = shared._replace(matrix=plgpu.RefUnion(stage_of_matrix, inboxes))
        idle = plgpu.ClusterBarrier(collective_axes=("split",))
        exchange = _Exchange([], idle, plgpu.Barrier(num_arrivals=len(inboxes)))

    def gemm(operands: _Operands, out: Ref, shared: _Shared, exchange: _Exchange | None) -> None:
        if exchange is not None:
            matrix, inboxes = shared.matrix
            shared, exchange = shared._replace(matrix=matrix), exchange._replace(inboxes=inboxes)
        tile, split = lax.axis_index("tile"), lax.axis_index("split")
        _Kernel(tiling, tokens, inputs, fusion, operands, out, shared, exchange, tile, split).run()

    grid = {"tile": outputs // tiling.columns}
    out = launch(
        gemm,
        (operands,),
        out_type,
        shared,
        exchange,
        grid=grid,
        cluster={"split": tiling.splits},
        reads_weights_first=True,
    )
    return out.reshape(tokens, outputs)
