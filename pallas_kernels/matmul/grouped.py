"""The grouped GEMM kernels, for the experts of a mixture and for their gradient.

Each group of rows has a matrix of its own. Only the groups that have rows are read, and rows after
the last group are left unwritten.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.common import Ref, ptx
from pallas_kernels.common.integers import Ints, div, rem
from pallas_kernels.common.layouts import ACCUMULATOR, row_numbers
from pallas_kernels.common.target import MMA_ROWS
from pallas_kernels.common.tracing import default_dtypes
from pallas_kernels.matmul import pipeline
from pallas_kernels.matmul.fusion import Fusion
from pallas_kernels.matmul.groups import Groups, Tiles
from pallas_kernels.matmul.persistent import Matmul, Place, padded
from pallas_kernels.matmul.pipeline import Copy, Stages, StageShapes
from pallas_kernels.matmul.tuning import PersistentTiling


@dataclasses.dataclass(frozen=True)
class Grouped(Matmul):
    """Neighbouring tiles have the same rows, and then the same matrix, which so stay in L2."""

    tiles: Tiles

    def num_tiles(self) -> Ints:
        return self.tiles.used * self.tiles_across

    def locate(self, tile: Ints) -> Place:
        down, across, tiles = div(tile, self.tiles_across), rem(tile, self.tiles_across), self.tiles
        return Place(tiles.start[down], across, tiles.group[down], tiles.group_end[down])


class _Transposed(Grouped):
    """The matrices are [inputs, outputs], so a stage has [depth, columns] of one."""

    @staticmethod
    def stage_shapes(tiling: PersistentTiling, halves: int) -> StageShapes:
        return Matmul.stage_shapes(tiling, halves)._replace(right=(tiling.depth, tiling.columns))

    def copy_matrix(self, place: Place, start: Ints, into: Ref, full: Ref) -> None:
        rows = pl.ds(place.group * self.x.shape[1] + start, self.tiling.depth)
        columns = pl.ds(place.across * self.tiling.columns, self.tiling.columns)
        plgpu.copy_gmem_to_smem(self.matrix.at[rows, columns], into, full)

    def factors(self, stages: Stages, stage: Ints, consumer: Ints) -> tuple[Ref, Ref]:
        return super().factors(stages, stage, consumer)[0], stages.right.at[stage]


@default_dtypes()
def multiply(
    tiling: PersistentTiling,
    fusion: Fusion,
    transposed: bool,
    x: Float[Array, "rows inputs"],
    matrices: Float[Array, "groups _ _"],
    groups: Groups,
) -> Float[Array, "rows outputs"]:
    """`x[row] @ matrices[group].T`, or without the `.T` if the matrices are `transposed`."""
    kind = _Transposed if transposed else Grouped
    outputs = matrices.shape[1 + transposed] // fusion.halves

    def product(x: Ref, matrices: Ref, tiles: Tiles, out: Ref) -> Grouped:
        return kind(tiling, fusion, outputs, x, matrices, None, out, tiles)

    out = pipeline.run(
        "grouped_gemm",
        product,
        tiling,
        kind.stage_shapes(tiling, fusion.halves),
        jax.ShapeDtypeStruct((len(x) * outputs // tiling.columns, tiling.columns), x.dtype),
        padded(x),
        matrices.reshape(-1, fusion.halves * matrices.shape[2]),
        groups.tiles(tiling.rows, len(x)),
    )
    return out.reshape(len(x), outputs)


@dataclasses.dataclass(frozen=True)
class _Outer:
    """A tile sums over its group's rows, `depth` at a time, of which a group has a whole number."""

    tiling: PersistentTiling
    left: Ref  # [rows, height]
    right: Ref  # [rows, width]
    starts: Ref
    ends: Ref
    out: Ref  # [groups * height * tiles_across, columns]

    @property
    def tiles_down(self) -> int:
        return pl.cdiv(self.left.shape[1], self.tiling.rows)

    @property
    def tiles_across(self) -> int:
        return self.right.shape[1] // self.tiling.columns

    def num_tiles(self) -> int:
        return self.ends.shape[0] * self.tiles_down * self.tiles_across

    def locate(self, tile: Ints) -> tuple[Ints, Ints, Ints]:
        """A tile's group, its first row of that group's result, and its number across."""
        down, across = div(tile, self.tiles_across), rem(tile, self.tiles_across)
        return div(down, self.tiles_down), rem(down, self.tiles_down) * self.tiling.rows, across

    def num_steps(self, tile: Ints) -> Ints:
        group = self.locate(tile)[0]
        return div(self.ends[group] - self.starts[group], self.tiling.depth)

    def copier(self, tile: Ints) -> Copy:
        (group, top, across), tiling = self.locate(tile), self.tiling
        start, columns = self.starts[group], pl.ds(across * tiling.columns, tiling.columns)

        def copy(step: Ints, stages: Stages, stage: Ints) -> None:
            full, rows = stages.full.at[stage], pl.ds(start + step * tiling.depth, tiling.depth)
            plgpu.copy_gmem_to_smem(self.right.at[rows, columns], stages.right.at[stage], full)
            for consumer in range(tiling.consumers):
                own = self.left.at[rows, pl.ds(top + consumer * MMA_ROWS, MMA_ROWS)]
                plgpu.copy_gmem_to_smem(own, stages.left.at[stage, consumer], full)

        return copy

    def factors(self, stages: Stages, stage: Ints, consumer: Ints) -> tuple[Ref, Ref]:
        return stages.left.at[stage, consumer].T, stages.right.at[stage]

    def store(self, tile: Ints, consumer: Ints, total: Array) -> None:
        (group, top, across), height = self.locate(tile), self.left.shape[1]
        row = row_numbers(MMA_ROWS, ACCUMULATOR) + (top + consumer * MMA_ROWS)
        address = jnp.where(row < height, (row + group * height) * self.tiles_across + across, -1)
        ptx.scatter(self.out, address, total.astype(self.out.dtype), ACCUMULATOR)


@default_dtypes()
def outer(
    tiling: PersistentTiling,
    left: Float[Array, "rows height"],
    right: Float[Array, "rows width"],
    groups: Groups,
) -> Float[Array, "groups height width"]:
    """`left[rows].T @ right[rows]` for the rows of each group, summed in a fixed order."""
    consumers, depth, columns = tiling.consumers, tiling.depth, tiling.columns
    count, height, width = len(groups.counts), left.shape[1], right.shape[1]
    out = pipeline.run(
        "grouped_outer",
        functools.partial(_Outer, tiling),
        tiling,
        StageShapes((consumers, depth, MMA_ROWS), (depth, columns), consumers + 1, columns),
        jax.ShapeDtypeStruct((count * height * width // columns, columns), left.dtype),
        left,
        right,
        groups.starts,
        groups.ends,
    )
    return out.reshape(count, height, width)
