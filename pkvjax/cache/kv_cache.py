"""`KVCache`: the pages of every layer, and the rows that own them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from pkvjax._checks import check_instance, is_concrete, positive_int
from pkvjax._sharding import placed
from pkvjax.cache import arguments, capacity, pools
from pkvjax.cache.device import all_tables, compaction, prefix
from pkvjax.cache.device import table as tables
from pkvjax.cache.device.hashing import Salt
from pkvjax.cache.device.table import PageTable
from pkvjax.cache.failure import Failure, raise_failure
from pkvjax.cache.layout import Layout
from pkvjax.cache.sizes import TableSizes
from pkvjax.cache.spec import CacheSpec
from pkvjax.cache.swapped_row import SwappedRow, restore_row, save_row
from pkvjax.pages.batch import Batch, static_sizes
from pkvjax.pages.beside import PagesWithArrays
from pkvjax.pages.pool import Pool, with_data
from pkvjax.pages.state import RowState
from pkvjax.pages.write import write_kv


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KVCache:
    """A paged cache of `max_seqs` rows. An immutable pytree, made by `KVCache.create`.

    Every method returns a new cache, and all but `gather` and `check` work under `jit`. One that
    runs out of pages, or past `max_seq_len`, changes no row. Outside a trace it raises
    `OutOfPagesError`; inside, it sets a flag that stays set, and `check` raises the error later.

    `layers` has each layer's pool, a `RowState` for a recurrent one, or None for one that borrows.
    A stacked cache has one pool for all.
    """

    layers: pools.Layers
    _tables: all_tables.Tables
    _layout: Layout = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(
        cls,
        spec: CacheSpec,
        *,
        num_pages: int,
        max_seqs: int,
        max_seq_len: int,
        page_size: int = 16,
        dtype: DTypeLike = jnp.bfloat16,
        k_scale: ArrayLike | None = None,
        v_scale: ArrayLike | None = None,
        mesh: Mesh | None = None,
        free_windows: bool = False,
        num_window_pages: int | None = None,
        num_states: int | None = None,
    ) -> KVCache:
        """Allocates an empty cache, on the default device or as `KVPages.create` does on `mesh`.

        A `float8_e4m3fn` cache stores `value / scale`. `k_scale` and `v_scale` broadcast to
        [layers, kv_heads] and default to 1.

        With `free_windows`, `extend` gives back the pages behind a layer's window. The layers that
        see furthest then have `num_pages`, and the others `num_window_pages`: by default enough
        for every row to hold its window and take 2,048 tokens at once.

        Recurrent layers have `num_states` slots, by default twice `max_seqs`. A row with tokens
        holds one, and the others hold the states of published prefixes.
        """
        layout = Layout.of(arguments.spec(spec), free_windows=bool(free_windows))
        first = TableSizes(
            positive_int("num_pages", num_pages),
            positive_int("max_seqs", max_seqs),
            positive_int("max_seq_len", max_seq_len),
            positive_int("page_size", page_size),
        )
        if num_window_pages is not None:
            num_window_pages = positive_int("num_window_pages", num_window_pages)
        if num_states is not None:
            num_states = positive_int("num_states", num_states)
        sizes = capacity.table_sizes(layout, first, num_window_pages, num_states)
        fix = f"Lower num_pages{', num_states' * bool(layout.recurrent)} or use a narrower dtype."
        capacity.check_memory(layout, sizes, dtype, mesh, fix)
        empty = jax.tree.map(lambda x: placed(x, mesh), tuple(map(PageTable.create, sizes)))
        return cls(pools.create(layout, sizes, dtype, k_scale, v_scale, mesh), empty, layout)

    @property
    def _table(self) -> PageTable:
        """The table of the layers that see furthest."""
        return self._tables[0]

    @property
    def lengths(self) -> Int[Array, " rows"]:
        """The tokens that each row holds. Those that `retain` evicted do not count."""
        return self._table.lengths

    @property
    def block_tables(self) -> Int[Array, "rows width"]:
        """Each row's pages in order, then -1, in the layers that see furthest."""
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
        return extended(self, q_lens, num_tokens, max_q_len, frees=True)

    def view(self, layer: int | Int[Array, ""], batch: Batch) -> tuple[Any, Batch]:
        """The pool and the batch for a layer: `paged_attention(q, *cache.view(layer, batch))`.

        `batch` is from the latest `extend`. `layer` may be traced if the cache is stacked.
        A recurrent layer's pool is a `RowState`, and its batch lists each row's slot.
        """
        arguments.check_batch(batch, self._layout)
        layout, layer = self._layout, arguments.layer(layer, self._layout)
        index, block_tables = layout.table_of(layer), batch.block_tables
        if layout.stacked:
            block_tables = pools.stacked_ids(block_tables, layer, layout.depth, self.num_pages)
        elif index > 0:
            block_tables = self._tables[index].block_tables
        kept, chunk = layout.groups[index]
        batch = replace(batch, block_tables=block_tables, _needs_view=False, _kept_window=kept)
        if layout.recurrent:
            batch = replace(batch, _lists_slots=chunk is not None)
        return pools.of_layer(self.layers, layout, layer), batch

    def write(
        self,
        layer: int | Int[Array, ""],
        k: Float[Array, "tokens *heads k_dim"],
        v: Float[Array, "tokens *heads v_dim"],
        batch: Batch,
        *,
        token_arrays: Mapping[str, Float[Array, "tokens size"]] | None = None,
    ) -> KVCache:
        """Stores one layer's keys and values for the batch that `extend` returned.

        A latent layer's `k` and `v` are its latent and its rotated part, as in `write_kv`.
        `token_arrays` has the new tokens' part of each one that `spec.with_arrays` named.
        """
        pages, own = self.view(layer, batch)
        arguments.check_recurrent(layer, self._layout, False, "Use cache.write_state.")
        store = store_of(self, layer)
        values, pages = arguments.token_arrays(token_arrays, store), write_kv(pages, k, v, own)
        if isinstance(store, PagesWithArrays):
            pages = store.written(pages, own, values)
        return with_written(self, layer, pages, batch)

    def arrays(self, layer: int) -> dict[str, Array]:
        """What a layer keeps beside its pages, by name, under the page ids of `cache.view`.

        A summary is `[pages, kv_heads, ...]`, and a token array `[pages, page_size, size]`.
        """
        store = store_of(self, arguments.index("layer", layer, len(self._layout.layers)))
        return store.arrays if isinstance(store, PagesWithArrays) else {}

    def write_state(self, layer: int, state: RowState, batch: Batch) -> KVCache:
        """Stores a recurrent layer's state, once it has taken the batch that `extend` returned."""
        own, _ = self.view(layer, batch)
        arguments.check_recurrent(layer, self._layout, True, "Use cache.write.")
        return with_written(self, layer, arguments.state(state, own), batch)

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
        Positions go back by the tokens that were cut, or to 0 where `lengths[i]` is 0.

        The delta rule can be cut back to the last multiple of 64 in a row's length, and a state of
        your own only to 0. A deeper cut is an error.
        """
        lengths = arguments.lengths("lengths", lengths, self.max_seqs)
        return rearranged(self, np.arange(self.max_seqs, dtype=np.int32), lengths)

    def retain(self, indices: Int[ArrayLike, "..."], lengths: Int[ArrayLike, " rows"]) -> KVCache:
        """Evicts all of row `i` but the tokens at its first `lengths[i]` increasing `indices`.

        `indices` is [rows, n], or [layers, rows, kv_heads, n] to choose for each layer and head.
        The kept tokens close up, and the pages left over are freed. Afterwards `cache.lengths`
        counts the kept tokens, while `batch.positions` goes on from the old count.

        The cost follows the tokens that move, which are those after a row's first gap. A shared
        page that would change is copied, and so needs a free one.
        """
        lengths = arguments.lengths("lengths", lengths, self.max_seqs)
        indices = arguments.indices(indices, lengths, self._layout, self._table)
        return self._compacted([compaction.retain(self._table, indices, lengths)])

    def accept(self, batch: Batch, accepted: Bool[ArrayLike, " tokens"]) -> KVCache:
        """Keeps one path of each row's new tokens, and leaves the row as if it had been fed alone.

        This ends a step of speculative decoding, once every layer has written `batch`. `accepted`
        marks a path that starts at the cached prefix, or nothing. A batch that is no tree is a
        chain, whose paths are its first tokens.
        """
        check_instance("batch", batch, Batch, "Pass the batch that the model was run on.")
        accepted = arguments.path(accepted, batch, self._table)
        return self._compacted(all_tables.accept(self._tables, batch, accepted))

    def release(self, mask: Bool[ArrayLike, " rows"]) -> KVCache:
        """Empties the rows where `mask` is true. Releasing an empty row is harmless."""
        mask = jnp.asarray(arguments.booleans("mask", mask, "row", self.max_seqs))
        return replace(self, _tables=tuple(tables.release(each, mask) for each in self._tables))

    def publish(
        self,
        tokens: Int[ArrayLike, "rows length"],
        lengths: Int[ArrayLike, " rows"],
        *,
        salt: Salt = 0,
    ) -> KVCache:
        """Offers for reuse the full pages among the first `lengths[i]` tokens of row `i`.

        `tokens[i]` are the row's tokens from its start, right-padded. Pages that the last layer
        has not yet written are left out, as are all from a row's first evicted token, key range or
        unaccepted tree on. Published pages outlive their rows until the pool needs them, and only
        an `attach` with the same `salt` finds them. Without a salt, those are left out too that a
        model made with a `score_fn`, a hook or embeddings of your own.

        With recurrent layers a prefix is found only where a state was published. Each row offers
        one, at the first page boundary that `truncate` could cut it to, while slots are free.
        """
        query = arguments.prefixes(tokens, lengths, salt, self.max_seqs)
        new, copies = prefix.publish(self._tables, *query)
        return KVCache(pools.copy_states(self.layers, self._layout, copies), new, self._layout)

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
        new, failure, copies = prefix.attach(self._tables, *query)
        cache = self._with(new, failure)
        return replace(cache, layers=pools.copy_states(self.layers, self._layout, copies))

    def clear_prefixes(self) -> KVCache:
        """Forgets every published prefix, for when the weights change.

        Rows keep their tokens, but what they hold can no longer be published.
        """
        return replace(self, _tables=tuple(map(prefix.clear, self._tables)))

    def swap_out(self, row: int | Int[Array, ""]) -> tuple[KVCache, SwappedRow]:
        """Moves a row to pinned host memory. Returns the cache without it, and the row."""
        row = arguments.row(row, self.max_seqs)
        saved = save_row(self.layers, self._tables, self._layout, row)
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
        restored = restore_row(self.layers, self._tables, self._layout, saved, row, donate=donate)
        return KVCache(*restored, self._layout)

    def gather(
        self, layer: int, row: int
    ) -> tuple[Float[Array, "length *heads k_dim"], Float[Array, "length *heads v_dim"]]:
        """A row's keys and values as dense arrays, for inspection. fp8 comes back as float32.

        A latent layer gives its latents and its rotated parts, which have no axis of heads.
        """
        self._require_concrete("gather")
        layer = arguments.index("layer", layer, len(self._layout.layers))
        row = arguments.index("row", row, self.max_seqs)
        arguments.check_recurrent(layer, self._layout, False, "Its state is cache.layers[layer].")
        table = self._tables[self._layout.table_of(layer)]
        return pools.read_row(self.layers, self._layout, table, layer, row)

    def check(self) -> None:
        """Raises the first error that an operation met under `jit`, if there was one."""
        self._require_concrete("check")
        raise_failure(self._table.failure)

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if not leaves or not all(hasattr(leaf, "shape") for leaf in leaves):
            return f"KVCache({len(self.layers)} layers of placeholders)"
        arrays = (leaf for leaf in leaves if not isinstance(leaf, jax.core.Tracer))
        if any(isinstance(array, jax.Array) and array.is_deleted() for array in arrays):
            return "KVCache(donated)"
        return f"KVCache({capacity.describe(self.layers, self._tables, self._layout)})"

    def _with(self, new: all_tables.Tables, failure: Failure) -> KVCache:
        raise_failure(failure)
        return replace(self, _tables=new)

    def _compacted(self, plans: Sequence[compaction.Compaction]) -> KVCache:
        cache = self._with(tuple(plan.table for plan in plans), plans[0].failure)
        layers = pools.compact(cache.layers, cache._layout, plans)
        return replace(cache, layers=pools.summarize(layers, cache._layout, cache._tables, plans))

    def _require_concrete(self, method: str) -> None:
        if not is_concrete(self._table):
            raise TypeError(
                f"{method} reads the cache's values, so it cannot run under jit. "
                "Return the cache and call it outside."
            )


def extended(
    cache: KVCache, q_lens: Any, num_tokens: int | None, max_q_len: int | None, *, frees: bool
) -> tuple[KVCache, Batch]:
    """`cache.extend`, which keeps the pages behind a window unless it `frees`."""
    q_lens = arguments.lengths("q_lens", q_lens, cache.max_seqs)
    sizes = static_sizes(q_lens, num_tokens, max_q_len)
    new, batch, failure = all_tables.extend(cache._tables, q_lens, *sizes, frees=frees)
    return ready(cache._with(new, failure), batch)


def ready(cache: KVCache, batch: Batch) -> tuple[KVCache, Batch]:
    """The two as a model takes them, once the rows have grown."""
    layout = cache._layout
    layers = pools.start_states(cache.layers, layout, cache._tables[-1], batch)
    # Attention needs these to refuse a pool or a window that the batch is wrong for.
    batch = replace(batch, _needs_view=layout.needs_view, _kept_window=layout.windows[0])
    return replace(cache, layers=layers), batch


def store_of(cache: KVCache, layer: Any) -> Any:
    """What a layer reads: its pool or its source's, with what is kept beside that, or its state."""
    return cache.layers[cache._layout.pool_of(layer)]


