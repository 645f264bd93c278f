"""The entry point, where traced lengths are made harmless: the kernels trust the list."""

import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.attention.problem import Problem, Schedule
from pallas_kernels.attention.schedule.rows import Rows
from pallas_kernels.attention.schedule.stream_k import stream_k
from pallas_kernels.attention.schedule.work_queue import work_queue
from pallas_kernels.attention.tuning import Tiling


def build(
    problem: Problem,
    tiling: Tiling,
    block_tables: Int32[Array, "rows width"],
    kv_lens: Int32[Array, " rows"],
    q_lens: Int32[Array, " rows"],
) -> tuple[Schedule, int]:
    """The schedule, and how many queries' partial results the workspace must have room for."""
    kv_lens = jnp.clip(kv_lens, 0, problem.width * problem.page_size)
    wanted = jnp.clip(q_lens, 0, problem.tokens)
    starts = jnp.minimum(jnp.cumsum(wanted) - wanted, problem.tokens)
    starts = jnp.where(starts < 0, problem.tokens, starts)  # the sum overflowed
    q_lens = jnp.minimum(wanted, problem.tokens - starts)
    row = jnp.arange(kv_lens.size, dtype=jnp.int32)
    rows = Rows(row, starts, kv_lens - wanted, q_lens * problem.group, kv_lens, jnp.zeros_like(row))
    if tiling.one_query_tile:
        items, combines, num_combines, partials = stream_k(problem, tiling, rows, block_tables)
    else:
        items, combines, num_combines, partials = work_queue(problem, tiling, rows)
    return Schedule(items, combines, jnp.stack([num_combines, (starts + q_lens)[-1]])), partials
