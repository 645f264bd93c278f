"""`KVCache`: the pages of every layer, and the rows that own them."""

from __future__ import annotations

import dataclasses
from dataclasses import replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from pkvjax._checks import check_instance, is_concrete, positive_int
from pkvjax._sharding import num_shards, placed
from pkvjax.cache import arguments, capacity, prefix
from pkvjax.cache import table as tables
from pkvjax.cache.failure import Failure, raise_failure
from pkvjax.cache.hashing import Salt
from pkvjax.cache.swapped_row import SwappedRow, restore_row, save_row
from pkvjax.cache.table import PageTable
from pkvjax.pages.batch import Batch, static_sizes
from pkvjax.pages.copy import copy_blocks
from pkvjax.pages.pool import KVPages
from pkvjax.pages.swap import read_pages
from pkvjax.pages.write import write_kv


class Geometry(Protocol):
    """What a cache needs to know of a model. A `CacheSpec` has it."""

    @property
    def num_layers(self) -> int: ...
    @property
    def num_kv_heads(self) -> int: ...
    @property
    def head_dim(self) -> int: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KVCache:
    """A paged cache of `max_seqs` rows. An immutable pytree, made by `KVCache.create`.

    Every method returns a new cache, and all but `gather` and `check` work under `jit`. One that
    runs out of pages, or past `max_seq_len`, changes no row. Outside a trace it raises
    `OutOfPagesError`; inside, it sets a flag that stays set, and `check` raises the error later.
    """

    layers: tuple[KVPages, ...]
    _table: PageTable

    @classmethod
    def create(
        cls,
        spec: Geometry,
        *,
        num_pages: int,
        max_seqs: int,
        max_seq_len: int,
        page_size: int = 16,
        dtype: DTypeLike = jnp.bfloat16,
        k_scale: ArrayLike | None = None,
        v_scale: ArrayLike | None = None,
        mesh: Mesh | None = None,
    ) -> KVCache:
        """Allocates an empty cache, on the default device or as `KVPages.create` does on `mesh`.

        A `float8_e4m3fn` cache stores `value / scale`. `k_scale` and `v_scale` broadcast to
        [layers, kv_heads] and default to 1.
        """
        num_layers, num_kv_heads, head_dim = arguments.geometry(spec)
        sizes = {
            "num_pages": positive_int("num_pages", num_pages),
            "max_seqs": positive_int("max_seqs", max_seqs),
            "max_seq_len": positive_int("max_seq_len", max_seq_len),
            "page_size": positive_int("page_size", page_size),
        }
        capacity.check_limits(**sizes)
        size = capacity.page_bytes(num_layers, num_kv_heads, head_dim, dtype, sizes["page_size"])
        num_shards(mesh, num_kv_heads=num_kv_heads)
        capacity.check_memory(
            sizes["num_pages"], size, "Lower num_pages or use a narrower dtype.", mesh
        )
        k_scales = arguments.layer_scales("k_scale", k_scale, num_layers, num_kv_heads)
        v_scales = arguments.layer_scales("v_scale", v_scale, num_layers, num_kv_heads)
        layers = tuple(
            KVPages.create(
                num_pages=num_pages,
                page_size=page_size,
                num_kv_heads=num_kv_heads,
                head_dim=head_dim,
                dtype=dtype,
                k_scale=k,
                v_scale=v,
                mesh=mesh,
            )
            for k, v in zip(k_scales, v_scales, strict=True)
        )
        return cls(layers, jax.tree.map(lambda x: placed(x, mesh), PageTable.create(**sizes)))

    @property
    def lengths(self) -> Int[Array, " rows"]:
        return self._table.lengths

    @property
    def block_tables(self) -> Int[Array, "rows width"]:
        """Each row's pages in order, then -1."""
        return self._table.block_tables

    @property
    def num_free_pages(self) -> Int[Array, ""]:
        """The pages that no row lists, cached prefixes included."""
        return self._table.num_free

    @property
    def num_pages(self) -> int:
        return self._table.num_pages

    @property
    def page_size(self) -> int:
        return self._table.page_size

    @property
    def max_seqs(self) -> int:
        return self.lengths.shape[0]

    @property
    def max_seq_len(self) -> int:
        return self._table.max_seq_len

    def extend(
        self,
        q_lens: Int[ArrayLike, " rows"],
        *,
        num_tokens: int | None = None,
        max_q_len: int | None = None,
    ) -> tuple[KVCache, Batch]:
        """Makes room for `q_lens[i]` more tokens in row `i`, and describes them as a batch.

        An idle row has 0. `num_tokens` and `max_q_len` are those of `Batch.create`. After a
        failure under `jit` the batch holds only padding, so nothing is written.
        """
        q_lens = arguments.lengths("q_lens", q_lens, self.max_seqs)
        sizes = static_sizes(q_lens, num_tokens, max_q_len)
        table, batch, failure = tables.extend(self._table, q_lens, *sizes)
        return self._with(table, failure), batch

    def write(
        self,
        layer: int,
        k: Float[Array, "tokens kv_heads head_dim"],
        v: Float[Array, "tokens kv_heads head_dim"],
        batch: Batch,
    ) -> KVCache:
        """Stores one layer's keys and values for the batch that `extend` returned."""
        check_instance("batch", batch, Batch, "Pass the batch that cache.extend returned.")
        layer = arguments.index("layer", layer, len(self.layers))
        return with_written(self, layer, write_kv(self.layers[layer], k, v, batch), batch)

    def fork(self, parents: Int[ArrayLike, " rows"]) -> KVCache:
        """Row `i` becomes a copy of row `parents[i]`, all at once. `parents[i] == i` keeps it.

        Full pages are shared and a partial last page is copied, so no later write to one row
        shows in another.
        """
        parents = arguments.parents(parents, self.max_seqs)
        return rearranged(self, parents, np.full(self.max_seqs, self.max_seq_len, np.int32))

    def truncate(self, lengths: Int[ArrayLike, " rows"]) -> KVCache:
        """Keeps at most the first `lengths[i]` tokens of row `i`.

        A cut inside a shared or published page copies that page, and so may need a free one.
        """
        lengths = arguments.lengths("lengths", lengths, self.max_seqs)
        return rearranged(self, np.arange(self.max_seqs, dtype=np.int32), lengths)

    def release(self, mask: Bool[ArrayLike, " rows"]) -> KVCache:
        """Empties the rows where `mask` is true. Releasing an empty row is harmless."""
        return replace(
            self, _table=tables.release(self._table, arguments.mask(mask, self.max_seqs))
        )

    def publish(
        self,
        tokens: Int[ArrayLike, "rows length"],
        lengths: Int[ArrayLike, " rows"],
        *,
        salt: Salt = 0,
    ) -> KVCache:
        """Offers for reuse the full pages among the first `lengths[i]` tokens of row `i`.

        `tokens[i]` are the row's tokens from its start, right-padded. Pages that the last layer
        has not yet written are left out. Published pages outlive their rows until the pool needs
        them, and only an `attach` with the same `salt` finds them.
        """
        query = arguments.prefixes(tokens, lengths, salt, self.max_seqs)
        return replace(self, _table=prefix.publish(self._table, *query))

    def attach(
        self,
        tokens: Int[ArrayLike, "rows length"],
        lengths: Int[ArrayLike, " rows"],
        *,
        salt: Salt = 0,
    ) -> KVCache:
        """Starts each row that has `lengths[i] > 0` from the longest published prefix of it.

        Those rows must be empty. Afterwards `cache.lengths[i]` is the number of tokens found,
        which is always below `lengths[i]`; extend the row by the rest.
        """
        query = arguments.prefixes(tokens, lengths, salt, self.max_seqs)
        return self._with(*prefix.attach(self._table, *query))

    def clear_prefixes(self) -> KVCache:
        """Forgets every published prefix, for when the weights change.

        Rows keep their tokens, but what they hold can no longer be published.
        """
        return replace(self, _table=prefix.clear(self._table))

    def swap_out(self, row: int | Int[Array, ""]) -> tuple[KVCache, SwappedRow]:
        """Moves a row to pinned host memory. Returns the cache without it, and the row."""
        row = arguments.row(row, self.max_seqs)
        saved = save_row(self.layers, self._table, row)
        return self.release(jnp.arange(self.max_seqs, dtype=jnp.int32) == row), saved

    def swap_in(
        self, saved: SwappedRow, row: int | Int[Array, ""], *, donate: bool = False
    ) -> KVCache:
        """Brings back what `swap_out` returned, bit for bit, into any empty row.

        With `donate=True` the pools are updated in place and this cache becomes invalid, unless
        the call raises.
        """
        check_instance("saved", saved, SwappedRow, "Pass what cache.swap_out returned.")
        row = arguments.row(row, self.max_seqs)
        layers, table = restore_row(self.layers, self._table, saved, row, donate=donate)
        return replace(self, layers=layers, _table=table)

    def gather(
        self, layer: int, row: int
    ) -> tuple[Float[Array, "length kv_heads head_dim"], Float[Array, "length kv_heads head_dim"]]:
        """A row's keys and values as dense arrays, for inspection. fp8 comes back as float32."""
        self._require_concrete("gather")
        pages = self.layers[arguments.index("layer", layer, len(self.layers))]
        row = arguments.index("row", row, self.max_seqs)
        length = np.asarray(self.lengths)[row]
        ids = np.asarray(self.block_tables)[row, : tables.pages_for(int(length), self.page_size)]
        # Only whole pages are taken on the device, since every new shape there is a compilation.
        held = read_pages(pages, ids).transpose(1, 0, 3, 2, 4)
        k, v = held.reshape(2, -1, pages.num_kv_heads, pages.head_dim)[:, :length]
        if pages.k_scale is not None:
            k = k.astype(np.float32) * np.asarray(pages.k_scale)[:, None]
            v = v.astype(np.float32) * np.asarray(pages.v_scale)[:, None]
        return jax.device_put(k), jax.device_put(v)

    def check(self) -> None:
        """Raises the first error that an operation met under `jit`, if there was one."""
        self._require_concrete("check")
        raise_failure(self._table.failure)

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if not leaves or not all(hasattr(leaf, "shape") for leaf in leaves):
            return f"KVCache({len(self.layers)} layers of placeholders)"
        size = sum(pages.data.size * pages.dtype.itemsize for pages in self.layers)
        text = f"{self.num_pages} pages of {self.page_size} tokens"
        if is_concrete(self._table) and self.lengths.ndim == 1:
            if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves):
                return "KVCache(donated)"
            rows = np.count_nonzero(jax.device_get(self.lengths))
            text += f": {usage(self)}; {rows} of {self.max_seqs} rows"
        return f"KVCache({text}; {capacity.format_bytes(size)} of {self.layers[0].dtype})"

    def _with(self, table: PageTable, failure: Failure) -> KVCache:
        raise_failure(failure)
        return replace(self, _table=table)

    def _require_concrete(self, method: str) -> None:
        if not is_concrete(self._table):
            raise TypeError(
                f"{method} reads the cache's values, so it cannot run under jit. "
                "Return the cache and call it outside."
            )


