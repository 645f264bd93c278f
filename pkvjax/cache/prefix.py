"""The prefix index: publishing full pages under their content keys, and finding them again."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, UInt32

from pkvjax._sharding import varying_alike
from pkvjax.cache.failure import Failure, Reason, failure_if
from pkvjax.cache.hashing import page_keys
from pkvjax.cache.table import PageTable, at_pages, relist


def _keys(table: PageTable, tokens: Array, salt: Array) -> UInt32[Array, "rows pages key_words"]:
    """The keys of the full pages in `tokens`. There is at least one, for the sake of shapes."""
    size = table.page_size
    pages = min(max(tokens.shape[1] // size, 1), table.block_tables.shape[1])
    tokens = jnp.pad(tokens, ((0, 0), (0, size)))[:, : pages * size]
    return page_keys(tokens.reshape(-1, pages, size), salt)


def _find(
    table: PageTable, keys: UInt32[Array, "rows pages key_words"]
) -> Int[Array, "rows pages"]:
    """The published page with each key, or -1: a binary search on 64 bits, then a check of all."""
    known = jnp.where(table.published[:, None], table.keys[:, :2], ~jnp.uint32(0))
    ids = jnp.arange(table.num_pages, dtype=jnp.int32)
    high, low, ids = jax.lax.sort((known[:, 0], known[:, 1], ids), num_keys=2)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        first, last = bounds
        middle = first + (last - first) // 2
        tied = high[middle] == keys[..., 0]
        below = jnp.where(tied, low[middle] < keys[..., 1], high[middle] < keys[..., 0])
        return jnp.where(below, jnp.minimum(middle + 1, last), first), jnp.where(
            below, last, middle
        )

    first = jnp.zeros(keys.shape[:2], jnp.int32)
    bounds = varying_alike((first, first + (table.num_pages - 1)), keys, high)
    pages = ids[jax.lax.fori_loop(0, table.num_pages.bit_length(), halve, bounds)[0]]
    return jnp.where(table.published[pages] & (table.keys[pages] == keys).all(-1), pages, -1)


@jax.jit
def publish(table: PageTable, tokens: Array, lengths: Array, salt: Array) -> PageTable:
    keys = _keys(table, tokens, salt)
    width = keys.shape[1]
    full = jnp.minimum(jnp.minimum(lengths, table.written), tokens.shape[1]) // table.page_size
    pages = jnp.where(table.columns < full[:, None], table.block_tables, -1)[:, :width].ravel()
    # Rows that share a page may disagree on its key, by salt say. One of them wins it whole.
    source = at_pages(jnp.full(table.num_pages, -1), pages, jnp.arange(pages.size), "max")
    chosen = keys.reshape(pages.size, -1)[source]
    return replace(
        table,
        keys=jnp.where((source >= 0)[:, None], chosen, table.keys),
        published=table.published | (source >= 0),
    )


@jax.jit
def attach(
    table: PageTable, tokens: Array, lengths: Array, salt: Array
) -> tuple[PageTable, Failure]:
    occupied = (lengths > 0) & (table.lengths > 0)
    row = jnp.argmax(occupied)
    failure = failure_if(occupied.any(), Reason.ROW_IN_USE, row, table.lengths[row])

    found = _find(table, _keys(table, tokens, salt))
    found = jnp.pad(found, ((0, 0), (0, table.columns.size - found.shape[1])), constant_values=-1)
    unbroken = jnp.where(found < 0, table.columns, table.columns.size).min(axis=1)
    # The last token is always left to compute, since the next token comes from its logits.
    usable = (
        jnp.minimum(lengths, min(tokens.shape[1], table.max_seq_len + 1)) - 1
    ) // table.page_size
    hits = jnp.where(occupied.any() | (lengths <= 0), 0, jnp.clip(usable, 0, unbroken))

    block_tables = jnp.where(table.columns < hits[:, None], found, table.block_tables)
    gained = hits * table.page_size
    table = relist(table, block_tables, table.lengths + gained, table.written + gained)
    return table.noting(failure), failure


@jax.jit
def clear(table: PageTable) -> PageTable:
    # What live rows hold came from the old weights too, so it counts as never written.
    return replace(
        table,
        published=jnp.zeros_like(table.published),
        written=jnp.zeros_like(table.written),
        epoch=table.epoch + 1,
    )
