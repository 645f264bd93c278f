"""The gradients of a chunk's tokens, from what the two scans saved.

A key enters the chunk's formulas as a row, which reads, and as a column, which is read. A running
sum `G[i]` multiplies the first and divides the second, so its gradient follows from theirs.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.common import Ref, ptx
from pallas_kernels.common.assembly import Layout
from pallas_kernels.common.integers import Ints
from pallas_kernels.common.launch import launch
from pallas_kernels.common.layouts import ACCUMULATOR, PER_ROW, row_numbers
from pallas_kernels.delta_rule import tiles
from pallas_kernels.delta_rule.arrays import CHUNK, DIM, HALF, Chunks, Heads, Saved, Spans, Tokens
from pallas_kernels.delta_rule.tiles import (
    COPY,
    SQUARE,
    places,
    product,
    rounded,
    row_dots,
    scaled,
    transposed,
)


class _Shared(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    d_out: Ref
    forward: Saved  # the state at the start, and U
    backward: Saved  # the state's gradient at the end, and Z
    d_qk: Ref
    d_kk: Ref
    parts: Ref  # of the gates' gradients


def _gradients(scale: float, gates: Ref, shared: _Shared, store: Any) -> None:
    (state, updates), (d_state, z) = shared.forward, shared.backward
    sums, beta = (plgpu.load(gates.at[i], layout=PER_ROW, optimized=False) for i in range(2))
    total, left = gates[0, CHUNK - 1], jnp.exp2(sums)
    decays, lag = tiles.decays(sums, tiles.by_column(gates.at[0])), tiles.lag()
    tiles.await_copies()

    def dots(ref: Ref, other: Array) -> Array:
        return row_dots(plgpu.load(ref, layout=ACCUMULATOR), other)

    z = transposed(z)
    store("v", rounded(scaled(z, beta)))
    shared.d_qk[...] = d_qk = rounded(product(shared.d_out, updates) * decays * scale)
    d_lower = jnp.where(lag > 0, -product(z, updates) * decays, 0.0)
    shared.d_kk[...] = rounded(scaled(d_lower, beta))
    d_lower = rounded(d_lower)

    d_q = product(d_qk, shared.k, scaled(product(shared.d_out, state), left * scale))
    store("q", rounded(d_q))
    d_sums = dots(shared.q, d_q)

    as_row = product(d_lower, shared.k, scaled(product(z, state), -left))
    through_key = dots(shared.k, as_row)
    store("beta", dots(shared.v, z) + through_key)
    d_k = scaled(as_row, beta)

    into_state = scaled(product(transposed(updates), d_state), jnp.exp2(total - sums))
    shared.parts[1] = dots(shared.k, into_state)
    d_k += into_state
    ptx.sync()
    as_column = product(transposed(shared.d_qk), shared.q)
    as_column = product(transposed(shared.d_kk), shared.k, as_column)
    store("k", rounded(d_k + as_column))
    shared.parts[0] = d_sums + beta * through_key - dots(shared.k, as_column)

    halves = (pl.ds(first, HALF) for first in (0, HALF))
    low, high = (dots(state.at[i], plgpu.load(d_state.at[i], layout=ACCUMULATOR)) for i in halves)
    shared.parts[2] = (low + high) * jnp.exp2(total)
    ptx.sync()
    # A gate is in the sums from its own place on, and fades what came before it out of the state.
    own, earlier, whole = (tiles.by_column(shared.parts.at[i]) for i in range(3))
    store("g", (jnp.where(lag <= 0, own, earlier) + whole).sum(axis=1))


def run(
    heads: Heads,
    scale: float,
    tokens: Tokens,
    d_out: Array,
    gates: Array,
    saved: tuple[Saved, Saved],
    chunks: Chunks,
) -> Tokens:
    """Queries and keys get a gradient for each value head. Padding is left unwritten."""

    def delta_gradients(
        vectors: list[Ref], gates: Ref, saved: Any, chunks: Chunks, outputs: Tokens, shared: _Shared
    ) -> None:
        index, head = tiles.block_index(heads.v)
        row_index, item = chunks.row[index], index * heads.v + head

        def own(row: Spans, layout: Layout, count: int, head: Ints) -> Ints:
            return tiles.token_rows(row, places(layout) + chunks.bases[index], count, head)

        @pl.when(row_index >= 0)
        def _() -> None:
            row = chunks.own.at(index)
            keys, values = (
                own(row, COPY, heads.k, heads.key_head(head)),
                own(row, COPY, heads.v, head),
            )
            for source, rows, target in zip(
                vectors, (keys, keys, values, values), shared[:4], strict=True
            ):
                tiles.start_copy(source, rows, target)
            for source, target in zip(
                (*saved[0], *saved[1]), (*shared.forward, *shared.backward), strict=True
            ):
                tiles.start_copy(source, row_numbers(DIM, COPY) + item * DIM, target)

            def store(name: str, values: Array) -> None:
                rows, layout = own(row, ACCUMULATOR, heads.v, head), (PER_ROW, ACCUMULATOR)
                ptx.scatter(getattr(outputs, name), rows, values, layout[values.ndim - 1])

            _gradients(scale, gates.at[item], shared, store)

    vectors: Any = jax.ShapeDtypeStruct(tokens.v.shape, jnp.bfloat16)
    numbers: Any = jax.ShapeDtypeStruct(tokens.g.shape, jnp.float32)
    wide, square = tiles.tile(CHUNK, DIM), tiles.tile(*SQUARE)
    tall, parts = (
        Saved(tiles.tile(DIM, DIM), tiles.tile(DIM, CHUNK)),
        plgpu.SMEM((3, CHUNK), jnp.float32),
    )
    shared = _Shared(wide, wide, wide, wide, tall, tall, square, square, parts)
    return launch(
        delta_gradients,
        ([*tokens[:3], d_out], gates, saved, chunks),
        Tokens(vectors, vectors, vectors, numbers, numbers),
        shared,
        grid={"thread_block": len(chunks.row) * heads.v},
    )
