"""Sums over the vocabulary and over experts, as the sampler and the scorer both take them.

XLA chooses the order of a sum by the shape of the whole batch. With `order_free` the terms are
added as integers, so that every order gives the same bits.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

GROUP_SIZE = 128

Groups = Float[Array, "rows groups group_size"]


def grouped(
    values: Float[Array, "rows n"], size: int = GROUP_SIZE, fill: float = -jnp.inf
) -> Groups:
    padded = jnp.pad(values, ((0, 0), (0, -values.shape[1] % size)), constant_values=fill)
    return padded.reshape(len(values), -1, size)


def by_group(reduce: Callable[..., Array], groups: Groups) -> Float[Array, "rows groups"]:
    """XLA would merge this with a reduction after it, and could then share no pass between two."""
    return jax.lax.optimization_barrier(reduce(groups, axis=2))


def group_sums(weights: Groups, order_free: bool) -> Float32[Array, "rows groups"]:
    """Of weights from 0 to 1."""
    return _in_fixed_point(weights, 1) if order_free else by_group(jnp.sum, weights)


def row_sums(weights: Groups, order_free: bool) -> Float32[Array, " rows"]:
    """Of weights from 0 to 1."""
    sums = group_sums(weights, order_free)
    return _in_fixed_point(sums, GROUP_SIZE) if order_free else sums.sum(axis=1)


def several_row_sums(weights: list[Groups], order_free: bool) -> Float32[Array, "sums rows"]:
    """`row_sums` of each, in one pass."""
    if order_free:
        return jnp.stack([row_sums(each, order_free) for each in weights])
    zeros, add = [jnp.float32(0)] * len(weights), functools.partial(jax.tree.map, jnp.add)
    sums = jax.lax.optimization_barrier(jax.lax.reduce(weights, zeros, add, [2]))
    return jnp.stack(jax.lax.reduce(sums, zeros, add, [1]))


def sum_of_few(
    terms: Float32[Array, "rows few ..."], order_free: bool
) -> Float32[Array, "rows ..."]:
    """With `order_free` these are added one after another, which XLA leaves as it is."""
    return (
        functools.reduce(jnp.add, jnp.unstack(terms, axis=1)) if order_free else terms.sum(axis=1)
    )


def logsumexp(logits: Float32[Array, "rows vocab"], order_free: bool) -> Float32[Array, " rows"]:
    """Not finite for a row with NaN or +inf, or with nothing but -inf."""
    groups = grouped(logits)
    best = by_group(jnp.max, groups).max(axis=1)
    return best + jnp.log(row_sums(jnp.exp(groups - best[:, None, None]), order_free))


def _in_fixed_point(terms: Float32[Array, "... n"], bound: int) -> Float32[Array, "..."]:
    """The sum of terms from 0 to `bound`, which is a power of two. NaN counts as 0.

    Each term is cut into two integers, as wide as their sums allow: 46 bits in all for 128 terms.
    Every product here is exact, so it does not matter which of them XLA fuses with an addition.
    """
    unit = 2.0 ** (30 - (terms.shape[-1] - 1).bit_length())
    scaled = terms * (unit / bound)
    high = jnp.floor(scaled)
    words = high, jnp.round((scaled - high) * unit)
    high, low = jax.lax.optimization_barrier(
        [word.astype(jnp.int32).sum(axis=-1, dtype=jnp.int32) for word in words]
    )
    return (high.astype(jnp.float32) + low.astype(jnp.float32) * (1 / unit)) * (bound / unit)
