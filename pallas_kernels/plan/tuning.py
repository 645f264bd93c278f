"""Tile sizes, chosen from the shape of the call and the size of the GPU."""

import dataclasses

from pallas_kernels.common.target import BARRIER_BYTES, MMA_ROWS, Target
from pallas_kernels.plan.mask import WORD_BITS
from pallas_kernels.plan.problem import Problem

# Of K and V for each worker. This saturates memory, and more only makes workers finish unevenly.
_BYTES_IN_FLIGHT = 128 << 10
# Such as a system prompt, and below it each prompt that has several samples.
PREFIX_LEVELS = 2
# A row with more queries for a KV head fills most of a tile by itself, so it joins no bundle.
MAX_BUNDLED_QUERIES = MMA_ROWS // 2
_FEW_ROWS = 16  # a prompt often has this many samples, and is read once for each bundle of them
_MANY_ROWS = 128  # so many often share a system prompt
_SPARE_WORKERS = 1 / 32  # the share of them that stream-K may leave idle to have more lanes
_STATE_BYTES = 1024  # for the softmax's state in the wide kernel; buffers are aligned to this
_LABEL_BYTES = 12 << 10  # for what the producer of chosen blocks says of each key
_MAX_WAVES = 32  # of thread blocks; a queue may have far more lines than items
_LONG_UNION = 32  # in KV tiles; beside so many, launching the combine kernel costs little
MIN_SPLIT = 2  # in KV tiles; in the work queue, shorter splits cost more than they save


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The tile sizes and the launch of one attention call."""

    queries: int  # in a query tile
    keys: int  # in a KV tile
    stages: int  # KV tiles in shared memory
    workers: int  # thread blocks that run at once
    stream_k: bool  # and not the work queue; it needs every row's queries to fit one tile
    fp8_stages: int = 0  # KV tiles waiting to be dequantized
    dequantizers: int = 0  # warpgroups that dequantize them
    may_split: bool = False  # and so needs the combine kernel
    lanes: int = 1  # KV heads whose workers go through the same pages side by side
    ping_pong: bool = False  # two consumers take turns to issue their matmuls
    prefix_levels: int = 0  # of shared prefixes that the schedule looks for
    column_parts: int = 1  # consumers that take the same queries, and divide the output's columns

    @property
    def consumers(self) -> int:
        """The warpgroups that share a tile on Hopper."""
        return -(-self.queries // MMA_ROWS) * self.column_parts

    @property
    def thread_blocks(self) -> int:
        """The most that a kernel without a counter for its queue launches."""
        return self.workers * (1 if self.stream_k else _MAX_WAVES)


def choose(problem: Problem, target: Target) -> Tiling:
    if problem.block_size:
        return _for_chosen_blocks(problem, target)
    one_query_tile = problem.max_queries <= MMA_ROWS
    for_kernel = (
        _for_wide if problem.is_wide else _for_hopper if target.has_wgmma else _for_portable
    )
    tiling = for_kernel(problem, target, one_query_tile)
    if problem.batch_invariant:
        tiling = dataclasses.replace(tiling, stream_k=False)
    if tiling.stream_k:
        lanes = _lanes(problem.kv_heads, tiling.workers)
        tiling = dataclasses.replace(tiling, lanes=lanes, workers=tiling.workers // lanes * lanes)
    if problem.width * problem.page_size <= tiling.keys * (1 if tiling.stream_k else MIN_SPLIT):
        return tiling
    levels = min(max(bundle_rows(problem, tiling) - 1, 0), PREFIX_LEVELS)
    return dataclasses.replace(tiling, may_split=not problem.batch_invariant, prefix_levels=levels)


def _lanes(kv_heads: int, workers: int) -> int:
    """As many as divide the heads and leave few workers over. Memory keeps the rest busy."""
    divisors = (n for n in range(1, kv_heads + 1) if kv_heads % n == 0)
    return max(n for n in divisors if workers % n <= _SPARE_WORKERS * workers)


def bundle_rows(problem: Problem, tiling: Tiling) -> int:
    """The most rows in a bundle. Only in the work queue may their queries take several tiles."""
    queries = problem.max_queries if tiling.stream_k else problem.group
    return _rows_that_fit(problem, queries, tiling.queries)


def _rows_that_fit(problem: Problem, row_queries: int, tile_queries: int) -> int:
    fit = tile_queries // row_queries if row_queries <= MAX_BUNDLED_QUERIES else 1
    return 1 if problem.has_ranges else min(problem.rows, problem.tokens, fit)


def _for_hopper(problem: Problem, target: Target, one_query_tile: bool) -> Tiling:
    dim = problem.head_dim
    # A thread block has registers for four warpgroups, or three with larger accumulators.
    warpgroups = 4 if dim <= 128 else 3
    is_one_enough = one_query_tile and (problem.block_size or not _needs_taller_bundles(problem))
    consumers = 1 if is_one_enough else min(2, warpgroups - 1 - problem.fp8)
    queries = consumers * MMA_ROWS
    room = target.shared_bytes - BARRIER_BYTES - 2 * queries * dim
    room -= _LABEL_BYTES * (problem.block_size > 0)
    if one_query_tile and not problem.fp8 and not problem.block_size:
        room = min(room, _BYTES_IN_FLIGHT)
    # A thread holds the output, one KV tile's scores and the previous one's weights at once. So
    # narrow values need only the room, unless every call must have the same KV tiles.
    key_bytes = 2 * (dim + problem.value_dim)
    has_room = room >= 2 * 128 * key_bytes and not (problem.fp8 or problem.batch_invariant)
    keys = 128 if dim <= 128 or (problem.value_dim <= 128 and has_room) else 64
    stage_bytes = keys * key_bytes
    tiling = Tiling(
        queries, keys, min(room // stage_bytes, 6), target.multiprocessors, one_query_tile
    )
    # Turns pay only when the softmax is long.
    ping_pong = consumers > 1 and (problem.has_bias or problem.soft_cap is not None)
    tiling = dataclasses.replace(tiling, ping_pong=ping_pong)
    if not problem.fp8:
        return tiling
    return dataclasses.replace(
        tiling,
        stages=2,
        fp8_stages=min((room - 2 * stage_bytes) // (stage_bytes // 2), 6),
        dequantizers=warpgroups - 1 - consumers,
    )


def _for_chosen_blocks(problem: Problem, target: Target) -> Tiling:
    """A tile has whole tokens, and at most as many as a word has bits.

    Of stream-K this has only the fixed order of items, which it takes if every row fits one tile.
    """
    queries = min(problem.max_q_len, WORD_BITS) * problem.group
    tiling = _for_hopper(problem, target, queries <= MMA_ROWS)
    queries = min(queries, tiling.queries // problem.group * problem.group)
    tiling = dataclasses.replace(tiling, queries=queries, stream_k=queries == problem.max_queries)
    has_few_tiles = problem.kv_heads * most_tiles(problem, tiling) <= tiling.workers
    steps = _most_steps(problem, tiling)
    may_split = steps > (MIN_SPLIT if has_few_tiles else _LONG_UNION)
    return dataclasses.replace(tiling, may_split=may_split)


def _most_steps(problem: Problem, tiling: Tiling) -> int:
    """The KV tiles of the longest union."""
    listed = tiling.queries // problem.group * problem.list_length * problem.block_size
    return -(-min(listed, problem.width * problem.page_size) // tiling.keys)


def most_splits(problem: Problem, tiling: Tiling) -> int:
    """Of a tile, with chosen blocks."""
    return -(-_most_steps(problem, tiling) // MIN_SPLIT) if tiling.may_split else 1


def most_tiles(problem: Problem, tiling: Tiling) -> int:
    """Of one KV head, with chosen blocks."""
    rows, tokens = min(problem.rows, problem.tokens), tiling.queries // problem.group
    return min(rows * -(-problem.max_q_len // tokens), rows + (problem.tokens - rows) // tokens)


def _needs_taller_bundles(problem: Problem) -> bool:
    """Whether one consumer's queries would be too few for the rows that may share a prefix.

    With an fp8 pool, a second consumer would take a dequantizer's place.
    """
    one, two = (_rows_that_fit(problem, problem.max_queries, n * MMA_ROWS) for n in (1, 2))
    wanted = _FEW_ROWS * (2 if min(problem.rows, problem.tokens) >= _MANY_ROWS else 1)
    return one < min(two, wanted) and not problem.fp8


def _for_wide(problem: Problem, target: Target, one_query_tile: bool) -> Tiling:
    dim, keys = problem.head_dim, 64
    queries_and_weights = 2 * MMA_ROWS * (dim + keys)
    room = target.shared_bytes - BARRIER_BYTES - _STATE_BYTES - queries_and_weights
    stages = min(room // (2 * problem.halves * keys * dim), 4)
    return Tiling(MMA_ROWS, keys, stages, target.multiprocessors, one_query_tile, column_parts=2)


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
    )


def for_d_q(problem: Problem, target: Target) -> Tiling:
    """Of the backward kernel that streams keys past queries, as the forward one does."""
    dim = problem.head_dim
    # A thread holds dQ and two matrices of scores, or three with a cap or ALiBi.
    keys = 128 if dim <= 128 and problem.soft_cap is None and not problem.alibi else 64
    tile_bytes = 2 * (dim + problem.value_dim)  # for each key, or for each query with its dO
    room = (target.shared_bytes - BARRIER_BYTES) // tile_bytes
    queries = 2 * MMA_ROWS if room >= 2 * MMA_ROWS + 2 * keys else MMA_ROWS
    stages = min((room - queries) // keys, 4)
    return Tiling(queries, keys, stages, target.multiprocessors, stream_k=False)


def for_d_kv(problem: Problem, target: Target) -> Tiling:
    """Of the backward kernel that streams queries past keys. `stages` counts blocks of queries.

    It has two consumers. Each takes half the keys if its registers hold both dK and dV, and
    otherwise one takes dK and the other dV.
    """
    dim = problem.head_dim
    keys = 2 * MMA_ROWS if dim <= 128 else MMA_ROWS
    tile_bytes = 2 * (dim + problem.value_dim)  # for each key, or for each query with its dO
    room = target.shared_bytes - BARRIER_BYTES - keys * tile_bytes
    stages = min(room // (MMA_ROWS * (tile_bytes + 3 * 4)), 4)
    return Tiling(2 * MMA_ROWS, keys, stages, target.multiprocessors, stream_k=False)
