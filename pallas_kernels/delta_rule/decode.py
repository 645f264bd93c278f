"""The kernel for rows with one new token, which reads the checkpoint and seldom writes it.

What a query or key finds in the state is what it finds in the checkpoint, decayed, and the updates
of the tail, weighted by its products with their keys. The time is that of reading those, so there
is no pipeline, and several thread blocks share each multiprocessor.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.common import Ref, gathers, ptx
from pallas_kernels.common.integers import Ints, div
from pallas_kernels.common.launch import launch
from pallas_kernels.common.layouts import (
    ACCUMULATOR,
    PER_ROW,
    broadcast_rows,
    column_numbers,
    contiguous,
    filled,
    row_numbers,
)
from pallas_kernels.delta_rule import tiles
from pallas_kernels.delta_rule.arrays import CHUNK, DIM, HALF, Heads, Spans, Tail, Tokens
from pallas_kernels.delta_rule.tiles import SQUARE, places, rounded

# Eight threads share a row, so they read whole cache lines and a sum takes few shuffles.
_LAYOUT, _ROWS = contiguous(32, 4), 16
_FEW = 256  # thread blocks, up to which all start together
_KEY, _QUERY, _VALUE = range(3)


class _Shared(NamedTuple):
    keys: Ref
    updates: Ref  # [2, chunk, half]
    gates: Ref
    fading: Ref  # how much is left of each token of the tail
    found: Ref  # what the key and the query find in each row of the checkpoint, and the value
    scores: Ref  # and their products with the tail's keys and the new one
    updated: Ref  # the new token's update


@dataclasses.dataclass(frozen=True)
class _Step:
    heads: Heads
    scale: float
    at_once: int  # rows of the checkpoint
    tokens: Any  # a `Tokens` of references
    out: Ref
    checkpoints: Ref
    tail: Tail
    shared: _Shared
    row: Spans
    head: Ints

    @property
    def own_key(self) -> Ints:
        return self.row.firsts * self.heads.k + self.heads.key_head(self.head)

    @property
    def own_value(self) -> Ints:
        return self.row.firsts * self.heads.v + self.head

    def in_checkpoint(self, features: Ints) -> Ints:
        return tiles.checkpoint_rows(self.row, features, self.heads.v, self.head)

    def read_checkpoint(self, features: Ints) -> Array:
        rows = tiles.if_past_a_chunk(self.row, self.in_checkpoint(features))
        return ptx.gather(self.checkpoints, rows, _LAYOUT)

    def run(self) -> None:
        heads, row, tail, shared, head = self.heads, self.row, self.tail, self.shared, self.head
        k_head, some, place = heads.key_head(head), row_numbers(_ROWS, _LAYOUT), places(ACCUMULATOR)
        keys = tiles.tail_rows(row, places(), heads.k, k_head)
        tiles.start_copy(tail.keys, tiles.if_held(row, places(), keys), shared.keys)
        values = tiles.if_held(row, places(), tiles.tail_rows(row, places(), heads.v, head))
        for half in range(2):
            columns = tail.values.at[:, half * HALF : (half + 1) * HALF]
            tiles.start_copy(columns, values, shared.updates.at[half])
        gathers.commit_gathers()

        own = 0 * some + self.own_key
        probes = [ptx.gather(x, own, _LAYOUT) for x in (self.tokens.k, self.tokens.q)]
        gate, beta = self.tokens.g[self.own_value], self.tokens.beta[self.own_value]
        in_gates = tiles.tail_gates(row, place, heads.v, head)
        gates = ptx.gather(tail.gates, tiles.if_held(row, place, in_gates), PER_ROW)
        in_lengths = 0 * place + (row.slots * heads.v + head)
        is_in_turn = tiles.is_in_turn(row, ptx.gather(tail.lengths, in_lengths, PER_ROW))
        value = plgpu.load(self.tokens.v.at[self.own_value], layout=PER_ROW, optimized=False)

        @pl.loop(0, DIM, step=self.at_once)
        def _(start: Ints) -> None:
            firsts = [start + i for i in range(0, self.at_once, _ROWS)]
            pieces = [self.read_checkpoint(some + first) for first in firsts]
            for first, piece in zip(firsts, pieces, strict=True):
                self.probe(probes, piece, shared.found, first)

        shared.found[_VALUE] = value.astype(jnp.float32)
        shared.gates[...] = gates = jnp.where(place == row.offset, gate, gates)
        shared.scores[_KEY] = shared.scores[_QUERY] = filled((CHUNK,), 0.0, PER_ROW)
        gathers.await_gathers(0)

        @pl.loop(0, div(row.offset, _ROWS) + 1)
        def _(i: Ints) -> None:
            keys = shared.keys.at[pl.ds(pl.multiple_of(i * _ROWS, _ROWS), _ROWS)]
            is_new = broadcast_rows(some + i * _ROWS, DIM, _LAYOUT) == row.offset
            held = plgpu.load(keys, layout=_LAYOUT, optimized=False)
            keys[...] = piece = jnp.where(is_new, probes[_KEY], held)
            self.probe(probes, piece, shared.scores, i * _ROWS)

        all_gates = tiles.by_column(shared.gates)
        shared.fading[...] = jnp.exp(jnp.where(tiles.lag() < 0, all_gates, 0.0).sum(axis=1))
        left = jnp.where(is_in_turn, jnp.exp(all_gates.sum(axis=1)), jnp.nan)

        # Every warp has read the length by now. One head of a group writes the key.
        length = jnp.where(is_in_turn, 0 * place + row.starts + 1, 0)
        ptx.scatter(tail.lengths, jnp.where(place == 0, in_lengths, -1), length, PER_ROW)
        ptx.scatter(tail.gates, jnp.where(place == row.offset, in_gates, -1), gates, PER_ROW)
        writes = some == jnp.where(heads.leads(head), 0, -1)
        key = tiles.tail_rows(row, 0 * some + row.offset, heads.k, k_head)
        ptx.scatter(tail.keys, jnp.where(writes, key, -1), probes[_KEY], _LAYOUT)
        ptx.sync()
        pl.loop(0, 2)(functools.partial(self.finish, beta, left))
        pl.loop(0, jnp.where(row.offset == CHUNK - 1, 2, 0))(functools.partial(self.fold, left))

    def probe(self, probes: list[Array], rows: Array, results: Ref, first: Ints | int) -> None:
        for i, probe in enumerate(probes):
            results[i, pl.ds(first, _ROWS)] = tiles.row_dots(rows, probe)

    def faded(self, half: Ints) -> Array:
        """What is left of the tail's updates, with a column for each token."""
        updates = tiles.transposed(self.shared.updates.at[half])
        return updates.astype(jnp.float32) * tiles.by_column(self.shared.fading)

    def part(self, kind: int, half: Ints) -> Array:
        own = self.shared.found.at[kind, pl.ds(half * HALF, HALF)]
        return plgpu.load(own, layout=PER_ROW, optimized=False)

    def finish(self, beta: Array, left: Array, half: Ints) -> None:
        shared, row, own, faded = self.shared, self.row, pl.ds(half * HALF, HALF), self.faded(half)
        by_key, by_query = (
            left * self.part(i, half) + tiles.row_dots(faded, tiles.by_column(shared.scores.at[i]))
            for i in (_KEY, _QUERY)
        )
        shared.updated[own] = update = beta * (self.part(_VALUE, half) - by_key)
        out = (by_query + shared.scores[_QUERY, row.offset] * update) * self.scale
        ptx.store_narrow(self.out.at[self.own_value, own], rounded(out), PER_ROW)

        @pl.when(row.slots >= 0)
        def _() -> None:
            place = tiles.tail_rows(row, row.offset, self.heads.v, self.head)
            ptx.store_narrow(self.tail.values.at[place, own], rounded(update), PER_ROW)

    def fold(self, left: Array, half: Ints) -> None:
        own, features = pl.ds(half * HALF, HALF), places(ACCUMULATOR) + half * HALF
        update = plgpu.load(self.shared.updated.at[own], layout=PER_ROW, optimized=False)
        is_new = column_numbers(SQUARE) == CHUNK - 1
        updates = rounded(jnp.where(is_new, broadcast_rows(update, CHUNK), self.faded(half)))
        plgpu.commit_smem()

        @pl.loop(0, 2)
        def _(i: Ints) -> None:
            columns = pl.ds(pl.multiple_of(i * HALF, HALF), HALF)
            part, rows = self.checkpoints.at[:, columns], self.in_checkpoint(features)
            state = ptx.gather(part, tiles.if_past_a_chunk(self.row, rows), ACCUMULATOR)
            keys = self.shared.keys.at[:, columns]
            state = tiles.product(updates, keys, tiles.scaled(state, left))
            ptx.scatter(part, rows, state, ACCUMULATOR)


