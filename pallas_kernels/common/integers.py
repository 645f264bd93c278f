"""Integer arithmetic that works both inside a kernel and outside."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

Ints = Int32[Array, "..."]


def div(x: Ints, y: Ints | int) -> Ints:
    """Division of non-negative integers, without the sign corrections of `//`."""
    return lax.div(x, jnp.int32(y))


def rem(x: Ints, y: Ints | int) -> Ints:
    return lax.rem(x, jnp.int32(y))


def cdiv(x: Ints, y: Ints | int) -> Ints:
    return div(x + (y - 1), y)
