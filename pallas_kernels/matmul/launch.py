"""The entry points, which choose a kernel and its tiling for this GPU."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from pallas_kernels.common import target
from pallas_kernels.common.tracing import on_own_device
from pallas_kernels.matmul import tuning
from pallas_kernels.matmul.fusion import Fusion
from pallas_kernels.matmul.groups import Groups
from pallas_kernels.matmul.scaled import Scaled, values_of

# In weights. A smaller matmul is too quick to repay the compiling of a kernel.
_SMALLEST_MATRIX = 1 << 21


def choose_matmul(
    fusion: Fusion,
    x: Float[Array, "tokens inputs"],
    matrix: Float[Array, "rows inputs"] | Scaled,
    gain: Float[Array, " inputs"] | None,
    residual: Float[Array, "tokens outputs"] | None,
) -> Callable[..., Array] | None:
    """The kernel for four operands like these, or None if the matmul is better left to XLA.

    Its fifth is the matrix that will be read next, or None.
    """
    gpu = target.current_target()
    # A model's attention warns of an unsuitable JAX, once for all the kernels.
    if gpu is None or target.why_not_hopper():
        return None
    scaled, matrix = matrix if isinstance(matrix, Scaled) else None, values_of(matrix)
    (tokens, inputs), outputs = x.shape, len(matrix) // fusion.halves
    if tokens == 0 or matrix.size < _SMALLEST_MATRIX:
        return None
    # XLA reports shapes that disagree. float16 could overflow before the norm's scale is applied.
    shapes = x.shape, (fusion.halves * outputs, inputs), (inputs,), (tokens, outputs)
    for operand, shape in zip((x, matrix, gain, residual), shapes, strict=True):
        dtype = matrix.dtype if scaled and operand is matrix else jnp.bfloat16
        if operand is not None and (operand.shape, operand.dtype) != (shape, dtype):
            return None

    from pallas_kernels.matmul import gemm, gemv, persistent, skinny

    if tokens == 1 and gemv.takes(scaled or matrix, fusion.halves):
        return functools.partial(on_own_device, functools.partial(gemv.run, fusion))
    if scaled:
        multiply = choose_fp8_gemm(fusion, tokens, scaled)
        return multiply and (lambda *operands: multiply(*operands[:4]))
    if tokens > target.MMA_ROWS:
        # Only with a gate is there anything to gain on cuBLAS. The norm must be applied already.
        if fusion.activation is None or gain is not None or residual is not None:
            return None
        if (cut := tuning.choose_persistent(tokens, inputs, outputs, 2, gpu)) is None:
            return None
        return lambda x, matrix, *_: on_own_device(
            functools.partial(persistent.run, cut, fusion, x.dtype), x, matrix, None
        )
    is_plain = fusion.activation is None and gain is None
    if (
        tokens > 1
        and is_plain
        and (warpgroups := tuning.choose_skinny(tokens, inputs, outputs, gpu))
    ):
        run = functools.partial(skinny.run, warpgroups)
        return lambda x, matrix, _, residual, __: on_own_device(run, x, matrix, residual)
    if tokens > 1 and (tiling := tuning.choose_gemm(tokens, inputs, outputs, fusion.halves, gpu)):
        return lambda *x: on_own_device(functools.partial(gemm.run, tiling, fusion), *x[:4])
    return None


def choose_fp8_gemm(fusion: Fusion, tokens: int, matrix: Scaled) -> Callable[..., Array] | None:
    """The kernel that takes bfloat16 tokens, the matrix, and a gain and a residual or None.

    For a stack of matrices it also takes groups, padded as `grouped_alignment` asks.
    """
    (*groups, rows, _), gpu = matrix.values.shape, target.current_target()
    if gpu is None or target.why_not_hopper() or not matrix.suits_kernels(fusion.halves):
        return None
    count, halves = groups[0] if groups else None, fusion.halves
    tiling = tuning.choose_fp8(tokens, count, rows // halves, halves, gpu)

    from pallas_kernels.matmul import fp8_gemm

    return functools.partial(on_own_device, functools.partial(fp8_gemm.run, tiling, fusion))


def choose_gemvs(
    fusion: Fusion, x: Array, matrices: Float[Array, "groups rows inputs"] | Scaled
) -> Callable[..., Array] | None:
    """The kernel that takes `x`, the matrices and each token's choices of them, or None."""
    if target.why_not_hopper() or x.dtype != jnp.bfloat16:
        return None

    from pallas_kernels.matmul import gemv

    def run(x: Array, matrices: Array | Scaled, choices: Array) -> Array:
        return gemv.run(fusion, x, matrices, None, None, None, choices)

    return functools.partial(on_own_device, run) if gemv.takes(matrices, fusion.halves) else None


