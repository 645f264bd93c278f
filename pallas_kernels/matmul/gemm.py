"""A few tokens times a large matrix on Hopper, with its elementwise neighbours folded in.

The time is that of reading the matrix, and of starting kernels. XLA has one for the product's
parts, one for their sum, and more for the work on either side. This is all of them.

A thread block is one warpgroup, which both copies and computes, for some columns of the result. A
cluster of them may divide the inputs, and then each finishes a share of the columns.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.common import ptx
from pallas_kernels.common.integers import Ints, rem
from pallas_kernels.common.layouts import (
    PER_QUERY,
    PRODUCT,
    contiguous,
    filled,
    row_numbers,
    spread,
    swizzled,
)
from pallas_kernels.common.target import MMA_ROWS
from pallas_kernels.common.types import Ref
from pallas_kernels.matmul import cluster
from pallas_kernels.matmul.fusion import Folded
from pallas_kernels.matmul.tuning import DenseTiling

# The products, a gate's before its value's, and the sum of squares of each token's inputs.
_Sums = tuple[list[Array], Array]


class _Operands(NamedTuple):
    """`lanes` addresses whole rows, so arrays are viewed in rows of the width that is wanted."""

    x: Ref  # [tokens * inputs / depth, depth]
    matrix: Ref  # [outputs, halves * inputs]: a gate's row, then its value's
    gain: Ref | None  # [inputs]
    residual: Ref | None  # like the result


class _Shared(NamedTuple):
    x: Ref  # [stages, MMA_ROWS, depth]
    matrix: Ref  # [stages, halves * columns, depth]
    gain: Ref  # [stages, depth]
    full: Ref  # the copies of the matrix and the gain arrive


@dataclasses.dataclass(frozen=True)
class _Kernel:
    tiling: DenseTiling
    tokens: int
    inputs: int
    folded: Folded
    operands: _Operands
    out: Ref  # [tokens * outputs / share, share]
    shared: _Shared
    tile: Ints
    part: Ints

    @property
    def steps(self) -> int:
        return self.inputs // self.tiling.depth // self.tiling.parts

    def address(self, index: Ints, per_token: int, layout: ptx.Layout) -> Ints:
        """Each token's `index`-th row of an array that has `per_token` for each, or -1."""
        token = row_numbers(MMA_ROWS, layout)
        return jnp.where(token < self.tokens, token * per_token + index, -1)

    def fetch(self, step: Ints) -> None:
        tiling, shared, operands = self.tiling, self.shared, self.operands
        stage, columns, depth = rem(step, tiling.stages), tiling.columns, tiling.depth
        # Tiles start at different inputs, which spreads their reads over the memory's channels.
        block = rem(step + self.tile, self.steps) * tiling.parts + self.part
        full = shared.full.at[stage]

        @pl.when(step < self.steps)
        def _() -> None:
            for half in range(self.folded.halves):
                plgpu.copy_gmem_to_smem(
                    operands.matrix.at[
                        pl.ds(self.tile * columns, columns),
                        pl.ds(half * self.inputs + block * depth, depth),
                    ],
                    shared.matrix.at[stage, pl.ds(half * columns, columns)],
                    full,
                )
            if operands.gain is not None:
                gain = operands.gain.at[pl.ds(block * depth, depth)]
                plgpu.copy_gmem_to_smem(gain, shared.gain.at[stage], full)
            layout = contiguous(64)
            rows = self.address(block, self.inputs // depth, layout)
            ptx.start_gather(operands.x, rows, shared.x.at[stage], layout, swizzled(depth))

        ptx.commit_gathers()

    def multiply(self) -> _Sums:
        tiling, shared = self.tiling, self.shared

        def block(step: Ints, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            total, squares = carry
            # All warps meet here, which also proves the stage of the step before free.
            ptx.await_gathers(tiling.stages - 2)
            self.fetch(step + tiling.stages - 1)
            stage = rem(step, tiling.stages)
            x = plgpu.load(shared.x.at[stage], layout=PRODUCT)
            plgpu.barrier_wait(shared.full.at[stage])
            if self.operands.gain is not None:
                wide = x.astype(jnp.float32)
                squares += (wide * wide).sum(axis=1)
                gain = plgpu.load(shared.gain.at[stage], layout=PRODUCT.reduce(0), optimized=False)
                gain = lax.broadcast_in_dim(self.folded.gain(gain), x.shape, [1])
                x = (wide * plgpu.layout_cast(gain, PRODUCT)).astype(x.dtype)
            total = pl.run_state(lambda total: plgpu.wgmma(total, x, shared.matrix.at[stage].T))(
                plgpu.ACC.init(total)
            )
            return total, squares

        zeros = (
            filled((MMA_ROWS, self.folded.halves * tiling.columns), 0.0, PRODUCT),
            filled((MMA_ROWS,), 0.0, PER_QUERY),
        )
        total, squares = lax.fori_loop(0, self.steps, block, zeros)
        return _cut(total, self.folded.halves), squares

    def exchange(self, halves: list[Array], squares: Array) -> _Sums:
        """Trades sums over this part of the inputs for whole sums of a share of the columns."""
        cuts = [_cut(half, self.tiling.parts) for half in halves]
        *halves, squares = cluster.sum_shares(
            [[*share, squares] for share in zip(*cuts, strict=True)],
            [PRODUCT] * self.folded.halves + [PER_QUERY],
            self.shared.matrix,
            swizzled(self.tiling.depth),
        )
        return halves, squares

    def run(self) -> None:
        operands, out, parts = self.operands, self.out, self.tiling.parts
        pl.loop(0, self.tiling.stages - 1)(self.fetch)
        rows = self.address(self.tile * parts + self.part, out.shape[0] // self.tokens, PRODUCT)
        residual = None
        if operands.residual is not None:
            residual = ptx.gather(operands.residual, rows, PRODUCT)  # early, to hide its latency
        halves, squares = self.exchange(*self.multiply()) if parts > 1 else self.multiply()
        scale = None
        if operands.gain is not None:
            scale = spread(self.folded.scale(squares, self.inputs), out.shape[1])
        value = self.folded.finish(halves, scale, residual)
        ptx.scatter(out, rows, value.astype(out.dtype), PRODUCT)


def _cut(x: Array, count: int) -> list[Array]:
    width = x.shape[1] // count
    return [x[:, i * width : (i + 1) * width] for i in range(count)]


def run(
    tiling: DenseTiling,
    folded: Folded,
    x: Array,
    matrix: Array,
    gain: Array | None,
    residual: Array | None,
) -> Array:
    (tokens, inputs), halves = x.shape, folded.halves
    outputs, stages, depth = len(matrix) // halves, tiling.stages, tiling.depth
    share = tiling.columns // tiling.parts
    out_type = jax.ShapeDtypeStruct((tokens * outputs // share, share), x.dtype)
    operands = _Operands(
        x.reshape(-1, depth),
        matrix.reshape(outputs, halves * inputs),
        gain,
        None if residual is None else residual.reshape(out_type.shape),
    )
    shared = _Shared(
        plgpu.SMEM((stages, MMA_ROWS, depth), x.dtype, transforms=swizzled(depth)),
        plgpu.SMEM((stages, halves * tiling.columns, depth), x.dtype, transforms=swizzled(depth)),
        plgpu.SMEM((stages, depth), x.dtype),
        plgpu.Barrier(num_arrivals=halves + (gain is not None), num_barriers=stages),
    )

    def dense_product(operands: _Operands, out: Ref, shared: _Shared) -> None:
        tile, part = lax.axis_index("tile"), lax.axis_index("part")
        _Kernel(tiling, tokens, inputs, folded, operands, out, shared, tile, part).run()

    out = plgpu.kernel(
        dense_product,
        out_type=out_type,
        scratch_types=[shared],
        grid=(outputs // tiling.columns,),
        grid_names=("tile",),
        cluster=(tiling.parts,),
        cluster_names=("part",),
        compiler_params=ptx.COMPILER_PARAMS,
    )(operands)
    return out.reshape(tokens, outputs)
