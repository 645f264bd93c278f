"""Moving pages from one pool to another, and rows to the host and back."""

import dataclasses
import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pkvjax._checks import is_concrete
from pkvjax.cache import host
from pkvjax.cache.copy import (
    Pools,
    checked_pairs,
    pools_in,
    put_pages,
    take_pages,
    valid_destinations,
    with_datas,
)
from pkvjax.cache.pages import KVPages
from pkvjax.cache.table import (
    Failure,
    PageTable,
    Reason,
    failure_if,
    grow,
    pages_for,
    raise_failure,
)


def swap_blocks(
    source: Any,
    target: Pools,
    src: Int[Array, " pairs"],
    dst: Int[Array, " pairs"],
    *,
    donate: bool = False,
) -> Pools:
    """Returns `target` with page `src[i]` of `source` copied onto its page `dst[i]`, bit for bit.

    Each of the two is a `KVPages` or a pytree of as many. They may differ in size, be on
    different devices or be in pinned host memory, and the result is where `target` was. Ids are
    treated as in `copy_blocks`.

    With `donate=True`, or inside a `jit` that donates it, `target` is updated in place and becomes
    invalid, and the cost follows the pages moved. Otherwise it is copied first.
    """
    sources, targets = pools_in("source", source), pools_in("target", target)
    _check_alike(sources, targets)
    sizes = [min(pool.num_pages for pool in pools) for pools in (sources, targets)]
    src, dst = checked_pairs(src, dst, *sizes)
    if is_concrete(src, dst):
        # As NumPy arrays the ids belong to no device, and so can go to both.
        src, dst = jax.device_get((src, dst))
    dst = valid_destinations(src, dst, *sizes)
    if src.size == 0:
        return target
    reading, writing = [pool.data for pool in sources], [pool.data for pool in targets]
    staged = host.take(reading, src) if host.holds("source", reading) else _take(reading, src)
    staged = host.moved(staged, "device", like=writing)
    if host.holds("target", writing):
        return with_datas(target, host.put(writing, dst, staged, donate=donate))
    return with_datas(target, (_put_in_place if donate else _put)(writing, dst, staged))


@jax.jit
def _take(datas: list[Array], ids: Array) -> list[Array]:
    return [take_pages(data, ids) for data in datas]


@jax.jit
def _put(datas: list[Array], ids: Array, staged: list[Array]) -> list[Array]:
    return [put_pages(data, ids, pages) for data, pages in zip(datas, staged, strict=True)]


_put_in_place = jax.jit(_put, donate_argnums=0)


def _check_alike(sources: list[KVPages], targets: list[KVPages]) -> None:
    if len(sources) != len(targets):
        raise ValueError(
            f"The source has {len(sources)} pools and the target has {len(targets)}. "
            "Give both the same layers."
        )
    for source, target in zip(sources, targets, strict=True):
        for name in ("num_kv_heads", "page_size", "head_dim", "dtype", "k_scale", "v_scale"):
            ours, theirs = getattr(source, name), getattr(target, name)
            if is_concrete(ours, theirs) and not np.array_equal(ours, theirs):
                raise ValueError(
                    f"The source has {name} {ours}, but the target has {name} {theirs}. "
                    "Pages move bit for bit, so create both pools alike."
                )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SwappedRow:
    """A row of a `KVCache` in pinned host memory, made by `swap_out`. An immutable pytree."""

    layers: tuple[KVPages, ...]
    length: Int[Array, ""]
    _written: Int[Array, ""]
    _epoch: Int[Array, ""]


def save_row(layers: tuple[KVPages, ...], table: PageTable, row: int | Array) -> SwappedRow:
    """Copies a row to the host. Under `jit` its length is unknown, so a whole table row goes."""
    count = table.block_tables.shape[1]
    if is_concrete(table, row):
        count = min(
            count, _rounded(pages_for(int(np.asarray(table.lengths)[row]), table.page_size))
        )
    saved = _gather_row(layers, table, row, count)
    return replace(saved, layers=host.moved(saved.layers, "pinned_host", like=layers))


def _rounded(count: int) -> int:
    """`count` rounded up by less than a quarter, so that few sizes are ever compiled."""
    step = 1 << max(count.bit_length() - 3, 2)
    return max(-(-count // step), 1) * step


@functools.partial(jax.jit, static_argnames="count")
def _gather_row(
    layers: tuple[KVPages, ...], table: PageTable, row: Array, count: int
) -> SwappedRow:
    chosen = jnp.arange(table.lengths.size) == row
    length, written = (jnp.where(chosen, n, 0).max() for n in (table.lengths, table.written))
    datas = _take([pool.data for pool in layers], table.block_tables[row, :count])
    # The epoch gets a buffer of its own, which outlives a donation of the cache.
    return SwappedRow(with_datas(layers, datas), length, written, jnp.copy(table.epoch))


def restore_row(
    layers: tuple[KVPages, ...],
    table: PageTable,
    saved: SwappedRow,
    row: int | Array,
    *,
    donate: bool,
) -> tuple[tuple[KVPages, ...], PageTable]:
    """Gives an empty row fresh pages and fills them from `saved`."""
    _check_alike(list(saved.layers), list(layers))
    count = min(saved.layers[0].num_pages, table.block_tables.shape[1])
    table, dst, failure = _reserve(table, replace(saved, layers=()), row, count)
    raise_failure(failure)
    source = host.moved(saved.layers, "device", like=layers)
    return swap_blocks(source, layers, np.arange(count), dst, donate=donate), table


@functools.partial(jax.jit, static_argnames="count")
def _reserve(
    table: PageTable, saved: SwappedRow, row: Array, count: int
) -> tuple[PageTable, Array, Failure]:
    chosen = jnp.arange(table.lengths.size) == row
    held = jnp.where(chosen, table.lengths, 0).max()
    occupied = failure_if(held > 0, Reason.ROW_IN_USE, row, held)
    table, failure = grow(table, jnp.where(chosen, saved.length, 0), occupied)
    chosen &= failure[0] == 0
    written = jnp.where(chosen & (saved._epoch == table.epoch), saved._written, table.written)
    dst = jnp.where(chosen.any(), table.block_tables[row, :count], -1)
    return replace(table, written=written), dst, failure
