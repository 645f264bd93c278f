"""Matrices in fp8, as the kernels take them."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

BLOCK = 128  # the inputs that share a scale
_FP8 = jnp.float8_e4m3fn


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scaled:
    """A weight is its value times the scale of its row and block.

    `runs` are how many neighbouring outputs have equal scales: without a gate, and with one, where
    the gates' rows and the values' are each taken apart. Both are powers of two.
    """

    values: Float[Array, "*groups rows inputs"]
    scales: Float32[Array, "*groups rows blocks"]
    runs: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @property
    def has_whole_blocks(self) -> bool:
        return self.values.shape[-1] == BLOCK * self.scales.shape[-1]


def values_of(matrix: Array | Scaled) -> Array:
    return matrix.values if isinstance(matrix, Scaled) else matrix


def quantize_tokens(x: Float[Array, "tokens inputs"]) -> tuple[Array, Float32[Array, " tokens"]]:
    """`x` in fp8 and a scale for each token, since tensor cores take both factors in one width."""
    wide, most = x.astype(jnp.float32), float(jnp.finfo(_FP8).max)
    largest = jnp.abs(wide).max(axis=1)
    scales = jnp.where(largest == 0, 1, largest / most)
    return jnp.clip(wide * (1 / scales)[:, None], -most, most).astype(_FP8), scales