def with_written(cache: KVCache, layer: Any, pages: Any, batch: Batch) -> KVCache:
    """The cache with a layer's new pool or state, into which `batch` has been written."""
    layout, layers = cache._layout, list(cache.layers)
    layer = arguments.written_layer(layer, layout)
    place = layout.pool_of(layer)
    layers[place] = with_data(layers[place], pages.data) if isinstance(pages, Pool) else pages
    if layout.recurrent and layer == layout.recurrent[0]:
        raise_failure(failure := all_tables.ran_twice(cache._tables, batch))
        cache = noting(cache, failure)
    noted = all_tables.written(cache._tables, batch, is_last=layer == layout.owners[-1])
    return replace(cache, layers=tuple(layers), _tables=noted)


def rearranged(cache: KVCache, parents: Any, limits: Any, *, keeps_states: bool = True) -> KVCache:
    """A fork and a truncation at once: row `i` is the first `limits[i]` tokens of `parents[i]`.

    Unless it `keeps_states`, any cut is allowed, and a row that is cut needs `with_states`.
    """
    new, copies, failure = all_tables.rearrange(cache._tables, parents, limits, keeps_states)
    cache = cache._with(new, failure)
    layers = pools.copy(cache.layers, cache._layout, copies)
    return replace(cache, layers=pools.summarize(layers, cache._layout, new))


def noting(cache: KVCache, failure: Failure) -> KVCache:
    """The cache with an error for `check` to raise, unless it carries one already."""
    return replace(cache, _tables=(cache._table.noting(failure), *cache._tables[1:]))
