"""The fp8 GEMM kernels: the persistent one and the grouped one, for matrices with scales.

The tokens are rounded to fp8 too, with a scale each. A step is one block of inputs. Its product has
an accumulator of its own, and is then scaled and added in float32, which also keeps the bits that
the tensor cores would drop from a long sum in fp8. While one consumer adds, the other multiplies.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.common import Ref, ptx
from pallas_kernels.common.integers import Ints
from pallas_kernels.common.layouts import (
    ACCUMULATOR,
    PER_ROW,
    broadcast_rows,
    cut_columns,
    filled,
    row_numbers,
)
from pallas_kernels.common.target import MMA_ROWS
from pallas_kernels.common.tracing import default_dtypes
from pallas_kernels.matmul import pipeline, quantize
from pallas_kernels.matmul.fusion import Fusion
from pallas_kernels.matmul.grouped import Grouped
from pallas_kernels.matmul.groups import Groups, Tiles
from pallas_kernels.matmul.persistent import Matmul, room_for
from pallas_kernels.matmul.pipeline import Stages, Steps
from pallas_kernels.matmul.scaled import Scaled
from pallas_kernels.matmul.tuning import PersistentTiling

_WIDEST_PRODUCT = 128  # whose accumulator fits in registers beside a whole tile's sums


@dataclasses.dataclass(frozen=True)
class _WithScales:
    """A tile is cut into parts as wide as a row of the result's view, with one scale in a step."""

    product: Matmul
    of_tokens: Ref  # [tokens]
    of_matrix: Ref  # [groups * rows, blocks]

    def __getattr__(self, name: str) -> object:
        return getattr(self.product, name)

    def consume(self, tile: Ints, me: Ints, stages: Stages, steps: Steps) -> None:
        product, place = self.product, self.product.locate(tile)
        halves, columns, width = product.fusion.halves, product.tiling.columns, product.out.shape[1]
        first, starts = (
            place.group * product.outputs + place.across * columns,
            range(0, columns, width),
        )
        rows = [(first + start) * halves + half for half in range(halves) for start in starts]
        at_once = min(halves * columns, _WIDEST_PRODUCT)

        def add(step: Ints, carry: tuple[list[Array], list[Array]]) -> tuple[list[Array], ...]:
            (sums, scales), following = carry, jnp.minimum(step + 1, steps.length - 1)
            next_scales = [self.of_matrix[row, following] for row in rows]  # to hide the latency
            stage, new = steps.wait(step), list[Array]()
            left = stages.left.at[stage, pl.ds(me * MMA_ROWS, MMA_ROWS)]
            for start in range(0, halves * columns, at_once):
                partial = _product(left, stages.right.at[stage, pl.ds(start, at_once)])
                if start + at_once == halves * columns:
                    steps.release(step)
                for part in cut_columns(partial, at_once // width):
                    new.append(sums[len(new)] + part * scales[len(new)])
                new = ptx.pin(new)
                if start + at_once < halves * columns:
                    ptx.end_block(place.across)
            return new, next_scales

        token = row_numbers(MMA_ROWS, ACCUMULATOR) + (place.token + me * MMA_ROWS)
        own = ptx.gather(self.of_tokens, token, PER_ROW)
        zeros = [filled((MMA_ROWS, width), 0.0, ACCUMULATOR)] * len(rows)
        sums, _ = lax.fori_loop(0, steps.length, add, (zeros, [self.of_matrix[x, 0] for x in rows]))
        for part in range(len(starts)):
            value = product.fusion.epilogue(
                sums[part :: len(starts)], broadcast_rows(own, width), None
            )
            product.store_part(place, me, value, part)


def _product(left: Ref, right: Ref) -> Array:
    def multiply(total: Ref) -> Array:
        plgpu.wgmma(total, left, right.T)
        return total[...]

    return pl.run_scoped(multiply, plgpu.ACC((MMA_ROWS, right.shape[0]), jnp.float32))


@default_dtypes()
def run(
    tiling: PersistentTiling,
    fusion: Fusion,
    x: Float[Array, "tokens inputs"],
    matrix: Scaled,
    gain: Float[Array, " inputs"] | None,
    residual: Float[Array, "tokens outputs"] | None,
    groups: Groups | None = None,
) -> Float[Array, "tokens outputs"]:
    (tokens, inputs), halves = x.shape, fusion.halves
    outputs, width = matrix.values.shape[-2] // halves, min(tiling.columns, matrix.runs[halves - 1])
    narrow, of_tokens = quantize.run(fusion, x, gain, room_for(tokens))

    def product(
        x: Ref,
        values: Ref,
        scales: tuple[Ref, Ref],
        residual: Ref | None,
        tiles: Tiles | None,
        out: Ref,
    ) -> Any:
        fields = tiling, fusion, outputs, x, values, residual, out
        return _WithScales(Matmul(*fields) if tiles is None else Grouped(*fields, tiles), *scales)

    out = pipeline.run(
        "fp8_gemm",
        product,
        tiling,
        Matmul.stage_shapes(tiling, halves),
        jax.ShapeDtypeStruct((tokens * outputs // width, width), x.dtype),
        narrow,
        matrix.values.reshape(-1, halves * inputs),
        (of_tokens, matrix.scales.reshape(-1, matrix.scales.shape[-1])),
        None if residual is None else residual.reshape(-1, width),
        groups and groups.tiles(tiling.rows, tokens),
        consume=_WithScales.consume,
    )
    return out.reshape(tokens, outputs)
