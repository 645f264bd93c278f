"""The kernel for GPUs without `wgmma` (Ampere, Ada, Blackwell), on `cp.async` and `mma`.

A thread block is one warpgroup, which both copies and computes. It has no barrier objects: at
the top of each step it waits for the oldest copy and for its own warps, which also proves the
previous step's stage free for the next copy. The copies write zeros for keys that the row
cannot see.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.attention import addresses, fp8, tiles
from pallas_kernels.attention.addresses import K, V
from pallas_kernels.attention.softmax import Softmax, SoftmaxState
from pallas_kernels.common import Ref, gathers, ptx
from pallas_kernels.common.integers import Ints, rem
from pallas_kernels.common.launch import launch
from pallas_kernels.common.layouts import ACCUMULATOR, filled, row_numbers, swizzled
from pallas_kernels.plan.items import Item
from pallas_kernels.plan.problem import Inputs, Outputs, Problem
from pallas_kernels.plan.tuning import Tiling


@dataclasses.dataclass(frozen=True)
class _Kernel:
    problem: Problem
    tiling: Tiling
    inputs: Inputs
    outputs: Outputs
    q: Ref  # the queries, and at the end of an item the output
    k: Ref  # [stages, keys, head_dim]
    v: Ref

    def locate(self, item: Item, step: Ints | int) -> Ints:
        """Where in the pool each key of a KV tile lies, or -1 if it is not to be read."""
        problem, layout = self.problem, tiles.queries_layout(self.problem)
        key = row_numbers(self.tiling.keys, layout) + item.first_key(problem, self.tiling, step)
        seen = (key >= item.key_start) & (key < item.key_stop)
        page = addresses.find_pages(problem, self.inputs, item, key, seen, layout.reduce(1))
        return addresses.key_vectors(problem, item, page, key, seen)

    def fetch(self, keys: Ints, step: Ints | int) -> None:
        problem, layout = self.problem, tiles.queries_layout(self.problem)
        stage = rem(jnp.int32(step), self.tiling.stages)
        for half, ring in ((K, self.k), (V, self.v)):
            source = addresses.half_at(problem, self.inputs.pool, half, keys)
            if problem.fp8:
                quantized = ptx.gather(*source, layout)
                ring[stage] = fp8.dequantize_bits(quantized, problem.dtype)
            else:
                transforms = swizzled(problem.head_dim)
                gathers.start_gather(*source, ring.at[stage], layout, transforms)
        gathers.commit_gathers()

    def attend(self, item: Item) -> Item:
        problem, tiling, dim = self.problem, self.tiling, self.problem.head_dim
        left, right = plgpu.Layout.MMA_LHS(problem.dtype), plgpu.Layout.MMA_RHS(problem.dtype)
        ahead = tiling.stages - 1
        softmax = Softmax(problem, self.inputs, item, 0, tiling.queries)
        for step in range(ahead):
            self.fetch(self.locate(item, step), step)
        self.q[...] = tiles.load_queries(problem, self.inputs.q, item, 0, tiling.queries)

        def attend_step(step: Ints, carry: tuple[Array, SoftmaxState, Ints]) -> Any:
            weighted, state, upcoming = carry
            gathers.await_gathers(ahead - 1)
            self.fetch(upcoming, step + ahead)
            upcoming = self.locate(item, step + ahead + 1)
            stage = rem(step, tiling.stages)
            scores = plgpu.mma(
                filled((tiling.queries, tiling.keys), 0.0, ACCUMULATOR),
                plgpu.load(self.q, layout=left),
                plgpu.load(self.k.at[stage].T, layout=right),
            )
            lazy = softmax.weigh_lazily(
                state, softmax.scores(scores, item.first_key(problem, tiling, step))
            )
            state, weights, weighted = softmax.rescale_if_needed(state, lazy, weighted)
            weighted = plgpu.mma(
                weighted,
                ptx.relabel(weights, ACCUMULATOR, left),
                plgpu.load(self.v.at[stage], layout=right),
            )
            return weighted, state, upcoming

        carry = (
            filled((tiling.queries, dim), 0.0, ACCUMULATOR),
            softmax.start(),
            self.locate(item, ahead),
        )
        weighted, state, _ = lax.fori_loop(0, item.steps(tiling), attend_step, carry)
        gathers.await_gathers(0)
        tiles.store_result(
            problem, tiling, self.inputs, self.outputs, item, 0, weighted, state, self.q
        )
        return Item.read(self.inputs.schedule.items, item.successor)


def run(problem: Problem, tiling: Tiling, inputs: Inputs, out_types: Outputs) -> Outputs:
    dim = problem.head_dim
    inputs = inputs._replace(pool=addresses.as_vectors(inputs.pool))

    # A work queue gets many thread blocks, as a rule one a line, and the hardware schedules them.
    blocks = min(tiling.thread_blocks, len(inputs.schedule.items))

    def paged_attention(inputs: Inputs, outputs: Outputs, *shared: Ref) -> None:
        kernel = _Kernel(problem, tiling, inputs, outputs, *shared)
        me = lax.axis_index("worker")
        first = Item.read(inputs.schedule.items, me)
        tiles.store_padding(problem, inputs, *outputs[:2], me, blocks)
        lax.while_loop(lambda item: item.queries > 0, kernel.attend, first)

    ring = plgpu.SMEM((tiling.stages, tiling.keys, dim), problem.dtype, transforms=swizzled(dim))
    q = plgpu.SMEM((tiling.queries, dim), problem.dtype, transforms=swizzled(dim))
    return launch(paged_attention, (inputs,), out_types, q, ring, ring, grid={"worker": blocks})