def grouped_alignment(rows: int, matrices: Float[Array, "groups outputs inputs"]) -> int | None:
    """What groups must be padded to for the grouped kernels, or None if those cannot serve."""
    fits = all(n >= target.MMA_ROWS and n % tuning.SHALLOWEST_STEP == 0 for n in matrices.shape[1:])
    if target.why_not_hopper() or matrices.dtype not in (jnp.bfloat16, jnp.float16) or not fits:
        return None
    return tuning.group_alignment(rows, len(matrices))


def dispatch(
    room: int, x: Float[Array, "tokens hidden"], rows: Int32[Array, "tokens top_k"], groups: Groups
) -> Float[Array, "room hidden"]:
    """Each token in its rows, and zeros as padding. The caller has asked `grouped_alignment`."""
    from pallas_kernels.matmul.dispatch import run

    return on_own_device(functools.partial(run, room), x, rows, groups)


def grouped_matmul(
    fusion: Fusion,
    transposed: bool,
    x: Float[Array, "rows inputs"],
    matrices: Float[Array, "groups _ _"],
    groups: Groups,
) -> Float[Array, "rows outputs"]:
    """Likewise, each group's rows times its matrix."""
    from pallas_kernels.matmul import grouped

    gpu, outputs = target.current_target(), matrices.shape[1 + transposed] // fusion.halves
    assert gpu is not None
    tiling = tuning.choose_grouped(len(x), len(matrices), x.shape[1], outputs, fusion.halves, gpu)
    run = functools.partial(grouped.multiply, tiling, fusion, transposed)
    return on_own_device(run, x, matrices, groups)


def grouped_outer(
    left: Float[Array, "rows height"], right: Float[Array, "rows width"], groups: Groups
) -> Float[Array, "groups height width"]:
    """Likewise, the gradient of the matrices."""
    from pallas_kernels.matmul import grouped

    gpu, sizes = target.current_target(), (left.shape[1], right.shape[1])
    assert gpu is not None
    tiling = tuning.choose_outer(len(groups.counts), groups.alignment, *sizes, gpu)
    return on_own_device(functools.partial(grouped.outer, tiling), left, right, groups)


def invariant_matmul(
    fusion: Fusion,
    dtype: DTypeLike,
    x: Float[Array, "tokens inputs"],
    matrix: Float[Array, "rows inputs"],
    gain: None,  # it has no prologue
    residual: Float[Array, "tokens outputs"] | None,
) -> Float[Array, "tokens outputs"]:
    """Gives a token the same bits among any others. The caller has asked `why_not_hopper`."""
    from pallas_kernels.matmul import persistent

    # Sizes that no tile divides are padded, at the cost of copying the matrix.
    outputs, gpu = len(matrix) // fusion.halves, target.current_target()
    wider, deeper = -outputs % tuning.NARROWEST_TILE, -x.shape[1] % tuning.PERSISTENT_DEPTH
    x = jnp.pad(x, ((0, 0), (0, deeper)))
    matrix = jnp.pad(matrix, ((0, fusion.halves * wider), (0, deeper)))
    residual = None if residual is None else jnp.pad(residual, ((0, 0), (0, wider)))
    assert gpu is not None
    tiling = tuning.choose_persistent(len(x), x.shape[1], outputs + wider, fusion.halves, gpu)
    assert tiling is not None
    run = functools.partial(persistent.run, tiling, fusion, dtype)
    return on_own_device(run, x, matrix, residual)[:, :outputs]


def invariant_rms_norm(
    fusion: Fusion, x: Float[Array, "tokens features"], gain: Float[Array, " features"]
) -> Float[Array, "tokens features"]:
    """Likewise, the prologue alone."""
    from pallas_kernels.matmul import norm

    return on_own_device(functools.partial(norm.run, fusion), x, gain)
