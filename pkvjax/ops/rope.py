"""Rotary position embeddings."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Rotation = tuple[Float[Array, "tokens pairs"], Float[Array, "tokens pairs"]]  # cosines and sines


@dataclasses.dataclass(frozen=True)
class Rope:
    """The angle a position of each pair of features, and a gain on the rotated features.

    `limit` is the longest sequence that the frequencies hold for, if there is one. Past it a model
    switches to others, which would make every cached key wrong. With `long`, a row has those
    frequencies throughout if it is planned to have more than `original` tokens.
    """

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    gain: float = 1.0
    limit: int | None = None
    limit_reason: str = dataclasses.field(default="", repr=False)
    long: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)
    original: int | None = None

    @classmethod
    def plain(cls, theta: float, features: int) -> "Rope":
        return cls(tuple(theta ** (-i / features) for i in range(0, features, 2)))

    def stopped(self) -> "Rope":
        """A rotation of the same shape that changes nothing, for a layer without positions."""
        return Rope((0.0,) * len(self.frequencies))

    def at(
        self, positions: Int[Array, " tokens"], planned: Int[Array, " tokens"] | None = None
    ) -> Rotation:
        frequencies: Any = np.asarray(self.frequencies, np.float32)[None]
        if self.original is not None and planned is not None:
            long = np.asarray(self.long, np.float32)[None]
            frequencies = jnp.where(planned[:, None] > self.original, long, frequencies)
        angles = positions.astype(jnp.float32)[:, None] * frequencies
        # The barrier stops XLA from fusing the trigonometry into every layer that uses it.
        return jax.lax.optimization_barrier(
            (jnp.cos(angles) * self.gain, jnp.sin(angles) * self.gain)
        )


def rotate(
    x: Float[Array, "tokens heads head_dim"], rotation: Rotation | None
) -> Float[Array, "tokens heads head_dim"]:
    """Turn feature `i` with feature `i + pairs`, and leave any features past the pairs alone."""
    if rotation is None:
        return x
    cos, sin = (table[:, None, :] for table in rotation)
    pairs = cos.shape[-1]
    a, b, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).astype(x.dtype)
