"""Where a row's keys and values lie. No other file of these kernels knows a pool's layout.

A *slab* is what one page holds of K or of V for one head, and a *vector* is one token of a slab.
TMA copies runs of a slab's tokens, and the gathers of `ptx` take vectors by their numbers. Both
read zeros outside the pool, which is where a bad page id leads.

Values of another width than their keys lie in the same slabs, as the last columns.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float

from pallas_kernels.common import Ref, ptx
from pallas_kernels.common.assembly import Layout
from pallas_kernels.common.integers import Ints, div, rem
from pallas_kernels.plan.items import Item
from pallas_kernels.plan.problem import Inputs, Problem

K, V = 0, 1  # the halves of a pool

Flags = Bool[Array, "..."]


def _slab(problem: Problem, item: Item, half: Ints | int, page: Ints) -> Ints:
    if problem.joined_value_dim:
        return page * problem.kv_heads + item.kv_head
    return (page * problem.halves + half) * problem.kv_heads + item.kv_head


def _columns(problem: Problem, half: Ints | int) -> Any:
    """Of a slab that holds both halves. `half` must then be static."""
    return pl.ds(0, problem.head_dim) if half == K else pl.ds(problem.head_dim, problem.value_dim)


def find_piece(
    problem: Problem, inputs: Inputs, item: Item, half: Ints | int, key: Ints, size: int
) -> tuple[Ints, Ints | int]:
    """The slab of the `size` keys from `key` on, and their place in it.

    Past the item's last key, that slab lies outside the pool.
    """
    column = jnp.minimum(div(key, problem.page_size), problem.width - 1)
    page = inputs.block_tables[item.row * problem.width + column]
    wanted = (key < item.key_stop) & (page >= 0) & (page < problem.pages)
    slab = _slab(problem, item, half, page)
    within = rem(key, problem.page_size) if size < problem.page_size else 0
    return lax.select(wanted, slab, jnp.int32(len(inputs.pool))), within


def piece(
    problem: Problem, pool: Ref, half: Ints | int, found: tuple[Ints, Ints | int], size: int
) -> Ref:
    """What `find_piece` has found, as the source of a copy."""
    slab, within = found
    if problem.joined_value_dim:
        return pool.at[slab, pl.ds(within, size), _columns(problem, half)]
    return pool.at[slab, pl.ds(within, size)]


def as_vectors(pool: Float[Array, "... head_dim"]) -> Float[Array, "vectors head_dim"]:
    vectors = pool.reshape(-1, pool.shape[-1])
    if len(vectors) >= 2**31:
        raise ValueError(
            f"pages holds {len(vectors)} key and value vectors, and this call's kernel can "
            'address 2**31; use a smaller pool, or implementation="xla".'
        )
    return vectors


def find_pages(
    problem: Problem, inputs: Inputs, item: Item, key: Ints, wanted: Flags, layout: Layout
) -> Ints:
    """The page of each key that is `wanted`."""
    entry = jnp.where(wanted, item.row * problem.width + div(key, problem.page_size), -1)
    return ptx.gather(inputs.block_tables, entry, layout)


def key_vectors(problem: Problem, item: Item, page: Ints, key: Ints, wanted: Flags) -> Ints:
    """The number of each key's vector, or -1 if it is not `wanted` or has no page."""
    vector = _slab(problem, item, K, page) * problem.page_size + rem(key, problem.page_size)
    return jnp.where(wanted & (page >= 0) & (page < problem.pages), vector, -1)


def half_at(problem: Problem, vectors: Ref, half: int, keys: Ints) -> tuple[Ref, Ints]:
    """An array and the rows of it that hold K or V, given the `key_vectors`."""
    if problem.joined_value_dim:
        return vectors.at[:, _columns(problem, half)], keys
    if half == K:
        return vectors, keys
    return vectors, jnp.where(keys < 0, -1, keys + problem.kv_heads * problem.page_size)
