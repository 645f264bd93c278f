"""The kernel for dQ, and for the gradients of the scale and of ALiBi's slopes.

Its items, its producer and its barriers are the forward kernel's. A consumer owns 64 queries. In
each step it issues q.k and dO.v, computes the probabilities while the second runs, and adds the
scores' gradient times K to dQ. It also writes its queries out as a block for the other kernel.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.attention import pipeline, tiles
from pallas_kernels.attention.addresses import K, V
from pallas_kernels.attention.backward.common import (
    Blocks,
    block_of,
    probabilities,
    statistics_size,
)
from pallas_kernels.attention.pipeline import Ring
from pallas_kernels.attention.scores import LOG2_E, Scorer
from pallas_kernels.attention.softmax import PerQuery
from pallas_kernels.attention.worker import CONSUMER, PRODUCER, Cursor, Worker, launch_workers
from pallas_kernels.common import Ref, ptx
from pallas_kernels.common.assembly import Layout
from pallas_kernels.common.integers import Ints, rem
from pallas_kernels.common.layouts import (
    ACCUMULATOR,
    PER_ROW,
    broadcast_rows,
    filled,
    row_numbers,
    swizzled,
)
from pallas_kernels.common.target import MMA_ROWS
from pallas_kernels.plan.items import Item
from pallas_kernels.plan.problem import Inputs, Problem
from pallas_kernels.plan.tuning import Tiling


class Saved(NamedTuple):
    """What the backward pass knows of each query."""

    d_out: Ref  # [tokens * q_heads, value_dim]
    lse: Ref  # [tokens * q_heads]
    delta: Ref


class Outputs(NamedTuple):
    d_q: Ref
    d_scale: Ref | None  # [tokens * q_heads], each query's term; not written for padding
    d_slopes: Ref | None  # likewise
    blocks: Blocks | None


class _Shared(NamedTuple):
    q: Ref  # each consumer's queries, and at the end of an item their gradient
    d_out: Ref
    ring: Ring
    zeroed: Ref  # the first consumer has zeroed the ragged edges of a KV tile


@dataclasses.dataclass(frozen=True)
class _Consumer:
    problem: Problem
    worker: Worker
    inputs: Inputs
    saved: Saved
    outputs: Outputs
    shared: _Shared
    me: Ints

    @property
    def first(self) -> Ints:
        """Its first query in an item."""
        return self.me * MMA_ROWS

    def run(self) -> None:
        cursor = self.worker.start()
        rows, statistics = self.load(cursor.item)
        self.place(*rows)
        rank = self.worker.rank(self.me)
        tiles.store_padding(self.problem, self.inputs, self.outputs.d_q, None, *rank)
        self.worker.each_item(self.differentiate, cursor, *statistics)
        if self.outputs.blocks is not None:
            plgpu.wait_smem_to_gmem(0)

    def load(self, item: Item) -> tuple[list[Array], tuple[PerQuery, PerQuery]]:
        """q and dO, and the lse and delta. A query that has no keys is taken for padding."""

        def addresses(layout: Layout) -> Ints:
            query = row_numbers(MMA_ROWS, layout) + self.first
            has_keys = item.position(self.problem, query) >= 0
            return jnp.where(has_keys, item.address(self.problem, query), -1)

        layout, address = tiles.queries_layout(self.problem), addresses(ACCUMULATOR)
        rows = [ptx.gather(x, addresses(layout), layout) for x in (self.inputs.q, self.saved.d_out)]
        lse, delta = (ptx.gather(x, address, PER_ROW) for x in self.saved[1:])
        return rows, (jnp.where(address < 0, jnp.inf, lse * LOG2_E), delta)

    def place(self, q: Array, d_out: Array) -> None:
        self.shared.q[self.me], self.shared.d_out[self.me] = q, d_out
        plgpu.commit_smem()

    def write_block(self, blocks: Blocks, item: Item, statistics: list[PerQuery]) -> None:
        @pl.when(self.first < item.queries)
        def _() -> None:
            block = block_of(self.problem, item, self.first)
            plgpu.copy_smem_to_gmem(self.shared.q.at[self.me], blocks.q.at[block])
            plgpu.copy_smem_to_gmem(self.shared.d_out.at[self.me], blocks.d_out.at[block])
            address = row_numbers(MMA_ROWS, ACCUMULATOR) + block * statistics_size(self.problem)
            for index, values in enumerate(statistics):
                ptx.scatter(blocks.statistics, address + index * MMA_ROWS, values, PER_ROW)

    def differentiate(self, cursor: Cursor, lse: PerQuery, delta: PerQuery) -> tuple[Any, ...]:
        problem, tiling, ring = self.problem, self.worker.tiling, self.shared.ring
        item, keys = cursor.item, tiling.keys
        q, d_out = self.shared.q.at[self.me], self.shared.d_out.at[self.me]
        scorer = Scorer(problem, self.inputs, item, self.first, MMA_ROWS)
        slopes = scorer.slopes
        if self.outputs.blocks is not None:
            statistics = [x for x in (lse, delta, slopes) if x is not None]
            self.write_block(self.outputs.blocks, item, statistics)

        def take_step(step: Ints, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            d_q, d_slopes = carry
            n, first_key = cursor.steps_done + step, item.first_key(problem, tiling, step)
            k, v = ring.wait(K, n), ring.wait(V, n)
            zeroed = self.shared.zeroed.at[rem(n, ring.stages)]
            pipeline.zero_edges(problem, tiling, item, step, [k, v], zeroed, self.me)

            def score_gradients(qk: Ref, d_probs: Ref) -> tuple[Array, Any]:
                plgpu.wgmma(qk, q, k.T)
                plgpu.wgmma(d_probs, d_out, v.T)
                bias = broadcast_rows(-lse, keys)
                if slopes is not None:
                    bias += broadcast_rows(slopes, keys) * scorer.distance(first_key, keys)
                probs, derivative = probabilities(
                    problem, scorer.scale, plgpu.wgmma_accumulator_load(qk, wait_n=1), bias
                )
                probs = scorer.mask(probs, first_key, 0.0)
                d_logits = probs * (d_probs[...] - broadcast_rows(delta, keys))
                ring.release(V, n)
                d_scores = (d_logits * derivative).astype(problem.dtype)
                if slopes is None:
                    return d_scores, None
                return d_scores, d_slopes + (d_logits * scorer.distance(first_key, keys)).sum(1)

            scores_type = plgpu.ACC((MMA_ROWS, keys), jnp.float32)
            d_scores, summed = pl.run_scoped(score_gradients, scores_type, scores_type)
            d_q = pl.run_state(lambda total: plgpu.wgmma(total, d_scores, k))(plgpu.ACC.init(d_q))
            ring.release(K, n)
            return d_q, summed

        zeros = filled((MMA_ROWS, problem.head_dim), 0.0, ACCUMULATOR)
        start = zeros, None if slopes is None else filled((MMA_ROWS,), 0.0, PER_ROW)
        d_q, d_slopes = lax.fori_loop(0, item.steps(tiling), take_step, start)

        following = self.worker.advance(cursor)
        next_rows, next_statistics = self.load(following.item)
        address = item.address(problem, row_numbers(MMA_ROWS, ACCUMULATOR) + self.first)
        if self.outputs.d_slopes is not None:
            ptx.scatter(self.outputs.d_slopes, address, d_slopes, PER_ROW)
        if self.outputs.d_scale is not None:
            d_scale = (d_q * plgpu.load(q, layout=ACCUMULATOR).astype(jnp.float32)).sum(axis=1)
            ptx.scatter(self.outputs.d_scale, address, d_scale, PER_ROW)
        if self.outputs.blocks is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        ptx.sync()  # the staging tile holds the queries until every warp is here
        tiles.store_rows(
            problem, self.outputs.d_q, item, self.first, d_q * scorer.scale,
            q, functools.partial(self.place, *next_rows),
        )  # fmt: skip
        return following, *next_statistics


def run(problem: Problem, tiling: Tiling, inputs: Inputs, saved: Saved, blocks: bool) -> Outputs:
    dim, transforms = problem.head_dim, swizzled(problem.head_dim)
    per_query = jax.ShapeDtypeStruct(saved.lse.shape, jnp.float32)
    out_types = Outputs(
        d_q=jax.ShapeDtypeStruct(inputs.q.shape, problem.dtype),
        d_scale=None if inputs.scale is None else per_query,
        d_slopes=per_query if problem.alibi else None,
        blocks=Blocks.types(problem) if blocks else None,
    )
    q, d_out = (
        plgpu.SMEM((tiling.consumers, MMA_ROWS, width), problem.dtype, transforms=transforms)
        for width in (dim, problem.value_dim)
    )
    copies = pipeline.copies_per_tile(problem, tiling)
    ring = Ring.scratch(
        tiling.stages, (tiling.keys, dim), problem.dtype, copies, tiling.consumers, transforms,
        value_dim=problem.joined_value_dim,
    )  # fmt: skip
    scratch = _Shared(q, d_out, ring, plgpu.Barrier(num_barriers=tiling.stages))

    def paged_attention_d_q(
        worker: Worker, inputs: Inputs, saved: Saved, outputs: Outputs, shared: _Shared
    ) -> None:
        consumer = functools.partial(_Consumer, problem, worker, inputs, saved, outputs, shared)
        worker.play(CONSUMER, lambda me: consumer(me).run())
        worker.play(PRODUCER, lambda _: worker.fetch_items(problem, inputs, shared.ring))

    return launch_workers(
        paged_attention_d_q, tiling, (inputs, saved), out_types, scratch, has_queue=True
    )
