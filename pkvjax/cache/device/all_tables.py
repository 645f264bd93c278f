"""Operations on all the page tables of a cache, of which it has one for each group.

The tables agree on every row's length. An operation that one of them cannot do changes none.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pkvjax.cache.device import compaction, table
from pkvjax.cache.device.table import Copies, PageTable
from pkvjax.cache.failure import Failure, Reason, failure_if, first_failure
from pkvjax.pages.batch import Batch

Tables = tuple[PageTable, ...]


def all_or_none(
    new: Sequence[PageTable], old: Tables, failures: Sequence[Failure]
) -> tuple[Tables, Failure]:
    """`new`, or if any table failed, `old` with the flags set."""
    failure = first_failure(failures[0], *map(_in_a_window_pool, failures[1:]))
    pairs = zip(new, old, strict=True)
    return tuple(table.or_unchanged(after, before, failure) for after, before in pairs), failure


def _in_a_window_pool(failure: Failure) -> Failure:
    is_full = failure[0] == int(Reason.PAGES)
    return jnp.where(is_full, failure.at[0].set(int(Reason.WINDOW_PAGES)), failure)


@functools.partial(jax.jit, static_argnames=("num_tokens", "max_q_len", "frees"))
def extend(
    tables: Tables, q_lens: Array, num_tokens: int, max_q_len: int, *, frees: bool
) -> tuple[Tables, Batch, Failure]:
    """Grows the rows, after freeing what lies behind their windows if it `frees`."""
    trimmed = map(table.free_behind_window, tables) if frees else tables
    results = [table.extend(each, q_lens, num_tokens, max_q_len) for each in trimmed]
    new, (batch, *_), failures = zip(*results, strict=True)
    if len(tables) == 1 and tables[0].window is None:  # the one table has seen to a failure itself
        return new, batch, failures[0]
    new, failure = all_or_none(new, tables, failures)
    granted = jnp.where(failure[0] == 0, batch.q_lens, 0)
    batch = replace(batch, block_tables=new[0].block_tables, kv_lens=new[0].lengths, q_lens=granted)
    return new, batch, failure


@functools.partial(jax.jit, static_argnums=3)
def rearrange(
    tables: Tables, parents: Array, limits: Array, keeps_states: bool = True
) -> tuple[Tables, list[Copies], Failure]:
    """`table.rearrange`, with the copies to make in the pools of each table."""
    results = (table.rearrange(each, parents, limits, keeps_states) for each in tables)
    new, copies, failures = zip(*results, strict=True)
    if len(tables) == 1:
        return new, list(copies), failures[0]
    new, failure = all_or_none(new, tables, failures)
    return new, jax.tree.map(lambda ids: jnp.where(failure[0] == 0, ids, -1), list(copies)), failure


@jax.jit
def accept(tables: Tables, batch: Batch, accepted: Array) -> list[compaction.Compaction]:
    plans = [compaction.accept(each, batch, accepted) for each in tables]
    if len(tables) == 1:
        return plans
    new, failure = all_or_none([x.table for x in plans], tables, [x.failure for x in plans])
    return [
        compaction.Compaction(
            each,
            failure,
            moves._replace(stops=jnp.where(failure[0] == 0, moves.stops, moves.starts)),
            indices,
        )
        for each, (_, _, moves, indices) in zip(new, plans, strict=True)
    ]


def written(tables: Tables, batch: Batch, *, is_last: bool | Array) -> Tables:
    """Counts the batch as stored, if the layer that stored it `is_last`."""
    first = tables[0]
    if is_last is False or batch.kv_lens.shape != first.lengths.shape:
        return tables
    is_causal = batch._causal and all(part is None for part in batch._mask)
    counts = table.counts_after(first, batch.kv_lens, batch.q_lens, is_causal)
    if is_last is not True:
        counts = jax.tree.map(lambda *x: jnp.where(is_last, *x), counts, first.counts)
    return with_counts(tables, counts)


def ran_twice(tables: Tables, batch: Batch) -> Failure:
    """Keys can be written again, but a state would take the same tokens a second time."""
    starts = jnp.maximum(batch.kv_lens - batch.q_lens, 0)
    is_again = (batch.q_lens > 0) & (tables[0].counts.written > starts)
    row = jnp.argmax(is_again)
    return failure_if(is_again[row], Reason.STATE_RAN_TWICE, row, starts[row])


def altered(tables: Tables, batch: Batch) -> Tables:
    if batch.kv_lens.shape != tables[0].lengths.shape:
        return tables
    starts = jnp.maximum(batch.kv_lens - batch.q_lens, 0)
    return with_counts(tables, tables[0].counts.altering(batch.q_lens > 0, starts))


def with_counts(tables: Tables, counts: table.Counts) -> Tables:
    """The first table keeps the counts for all."""
    return replace(tables[0], counts=counts), *tables[1:]
