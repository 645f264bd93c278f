"""The rows of a batch, and the items that a row gives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.attention.items import Item, piece_size
from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.tuning import Tiling
from pallas_kernels.common.integers import Ints, cdiv, div


class Rows(NamedTuple):
    row: Ints
    first_token: Ints
    prefix: Ints
    queries: Ints
    kv_len: Ints
    first_key: Ints  # those before it are read together with other rows

    def take(self, index: Ints) -> "Rows":
        return jax.tree.map(lambda column: take(column, index), self)


def take(values: Ints, index: Ints) -> Ints:
    return values.at[index].get(mode="clip", wrap_negative_indices=False)


def locate(ends: Ints, index: Ints) -> Ints:
    """The range that each index falls in, given the ranges' running ends."""
    # Both methods fuse; the default would be a loop with a kernel launch an iteration.
    method = "compare_all" if ends.size <= 1024 else "scan_unrolled"
    return jnp.searchsorted(ends, index, side="right", method=method).astype(jnp.int32)


def whole_tile(
    problem: Problem, tiling: Tiling, rows: Rows, kv_head: Ints, first_query: Ints
) -> Item:
    """A tile against every key that it sees."""
    queries = jnp.clip(rows.queries - first_query, 0, tiling.queries)
    piece = piece_size(problem, tiling)
    last = rows.prefix + div(first_query + queries - 1, problem.group)
    # Rounding outwards keeps ragged edges, which cost a little, to the two ends of the row.
    key_stop = jnp.minimum(cdiv(jnp.maximum(last + 1, 0), piece) * piece, rows.kv_len)
    zero = jnp.zeros_like(queries)
    origin = key_start = rows.first_key + zero
    if problem.window is not None:
        row_start = jnp.maximum(rows.prefix - problem.window + 1, 0)
        start = rows.prefix + div(first_query, problem.group) - problem.window + 1
        origin = div(jnp.maximum(start, rows.first_key), piece) * piece
        key_start = jnp.maximum(origin, row_start)
    return Item(
        rows.row, kv_head, rows.first_token, rows.prefix, first_query, queries,
        origin, key_start, key_stop, split=zero, slot=zero - 1, successor=zero,
    )  # fmt: skip


def cut(item: Item, tiling: Tiling, first_step: Ints, steps: Ints) -> Item:
    """Narrows an item to `steps` of its KV tiles."""
    origin = item.origin + first_step * tiling.keys
    return item._replace(
        origin=origin,
        key_start=jnp.maximum(item.key_start, origin),
        key_stop=jnp.minimum(item.key_stop, origin + steps * tiling.keys),
    )
