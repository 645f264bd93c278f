"""Rows in consecutive groups, each with a matrix of its own, and the tiles that cover them."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.common.integers import Ints, cdiv, short_cumsum


class Tiles(NamedTuple):
    """Tiles of equal height, in the order of their rows. A group's last may reach past its end."""

    so_far: Int32[Array, " groups"]  # how many there are up to each group's end
    group: Int32[Array, " tiles"]
    start: Int32[Array, " tiles"]
    group_end: Int32[Array, " tiles"]

    @property
    def used(self) -> Int32[Array, ""]:
        """How many there are. The entries after them mean nothing."""
        return self.so_far[self.so_far.shape[0] - 1]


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
        starts, tile = self.starts, jnp.arange(most, dtype=jnp.int32)[:, None]
        counts = cdiv(self.ends - starts, height)
        so_far = short_cumsum(counts)
        place = tile - (so_far - counts)[None]  # of each tile among those of each group

        def of_own_group(values: Ints) -> Int32[Array, " tiles"]:
            # XLA makes one kernel of these sums, and would make two of a search and a gather.
            is_own = (place >= 0) & (place < counts[None])
            return jnp.where(is_own, values, 0).sum(axis=1, dtype=jnp.int32)

        group = jnp.arange(len(counts), dtype=jnp.int32)
        fields = group[None], starts[None] + place * height, self.ends[None]
        return Tiles(so_far, *map(of_own_group, fields))
