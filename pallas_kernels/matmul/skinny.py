"""The skinny GEMM kernel: 2 to 16 tokens times a matrix of few rows, plus a residual.

Such a matrix is read in less time than `gemm` spends on the latency of its many steps. Here a
thread block has eight rows, its warps divide the inputs, and each asks for its whole share at once.
The weights go from memory straight into the registers of an `mma`. The warps then add up their
partial sums in shared memory.

In every array a warp has eight rows, of the matrix or of tokens. Sums have the first eight tokens
in their left half and the others in their right.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.common import Ref, products, ptx
from pallas_kernels.common.integers import div, rem
from pallas_kernels.common.launch import await_inputs, launch
from pallas_kernels.common.layouts import contiguous, cut_columns, row_numbers
from pallas_kernels.common.tracing import default_dtypes
from pallas_kernels.matmul.tuning import SKINNY_TILE

_TILE, _ROWS = SKINNY_TILE, 4 * SKINNY_TILE  # of a warp, and of a warpgroup
_FACTORS, _SUMS = contiguous(32, vector=8), contiguous(_TILE, vector=2)


@default_dtypes()
def run(warpgroups: int, x: Array, matrix: Array, residual: Array | None) -> Array:
    (tokens, inputs), tiles, warps = x.shape, len(matrix) // _TILE, 4 * warpgroups

    def skinny_gemm(x: Ref, matrix: Ref, residual: Ref | None, out: Ref, partials: Ref) -> None:
        tile, me = lax.axis_index("tile"), lax.axis_index("warpgroup")
        row = row_numbers(_ROWS, _FACTORS)
        within, warp = rem(row, _TILE), div(row, _TILE) + 4 * me
        weights = ptx.gather(matrix, (tile * _TILE + within) * warps + warp, _FACTORS, once=True)
        await_inputs()
        first, second = (ptx.gather(x, (within + i) * warps + warp, _FACTORS) for i in (0, _TILE))
        # The first warp finishes the tile. Its residual is read early, to hide the latency.
        is_finishing = row < jnp.where(me == 0, _TILE, 0)
        places = [jnp.where(is_finishing, (row + i) * tiles + tile, -1) for i in (0, _TILE)]
        residuals = [None if residual is None else ptx.gather(residual, x, _SUMS) for x in places]

        sums = products.product_of_rows(first, second, weights, (_FACTORS, _SUMS))
        ptx.store_narrow(partials.at[pl.ds(me * _ROWS, _ROWS)], sums, _SUMS)
        ptx.sync_thread_block()

        @pl.when(me == 0)
        def _() -> None:
            load = functools.partial(plgpu.load, layout=_SUMS, optimized=False)
            each = (load(partials.at[pl.ds(warp * _TILE, _ROWS)]) for warp in range(warps))
            halves = cut_columns(functools.reduce(jnp.add, each), 2)
            for half, place, added in zip(halves, places, residuals, strict=True):
                value = half if added is None else half + added.astype(jnp.float32)
                ptx.scatter(out, place, value.astype(out.dtype), _SUMS)

    out_type = jax.ShapeDtypeStruct((tokens * tiles, _TILE), x.dtype)
    shares = (array.reshape(-1, inputs // warps) for array in (x, matrix))
    out = launch(
        skinny_gemm,
        (*shares, None if residual is None else residual.reshape(out_type.shape)),
        out_type,
        # The other warps read past the last sums, and drop what they find.
        plgpu.SMEM((warps * _TILE + _ROWS, 2 * _TILE), jnp.float32),
        grid={"tile": tiles},
        warpgroups=warpgroups,
        reads_weights_first=True,
    )
    return out.reshape(tokens, -1)
