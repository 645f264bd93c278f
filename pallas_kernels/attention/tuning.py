"""Tile sizes, chosen from the shape of the call and the size of the GPU."""

import dataclasses

from pallas_kernels.attention.problem import Problem
from pallas_kernels.common.target import BARRIER_BYTES, MMA_ROWS, Target

# Of K and V for each worker. This saturates memory, and more only makes workers finish unevenly.
_BYTES_IN_FLIGHT = 128 << 10
# Such as a system prompt, and below it each prompt that has several samples.
_PREFIX_LEVELS = 2


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The tile sizes and the launch of one attention call."""

    queries: int  # in a query tile
    keys: int  # in a KV tile
    stages: int  # KV tiles in shared memory
    workers: int  # thread blocks that run at once
    one_query_tile: bool  # every row's queries fit one tile, as in decode
    fp8_stages: int = 0  # KV tiles waiting to be dequantized
    dequantizers: int = 0  # warpgroups that dequantize them
    dependent_launch: bool = True  # programmatic dependent launch of the combine kernel
    prefix_levels: int = 0  # of shared prefixes that the schedule looks for

    @property
    def consumers(self) -> int:
        """The warpgroups that share a tile on Hopper."""
        return self.queries // MMA_ROWS


def choose(problem: Problem, target: Target) -> Tiling:
    one_query_tile = problem.max_queries <= MMA_ROWS
    tiling = (_for_hopper if target.has_wgmma else _for_portable)(problem, target, one_query_tile)
    # A tile must have room for two rows. ALiBi would need each query's true position in it.
    rows_in_a_tile = min(problem.rows, problem.tokens, MMA_ROWS // problem.max_queries)
    if rows_in_a_tile < 2 or problem.alibi or problem.width * problem.page_size <= tiling.keys:
        return tiling
    return dataclasses.replace(tiling, prefix_levels=min(rows_in_a_tile - 1, _PREFIX_LEVELS))


def _for_hopper(problem: Problem, target: Target, one_query_tile: bool) -> Tiling:
    dim = problem.head_dim
    # A thread block has registers for four warpgroups, or three with larger accumulators.
    warpgroups = 4 if dim <= 128 else 3
    consumers = 1 if one_query_tile else min(2, warpgroups - 1 - problem.fp8)
    queries = consumers * MMA_ROWS
    # A thread holds the output, one KV tile's scores and the previous one's weights at once.
    keys = 128 if dim <= 128 else 64
    room = target.shared_bytes - BARRIER_BYTES - 2 * queries * dim
    stage_bytes = 2 * 2 * keys * dim
    if one_query_tile and not problem.fp8:
        room = min(room, _BYTES_IN_FLIGHT)
    tiling = Tiling(
        queries, keys, min(room // stage_bytes, 6), target.multiprocessors, one_query_tile
    )
    if not problem.fp8:
        return tiling
    return dataclasses.replace(
        tiling,
        stages=2,
        fp8_stages=min((room - 2 * stage_bytes) // (stage_bytes // 2), 6),
        dequantizers=warpgroups - 1 - consumers,
    )


def _for_portable(problem: Problem, target: Target, one_query_tile: bool) -> Tiling:
    dim = problem.head_dim
    # Two tiles of queries share each fragment of K and V, if registers allow.
    queries = MMA_ROWS if one_query_tile or dim > 128 else 2 * MMA_ROWS
    keys = 64 if dim * queries <= 128 * MMA_ROWS else 32
    stages = 2
    used = 2 * dim * (queries + 2 * stages * keys)  # this kernel has no barrier objects
    # Registers allow two thread blocks on a multiprocessor.
    resident = min(target.resident_thread_blocks(used), 2)
    return Tiling(
        queries,
        keys,
        stages,
        resident * target.multiprocessors,
        one_query_tile,
        dependent_launch=False,
    )
