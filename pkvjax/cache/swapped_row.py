"""Swapping a row of a cache out to pinned host memory, and back in."""

import dataclasses
import functools
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pkvjax._checks import is_concrete
from pkvjax._sharding import Split, per_shard
from pkvjax.cache.failure import Failure, Reason, failure_if, raise_failure
from pkvjax.cache.table import PageTable, grow, pages_for
from pkvjax.pages import host
from pkvjax.pages.copy import put_pages, split_of, take_pages, with_datas
from pkvjax.pages.pool import KVPages, deep_copy
from pkvjax.pages.swap import check_alike

Layers = tuple[KVPages, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SwappedRow:
    """A row of a `KVCache` in pinned host memory, made by `swap_out`. An immutable pytree."""

    length: Int[Array, ""]
    # The pages of all layers end to end, so that they cross the link in one transfer.
    _data: Float[Array, "layers*pages 2 kv_heads page_size head_dim"]
    _scales: tuple[tuple[Array | None, Array | None], ...]
    _written: Int[Array, ""]
    _epoch: Int[Array, ""]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return deep_copy(self, memo)

    def __repr__(self) -> str:
        return f"SwappedRow(length={self.length})"


def save_row(layers: Layers, table: PageTable, row: int | Array) -> SwappedRow:
    """Copies a row to the host. Under `jit` its length is unknown, so a whole table row goes."""
    count = table.block_tables.shape[1]
    if is_concrete(table.lengths, row):
        length = int(np.asarray(table.lengths)[row])
        count = min(count, _rounded(pages_for(length, table.page_size)))
    saved = _gather(layers, table, row, count, split_of([pool.data for pool in layers]))
    return replace(saved, _data=host.moved(saved._data, "pinned_host", like=saved._data))


def _rounded(count: int) -> int:
    """`count` rounded up to 4 pages or a quarter of itself, so that few sizes are compiled."""
    step = 1 << max(count.bit_length() - 3, 2)
    return max(-(-count // step), 1) * step


@functools.partial(jax.jit, static_argnames=("count", "split"))
def _gather(
    layers: Layers, table: PageTable, row: Array, count: int, split: Split | None
) -> SwappedRow:
    chosen = jnp.arange(table.lengths.size, dtype=jnp.int32) == row
    length, written = (jnp.where(chosen, n, 0).max() for n in (table.lengths, table.written))
    ids = table.block_tables[row, :count]
    data = _end_to_end([pool.data for pool in layers], ids, split=split)
    # Copies outlive a donation of the cache.
    scales = jax.tree.map(jnp.copy, tuple((pool.k_scale, pool.v_scale) for pool in layers))
    return SwappedRow(length, data, scales, written, jnp.copy(table.epoch))


@per_shard(whole=[1], head_axis=2)
def _end_to_end(datas: list[Array], ids: Array) -> Array:
    taken = [take_pages(data, ids) for data in datas]
    # Concatenated as integers, whose bits no back end touches.
    bits = jnp.concatenate([data.view(f"uint{8 * data.dtype.itemsize}") for data in taken])
    return bits.view(datas[0].dtype)


def restore_row(
    layers: Layers, table: PageTable, saved: SwappedRow, row: int | Array, *, donate: bool
) -> tuple[Layers, PageTable]:
    """Gives an empty row fresh pages and fills them from `saved`."""
    # The transfer starts first, and the checks overlap it.
    data = host.moved(saved._data, "device", like=layers[0].data)
    check_alike([KVPages.tree_unflatten(None, (data, *pair)) for pair in saved._scales], layers)
    count = min(len(data) // len(layers), table.block_tables.shape[1])
    table, dst, failure = _reserve(table, saved.length, saved._written, saved._epoch, row, count)
    raise_failure(failure)
    datas = [pool.data for pool in layers]
    datas = (_scatter_in_place if donate else _scatter)(datas, data, dst, split=split_of(datas))
    return with_datas(layers, datas), table


@functools.partial(jax.jit, static_argnames="count")
def _reserve(
    table: PageTable, length: Array, written: Array, epoch: Array, row: Array, count: int
) -> tuple[PageTable, Array, Failure]:
    chosen = jnp.arange(table.lengths.size, dtype=jnp.int32) == row
    held = jnp.where(chosen, table.lengths, 0).max()
    occupied = failure_if(held > 0, Reason.ROW_IN_USE, row, held)
    table, failure = grow(table, jnp.where(chosen, length, 0), occupied)
    chosen &= failure[0] == 0
    written = jnp.where(chosen & (epoch == table.epoch), written, table.written)
    dst = jnp.where(chosen.any(), table.block_tables[row, :count], -1)
    return replace(table, written=written), dst, failure


def _deal_out(datas: list[Array], saved: Array, dst: Array) -> list[Array]:
    pages = len(saved) // len(datas)
    return [
        put_pages(
            data, dst, take_pages(saved, layer * pages + jnp.arange(dst.size, dtype=jnp.int32))
        )
        for layer, data in enumerate(datas)
    ]


_scatter = per_shard(whole=[2], head_axis=2)(jax.jit(_deal_out))
_scatter_in_place = per_shard(whole=[2], head_axis=2, donate=[0])(
    jax.jit(_deal_out, donate_argnums=0)
)
