"""The kernel that copies each token to the rows of its experts.

A warp copies a whole row. XLA's gather gives a thread block 1 KiB, and cannot launch them as fast
as memory could serve them.
"""

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from pallas_kernels.common import ptx
from pallas_kernels.common.integers import div
from pallas_kernels.common.layouts import contiguous, row_numbers
from pallas_kernels.common.modes import default_dtypes
from pallas_kernels.common.types import Ref

_WARPS = 4  # in a thread block
_LOAD = 32 * 8  # the numbers in one load of a warp
_PIECE = 16 * _LOAD  # what a warp holds at once


@default_dtypes()
def run(
    top_k: int, x: Float[Array, "tokens hidden"], choices: Int32[Array, " rows"]
) -> Float[Array, "rows hidden"]:
    """`x[choices // top_k]`, or zeros out of range."""
    hidden, layout = x.shape[1], contiguous(_LOAD)

    def dispatch(x: Ref, choices: Ref, out: Ref) -> None:
        ptx.await_previous_kernel()
        row = row_numbers(_WARPS, layout) + lax.axis_index("thread_block") * _WARPS
        token = div(ptx.gather(choices, row, layout.reduce(1)), top_k)
        for start in range(0, hidden, _PIECE):
            width = min(hidden - start, _PIECE)
            piece = (slice(None), pl.ds(start, width))
            values = ptx.gather(x.at[piece], token, layout, pl.cdiv(width, _LOAD) * _LOAD)
            ptx.scatter(out.at[piece], row, values, layout)

    return plgpu.kernel(
        dispatch,
        out_type=jax.ShapeDtypeStruct((len(choices), hidden), x.dtype),
        grid=(pl.cdiv(len(choices), _WARPS),),
        grid_names=("thread_block",),
        compiler_params=ptx.COMPILER_PARAMS,
    )(x, choices)
