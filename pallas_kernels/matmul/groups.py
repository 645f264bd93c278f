"""Rows in consecutive groups, each with a matrix of its own, and the tiles that cover them."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.common.integers import cdiv, locate, short_cumsum


class Tiles(NamedTuple):
    """Tiles of equal height, in the order of their rows. A group's last may reach past its end."""

    used: Int32[Array, "1"]  # how many there are. The entries after them mean nothing
    group: Int32[Array, " tiles"]
    start: Int32[Array, " tiles"]
    group_end: Int32[Array, " tiles"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Each group ends where the next starts, at a multiple of `alignment`. Some may be empty."""

    ends: Int32[Array, " groups"]
    alignment: int = dataclasses.field(metadata={"static": True})

    @property
    def starts(self) -> Int32[Array, " groups"]:
        return jnp.pad(self.ends[:-1], (1, 0))

    def tiles(self, height: int, rows: int) -> Tiles:
        """The groups lie within `rows` rows."""
        most = rows // height + min(len(self.ends), rows // self.alignment)
        counts = cdiv(self.ends - self.starts, height)
        after, tile = short_cumsum(counts), jnp.arange(most, dtype=jnp.int32)
        group = jnp.minimum(locate(after, tile), len(counts) - 1)
        offsets = self.starts - (after - counts) * height
        return Tiles(after[-1:], group, offsets[group] + tile * height, self.ends[group])
