"""A matrix of weights, as every operation takes it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallas_kernels import Scaled

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """With `scales`, a weight is its value times the scale of its `block` of inputs.

    Such weights are constants, and count as being of the dtype `widened_to`.
    """

    values: Float[Array, "*experts outputs inputs"]
    scales: Float[Array, "*experts outputs blocks"] | None = None
    widened_to: np.dtype | None = dataclasses.field(default=None, metadata=_STATIC)
    block: int = dataclasses.field(default=0, metadata=_STATIC)
    runs: tuple[int, int] = dataclasses.field(default=(1, 1), metadata=_STATIC)  # as in `Scaled`

    @property
    def for_kernels(self) -> Array | Scaled:
        return self.values if self.scales is None else Scaled(self.values, self.scales, self.runs)

    @property
    def dtype(self) -> np.dtype:
        """That of the activations which it multiplies."""
        return self.values.dtype if self.widened_to is None else self.widened_to

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def dense(self, dtype: np.dtype | None = None) -> Float[Array, "*experts outputs inputs"]:
        """`dtype` is another to widen it to."""
        if self.scales is None:
            return self.values
        wide = jax.lax.stop_gradient(self.values.astype(jnp.float32) * self.scale_of_each())
        return wide.astype(dtype or self.dtype)

    def scale_of_each(self) -> Float[Array, "*experts outputs inputs"]:
        assert self.scales is not None
        blocks = jnp.broadcast_to(self.scales[..., None], (*self.scales.shape, self.block))
        each = blocks.reshape(*self.shape[:-1], -1)
        return each if each.shape == self.shape else each[..., : self.shape[-1]]

    def of_experts(self, ids: Int[Array, "..."]) -> Float[Array, "... outputs inputs"]:
        """Some of a stack, which alone are widened."""
        return jax.tree.map(lambda array: take_rows(array, ids), self).dense()


@jax.custom_jvp
def take_rows(array: Float[Array, "rows ..."], ids: Int[Array, "..."]) -> Float[Array, "..."]:
    """`array[ids]`. Padding may hold any id, and gets some row."""
    return jnp.take(array, ids, axis=0, mode="clip")


@take_rows.defjvp
def _take_rows_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # A row's gradient is summed in float32. In bfloat16, a common token's would stop growing.
    array, ids = primals
    tangent = jnp.take(tangents[0].astype(jnp.float32), ids, axis=0, mode="clip")
    return take_rows(array, ids), tangent.astype(array.dtype)
