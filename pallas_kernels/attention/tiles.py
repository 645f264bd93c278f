"""Reads a tile's queries and writes its results, where they lie in the packed arrays."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.attention.scores import LOG2_E
from pallas_kernels.attention.softmax import SoftmaxState, normaliser
from pallas_kernels.common import Ref, ptx
from pallas_kernels.common.assembly import Layout
from pallas_kernels.common.integers import Ints
from pallas_kernels.common.layouts import (
    ACCUMULATOR,
    PER_ROW,
    broadcast_rows,
    contiguous,
    filled,
    row_numbers,
)
from pallas_kernels.plan.items import Item, slot_size
from pallas_kernels.plan.problem import Inputs, Outputs, Problem
from pallas_kernels.plan.tuning import Tiling


def queries_layout(problem: Problem) -> Layout:
    return contiguous(problem.head_dim if problem.head_dim % 64 else 64)


def load_queries(
    problem: Problem, q: Ref, item: Item, first: Ints | int, count: int
) -> Float[Array, "count head_dim"]:
    """Zeros stand in for queries past the end of the tile."""
    layout = queries_layout(problem)
    return ptx.gather(q, item.address(problem, row_numbers(count, layout) + first), layout)


def store_rows(
    problem: Problem,
    target: Ref,
    item: Item,
    first: Ints | int,
    values: Float32[Array, "count head_dim"],
    staging: Ref,
    reuse_staging: Callable[[], None],
) -> None:
    """Writes a row for each query. A trip through `staging` turns 4-byte stores into 16-byte ones.

    `reuse_staging` is called once `staging` may be overwritten. That is before the writes to
    global memory, because a fence in the callback would otherwise wait for them.
    """
    layout = queries_layout(problem)
    staging[...] = values.astype(problem.dtype)
    ptx.sync()
    rows = plgpu.load(staging, layout=layout)
    # No barrier is needed: the next queries are stored in this same layout, so each thread
    # overwrites only the elements that it has just read.
    reuse_staging()
    address = item.address(problem, row_numbers(len(values), layout) + first)
    ptx.scatter(target, address, rows, layout)


def store_result(
    problem: Problem,
    tiling: Tiling,
    inputs: Inputs,
    outputs: Outputs,
    item: Item,
    first: Ints | int,
    weighted: Float32[Array, "count head_dim"],
    state: SoftmaxState,
    staging: Ref,
    reuse_staging: Callable[[], None] = lambda: None,
) -> None:
    """Normalises the weighted sum of values, and writes it to the output or to its slot."""
    count, dim = weighted.shape
    inverse, lse = normaliser(state.reference, state.totals.sum(axis=1))
    if inputs.v_scale is not None:
        inverse *= inputs.v_scale[item.kv_head]
    out = weighted * broadcast_rows(inverse, dim)
    query = row_numbers(count, ACCUMULATOR) + first

    def whole() -> None:
        store_rows(problem, outputs.out, item, first, out, staging, reuse_staging)
        if outputs.lse is not None:
            ptx.scatter(outputs.lse, item.address(problem, query), lse * (1 / LOG2_E), PER_ROW)

    def partial() -> None:
        reuse_staging()
        size = slot_size(problem, tiling)
        address = jnp.where(query < jnp.minimum(item.queries, size), item.slot + query, -1)
        ptx.scatter(outputs.partial_out, address, out, ACCUMULATOR)
        if outputs.partial_lse is not None:
            ptx.scatter(outputs.partial_lse, address, lse, PER_ROW)

    ptx.sync()  # the staging tile holds the queries until every warp is here
    if outputs.partial_out is None:
        whole()
    else:
        lax.cond(item.slot < 0, whole, partial)


def store_padding(
    problem: Problem, inputs: Inputs, out: Ref, lse: Ref | None, me: Ints, warpgroups: int
) -> None:
    """Gives the padding tokens their result. All the kernel's `warpgroups` share the work."""
    layout, count = queries_layout(problem), 32
    start = inputs.schedule.counts[1] * problem.q_heads + me * count

    @pl.loop(start, out.shape[0], step=warpgroups * count)
    def _(first: Ints) -> None:
        address = row_numbers(count, layout) + first
        zeros = filled((count, out.shape[1]), 0.0, layout).astype(problem.dtype)
        ptx.scatter(out, address, zeros, layout)
        if lse is not None:
            per_query = layout.reduce(1)
            ptx.scatter(lse, address, filled((count,), -jnp.inf, per_query), per_query)
