"""The kernel that copies a chain's result. It releases nothing, so XLA may read that copy."""

import jax
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.common import Ref, ptx
from pallas_kernels.common.launch import launch
from pallas_kernels.common.layouts import contiguous, row_numbers
from pallas_kernels.common.tracing import default_dtypes

_ROWS, _WIDTH = 16, 64  # of a thread block; every matmul kernel takes multiples of that width


@default_dtypes()
def run(x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
    pieces, layout = x.reshape(-1, _WIDTH), contiguous(_WIDTH)

    def end_of_chain(source: Ref, out: Ref) -> None:
        rows = row_numbers(_ROWS, layout) + lax.axis_index("thread_block") * _ROWS
        ptx.scatter(out, rows, ptx.gather(source, rows, layout), layout)

    out_type = jax.ShapeDtypeStruct(pieces.shape, x.dtype)
    grid = {"thread_block": pl.cdiv(len(pieces), _ROWS)}
    return launch(end_of_chain, (pieces,), out_type, grid=grid).reshape(x.shape)
