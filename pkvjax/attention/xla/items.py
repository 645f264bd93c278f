"""Cuts a ragged batch into work items, for the XLA forward and backward passes.

A *tile* is a few consecutive new tokens of one row, and a *chunk* is a few consecutive pages of
that row. An *item* pairs a tile with one chunk that it can see. The items are numbered on the
device, tile by tile, and a loop takes a fixed number of them at each step. So the work follows
the real lengths however skewed they are, and memory follows the size of one step.

Axes: b runs over the items of a step, h is a KV head, t a token, g a query head of its group, k a
key, and d head_dim.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pkvjax._sharding import varying_alike
from pkvjax.attention.options import ScoreOptions
from pkvjax.attention.xla.tuning import Loop
from pkvjax.pages.batch import Batch, count_ended, ragged_indices
from pkvjax.pages.pool import KVPages

Carry = TypeVar("Carry")


@dataclasses.dataclass(frozen=True)
class Items:
    """The items of one step. Where a tile has no token, the id is out of range."""

    tile: Int[Array, " b"]
    ends_tile: Bool[Array, " b"]
    token_ids: Int[Array, "b t"]
    page_ids: Int[Array, "b chunk"]
    key_is_used: Bool[Array, "b k"]
    distance: Int[Array, "b t k"]  # key position - query position
    visible: Bool[Array, "b t k"]


class _Tiles(NamedTuple):
    row: Int[Array, " tiles"]
    first_token: Int[Array, " tiles"]
    size: Int[Array, " tiles"]
    first_position: Int[Array, " tiles"]
    first_key: Int[Array, " tiles"]
    last_key: Int[Array, " tiles"]
    first_item: Int[Array, " tiles"]
    end_item: Int[Array, " tiles"]


def fold_items(
    step: Callable[[Carry, Items], Carry],
    carry: Carry,
    pages: KVPages,
    batch: Batch,
    window: int | None,
    loop: Loop,
) -> Carry:
    """Runs `step` over all items of the rows that `tiling` takes, in order."""
    tiles = _cut_tiles(batch, pages.page_size, window, loop)
    table = jnp.stack(tiles, axis=1)

    def body(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        start, carry = state
        ids = start + jnp.arange(loop.items, dtype=jnp.int32)
        tile = count_ended(tiles.end_item, ids, "compare_all")
        chosen = _Tiles(*jnp.take(table, tile, axis=0, mode="clip").T)
        items = _describe(ids, tile, chosen, pages, batch, window, loop)
        return start + loop.items, step(carry, items)

    num_items = tiles.end_item[-1]
    start = varying_alike((jnp.int32(0), carry), num_items)
    return jax.lax.while_loop(lambda state: state[0] < num_items, body, start)[1]


def _cut_tiles(batch: Batch, page_size: int, window: int | None, loop: Loop) -> _Tiles:
    q_lens = jnp.maximum(batch.q_lens, 0)
    prefix_lens = jnp.maximum(batch.kv_lens, 0) - q_lens
    q_lens = jnp.minimum(q_lens, batch.num_tokens)
    starts = jnp.cumsum(q_lens, dtype=jnp.int32) - q_lens
    # Cutting an overlong row short keeps it from using up the tiles of the rows after it.
    q_lens = jnp.minimum(q_lens, batch.max_q_len)
    q_lens = jnp.where((loop.shortest <= q_lens) & (q_lens <= loop.longest), q_lens, 0)

    row, index, is_real = ragged_indices(-(-q_lens // loop.tokens), loop.max_tiles)
    offset = index * loop.tokens
    size = jnp.minimum(q_lens[row] - offset, loop.tokens)
    first_position = prefix_lens[row] + offset
    first_key = jnp.maximum(first_position, window - 1) - (window - 1) if window else 0 * row
    last_key = jnp.minimum(first_position + size, batch.block_tables.shape[1] * page_size) - 1
    num_chunks = (last_key // page_size - first_key // page_size) // loop.pages + 1
    num_chunks = jnp.where(is_real & (first_key <= last_key), num_chunks, 0)
    end_item = jnp.cumsum(num_chunks, dtype=jnp.int32)
    return _Tiles(
        row=row,
        first_token=starts[row] + offset,
        size=size,
        first_position=first_position,
        first_key=first_key,
        last_key=last_key,
        first_item=end_item - num_chunks,
        end_item=end_item,
    )


def _describe(
    ids: Array,
    tile: Array,
    tiles: _Tiles,
    pages: KVPages,
    batch: Batch,
    window: int | None,
    loop: Loop,
) -> Items:
    def count_from(first: Array, size: int) -> Array:
        return first[:, None] + jnp.arange(size, dtype=jnp.int32)[None]

    is_real = (ids < tiles.end_item)[:, None]
    token_ids = count_from(tiles.first_token, loop.tokens)
    has_token = is_real & (token_ids < (tiles.first_token + tiles.size)[:, None])

    first_column = tiles.first_key // pages.page_size + (ids - tiles.first_item) * loop.pages
    columns = count_from(first_column, loop.pages)
    page_ids = batch.block_tables.at[tiles.row[:, None], columns].get(mode="clip")
    keys = count_from(first_column * pages.page_size, loop.pages * pages.page_size)
    key_is_used = is_real & (tiles.first_key[:, None] <= keys) & (keys <= tiles.last_key[:, None])

    distance = keys[:, None, :] - count_from(tiles.first_position, loop.tokens)[:, :, None]
    visible = has_token[:, :, None] & key_is_used[:, None, :] & (distance <= 0)
    if window:
        visible &= distance > -window
    return Items(
        tile=tile,
        ends_tile=ids == tiles.end_item - 1,
        token_ids=jnp.where(has_token, token_ids, batch.num_tokens),
        page_ids=page_ids,
        key_is_used=key_is_used,
        distance=distance,
        visible=visible,
    )


def load_tokens(x: Float[Array, "tokens h ..."], items: Items) -> Float[Array, "b h t ..."]:
    """Each item's part of a per-token array, with zeros where it has no token."""
    return jnp.take(x, items.token_ids, axis=0, mode="fill", fill_value=0).swapaxes(1, 2)


