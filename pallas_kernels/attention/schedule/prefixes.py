"""Finds the keys that neighbouring rows share, so that one tile reads them for all their queries.

The queries of neighbouring rows are neighbours on the token axis too. So a bundle of rows that list
the same leading pages is itself like a row: it has all their queries, and every query sees all its
keys. A second level of bundles takes what some of those rows share beyond that.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.schedule.rows import Rows, take
from pallas_kernels.attention.tuning import Tiling
from pallas_kernels.common.integers import Ints, div, rem
from pallas_kernels.common.target import MMA_ROWS


class Level(NamedTuple):
    """The bundles of one level."""

    bundles: Rows  # each in the place of its first row; other places have no queries
    first_row: Ints  # of each row's bundle, or -1 if it is in none


def find_bundles(
    problem: Problem, tiling: Tiling, rows: Rows, block_tables: Int32[Array, "rows width"]
) -> tuple[Rows, list[Level]]:
    """The rows with only the keys that are left to each, and the levels. Idle rows come last."""
    index = jnp.arange(rows.row.size, dtype=jnp.int32)
    common = _keys_in_common(problem, rows, block_tables)
    capacity = tiling.queries // problem.max_queries
    levels = []
    for _ in range(tiling.prefix_levels):
        start = rows.first_key
        # Less than a tile of keys costs more in partial results than it saves.
        joins = (common - start >= tiling.keys) & (start == jnp.roll(start, 1))
        run_start = lax.cummax(jnp.where(joins, 0, index))
        first_row = index - rem(index - run_start, capacity)
        others = first_row[:, None] + jnp.arange(1, capacity, dtype=jnp.int32)[None]
        is_member = (others < index.size) & (take(first_row, others) == first_row[:, None])
        is_bundled = is_member[:, 0]
        stop = jnp.where(is_member, take(common, others), 2**30).min(axis=1)
        stop = jnp.where(is_bundled, stop, start)
        queries = rows.queries + jnp.where(is_member, take(rows.queries, others), 0).sum(axis=1)
        queries = jnp.where(is_bundled & (first_row == index), queries, 0)
        bundles = rows._replace(prefix=stop, queries=queries, kv_len=stop)
        levels.append(Level(bundles, jnp.where(is_bundled, first_row, -1)))
        rows = rows._replace(first_key=stop)
    return rows, levels


def _keys_in_common(problem: Problem, rows: Rows, block_tables: Array) -> Ints:
    """How many leading keys, in whole pages, every query of a row and of the row before it sees."""
    can_share = (rows.queries > 0) & (rows.queries <= problem.max_queries)
    if problem.window is not None:
        # A bundle's queries stand at up to a tile past its last key, and must see its first.
        can_share &= rows.kv_len + MMA_ROWS <= problem.window
    pages = jnp.where(can_share, div(jnp.maximum(rows.prefix, 0), problem.page_size), 0)
    tables = block_tables.at[rows.row].get(mode="clip")
    columns = jnp.arange(problem.width, dtype=jnp.int32)[None]
    equal = jnp.where(tables == jnp.roll(tables, 1, axis=0), problem.width, columns).min(axis=1)
    before = jnp.pad(pages[:-1], (1, 0))
    return jnp.minimum(equal, jnp.minimum(pages, before)) * problem.page_size
