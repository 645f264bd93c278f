"""The fp8 GEMM kernels: the persistent one and the grouped one, for matrices with scales.

The tokens are rounded to fp8 too, with a scale each. A step is one block of inputs. Its product has
an accumulator of its own, and is then scaled and added in float32, which also keeps the bits that
the tensor cores would drop from a long sum in fp8. While one consumer adds, the other multiplies.
"""

import dataclasses
import math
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
        # A step of a narrow tile is shorter than its latency, so a turn then takes several.
        count = math.gcd(product.num_steps, _WIDEST_PRODUCT // at_once)
        turns = product.num_steps // count

        def scales_of(turn: Ints | int) -> list[list[Array]]:
            return [[self.of_matrix[row, turn * count + i] for row in rows] for i in range(count)]

        def add(turn: Ints, carry: tuple[list[Array], Any]) -> tuple[list[Array], Any]:
            (sums, scales), own = carry, [turn * count + i for i in range(count)]
            next_scales = scales_of(jnp.minimum(turn + 1, turns - 1))  # to hide the latency
            ready, sums = list(map(steps.wait, own)), list(sums)
            for start in range(0, halves * columns, at_once):
                partials = _products(
                    [stages.left.at[stage, pl.ds(me * MMA_ROWS, MMA_ROWS)] for stage in ready],
                    [stages.right.at[stage, pl.ds(start, at_once)] for stage in ready],
                )
                is_last = start + at_once == halves * columns
                for step in own if is_last else ():
                    steps.release(step)
                for partial, of_step in zip(partials, scales, strict=True):
                    for i, part in enumerate(
                        cut_columns(partial, at_once // width), start // width
                    ):
                        sums[i] = ptx.pin(sums[i] + part * of_step[i])
                if not is_last:
                    ptx.end_block(place.across)
            return sums, next_scales

        token = row_numbers(MMA_ROWS, ACCUMULATOR) + (place.token + me * MMA_ROWS)
        own = ptx.gather(self.of_tokens, token, PER_ROW)
        zeros = [filled((MMA_ROWS, width), 0.0, ACCUMULATOR)] * len(rows)
        sums, _ = lax.fori_loop(0, turns, add, (zeros, scales_of(0)))
        for part in range(len(starts)):
            value = product.fusion.epilogue(
                sums[part :: len(starts)], broadcast_rows(own, width), None
            )
            product.store_part(place, me, value, part)


def _products(lefts: list[Ref], rights: list[Ref]) -> list[Array]:
    shape = MMA_ROWS, rights[0].shape[0]

    def multiply(*totals: Ref) -> list[Array]:
        for total in totals:
            total[...] = ptx.new_zeros(shape, ACCUMULATOR)
        for total, left, right in zip(totals, lefts, rights, strict=True):
            plgpu.wgmma(total, left, right.T)
        return [total[...] for total in totals]

    return pl.run_scoped(multiply, *[plgpu.ACC(shape, jnp.float32)] * len(lefts))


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
