"""Tile sizes of the GEMM kernels, chosen from the shape of the call and the size of the GPU."""

import dataclasses
import math

from pallas_kernels.common.target import BARRIER_BYTES, MMA_ROWS, Target

_DEPTHS = (64, 128, 256)
_MAX_MATRIX_ROWS = 224  # in a thread block: more do not fit its registers
_SPLIT_K_COST = 1 << 14  # of the split-K reduction, in weights read
_WAVE_COST = 1 << 14  # of filling the pipeline at the start of a wave, in weights read
# The multiprocessors of the largest Hopper card. A matrix that it cannot take in one wave is left
# to XLA on every card. Smaller cards take the same matrices as it does, if need be in more waves.
_FULL_WAVE = 132


@dataclasses.dataclass(frozen=True)
class GemmTiling:
    """The tile sizes and the launch of one GEMM."""

    columns: int  # of the result, for a cluster of thread blocks
    splits: int  # split-K: the thread blocks of a cluster, which divide the inputs
    depth: int  # inputs in a step
    stages: int  # steps in shared memory


def choose_gemm(
    tokens: int, inputs: int, outputs: int, halves: int, target: Target
) -> GemmTiling | None:
    """The tiling in which a multiprocessor reads the least, in one wave if that is possible.

    `halves` is 2 if each output has a gate. Returns None if no tiling suits the shape.
    """

    def thread_blocks(cut: tuple[int, int]) -> int:
        columns, splits = cut
        return outputs // columns * splits

    def cost(cut: tuple[int, int]) -> tuple[bool, int]:
        columns, splits = cut
        waves = -(-thread_blocks(cut) // target.multiprocessors)
        # The tokens come from L2, at about half the cost.
        traffic = inputs // splits * (halves * columns + tokens // 2)
        return waves > 1, waves * (traffic + _WAVE_COST + (splits > 1) * _SPLIT_K_COST)

    # With larger clusters some multiprocessors stay empty.
    cuts = [
        (columns, splits)
        for splits in (1, 2)
        for columns in range(8 * splits, _MAX_MATRIX_ROWS // halves + 1, 8 * splits)
        if outputs % columns == 0 and inputs % (_DEPTHS[0] * splits) == 0
    ]
    if not any(thread_blocks(cut) <= _FULL_WAVE for cut in cuts):
        return None
    columns, splits = min(cuts, key=cost)

    def stages(depth: int) -> int:
        stage_bytes = 2 * depth * (halves * columns + MMA_ROWS + 1)
        return min((target.shared_bytes - BARRIER_BYTES) // stage_bytes, 8)

    # Memory is fastest when each row of the matrix is read in long runs.
    depth = max(depth for depth in _DEPTHS if inputs % (depth * splits) == 0 and stages(depth) >= 3)
    return GemmTiling(columns, splits, depth, stages(depth))


SKINNY_TILE = 8  # columns of the result, and half the tokens that the kernel takes
_SKINNY_SHARE = 256  # the most inputs of a warp, whose registers hold all that it reads


def choose_skinny(tokens: int, inputs: int, outputs: int, target: Target) -> int | None:
    """The warpgroups of a thread block, or None if the matmul needs more than one step or wave."""
    has_few = tokens <= 2 * SKINNY_TILE and outputs <= SKINNY_TILE * target.multiprocessors
    # A warp reads 32 inputs at a time.
    counts = [
        n for n in range(1, 5) if inputs % (4 * n * 32) == 0 and inputs <= 4 * n * _SKINNY_SHARE
    ]
    return max(counts) if counts and has_few and outputs % SKINNY_TILE == 0 else None


PERSISTENT_DEPTH = 64  # the inputs in a step
SHALLOWEST_STEP = 16  # of a grouped GEMM, whose sizes may not allow that
NARROWEST_TILE = 32  # in columns of the result
_WIDEST_MMA = 256
_MOST_STAGES = 16
_TILE_COST = 64  # of a tile's epilogue and its share of reading the tokens, in rows of the matrix


@dataclasses.dataclass(frozen=True)
class PersistentTiling:
    """The tile sizes and the launch of one persistent GEMM."""

    consumers: int  # warpgroups of a thread block, each with tokens of its own
    cluster: int  # thread blocks that share the rows of the matrix
    clusters: int  # that run at once
    columns: int  # of the result
    depth: int  # what a step sums over
    stages: int  # steps in shared memory

    @property
    def rows(self) -> int:
        return self.consumers * MMA_ROWS


def choose_persistent(
    tokens: int, inputs: int, outputs: int, halves: int, target: Target
) -> PersistentTiling | None:
    """The tiling whose waves end soonest, or None if no tiling suits the shape."""
    consumers = 2 if tokens > MMA_ROWS else 1
    cluster = 2 if tokens > consumers * MMA_ROWS else 1
    tiles_down = -(-tokens // (cluster * consumers * MMA_ROWS))
    widths = [n for n in range(NARROWEST_TILE, _WIDEST_MMA // halves + 1, 16) if outputs % n == 0]
    if inputs % PERSISTENT_DEPTH or not widths:
        return None
    return _soonest(
        consumers, cluster, PERSISTENT_DEPTH, tiles_down, outputs, widths, halves, target
    )


def choose_fp8(
    tokens: int, groups: int | None, outputs: int, halves: int, target: Target
) -> PersistentTiling:
    """For one matrix or for groups. Widths are powers of two, as runs of equal scales are."""
    consumers = 2 if tokens > (groups or 1) * MMA_ROWS else 1
    cluster = 2 if groups is None and tokens > consumers * MMA_ROWS else 1
    tiles_down = -(-tokens // (cluster * consumers * MMA_ROWS))
    if groups is not None:
        tiles_down = max(tiles_down, min(groups, tokens // SHALLOWEST_STEP))
    widest = _WIDEST_MMA * consumers // 2 // halves
    widths = [n for n in (32, 64, 128, 256) if n <= widest and outputs % n == 0]
    # A step has as many bytes as in 16 bits.
    cut = _soonest(
        consumers, cluster, PERSISTENT_DEPTH, tiles_down, outputs, widths, halves, target
    )
    clusters = cut.clusters if groups is None else target.multiprocessors
    return dataclasses.replace(cut, depth=2 * PERSISTENT_DEPTH, clusters=clusters)


def group_alignment(rows: int, groups: int) -> int:
    """What each group is padded to: a whole step of `choose_outer`, and more if that is cheap."""
    return PERSISTENT_DEPTH if rows >= groups * PERSISTENT_DEPTH else SHALLOWEST_STEP


def choose_grouped(
    rows: int, groups: int, inputs: int, outputs: int, halves: int, target: Target
) -> PersistentTiling:
    """The tiling for groups of about equal size. A tile's sides are multiples of its depth."""
    consumers = 2 if rows > groups * MMA_ROWS else 1
    tiles_down = max(rows // (consumers * MMA_ROWS), min(groups, rows // SHALLOWEST_STEP))
    depth = math.gcd(inputs, outputs, PERSISTENT_DEPTH)
    # Small groups are bound by memory, and with narrower tiles the last wave is shorter.
    widest = _WIDEST_MMA * consumers // 2
    widths = [n for n in range(depth, widest // halves + 1, depth) if outputs % n == 0]
    tiling = _soonest(consumers, 1, depth, tiles_down, outputs, widths, halves, target)
    # Uneven groups make more tiles.
    return dataclasses.replace(tiling, clusters=target.multiprocessors)


def choose_outer(
    groups: int, alignment: int, height: int, width: int, target: Target
) -> PersistentTiling:
    """The tiling of each group's [height, width] result."""
    consumers = 2 if height > MMA_ROWS else 1
    tiles_down = groups * -(-height // (consumers * MMA_ROWS))
    depth = math.gcd(alignment, height, width, PERSISTENT_DEPTH)
    widths = [n for n in range(depth, _WIDEST_MMA + 1, depth) if width % n == 0]
    return _soonest(consumers, 1, depth, tiles_down, width, widths, 1, target)


def _soonest(
    consumers: int,
    cluster: int,
    depth: int,
    tiles_down: int,
    outputs: int,
    widths: list[int],
    halves: int,
    target: Target,
) -> PersistentTiling:
    """The tiling with that one of the `widths` whose waves end soonest."""
    clusters = target.multiprocessors // cluster

    def cost(columns: int) -> int:
        return -(-tiles_down * (outputs // columns) // clusters) * (halves * columns + _TILE_COST)

    columns = min(widths, key=cost)
    stage_bytes = 2 * depth * (consumers * MMA_ROWS + halves * columns)
    stages = min((target.shared_bytes - BARRIER_BYTES) // stage_bytes, _MOST_STAGES)
    clusters = min(tiles_down * (outputs // columns), clusters)
    return PersistentTiling(consumers, cluster, clusters, columns, depth, stages)
