"""Matmuls with weights, and the prologue and epilogue that a GPU kernel fuses into them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

import pallas_kernels
from pkvjax.attention.invariance import check_dtype
from pkvjax.ops.backend import XLA, Backend
from pkvjax.ops.matrix import Matrix
from pkvjax.ops.norm import Norm, rms_norm

Activation = Callable[[Array], Array]

_gelu_tanh = functools.partial(jax.nn.gelu, approximate=True)
# These run inside a kernel too, where the exact gelu and the relu of `jax.nn` cannot.
ACTIVATIONS: dict[str, Activation] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_new": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
    "relu": lambda x: jax.lax.select(x <= 0, jax.lax.full_like(x, 0), x),
}
# Up to this many, a CPU is faster with the matrix on the left, and for a few up to twice as fast.
_FEW_TOKENS = 64


class Operands(NamedTuple):
    x: Float[Array, "*tokens inputs"]
    matrix: Matrix
    gain: Float[Array, " inputs"] | None = None
    residual: Float[Array, "*tokens outputs"] | None = None
    following: Matrix | None = None  # will be read next, and has no effect on the result


@functools.partial(jax.jit, static_argnames=("norm", "activation", "dtype"))
def matmul(
    operands: Operands,
    backend: Backend = XLA,
    *,
    norm: Norm | None = None,
    activation: Activation | None = None,
    dtype: DTypeLike | None = None,
) -> Float[Array, "*tokens outputs"]:
    """`epilogue(rms_norm(x) @ matrix.T)`, in one kernel where there is one for the shapes."""
    x, matrix, gain, residual = operands[:4]
    eps, offset = norm or (0.0, 0.0)
    fusion = pallas_kernels.Fusion(eps, offset, activation)

    def normed(x: Array, gain: Array | None) -> Array:
        return x if norm is None or gain is None else rms_norm(x, gain, norm, backend)

    def plain(
        x: Array, matrix: Matrix, gain: Array | None, residual: Array | None, *_: Any
    ) -> Array:
        return epilogue(dot(normed(x, gain), matrix.dense(), dtype), activation, residual)

    def for_one_token(gain: Array) -> Array:
        """XLA takes one kernel for two sums of one shape, and three for a norm and a product."""
        wide, weights = x.astype(jnp.float32), matrix.dense().astype(jnp.float32)
        y = (wide * fusion.gain(gain)[None] * weights).sum(axis=1)
        # Without the weights in it, XLA would take the second sum apart.
        y *= fusion.scale((wide * wide + 0 * weights).sum(axis=1), x.shape[1])
        return epilogue(y.astype(matrix.dtype)[None], activation, residual)

    if backend.batch_invariant and x.size:
        check_dtype("the model", matrix.dtype)
        rows = jax.lax.collapse(normed(x.astype(matrix.dtype), gain)[None], 0, -1)
        multiply = functools.partial(pallas_kernels.invariant_matmul, fusion, dtype or rows.dtype)
        y = backend.run(plain, on_arrays(multiply), rows, Matrix(matrix.dense()), None, residual)
        return y.reshape(*x.shape[:-1], y.shape[1])
    if dtype is not None or not backend.allows_kernels(operands):
        return plain(x, matrix, gain, residual)
    choose = functools.partial(pallas_kernels.choose_matmul, fusion)
    if not (kernel := choose(x, matrix.for_kernels, gain, residual)):
        if norm is not None and gain is not None and x.shape[:-1] == (1,):
            return for_one_token(gain)
        x, gain = normed(x, gain), None  # the kernels for many tokens have no prologue
        kernel = choose(x, matrix.for_kernels, gain, residual)
    following = operands.following and operands.following.values
    return backend.run(plain, on_arrays(kernel), x, matrix, gain, residual, following)


def on_arrays(kernel: Callable[..., Array] | None) -> Callable[..., Array] | None:
    """`kernel`, for a `Matrix` as its second operand."""
    return kernel and (lambda x, matrix, *rest: kernel(x, matrix.for_kernels, *rest))


def sum_of_matmuls(
    terms: Sequence[Operands], backend: Backend, norm: Norm | None = None
) -> Float32[Array, "*tokens outputs"]:
    """`norm` is for those of the terms that have a gain."""
    products = (matmul(term, backend, norm=norm, dtype=jnp.float32) for term in terms)
    return functools.reduce(functools.partial(backend.elementwise, jnp.add), products)


def dot(
    x: Float[Array, "*tokens inputs"],
    matrix: Float[Array, "outputs inputs"],
    dtype: DTypeLike | None = None,
) -> Float[Array, "*tokens outputs"]:
    """`x @ matrix.T` in XLA, in the form that is fastest on the device."""
    x = x.astype(matrix.dtype)
    if x.shape[:-1] == (1,) and jax.default_backend() == "gpu":
        # For one token XLA's reduction reads the matrix faster than its GEMM does.
        terms = matrix.astype(jnp.float32) * x.astype(jnp.float32)
        return terms.sum(axis=1).astype(dtype or x.dtype)[None]
    multiply = functools.partial(
        jax.lax.dot_general,
        dimension_numbers=(((x.ndim - 1,), (1,)), ((), ())),
        precision=precision_for(matrix.dtype),
        preferred_element_type=dtype,
    )
    if x.ndim == 2 and len(x) <= _FEW_TOKENS and jax.default_backend() == "cpu":
        # Without the barrier XLA would swap the operands back.
        return jax.lax.optimization_barrier(multiply(matrix, x)).T
    return multiply(x, matrix)


def precision_for(dtype: DTypeLike) -> jax.lax.Precision | None:
    """True float32, and not TF32."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def epilogue(
    y: Float[Array, "tokens rows"], activation: Activation | None, residual: Array | None = None
) -> Float[Array, "tokens outputs"]:
    """With an activation, columns come in pairs and the first gates the second."""
    if activation is not None:
        pairs = y.reshape(len(y), y.shape[1] // 2, 2).astype(jnp.float32)
        y = (activation(pairs[..., 0]) * pairs[..., 1]).astype(y.dtype)
    return y if residual is None else residual + y