def load_pages(
    pages: KVPages, items: Items, dtype: Any
) -> tuple[Float[Array, "b h k d"], Float[Array, "b h k d"]]:
    """Each item's keys and values, unscaled, with zeros in the slots that its tile cannot see."""
    # Without the barrier XLA's CPU back end widens the whole of a narrow pool ahead of the loop.
    data, page_ids = jax.lax.optimization_barrier((pages.data, items.page_ids))

    def load(half: int) -> Array:
        chunks = jax.lax.gather(
            data,
            jnp.stack([page_ids, jnp.full_like(page_ids, half)], axis=-1),
            jax.lax.GatherDimensionNumbers(
                offset_dims=(1, 3, 4), collapsed_slice_dims=(0, 1), start_index_map=(0, 1)
            ),
            slice_sizes=(1, 1, *data.shape[2:]),
            mode="clip",
        )
        chunks = chunks.reshape(len(page_ids), pages.num_kv_heads, -1, pages.head_dim)
        return jnp.where(items.key_is_used[:, None, :, None], chunks.astype(dtype), 0)

    return load(0), load(1)


def matmul(spec: str, a: Array, b: Array) -> Array:
    """An einsum in the dtype of `b` that accumulates in true float32."""
    precision = "highest" if b.dtype == jnp.float32 else "default"
    return jnp.einsum(
        spec, a.astype(b.dtype), b, precision=precision, preferred_element_type=jnp.float32
    )


def score(
    qk: Float[Array, "b h t g k"], options: ScoreOptions, pages: KVPages, items: Items
) -> Float[Array, "b h t g k"]:
    """Turns q.k into logits, which are -inf where the key is not visible."""
    scores = qk * options.scale
    if pages.k_scale is not None:
        scores *= pages.k_scale[None, :, None, None, None]
    if options.soft_cap is not None:
        scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
    if options.alibi_slopes is not None:
        slopes = options.alibi_slopes.reshape(1, pages.num_kv_heads, 1, -1, 1)
        scores += slopes * items.distance[:, None, :, None, :].astype(jnp.float32)
    return jnp.where(items.visible[:, None, :, None, :], scores, -jnp.inf)
