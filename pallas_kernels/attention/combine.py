"""The combine kernel: it reduces each tile's KV splits, and zeroes the padding tokens."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.attention.items import Item
from pallas_kernels.attention.problem import Outputs, Problem, Schedule
from pallas_kernels.attention.softmax import LOG2_E, NO_SCORE, normaliser
from pallas_kernels.attention.tiles import slot_size
from pallas_kernels.attention.tuning import Tiling
from pallas_kernels.common import ptx
from pallas_kernels.common.integers import Ints, cdiv
from pallas_kernels.common.layouts import broadcast_rows, contiguous, filled, row_numbers
from pallas_kernels.common.types import Ref

_QUERIES = 4  # at a time: one for each warp
_MAX_THREAD_BLOCKS = 8  # thread blocks that share a tile


def run(
    problem: Problem, tiling: Tiling, schedule: Schedule, outputs: Outputs
) -> tuple[Array, Array | None]:
    size = slot_size(problem, tiling)
    columns = pl.cdiv(problem.head_dim, 128) * 128
    layout = contiguous(columns, vector=4)
    per_query = layout.reduce(1)
    # This kernel is bound by latency, so it reads many splits at once.
    at_once = 2304 // columns
    grid = (len(schedule.combines), min(pl.cdiv(size, _QUERIES), _MAX_THREAD_BLOCKS))
    out_ref = jax.new_ref(outputs.out)
    lse_ref = None if outputs.lse is None else jax.new_ref(outputs.lse)

    def store(address: Ints, out: Array, lse: Array) -> None:
        ptx.scatter(out_ref, address, out.astype(problem.dtype), layout)
        if lse_ref is not None:
            ptx.scatter(lse_ref, address, lse * (1 / LOG2_E), per_query)

    def combine_splits(combines: Ref, real_tokens: Ref, partial_out: Ref, partial_lse: Ref) -> None:
        combine, offset = lax.axis_index("combine"), lax.axis_index("queries")
        item = Item.read(combines, combine)
        slot, splits = item.slot, item.split
        queries = jnp.where(splits > 0, jnp.minimum(item.queries, size), 0)
        padding = real_tokens[0] * problem.q_heads
        if tiling.dependent_launch:
            plgpu.griddepcontrol_launch_dependents()
            plgpu.griddepcontrol_wait()
        zeros = filled((_QUERIES, columns), 0.0, layout)

        @pl.loop(offset * _QUERIES, queries, step=grid[1] * _QUERIES)
        def _(first: Ints) -> None:
            query = row_numbers(_QUERIES, layout) + first

            def absorb(round_: Ints, carry: tuple[Array, ...]) -> tuple[Array, ...]:
                weighted, old_reference, total = carry
                loaded = []
                for i in range(at_once):
                    split = round_ * at_once + i
                    present = query < jnp.where(split < splits, queries, 0)
                    address = jnp.where(present, (slot + split) * size + query, -1)
                    lse = ptx.gather(partial_lse, address, per_query)
                    out = ptx.gather(partial_out, address, layout, columns)
                    loaded.append((out, jnp.where(present, lse, -jnp.inf)))
                reference = old_reference
                for _, lse in loaded:
                    reference = jnp.maximum(reference, lse)
                decay = jnp.exp2(old_reference - reference)
                weighted, total = weighted * broadcast_rows(decay, columns, layout), total * decay
                for out, lse in loaded:
                    weight = jnp.exp2(lse - reference)
                    weighted += out * broadcast_rows(weight, columns, layout)
                    total += weight
                return weighted, reference, total

            start = (zeros, *(filled((_QUERIES,), x, per_query) for x in (NO_SCORE, 0.0)))
            weighted, reference, total = lax.fori_loop(0, cdiv(splits, at_once), absorb, start)
            inverse, lse = normaliser(reference, total)
            store(
                item.address(problem, query),
                weighted * broadcast_rows(inverse, columns, layout),
                lse,
            )

        mine = padding + (combine * grid[1] + offset) * _QUERIES

        @pl.loop(mine, out_ref.shape[0], step=grid[0] * grid[1] * _QUERIES)
        def _(first: Ints) -> None:
            no_keys = filled((_QUERIES,), -jnp.inf, per_query)
            store(row_numbers(_QUERIES, layout) + first, zeros, no_keys)

    plgpu.kernel(
        combine_splits,
        grid=grid,
        grid_names=("combine", "queries"),
        compiler_params=ptx.COMPILER_PARAMS,
    )(schedule.combines, schedule.real_tokens, outputs.partial_out, outputs.partial_lse)
    # In a scan, XLA would point this kernel at a slice of the stacked result, forgetting that
    # it updates its operands in place.
    return lax.optimization_barrier(jax.tree.map(jax.freeze, (out_ref, lse_ref)))
