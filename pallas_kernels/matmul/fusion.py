"""The prologue and epilogue that are fused into a matmul with weights."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


@dataclasses.dataclass(frozen=True)
class Fusion:
    """An RMS norm of the inputs, a gate on the outputs and a residual, each if it is given.

    The prologue multiplies the inputs by the norm's gain and sums their squares. The epilogue
    applies the norm's scale, which is known only by then, followed by the gate and the residual.
    """

    eps: float = 0.0
    offset: float = 0.0  # added to the gain
    activation: Callable[[Array], Array] | None = None

    @property
    def halves(self) -> int:
        """The rows of the matrix for each output: a gate's, and then its value's."""
        return 1 if self.activation is None else 2

    def gain(self, stored: Array) -> Array:
        wide = stored.astype(jnp.float32)
        return wide + self.offset if self.offset else wide

    def scale(self, squares: Array, inputs: int) -> Array:
        return lax.rsqrt(squares * (1 / inputs) + self.eps)

    def epilogue(self, halves: list[Array], scale: Array | None, residual: Array | None) -> Array:
        halves = halves if scale is None else [half * scale for half in halves]
        value = halves[0] if self.activation is None else self.activation(halves[0]) * halves[1]
        return value if residual is None else value + residual.astype(jnp.float32)
