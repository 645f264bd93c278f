"""What models, decoding loops and the engine do with a `KVCache` beyond its public methods."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from pkvjax.cache import capacity, pools
from pkvjax.cache.device import all_tables
from pkvjax.cache.device.table import PageTable
from pkvjax.cache.failure import Reason, failure_if, raise_failure
from pkvjax.cache.kv_cache import KVCache, noting, ready
from pkvjax.cache.layout import Layout
from pkvjax.cache.sizes import TableSizes
from pkvjax.pages.batch import Batch


def with_altered(cache: KVCache, batch: Batch) -> KVCache:
    """Notes that the batch's keys depend on more than its tokens, so sharing them takes a salt."""
    return replace(cache, _tables=all_tables.altered(cache._tables, batch))


def cache_of_batch(
    layers: pools.Layers,
    layout: Layout,
    sizes: Sequence[TableSizes],
    block_tables: Sequence[Array],
    batch: Batch,
) -> tuple[KVCache, Batch]:
    """What `extend` would return for just the rows of `batch`, whose pages another table gave."""

    def table(sizes: TableSizes, rows: Array) -> PageTable:
        empty = PageTable.create(replace(sizes, max_seqs=len(rows)))
        return replace(empty, block_tables=rows, lengths=batch.kv_lens, num_free=0 * empty.num_free)

    return ready(KVCache(layers, tuple(map(table, sizes, block_tables)), layout), batch)


def states_of(cache: KVCache, rows: Int[Array, " some"]) -> Any:
    """A copy of those rows' recurrent states, or None if the cache has none."""
    if not cache._layout.recurrent:
        return None
    slots = cache._tables[-1].block_tables[rows, 0]
    return cache.lengths[rows], pools.take_states(cache.layers, cache._layout, slots)


def with_states(cache: KVCache, rows: Int[Array, " some"], states: Any) -> KVCache:
    """Puts back what `states_of` gave, in those of the rows that have their old lengths again."""
    if states is None:
        return cache
    lengths, taken = states
    slots = jnp.where(cache.lengths[rows] == lengths, cache._tables[-1].block_tables[rows, 0], -1)
    return replace(cache, layers=pools.put_states(cache.layers, cache._layout, slots, taken))


def failed(cache: KVCache) -> Bool[Array, ""]:
    """Whether `check` would raise."""
    return cache._table.failure[0] != 0


def num_evicted(cache: KVCache) -> Int[Array, " rows"]:
    """By how much each row's positions are ahead of its length."""
    return cache._table.counts.evicted


def with_position_limit(cache: KVCache, limit: int) -> KVCache:
    """Refuses a row whose positions have passed `limit`, as they can once tokens are evicted."""
    longest = (cache.lengths + num_evicted(cache)).max()
    failure = failure_if(longest > limit, Reason.POSITIONS, longest, limit)
    raise_failure(failure)
    return noting(cache, failure)


def planning(cache: KVCache, lengths: Int[Array, " rows"]) -> KVCache:
    """Notes that the rows are to reach at least these lengths."""
    counts = cache._table.counts
    counts = counts._replace(planned=jnp.maximum(counts.planned, lengths))
    return replace(cache, _tables=all_tables.with_counts(cache._tables, counts))


def planned_for(cache: KVCache, batch: Batch, original: int) -> tuple[KVCache, Array]:
    """For longrope, each row's planned length. One that starts short must stay so."""
    lengths = batch.kv_lens + num_evicted(cache)
    cache = planning(cache, jnp.where(lengths == batch.q_lens, lengths, 0))
    planned = cache._table.counts.planned
    longest = jnp.where((planned <= original) & (batch.q_lens > 0), lengths, 0).max()
    raise_failure(
        failure := failure_if(longest > original, Reason.PAST_ORIGINAL, longest, original)
    )
    return noting(cache, failure), planned


def withholding(cache: KVCache, rows: Bool[Array, " rows"]) -> KVCache:
    """Keeps those rows' keys from being published, even under a salt."""
    counts = cache._table.counts
    counts = counts._replace(publishable=jnp.where(rows, 0, counts.publishable))
    return replace(cache, _tables=all_tables.with_counts(cache._tables, counts))


def usage(cache: KVCache, table: int = 0) -> capacity.Usage:
    """The state of every page of a table, for display."""
    return capacity.Usage.of(cache._tables[table])
