"""Which tokens belong to which row, and which pages hold each row's keys and values."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pkvjax._checks import check_lengths, int_array, int_at_least, is_concrete
from pkvjax.pages.pool import KVPages

# Up to this many pairs, comparing everything with everything beats a binary search.
_MAX_COMPARISONS = 2**20


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["block_tables", "kv_lens", "q_lens"],
    meta_fields=["num_tokens", "max_q_len"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """The rows of one step. An immutable pytree, made by `Batch.create`.

    The new tokens of all rows are packed end to end. Row `i` brings `q_lens[i]` of them, and
    `kv_lens[i]` counts those too. Its keys and values are in the pages `block_tables[i]`.
    """

    block_tables: Int[Array, "rows width"]
    kv_lens: Int[Array, " rows"]
    q_lens: Int[Array, " rows"]
    num_tokens: int
    max_q_len: int

    @classmethod
    def create(
        cls,
        block_tables: Any,
        kv_lens: Any,
        q_lens: Any = None,
        *,
        num_tokens: int | None = None,
        max_q_len: int | None = None,
    ) -> Self:
        """Checks and packs a batch. `q_lens=None` is a decode step: one token a row.

        `num_tokens` is the static size of the token axis, and tokens past `sum(q_lens)` are
        padding. It is needed only when `q_lens` is traced. `max_q_len` is an optional static
        bound on `q_lens`, which helps to choose tile sizes.
        """
        block_tables = int_array("block_tables", block_tables, "rows", "width")
        rows = block_tables.shape[0]
        kv_lens = _lengths("kv_lens", kv_lens, rows)
        q_lens = _lengths("q_lens", np.ones(rows, np.int32) if q_lens is None else q_lens, rows)
        if is_concrete(kv_lens, q_lens):
            _check_new_tokens_are_counted(np.asarray(kv_lens), np.asarray(q_lens))
        return cls(block_tables, kv_lens, q_lens, *static_sizes(q_lens, num_tokens, max_q_len))

    @property
    def positions(self) -> Int[Array, " tokens"]:
        """Each token's position in its row, and 0 for padding."""
        return _positions(self)


def static_sizes(
    q_lens: Int[Array, " rows"], num_tokens: int | None, max_q_len: int | None
) -> tuple[int, int]:
    """Checks a batch's `num_tokens` and `max_q_len`, and infers those that are not given."""
    if num_tokens is not None:
        num_tokens = int_at_least("num_tokens", num_tokens, 0)
    if max_q_len is not None:
        max_q_len = int_at_least("max_q_len", max_q_len, 0)
    if is_concrete(q_lens):
        lengths = np.asarray(q_lens)
        total, longest = int(lengths.sum(dtype=np.int64)), int(lengths.max(initial=0))
        if num_tokens is None:
            num_tokens = total
        if max_q_len is None:
            # A power of two, so that new lengths rarely mean a new compilation.
            max_q_len = 1 << max(longest - 1, 0).bit_length()
        if total > num_tokens:
            raise ValueError(
                f"q_lens sum to {total}, but num_tokens is {num_tokens}. "
                "Raise num_tokens or leave it out."
            )
        if longest > max_q_len:
            raise ValueError(
                f"q_lens holds {longest}, but max_q_len is {max_q_len}. "
                "Raise max_q_len or leave it out."
            )
    elif num_tokens is None:
        raise ValueError(
            "q_lens is traced, so the size of the token axis cannot be inferred. Pass num_tokens."
        )
    bound = num_tokens if max_q_len is None else min(max_q_len, num_tokens)
    return num_tokens, max(bound, 1)


def ragged_indices(counts: Int[Array, " rows"], size: int) -> tuple[Array, Array, Array]:
    """Lays rows of `counts` items end to end, and describes the first `size` places.

    Returns each place's row, its index within the row, and whether it holds an item at all.
    """
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    places = jnp.arange(size, dtype=jnp.int32)
    # Neither method is a loop, so XLA fuses them and shares the result between layers.
    method = "compare_all" if size * counts.size <= _MAX_COMPARISONS else "scan_unrolled"
    row = jnp.minimum(count_ended(ends, places, method), counts.size - 1)
    return row, places - (ends - counts)[row], places < ends[-1]


