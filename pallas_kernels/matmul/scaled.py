"""Matrices in fp8, as the kernels take them."""

import dataclasses

import jax
from jaxtyping import Array, Float, Float32

BLOCK = 128  # the inputs that share a scale
_SHORTEST_RUN = 32
_MOST_INPUTS = 1 << 15  # a token must fit in registers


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

    def suits_kernels(self, halves: int) -> bool:
        inputs = self.values.shape[-1]
        has_whole_blocks = inputs == BLOCK * self.scales.shape[-1]
        return (
            has_whole_blocks and inputs <= _MOST_INPUTS and self.runs[halves - 1] >= _SHORTEST_RUN
        )


def values_of(matrix: Array | Scaled) -> Array:
    return matrix.values if isinstance(matrix, Scaled) else matrix
