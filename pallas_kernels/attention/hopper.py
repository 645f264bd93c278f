"""The Hopper kernel: decode, prefill and any mix of them, on TMA and `wgmma`.

It is persistent and warp-specialised. One thread block stays on each multiprocessor and works
through items of the schedule. Its warpgroups have one role each, and all follow the same items:

    role          waits for                     arrives at
    producer      `empty`                       `full`, as its copies land; `announced`
    dequantizer   fp8 `full`, 16-bit `empty`    fp8 `empty`, 16-bit `full`  (fp8 pools only)
    consumer      `full`; `zeroed`              `empty`; `zeroed` (the first consumer)

Where items come from the work queue, every role waits for `announced` to learn the next one.

A consumer owns 64 queries. In each step it issues q.k for one KV tile and the weighted sum of
values for the tile before, and computes the softmax while that second matmul runs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.attention import pipeline, tiles
from pallas_kernels.attention.items import Item, piece_size
from pallas_kernels.attention.pipeline import K, Ring, V
from pallas_kernels.attention.problem import Inputs, Outputs, Problem
from pallas_kernels.attention.softmax import Softmax, SoftmaxState
from pallas_kernels.attention.tuning import Tiling
from pallas_kernels.common import ptx
from pallas_kernels.common.integers import Ints, rem
from pallas_kernels.common.layouts import ACCUMULATOR, filled, swizzled
from pallas_kernels.common.target import MMA_ROWS
from pallas_kernels.common.types import Ref

# For each count of (consumers, dequantizers): the registers of a thread in (a consumer, a
# dequantizer, the producer). (1, 0) is absent, as two warpgroups both get the maximum by default.
_REGISTERS = {
    (2, 0): (240, 0, 24),
    (1, 1): (240, 168, 96),
    (1, 2): (240, 104, 40),
    (2, 1): (216, 56, 24),
}


class _Shared(NamedTuple):
    q: Ref  # each consumer's queries, and at the end of an item its output
    ring: Ring
    fp8_ring: Ring | None
    zeroed: Ref  # the first consumer has zeroed the ragged edge of a tile of V
    tickets: Ref  # places in the queue that the producer has drawn
    announced: Ref


class _Cursor(NamedTuple):
    """How far a warpgroup has come."""

    item: Item
    items_done: Ints
    steps_done: Ints


@dataclasses.dataclass(frozen=True)
class _Kernel:
    problem: Problem
    tiling: Tiling
    inputs: Inputs
    outputs: Outputs
    counter: Ref | None  # of the items taken from the queue; None if there is no queue
    shared: _Shared

    def start(self) -> _Cursor:
        item = Item.read(self.inputs.schedule.items, lax.axis_index("worker"))
        return _Cursor(item, jnp.int32(0), jnp.int32(0))

    def advance(self, cursor: _Cursor, *, draw: bool = False) -> _Cursor:
        """Moves to the next item. With a queue, the warpgroup that draws it tells the others."""
        line = cursor.item.successor
        if self.counter is not None:
            box = rem(cursor.items_done, self.shared.tickets.shape[0])
            if draw:
                ptx.take_ticket(self.counter, self.shared.tickets.at[pl.ds(box, 1)])
                plgpu.barrier_arrive(self.shared.announced.at[box])
            plgpu.barrier_wait(self.shared.announced.at[box])
            line = self.tiling.workers + self.shared.tickets[box]
            line = jnp.minimum(line, self.inputs.schedule.items.shape[0] - 1)
        steps_done = cursor.steps_done + cursor.item.steps(self.tiling)
        return _Cursor(
            Item.read(self.inputs.schedule.items, line), cursor.items_done + 1, steps_done
        )

    @staticmethod
    def each_item(work: Callable[[_Cursor], _Cursor], cursor: _Cursor) -> _Cursor:
        return lax.while_loop(lambda cursor: cursor.item.queries > 0, work, cursor)

    def producer(self) -> None:
        ring = self.shared.fp8_ring or self.shared.ring

        def work(cursor: _Cursor) -> _Cursor:
            fetch = functools.partial(
                pipeline.fetch, self.problem, self.tiling, self.inputs, ring, cursor.item
            )
            if self.counter is None:
                following = self.advance(cursor)  # early, to hide the latency of reading it
                fetch(cursor.steps_done)
                return following
            fetch(cursor.steps_done)
            return self.advance(cursor, draw=True)  # late, so that an idle worker gets the item

        written = self.each_item(work, self.start()).steps_done
        plgpu.warp_map(lambda warp: ring.drain(lax.div(warp, jnp.int32(2)), written))

    def dequantizer(self, fp8_ring: Ring, halves: tuple[Ints | int, ...]) -> None:
        ring = self.shared.ring

        def work(cursor: _Cursor) -> _Cursor:
            @pl.loop(cursor.steps_done, cursor.steps_done + cursor.item.steps(self.tiling))
            def _(n: Ints) -> None:
                for half in halves:
                    pipeline.dequantize(fp8_ring, ring, half, n)

            return self.advance(cursor)

        written = self.each_item(work, self.start()).steps_done
        for half in halves:
            ring.drain(half, written)

    def consumer(self, me: Ints) -> None:
        cursor = self.start()
        self.place_queries(me, self.load_queries(me, cursor.item))
        self.each_item(functools.partial(self.attend, me), cursor)

    def load_queries(self, me: Ints, item: Item) -> Array:
        return tiles.load_queries(self.problem, self.inputs, item, me * MMA_ROWS, MMA_ROWS)

    def place_queries(self, me: Ints, queries: Array) -> None:
        self.shared.q[me] = queries
        plgpu.commit_smem()

    def values(self, me: Ints, cursor: _Cursor, step: Ints, *, last: bool) -> Ref:
        """A tile of V, with zeros for what the row cannot see: 0 x NaN would be NaN."""
        item, ring, n = cursor.item, self.shared.ring, cursor.steps_done + step
        values = ring.buffer(V, n)
        if not last and self.problem.window is None:
            return values
        piece, keys = piece_size(self.problem, self.tiling), self.tiling.keys
        first_key = item.origin + step * keys
        left = jnp.maximum(item.key_start - first_key, 0)
        end = jnp.clip(item.key_stop - first_key, 0, keys)
        right = rem(keys - end, piece)  # whole pieces past the end arrive as zeros

        @pl.when(left + right > 0)
        def _() -> None:
            zeroed = self.shared.zeroed.at[rem(n, ring.stages)]

            @pl.when(me == 0)
            def _() -> None:
                @pl.loop(0, left + right)
                def _(i: Ints) -> None:
                    row = jnp.where(i < left, i, end + i - left)
                    ptx.zero_row(values, row, swizzled(self.problem.head_dim))

                plgpu.commit_smem()
                plgpu.barrier_arrive(zeroed)

            plgpu.barrier_wait(zeroed)

        return values

    def attend(self, me: Ints, cursor: _Cursor) -> _Cursor:
        problem, tiling, ring = self.problem, self.tiling, self.shared.ring
        item, _, n = cursor
        steps, q = item.steps(tiling), self.shared.q.at[me]
        scores_type = plgpu.ACC((MMA_ROWS, tiling.keys), jnp.float32)
        softmax = Softmax(problem, self.inputs, item, me * MMA_ROWS, MMA_ROWS)

        def first_step(scores: Ref) -> Array:
            plgpu.wgmma(scores, q, ring.wait(K, n).T)
            return scores[...]

        def next_step(step: Ints, carry: tuple[SoftmaxState, Array, Array]) -> Any:
            state, weights, weighted = carry
            keys = ring.wait(K, n + step)
            values = self.values(me, cursor, step - 1, last=False)

            def matmuls(scores: Ref, total: Ref) -> Any:
                total[...] = weighted
                plgpu.wgmma(scores, q, keys.T)
                plgpu.wgmma(total, weights, values)
                qk = plgpu.wgmma_accumulator_load(scores, wait_n=1)
                ring.release(K, n + step)
                lazy = softmax.weigh_lazily(
                    state, softmax.scores(qk, item.origin + step * tiling.keys)
                )
                # This wait is also a branch, across which ptxas moves nothing. Without it ptxas
                # waits for the weighted sum before the softmax, and the two no longer overlap.
                ring.wait(V, n + step)
                return lazy, total[...]

            lazy, weighted = pl.run_scoped(
                matmuls, scores_type, plgpu.ACC((MMA_ROWS, problem.head_dim), jnp.float32)
            )
            ring.release(V, n + step - 1)
            return softmax.rescale_if_needed(state, lazy, weighted)

        def skip_step(step: Ints) -> None:
            ring.wait(K, n + step)
            ring.release(K, n + step)
            self.values(me, cursor, step - 1, last=False)
            ring.release(V, n + step - 1)
            ring.wait(V, n + step)

        qk = pl.run_scoped(first_step, scores_type)
        ring.release(K, n)
        state, weights, _ = softmax.weigh(softmax.start(), softmax.scores(qk, item.origin))
        ring.wait(V, n)
        carry = (state, weights, filled((MMA_ROWS, problem.head_dim), 0.0, ACCUMULATOR))
        # A decode row gives the second consumer no queries, so it skips its matmuls.
        busy_until = jnp.where(me * MMA_ROWS < item.queries, steps, 1)
        state, weights, weighted = lax.fori_loop(1, busy_until, next_step, carry)
        if tiling.consumers > 1:
            pl.loop(busy_until, steps)(skip_step)

        following = self.advance(cursor)
        next_queries = self.load_queries(me, following.item)  # hidden behind the last matmul
        values = self.values(me, cursor, steps - 1, last=True)
        weighted = pl.run_state(lambda total: plgpu.wgmma(total, weights, values))(
            plgpu.ACC.init(weighted)
        )
        ring.release(V, n + steps - 1)
        tiles.store_result(
            problem, tiling, self.inputs, self.outputs, item, me * MMA_ROWS,
            weighted, state, q, lambda: self.place_queries(me, next_queries),
        )  # fmt: skip
        return following


def _ring(shape: tuple[int, ...], dtype: Any, writers: int, readers: int, **options: Any) -> Ring:
    return Ring(
        plgpu.SMEM(shape, dtype, **options),
        plgpu.Barrier(num_arrivals=writers, num_barriers=shape[0]),
        plgpu.Barrier(num_arrivals=readers, num_barriers=shape[0]),
    )


def run(problem: Problem, tiling: Tiling, inputs: Inputs, out_types: Outputs) -> Outputs:
    consumers, dequantizers, dim = tiling.consumers, tiling.dequantizers, problem.head_dim
    copies = tiling.keys // piece_size(problem, tiling)
    # The producer is never more items ahead than there are stages to fill.
    boxes = tiling.stages + tiling.fp8_stages + 2
    transforms = swizzled(dim)
    scratch = _Shared(
        q=plgpu.SMEM((consumers, MMA_ROWS, dim), problem.dtype, transforms=transforms),
        ring=_ring(
            (2 * tiling.stages, tiling.keys, dim),
            problem.dtype,
            1 if problem.fp8 else copies,
            consumers,
            transforms=transforms,
        ),
        fp8_ring=_ring((2 * tiling.fp8_stages, tiling.keys, dim), inputs.pool.dtype, copies, 1)
        if problem.fp8
        else None,
        zeroed=plgpu.Barrier(num_barriers=tiling.stages),
        tickets=plgpu.SMEM((boxes,), jnp.int32),
        announced=plgpu.Barrier(num_barriers=boxes),
    )
    fixed = tiling.one_query_tile or len(inputs.schedule.items) <= tiling.workers + 1
    counter = None if fixed else jax.new_ref(jnp.zeros(1, jnp.int32))
    if not fixed:
        # In a scan, XLA would point this kernel at slices of stacked operands, and forget that it
        # updates the counter in place.
        inputs = lax.optimization_barrier(inputs)
    registers = _REGISTERS.get((consumers, dequantizers))

    def paged_attention(inputs: Inputs, *rest: Any) -> None:
        outputs, shared = Outputs(*rest[:-1]), rest[-1]
        kernel = _Kernel(problem, tiling, inputs, outputs, counter, shared)
        me = lax.axis_index("warpgroup")
        # Programmatic dependent launch: this kernel may have started before the previous one
        # ended, so it waits for that one's results. It then lets the combine kernel start early.
        plgpu.griddepcontrol_wait()
        plgpu.griddepcontrol_launch_dependents()

        def role(index: int, work: Callable[[], None]) -> None:
            if registers is not None:
                count = registers[index]
                plgpu.set_max_registers(count, action="decrease" if index else "increase")
            work()

        pl.when(me < consumers)(lambda: role(0, lambda: kernel.consumer(me)))
        pl.when(me == consumers + dequantizers)(lambda: role(2, kernel.producer))
        if shared.fp8_ring is not None:
            halves = (me - consumers,) if dequantizers == 2 else (K, V)
            pl.when((me >= consumers) & (me < consumers + dequantizers))(
                lambda: role(1, lambda: kernel.dequantizer(shared.fp8_ring, halves))
            )

    results = plgpu.kernel(
        paged_attention,
        out_type=tuple(out_types),
        scratch_types=[scratch],
        grid=(tiling.workers,),
        grid_names=("worker",),
        num_threads=consumers + dequantizers + 1,
        thread_name="warpgroup",
        compiler_params=ptx.COMPILER_PARAMS,
    )(inputs)
    return Outputs(*results)