def count_ended(ends: Array, places: Array, method: str) -> Array:
    """For each place, how many of the sorted `ends` are at or before it."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes and mesh.auto_axes:
        # Up to JAX 0.11.2, searchsorted fails in a shard_map that leaves some axes Auto.
        return (ends[None, :] <= places[:, None]).sum(axis=1, dtype=jnp.int32)
    return jnp.searchsorted(ends, places, side="right", method=method)


def locate_tokens(batch: Batch) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"]]:
    """Each token's row and position. Padding and tokens with no keys have negative positions."""
    if batch.q_lens.size == 0:
        return jnp.zeros(batch.num_tokens, jnp.int32), jnp.full(batch.num_tokens, -1, jnp.int32)
    q_lens = jnp.maximum(batch.q_lens, 0)
    row, index, is_real = ragged_indices(jnp.minimum(q_lens, batch.num_tokens), batch.num_tokens)
    prefix_lens = jnp.maximum(batch.kv_lens, 0) - q_lens
    return row, jnp.where(is_real, prefix_lens[row] + index, -1)


@jax.jit
def _positions(batch: Batch) -> Int[Array, " tokens"]:
    return jnp.maximum(locate_tokens(batch)[1], 0)


def check_pages_exist(batch: Batch, pages: KVPages, *, window: int | None) -> None:
    """Raises if a concrete batch reaches outside its table or the pool.

    Only the entries that new tokens reach through `window` matter. A write has a window of 1.
    """
    if not is_concrete(batch.kv_lens):
        return
    kv_lens = np.asarray(batch.kv_lens)
    width, page_size = batch.block_tables.shape[1], pages.page_size
    if kv_lens.max(initial=0) > width * page_size:
        row = kv_lens.argmax()
        raise ValueError(
            f"kv_lens[{row}] is {kv_lens[row]}, but block_tables has {width} pages a row, which "
            f"at page_size {page_size} hold {width * page_size} tokens. Widen the table."
        )
    if not is_concrete(batch.block_tables, batch.q_lens):
        return
    q_lens = np.asarray(batch.q_lens)
    ends = np.where(q_lens > 0, -(-kv_lens // page_size), 0)
    starts = (kv_lens - q_lens - (window - 1)) // page_size if window else np.zeros_like(ends)
    tables = np.asarray(batch.block_tables)[:, : ends.max(initial=0)]
    columns = np.arange(tables.shape[1], dtype=np.int32)
    reached = (starts[:, None] <= columns) & (columns < ends[:, None])
    bad = reached & ((tables < 0) | (tables >= pages.num_pages))
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise ValueError(
            f"block_tables[{row}, {column}] is {tables[row, column]}, but the pool has "
            f"{pages.num_pages} pages. Row {row} has {kv_lens[row]} tokens at page_size "
            f"{page_size}, so this entry must be a page id from 0 to {pages.num_pages - 1}."
        )


def _lengths(name: str, value: Any, rows: int) -> Int[Array, " rows"]:
    lengths = int_array(name, value, "rows")
    if lengths.size != rows:
        raise ValueError(
            f"{name} has {lengths.size} rows, but block_tables has {rows}. Give one length a row."
        )
    check_lengths(name, lengths, "Use 0 for an idle row.")
    return lengths


def _check_new_tokens_are_counted(kv_lens: np.ndarray, q_lens: np.ndarray) -> None:
    # An unused row of a decode step has one token and no keys.
    (rows,) = np.nonzero(q_lens > np.maximum(kv_lens, 1))
    if rows.size:
        row = rows[0]
        raise ValueError(
            f"q_lens[{row}] is {q_lens[row]}, but kv_lens[{row}] is only {kv_lens[row]}. "
            "kv_lens must count the new tokens too."
        )
