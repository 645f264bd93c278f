"""The grouped matmul and its gradient: each group of rows times a matrix of its own.

Rows after the last group are in no sum, and their results hold anything. Groups that are
padded as `pallas_kernels.grouped_alignment` asks go to the kernels, and others to a loop in XLA.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import pallas_kernels
from pallas_kernels import Groups
from pkvjax._sharding import varying_alike
from pkvjax.ops.backend import Backend
from pkvjax.ops.matmul import Activation, dot, epilogue
from pkvjax.ops.matrix import Matrix

Routed = Float[Array, "rows _"]  # a row for each choice of an expert by a token
Matrices = Float[Array, "groups outputs inputs"]

# In rows. In a taller tile of XLA's, a row gets no cheaper.
_TALLEST_TILE = 512


def grouped_matmul(
    x: Routed, matrices: Matrix, groups: Groups, backend: Backend, activation: Activation | None
) -> Routed:
    """`x[row] @ matrices[group].T`, gated as in `epilogue`."""
    operands = varying_alike((x, matrices, groups))
    if backend.batch_invariant and activation is not None:
        # Under `grad` the gate comes after the rounding, so it must always.
        gate = functools.partial(epilogue, activation=activation)
        return backend.elementwise(gate, _grouped_matmul(backend, None, *operands))
    return _grouped_matmul(backend, activation, *operands)


def _multiply(
    backend: Backend,
    activation: Activation | None,
    x: Routed,
    matrices: Matrix,
    groups: Groups,
    transposed: bool = False,
) -> Routed:
    fusion = pallas_kernels.Fusion(activation=activation)
    plain = functools.partial(_multiply_in_xla, activation, transposed)

    def kernel(x: Routed, matrices: Matrix, groups: Groups) -> Routed:
        stack: Any = matrices.for_kernels
        # A model that is batch-invariant must not round its tokens here and not elsewhere.
        may_round = not (transposed or backend.batch_invariant) and x.dtype == jnp.bfloat16
        is_scaled = may_round and isinstance(stack, pallas_kernels.Scaled)
        if is_scaled and (in_fp8 := pallas_kernels.choose_fp8_gemm(fusion, len(x), stack)):
            return in_fp8(x, stack, None, None, groups)
        return pallas_kernels.grouped_matmul(fusion, transposed, x, matrices.dense(), groups)

    return backend.run(plain, kernel if groups.is_padded else None, x, matrices, groups)


def _forward(
    backend: Backend, activation: Activation | None, x: Routed, matrices: Matrix, groups: Groups
) -> tuple[Routed, Any]:
    gate = functools.partial(epilogue, activation=activation)
    y, through_gate = jax.vjp(gate, _multiply(backend, None, x, matrices, groups))
    return y, (x, matrices, groups, through_gate)


def _backward(backend: Backend, _: Any, saved: Any, d_y: Routed) -> tuple[Any, ...]:
    x, matrices, groups, through_gate = saved
    [d_y] = through_gate(d_y)
    d_x = _multiply(backend, None, d_y, matrices, groups, transposed=True)
    if matrices.scales is not None:
        return d_x, None, None
    outer = pallas_kernels.grouped_outer if groups.is_padded else None
    return d_x, Matrix(backend.run(_outer_in_xla, outer, d_y, x, groups)), None


_grouped_matmul = jax.custom_vjp(lambda *operands: _multiply(*operands), nondiff_argnums=(0, 1))
_grouped_matmul.defvjp(_forward, _backward)


def _multiply_in_xla(
    activation: Activation | None, transposed: bool, x: Routed, matrices: Matrix, groups: Groups
) -> Routed:
    height = _tile_height(x, groups)
    padded = jnp.pad(x, ((0, height), (0, 0)))

    def step(y: Routed, group: Array, start: Array, _: Array) -> Routed:
        matrix = jax.tree.map(lambda array: array[group], matrices).dense()
        matrix = matrix.T if transposed else matrix
        tile = dot(jax.lax.dynamic_slice_in_dim(padded, start, height), matrix)
        # What reaches past its group is overwritten by the next tile.
        return jax.lax.dynamic_update_slice_in_dim(y, tile, start, 0)

    y = jnp.zeros((len(padded), matrices.shape[1 + transposed]), x.dtype)
    return epilogue(_over_tiles(step, y, x, groups)[: len(x)], activation)


def _outer_in_xla(left: Routed, right: Routed, groups: Groups) -> Matrices:
    """`left[rows].T @ right[rows]` for the rows of each group."""
    height = _tile_height(left, groups)
    padded = [jnp.pad(x, ((0, height), (0, 0))) for x in (left, right)]

    def step(sums: Matrices, group: Array, start: Array, end: Array) -> Matrices:
        is_own = (start + jnp.arange(height, dtype=jnp.int32) < end)[:, None]
        a, b = (
            jnp.where(is_own, jax.lax.dynamic_slice_in_dim(x, start, height), 0) for x in padded
        )
        product = dot(a.T, b.T, jnp.float32)
        return jax.lax.dynamic_update_index_in_dim(sums, sums[group] + product, group, 0)

    sums = jnp.zeros((len(groups.counts), left.shape[1], right.shape[1]), jnp.float32)
    return _over_tiles(step, sums, left, groups).astype(left.dtype)


def _tile_height(x: Routed, groups: Groups) -> int:
    """About a group's, so that there are few tiles and little of them is wasted."""
    return min(1 << ((len(x) - 1) // len(groups.counts)).bit_length(), _TALLEST_TILE)


def _over_tiles(step: Callable[..., Array], carry: Array, x: Routed, groups: Groups) -> Array:
    tiles = groups.tiles(_tile_height(x, groups), len(x))
    return jax.lax.fori_loop(
        jnp.int32(0),
        tiles.used,
        lambda i, carry: step(carry, tiles.group[i], tiles.start[i], tiles.group_end[i]),
        varying_alike(carry, x),
    )
