"""The entry point, which chooses a kernel and its tiling for this GPU."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.common import target
from pallas_kernels.common.shard_map import on_own_device
from pallas_kernels.matmul import tuning
from pallas_kernels.matmul.fusion import Fusion

# In weights. A smaller matmul is too quick to repay the compiling of a kernel.
_SMALLEST_MATRIX = 1 << 21


def choose_matmul(
    fusion: Fusion,
    x: Float[Array, "tokens inputs"],
    matrix: Float[Array, "rows inputs"],
    gain: Float[Array, " inputs"] | None,
    residual: Float[Array, "tokens outputs"] | None,
) -> Callable[..., Array] | None:
    """The kernel for four operands like these, or None if the matmul is better left to XLA."""
    gpu = target.current_target()
    # A model's attention warns of an unsuitable JAX, once for all the kernels.
    if gpu is None or not gpu.has_wgmma or target.why_not_this_jax():
        return None
    (tokens, inputs), outputs = x.shape, len(matrix) // fusion.halves
    if tokens == 0 or matrix.size < _SMALLEST_MATRIX:
        return None
    # XLA reports shapes that disagree. float16 could overflow before the norm's scale is applied.
    shapes = x.shape, (fusion.halves * outputs, inputs), (inputs,), (tokens, outputs)
    for operand, shape in zip((x, matrix, gain, residual), shapes, strict=True):
        if operand is not None and (operand.shape, operand.dtype) != (shape, jnp.bfloat16):
            return None

    from pallas_kernels.matmul import gated, gemm, gemv

    if tokens > target.MMA_ROWS:
        # Only with a gate is there anything to gain on cuBLAS. The norm must be applied already.
        if fusion.activation is None or gain is not None or residual is not None:
            return None
        if (cut := tuning.choose_gated(tokens, inputs, outputs, gpu)) is None:
            return None
        return lambda x, matrix, *_: on_own_device(
            functools.partial(gated.run, cut, fusion), x, matrix
        )
    if tokens == 1 and gemv.takes(matrix):
        return functools.partial(on_own_device, functools.partial(gemv.run, fusion))
    if tokens > 1 and (tiling := tuning.choose_gemm(tokens, inputs, outputs, fusion.halves, gpu)):
        return functools.partial(on_own_device, functools.partial(gemm.run, tiling, fusion))
    return None
