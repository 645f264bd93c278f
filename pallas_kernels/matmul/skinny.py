"""The skinny GEMM kernel: 2 to 16 tokens times a small matrix, with a fused prologue and epilogue.

A small matrix is read in a few microseconds, which `gemm` would spend on the latency of its steps.
Here the warps of a thread block divide the inputs, and each asks for its whole share at once. The
weights go from memory straight into the registers of an `mma`. The warps then add up their partial
sums in shared memory.

In every array a warp has eight rows: of the matrix, or of tokens. Sums have the first eight tokens
in their left half and the others in their right.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.common import Ref, ptx
from pallas_kernels.common.integers import Ints, div, rem
from pallas_kernels.common.launch import launch
from pallas_kernels.common.layouts import (
    broadcast_rows,
    contiguous,
    cut_columns,
    filled,
    row_numbers,
)
from pallas_kernels.common.tracing import default_dtypes
from pallas_kernels.matmul.fusion import Fusion
from pallas_kernels.matmul.tuning import SKINNY_TILE, SkinnyTiling

_TILE, _ROWS = SKINNY_TILE, 4 * SKINNY_TILE  # of a warp, and of a warpgroup
_FACTORS, _SUMS = contiguous(32, vector=8), contiguous(_TILE, vector=2)


@default_dtypes()
def run(
    tiling: SkinnyTiling,
    fusion: Fusion,
    x: Array,
    matrix: Array,
    gain: Array | None,
    residual: Array | None,
) -> Array:
    (tokens, inputs), halves, (tiles, warpgroups, span) = x.shape, fusion.halves, tiling
    tiles_across, pieces, warps = len(matrix) // (halves * _TILE), inputs // span, 4 * warpgroups

    def multiply(x: Ref, matrix: Ref, gain: Ref | None) -> tuple[list[Array], list[Array]]:
        """This warp's sums for each half of each tile, and of the tokens' squares."""
        row = row_numbers(_ROWS, _FACTORS)
        within, warp = rem(row, _TILE), div(row, _TILE) + 4 * lax.axis_index("warpgroup")
        first = (within + lax.axis_index("thread_block") * (tiles * _TILE)) * halves
        rows = [first + (i * _TILE * halves + half) for i in range(tiles) for half in range(halves)]

        def take_step(step: Ints, carry: Any) -> tuple[list[Array], list[Array]]:
            (sums, squares), piece = carry, warp + step * warps
            weights = [
                ptx.gather(matrix, row * pieces + piece, _FACTORS, once=True) for row in rows
            ]
            values = [ptx.gather(x, (within + i) * pieces + piece, _FACTORS) for i in (0, _TILE)]
            if gain is not None:
                gains = fusion.gain(ptx.gather(gain, piece, _FACTORS))
                wide = [each.astype(jnp.float32) for each in values]
                squares = [a + (b * b).sum(axis=1) for a, b in zip(squares, wide, strict=True)]
                values = [(each * gains).astype(x.dtype) for each in wide]
            add = functools.partial(ptx.product_of_rows, *values, layouts=(_FACTORS, _SUMS))
            return list(map(add, weights, sums)), squares

        zeros = filled((_ROWS, 2 * _TILE), 0.0, _SUMS), filled((_ROWS,), 0.0, _FACTORS.reduce(1))
        return lax.fori_loop(
            0, pieces // warps, take_step, ([zeros[0]] * len(rows), [zeros[1]] * 2)
        )

    def total(partials: Ref, number: Ints | int) -> Array:
        """Of all the warps' sums with that number. Only the first warp's rows are right."""
        starts = ((number * warps + warp) * _TILE for warp in range(warps))
        each = (partials.at[pl.ds(start, _ROWS)] for start in starts)
        load = functools.partial(plgpu.load, layout=_SUMS, optimized=False)
        return functools.reduce(jnp.add, map(load, each))

    def skinny_gemm(operands: Any, residual: Ref | None, out: Ref, partials: Ref) -> None:
        me, row = lax.axis_index("warpgroup"), row_numbers(_ROWS, _SUMS)
        own_tiles = [me + first for first in range(0, tiles, warpgroups)]

        def places(tile: Ints) -> list[Ints]:
            across = lax.axis_index("thread_block") * tiles + tile
            is_stored = row < jnp.where(tile < tiles, _TILE, 0)
            return [jnp.where(is_stored, (row + i) * tiles_across + across, -1) for i in (0, _TILE)]

        # Early, to hide their latency.
        residuals = [
            [None if residual is None else ptx.gather(residual, x, _SUMS) for x in places(tile)]
            for tile in own_tiles
        ]
        sums, squares = multiply(*operands)
        for number, part in enumerate(sums):
            own = pl.ds((number * warpgroups + me) * _ROWS, _ROWS)
            ptx.store_narrow(partials.at[own], part, _SUMS)
        for side, part in enumerate(squares if gain is not None else ()):
            own = pl.ds((len(sums) * warpgroups + me) * _ROWS, _ROWS)
            wide = broadcast_rows(part, _TILE, _SUMS)
            ptx.store_narrow(partials.at[own, pl.ds(side * _TILE, _TILE)], wide, _SUMS)
        ptx.sync_thread_block()

        def finish(tile: Ints, residuals: list[Array | None]) -> None:
            parts = [cut_columns(total(partials, tile * halves + i), 2) for i in range(halves)]
            scales: Any = [None] * 2
            if gain is not None:
                scales = cut_columns(fusion.scale(total(partials, len(sums)), inputs), 2)
            for side, place in enumerate(places(tile)):
                value = fusion.epilogue([x[side] for x in parts], scales[side], residuals[side])
                ptx.scatter(out, place, value.astype(out.dtype), _SUMS)

        for tile, each in zip(own_tiles, residuals, strict=True):
            pl.when(tile < tiles)(functools.partial(finish, tile, each))

    out_type = jax.ShapeDtypeStruct((tokens * tiles_across, _TILE), x.dtype)
    out = launch(
        skinny_gemm,
        (
            jax.tree.map(lambda array: array.reshape(-1, span), (x, matrix, gain)),
            None if residual is None else residual.reshape(out_type.shape),
        ),
        out_type,
        plgpu.SMEM(((tiles * halves + 1) * warps * _TILE + _ROWS, 2 * _TILE), jnp.float32),
        grid={"thread_block": tiles_across // tiles},
        warpgroups=warpgroups,
    )
    return out.reshape(tokens, -1)
