"""The Hopper kernel: decode, prefill and any mix of them, on TMA and `wgmma`.

It is persistent and warp-specialised, as `worker` describes. The roles are:

    role          waits for                     arrives at
    producer      `empty`                       `full`, as its copies land; `announced`
    dequantizer   fp8 `full`, 16-bit `empty`    fp8 `empty`, 16-bit `full`  (fp8 pools only)
    consumer      `full`; `zeroed`; its turn    `empty`; `zeroed` (the first); the other's turn

A consumer owns 64 queries. In each step it issues q.k for one KV tile and the weighted sum of
values for the tile before, and computes the softmax while that second matmul runs. With
`ping_pong` two consumers issue in turns, so that one's softmax meets the other's matmuls.

With chosen blocks the producer is that of `chosen`, and a key's mask comes with its KV tile.

A batch-invariant call may launch it several times, as `plan.schedule.build` describes.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.attention import addresses, chosen, pipeline, tiles
from pallas_kernels.attention.addresses import K, V
from pallas_kernels.attention.pipeline import Ring
from pallas_kernels.attention.softmax import Softmax, SoftmaxState, Suspended
from pallas_kernels.attention.worker import (
    CONSUMER,
    DEQUANTIZER,
    PRODUCER,
    Cursor,
    Worker,
    launch_workers,
    needs_counter,
)
from pallas_kernels.common import Ref, ptx
from pallas_kernels.common.integers import Ints, rem
from pallas_kernels.common.layouts import ACCUMULATOR, broadcast_rows, filled, swizzled
from pallas_kernels.common.target import MMA_ROWS
from pallas_kernels.plan.items import Item
from pallas_kernels.plan.problem import Inputs, Outputs, Problem, Schedule
from pallas_kernels.plan.tuning import Tiling


class _Shared(NamedTuple):
    q: Ref  # each consumer's queries, and at the end of an item its output
    ring: Ring
    fp8_ring: Ring | None
    zeroed: Ref  # the first consumer has zeroed the ragged edge of a tile of V
    turns: Ref  # a consumer may issue its matmuls
    labels: chosen.Labels | None


@dataclasses.dataclass(frozen=True)
class _Kernel:
    problem: Problem
    tiling: Tiling
    inputs: Inputs
    outputs: Outputs | Suspended
    worker: Worker
    shared: _Shared
    suspended: Suspended | None  # by an earlier launch

    def dequantizer(self, fp8_ring: Ring, me: Ints) -> None:
        ring = self.shared.ring
        halves: tuple[Ints | int, ...] = (me,) if self.tiling.dequantizers == 2 else (K, V)

        def work(cursor: Cursor) -> tuple[Cursor]:
            @pl.loop(cursor.steps_done, cursor.steps_done + cursor.item.steps(self.tiling))
            def _(n: Ints) -> None:
                for half in halves:
                    ring.for_half(half, lambda half: pipeline.dequantize(fp8_ring, ring, half, n))

            return (self.worker.advance(cursor),)

        (end,) = self.worker.each_item(work, self.worker.start())
        for half in halves:
            ring.drain(half, end.steps_done)

    def consumer(self, me: Ints) -> None:
        cursor = self.worker.start()
        self.place_queries(me, self.load_queries(me, cursor.item))
        if isinstance(self.outputs, Outputs):
            tiles.store_padding(self.problem, self.inputs, *self.outputs[:2], *self.worker.rank(me))
        pl.when(me == 1)(lambda: self.pass_turn(me))
        self.worker.each_item(functools.partial(self.attend, me), cursor)
        pl.when(me == 0)(lambda: self.await_turn(me))

    def await_turn(self, me: Ints) -> None:
        if self.tiling.ping_pong:
            plgpu.barrier_wait(self.shared.turns.at[me])

    def pass_turn(self, me: Ints) -> None:
        if self.tiling.ping_pong:
            plgpu.barrier_arrive(self.shared.turns.at[1 - me])

    def load_queries(self, me: Ints, item: Item) -> Array:
        return tiles.load_queries(self.problem, self.inputs.q, item, me * MMA_ROWS, MMA_ROWS)

    def place_queries(self, me: Ints, queries: Array) -> None:
        self.shared.q[me] = queries
        plgpu.commit_smem()

    def values(self, me: Ints, cursor: Cursor, step: Ints, *, last: bool) -> Ref:
        """A tile of V, with zeros for what the row cannot see: 0 x NaN would be NaN."""
        item, ring, n = cursor.item, self.shared.ring, cursor.steps_done + step
        values = ring.buffer(V, n)
        problem = self.problem
        has_edges = last or problem.window or problem.has_ranges or problem.has_bias
        if problem.block_size or not has_edges:
            return values
        zeroed = self.shared.zeroed.at[rem(n, ring.stages)]
        pipeline.zero_edges(problem, self.tiling, item, step, [values], zeroed, me)
        return values

    def attend(self, me: Ints, cursor: Cursor) -> tuple[Cursor]:
        problem, tiling, ring = self.problem, self.tiling, self.shared.ring
        item, _, n = cursor
        steps, q = item.steps(tiling), self.shared.q.at[me]
        scores_type = plgpu.ACC((MMA_ROWS, tiling.keys), jnp.float32)
        softmax = Softmax(problem, self.inputs, item, me * MMA_ROWS, MMA_ROWS)

        def scores_of(qk: Array, step: Ints | int) -> Array:
            if self.shared.labels is None:
                return softmax.scores(qk, item.first_key(problem, tiling, step))
            return softmax.scorer.chosen_scores(qk, *self.shared.labels.of_tile(n + step))

        def first_step(scores: Ref) -> Array:
            plgpu.wgmma(scores, q, ring.wait(K, n).T)
            return scores[...]

        def next_step(step: Ints, carry: tuple[SoftmaxState, Array, Array]) -> Any:
            state, weights, weighted = carry
            keys = ring.wait(K, n + step)
            values = self.values(me, cursor, step - 1, last=False)

            self.await_turn(me)

            def matmuls(scores: Ref, total: Ref) -> Any:
                total[...] = weighted
                plgpu.wgmma(scores, q, keys.T)
                plgpu.wgmma(total, weights, values)
                self.pass_turn(me)
                qk = plgpu.wgmma_accumulator_load(scores, wait_n=1)
                ring.release(K, n + step)
                lazy = softmax.weigh_lazily(state, scores_of(qk, step))
                # This wait is also a branch, across which ptxas moves nothing. Without it ptxas
                # waits for the weighted sum before the softmax, and the two no longer overlap.
                ring.wait(V, n + step)
                return lazy, total[...]

            lazy, weighted = pl.run_scoped(
                matmuls, scores_type, plgpu.ACC((MMA_ROWS, problem.value_dim), jnp.float32)
            )
            ring.release(V, n + step - 1)
            return softmax.rescale_if_needed(state, lazy, weighted)

        def skip_step(step: Ints) -> None:
            ring.wait(K, n + step)
            ring.release(K, n + step)
            self.values(me, cursor, step - 1, last=False)
            self.await_turn(me)
            self.pass_turn(me)
            ring.release(V, n + step - 1)
            ring.wait(V, n + step)

        resumed = self.suspended and self.suspended.resume(item, me * MMA_ROWS, softmax.start())
        qk = pl.run_scoped(first_step, scores_type)
        ring.release(K, n)
        state, weights, decay = softmax.weigh(
            resumed[0] if resumed else softmax.start(), scores_of(qk, 0)
        )
        ring.wait(V, n)
        if resumed:
            carry = state, weights, resumed[1] * broadcast_rows(decay, problem.value_dim)
        else:
            carry = state, weights, filled((MMA_ROWS, problem.value_dim), 0.0, ACCUMULATOR)
        # A decode row gives the second consumer no queries, so it skips its matmuls.
        busy_until = jnp.where(me * MMA_ROWS < item.queries, steps, 1)
        state, weights, weighted = lax.fori_loop(1, busy_until, next_step, carry)
        if tiling.consumers > 1:
            pl.loop(busy_until, steps)(skip_step)

        following = self.worker.advance(cursor)
        next_queries = self.load_queries(me, following.item)  # hidden behind the last matmul
        values = self.values(me, cursor, steps - 1, last=True)
        weighted = pl.run_state(lambda total: plgpu.wgmma(total, weights, values))(
            plgpu.ACC.init(weighted)
        )
        ring.release(V, n + steps - 1)
        if isinstance(self.outputs, Outputs):
            staging = q.at[:, : problem.value_dim] if problem.joined_value_dim else q
            tiles.store_result(
                problem, tiling, self.inputs, self.outputs, item, me * MMA_ROWS,
                weighted, state, staging, lambda: self.place_queries(me, next_queries),
            )  # fmt: skip
        else:
            ptx.sync()  # no warp still reads these queries
            self.place_queries(me, next_queries)
            self.outputs.store(item, me * MMA_ROWS, state, weighted)
        return (following,)


def run_in_order(
    problem: Problem,
    tiling: Tiling,
    inputs: Inputs,
    out_types: Outputs,
    earlier: list[Schedule],
    workspace: int,
) -> Outputs:
    """Launches each of the `earlier` schedules, and then that of `inputs`."""
    if not earlier:
        return run(problem, tiling, inputs, out_types)
    first, *others = (inputs._replace(schedule=schedule) for schedule in earlier)
    suspended = run(problem, tiling, first, Suspended.types(workspace, problem.value_dim))
    for each in others:
        suspended = run(problem, tiling, each, suspended, resumes_in_place=True)
    return run(problem, tiling, inputs, out_types, suspended)


def run(
    problem: Problem,
    tiling: Tiling,
    inputs: Inputs,
    outputs: Outputs | Suspended,
    suspended: Suspended | None = None,
    *,
    resumes_in_place: bool = False,
) -> Any:
    """The items resume from `suspended`, or from the `outputs` themselves."""
    consumers, dim = tiling.consumers, problem.head_dim
    tile, transforms, labels = (tiling.keys, dim), swizzled(dim), None
    if gathered := problem.block_size > 0:
        labels = chosen.Labels.scratch(problem, tiling)
        inputs = inputs._replace(pool=addresses.as_vectors(inputs.pool))
    copies = 1 if gathered else pipeline.copies_per_tile(problem, tiling)
    ring_of = functools.partial(Ring.scratch, value_dim=problem.joined_value_dim)
    fp8_ring = None
    if problem.fp8:
        fp8_ring = ring_of(tiling.fp8_stages, tile, inputs.pool.dtype, copies, 1, gathered=gathered)
        copies, gathered = 1, False  # a dequantizer fills the other ring
    ring = ring_of(
        tiling.stages, tile, problem.dtype, copies, consumers, transforms, gathered=gathered
    )
    scratch = _Shared(
        q=plgpu.SMEM((consumers, MMA_ROWS, dim), problem.dtype, transforms=transforms),
        ring=ring,
        fp8_ring=fp8_ring,
        zeroed=plgpu.Barrier(num_barriers=tiling.stages),
        turns=plgpu.Barrier(num_barriers=2),
        labels=labels,
    )

    def paged_attention(
        worker: Worker, inputs: Inputs, suspended: Any, outputs: Any, shared: _Shared
    ) -> None:
        suspended = outputs if resumes_in_place else suspended
        if problem.block_size:
            narrow = functools.partial(chosen.narrow, problem, tiling, inputs)
            worker = dataclasses.replace(worker, narrow=narrow)
        kernel = _Kernel(problem, tiling, inputs, outputs, worker, shared, suspended)
        fetched = shared.fp8_ring or shared.ring
        worker.play(CONSUMER, kernel.consumer)
        worker.play(PRODUCER, lambda _: worker.fetch_items(problem, inputs, fetched, shared.labels))
        if shared.fp8_ring is not None:
            worker.play(DEQUANTIZER, functools.partial(kernel.dequantizer, shared.fp8_ring))

    has_queue = needs_counter(tiling, inputs)
    return launch_workers(
        paged_attention, tiling, (inputs, suspended), outputs, scratch, has_queue=has_queue
    )