def with_written(cache: KVCache, layer: int, pages: KVPages, batch: Batch) -> KVCache:
    """The cache with a layer's new pool, into which `batch` has been written."""
    layers, table = list(cache.layers), cache._table
    layers[layer] = pages
    if layer == len(layers) - 1 and batch.kv_lens.shape == table.lengths.shape:
        table = replace(table, written=tables.written_after(table, batch.kv_lens, batch.q_lens))
    return replace(cache, layers=tuple(layers), _table=table)


def cache_of_batch(layers: tuple[KVPages, ...], batch: Batch, max_seq_len: int) -> KVCache:
    """A cache of just the rows of `batch`, with the pages that another table gave them."""
    sizes = {"num_pages": layers[0].num_pages, "page_size": layers[0].page_size}
    empty = PageTable.create(max_seqs=len(batch.kv_lens), max_seq_len=max_seq_len, **sizes)
    table = replace(
        empty, block_tables=batch.block_tables, lengths=batch.kv_lens, num_free=0 * empty.num_free
    )
    return KVCache(layers, table)


def rearranged(cache: KVCache, parents: Any, limits: Any) -> KVCache:
    """A fork and a truncation at once: row `i` is the first `limits[i]` tokens of `parents[i]`."""
    table, copies, failure = tables.rearrange(cache._table, parents, limits)
    cache = cache._with(table, failure)
    if is_concrete(copies) and np.asarray(copies.dst).max() < 0:
        return cache
    return replace(cache, layers=copy_blocks(cache.layers, *copies))


def failed(cache: KVCache) -> Bool[Array, ""]:
    """Whether `check` would raise."""
    return cache._table.failure[0] != 0


def noting(cache: KVCache, failure: Failure) -> KVCache:
    """The cache with an error for `check` to raise, unless it carries one already."""
    return replace(cache, _table=cache._table.noting(failure))


def usage(cache: KVCache) -> capacity.Usage:
    """The state of every page, for display."""
    cache._require_concrete("usage")
    return capacity.Usage.of(cache._table)
