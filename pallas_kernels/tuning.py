"""Tile sizes, chosen from the shape of the call and the size of the GPU."""

import dataclasses

from pallas_kernels.problem import Problem
from pallas_kernels.target import Target

MMA_ROWS = 64  # the queries that one warpgroup multiplies at once
_BARRIER_BYTES = 2048  # shared memory left for barriers and alignment

_BYTES_IN_FLIGHT = 128 << 10  # saturate memory; more only makes workers finish unevenly

_DEPTHS = (64, 128, 256)
_MAX_MATRIX_ROWS = 224  # in a thread block: more do not fit its registers
_EXCHANGE_COST = 1 << 14  # of adding up the parts of a dense product, in weights read


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How a call is cut up."""

    queries: int  # in a tile; a query is one head of one token
    keys: int  # in a block, the unit of the pipeline
    stages: int  # blocks of K and of V in shared memory
    workers: int  # thread blocks that run at once
    one_tile: bool  # every row's queries fit one tile, as in decode
    fp8_stages: int = 0  # blocks waiting to be widened
    wideners: int = 0  # warpgroups that widen them
    early_launch: bool = True  # the merge kernel may start before the main one has ended

    @property
    def consumers(self) -> int:
        """The warpgroups that share a tile on Hopper."""
        return self.queries // MMA_ROWS


def choose(problem: Problem, target: Target) -> Tiling:
    one_tile = problem.max_queries <= MMA_ROWS
    return (_for_hopper if target.has_wgmma else _for_portable)(problem, target, one_tile)


def _for_hopper(problem: Problem, target: Target, one_tile: bool) -> Tiling:
    dim = problem.head_dim
    # A thread block has room for four warpgroups, or three when their products are wider.
    warpgroups = 4 if dim <= 128 else 3
    consumers = 1 if one_tile else min(2, warpgroups - 1 - problem.fp8)
    queries = consumers * MMA_ROWS
    # A thread holds the output, a block's scores and the previous block's weights at once.
    keys = 128 if dim <= 128 else 64
    room = target.shared_bytes - _BARRIER_BYTES - 2 * queries * dim
    block_bytes = 2 * 2 * keys * dim
    if one_tile and not problem.fp8:
        room = min(room, _BYTES_IN_FLIGHT)
    tiling = Tiling(queries, keys, min(room // block_bytes, 6), target.multiprocessors, one_tile)
    if not problem.fp8:
        return tiling
    return dataclasses.replace(
        tiling,
        stages=2,
        fp8_stages=min((room - 2 * block_bytes) // (block_bytes // 2), 6),
        wideners=warpgroups - 1 - consumers,
    )


def _for_portable(problem: Problem, target: Target, one_tile: bool) -> Tiling:
    dim = problem.head_dim
    # Two tiles of queries share each fragment of K and V, if registers allow.
    queries = MMA_ROWS if one_tile or dim > 128 else 2 * MMA_ROWS
    keys = 64 if dim * queries <= 128 * MMA_ROWS else 32
    stages = 2
    used = 2 * dim * (queries + 2 * stages * keys) + _BARRIER_BYTES
    # Registers allow two thread blocks on a multiprocessor.
    resident = min(target.shared_bytes // used, 2)
    return Tiling(
        queries, keys, stages, resident * target.multiprocessors, one_tile, early_launch=False
    )


@dataclasses.dataclass(frozen=True)
class DenseTiling:
    """How a dense product is cut up."""

    columns: int  # of the result, for a cluster of thread blocks
    parts: int  # thread blocks in the cluster, which divide the inputs
    depth: int  # inputs in a step
    stages: int  # steps in shared memory


def choose_dense(
    tokens: int, inputs: int, outputs: int, halves: int, target: Target
) -> DenseTiling | None:
    """The tiling that leaves a multiprocessor the least to move, if one fits them all at once.

    `halves` is 2 if each output has a gate.
    """

    def traffic(cut: tuple[int, int]) -> int:
        columns, parts = cut
        # The tokens come from L2, at about half the cost.
        return inputs // parts * (halves * columns + tokens // 2) + (parts > 1) * _EXCHANGE_COST

    # With larger clusters some multiprocessors stay empty.
    cuts = [
        (columns, parts)
        for parts in (1, 2)
        for columns in range(8 * parts, _MAX_MATRIX_ROWS // halves + 1, 8 * parts)
        if outputs % columns == 0
        and inputs % (_DEPTHS[0] * parts) == 0
        and outputs // columns * parts <= target.multiprocessors
    ]
    if not cuts:
        return None
    columns, parts = min(cuts, key=traffic)

    def stages(depth: int) -> int:
        stage_bytes = 2 * depth * (halves * columns + MMA_ROWS + 1)
        return min((target.shared_bytes - _BARRIER_BYTES) // stage_bytes, 8)

    # Memory is fastest when each row of the matrix is read in long runs.
    depth = max(depth for depth in _DEPTHS if inputs % (depth * parts) == 0 and stages(depth) >= 3)
    return DenseTiling(columns, parts, depth, stages(depth))
