"""The persistent GEMM kernel: any number of tokens times a matrix, with a fused epilogue.

It serves an MLP's gate and up matrices, whose results cuBLAS would write to memory for another
kernel to multiply. It also serves every matmul of a batch-invariant model, because each result is
one sum over the inputs from first to last, whatever the tiling.

The thread blocks of a cluster have the same columns and different tokens, so each copies a part of
the matrix for all of them.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.common import Ref, ptx
from pallas_kernels.common.integers import Ints, div, rem
from pallas_kernels.common.layouts import ACCUMULATOR, cut_columns, row_numbers
from pallas_kernels.common.target import MMA_ROWS
from pallas_kernels.common.tracing import default_dtypes
from pallas_kernels.matmul import pipeline
from pallas_kernels.matmul.fusion import Fusion
from pallas_kernels.matmul.pipeline import Copy, Stages, StageShapes
from pallas_kernels.matmul.tuning import PersistentTiling

# Tiles are taken in bands of this many tokens, which then stay in L2 while the matrix goes by.
_BAND_TOKENS = 2048


class Place(NamedTuple):
    """Where a thread block's tile lies."""

    token: Ints  # its first
    across: Ints  # its number among the tiles of those tokens
    group: Ints | int = 0  # which of several matrices it takes
    end: Ints | None = None  # the first token that is not its own to store


@dataclasses.dataclass(frozen=True)
class Matmul:
    """A stage has [tokens, depth] of `x`, and [columns, depth] of any gates and of their values."""

    tiling: PersistentTiling
    fusion: Fusion
    outputs: int
    x: Ref  # [tokens, inputs]
    matrix: Ref  # [outputs, halves * inputs]: a gate's row, then its value's
    residual: Ref | None  # like the result
    out: Ref  # [tokens * tiles_across, columns]

    @staticmethod
    def stage_shapes(tiling: PersistentTiling, halves: int) -> StageShapes:
        columns = halves * tiling.columns
        return StageShapes(
            (tiling.rows, tiling.depth), (columns, tiling.depth), halves + 1, columns
        )

    @property
    def tiles_across(self) -> int:
        return self.outputs // self.tiling.columns

    @property
    def tiles_down(self) -> int:
        return pl.cdiv(self.x.shape[0], self.tiling.rows * self.tiling.cluster)

    def num_tiles(self) -> Ints | int:
        return self.tiles_down * self.tiles_across

    @property
    def num_steps(self) -> int:
        return self.x.shape[1] // self.tiling.depth

    def locate(self, tile: Ints) -> Place:
        rows, cluster, across = self.tiling.rows, self.tiling.cluster, self.tiles_across
        band = max(_BAND_TOKENS // (rows * cluster), 1)
        first, within = div(tile, band * across) * band, rem(tile, band * across)
        height = jnp.minimum(self.tiles_down - first, band)
        down = (first + rem(within, height)) * cluster + lax.axis_index("member")
        return Place(down * rows, div(within, height))

    def copier(self, tile: Ints) -> Copy:
        place, tiling = self.locate(tile), self.tiling
        # Whatever lies in the other rows of a stage makes results that are not stored.
        rows = min(tiling.rows, self.x.shape[0])

        def copy(step: Ints, stages: Stages, stage: Ints) -> None:
            full, start = stages.full.at[stage], step * tiling.depth
            self.copy_matrix(place, start, stages.right.at[stage], full)
            # The copy engine fills in zeros for tokens past the end.
            own = self.x.at[pl.ds(place.token, rows), pl.ds(start, tiling.depth)]
            plgpu.copy_gmem_to_smem(own, stages.left.at[stage, pl.ds(0, rows)], full)

        return copy

    def copy_matrix(self, place: Place, start: Ints, into: Ref, full: Ref) -> None:
        columns, inputs = self.tiling.columns, self.x.shape[1]
        rows = pl.ds(place.group * self.outputs + place.across * columns, columns)
        for half in range(self.fusion.halves):
            plgpu.copy_gmem_to_smem(
                self.matrix.at[rows, pl.ds(half * inputs + start, self.tiling.depth)],
                into.at[pl.ds(half * columns, columns)],
                full,
                collective_axes="member" if self.tiling.cluster > 1 else None,
            )

    def factors(self, stages: Stages, stage: Ints, consumer: Ints) -> tuple[Ref, Ref]:
        return stages.left.at[stage, pl.ds(consumer * MMA_ROWS, MMA_ROWS)], stages.right.at[stage].T

    def store(self, tile: Ints, consumer: Ints, total: Array) -> None:
        value = self.fusion.epilogue(cut_columns(total, self.fusion.halves), None, None)
        self.store_part(self.locate(tile), consumer, value)

    def store_part(self, place: Place, consumer: Ints, value: Array, part: int = 0) -> None:
        """A tile has as many parts as rows of `out` fit across it."""
        parts = self.tiling.columns // self.out.shape[1]
        token = row_numbers(MMA_ROWS, ACCUMULATOR) + (place.token + consumer * MMA_ROWS)
        address = (token * self.tiles_across + place.across) * parts + part
        if place.end is not None:
            address = jnp.where(token < place.end, address, -1)
        if self.residual is not None:
            value += ptx.gather(self.residual, address, ACCUMULATOR).astype(jnp.float32)
        ptx.scatter(self.out, address, value.astype(self.out.dtype), ACCUMULATOR)


def room_for(tokens: int) -> int:
    """The copy engine takes whole groups of 8 rows."""
    return tokens + -tokens % 8


def padded(x: Float[Array, "tokens inputs"]) -> Float[Array, "_ inputs"]:
    return jnp.pad(x, ((0, room_for(len(x)) - len(x)), (0, 0)))


@default_dtypes()
def run(
    tiling: PersistentTiling,
    fusion: Fusion,
    dtype: DTypeLike,
    x: Float[Array, "tokens inputs"],
    matrix: Float[Array, "rows inputs"],
    residual: Float[Array, "tokens outputs"] | None,
) -> Float[Array, "tokens outputs"]:
    tokens, outputs, columns = len(x), len(matrix) // fusion.halves, tiling.columns
    out = pipeline.run(
        "persistent_gemm",
        functools.partial(Matmul, tiling, fusion, outputs),
        tiling,
        Matmul.stage_shapes(tiling, fusion.halves),
        jax.ShapeDtypeStruct((tokens * outputs // columns, columns), dtype),
        padded(x),
        matrix.reshape(outputs, -1),
        None if residual is None else residual.reshape(-1, columns),
    )
    return out.reshape(tokens, outputs)