def run(
    heads: Heads, scale: float, tokens: Tokens, rows: Spans, outputs: tuple[Any, Any, Any]
) -> tuple[Array, Array, Tail]:
    """`outputs` are the outputs, the checkpoints and the tail.

    If the first is new, then `rows` has one for each token, and those that are idle get zeros.
    """
    fills = isinstance(outputs[0], jax.ShapeDtypeStruct)
    # A whole checkpoint is the quickest, but takes the registers of a third thread block.
    at_once = DIM if len(rows.counts) * heads.v <= _FEW else HALF

    def delta_decode(tokens: Tokens, rows: Spans, outputs: Any, shared: _Shared) -> None:
        (out, checkpoints, tail), (index, head) = outputs, tiles.block_index(heads.v)
        row = tiles.with_usable_slot(rows.at(index), tail.lengths.shape[0] // heads.v)
        step = _Step(heads, scale, at_once, tokens, out, checkpoints, tail, shared, row, head)
        pl.when(row.counts == 1)(step.run)
        if fills:

            @pl.when(row.counts != 1)
            def _() -> None:
                zeros = rounded(filled((DIM,), 0.0, PER_ROW))
                ptx.store_narrow(out.at[index * heads.v + head], zeros, PER_ROW)

    vectors = (CHUNK,), (CHUNK,), (3, DIM), (2, CHUNK), (DIM,)
    shared = _Shared(
        tiles.tile(CHUNK, DIM),
        tiles.tile(2, CHUNK, HALF),
        *(plgpu.SMEM(shape, jnp.float32) for shape in vectors),
    )
    grid = {"thread_block": len(rows.counts) * heads.v}
    return launch(delta_decode, (tokens, rows), outputs, shared, grid=grid)
