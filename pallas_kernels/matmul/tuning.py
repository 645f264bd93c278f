"""Tile sizes of the GEMM kernels, chosen from the shape of the call and the size of the GPU."""

import dataclasses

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


GATED_TOKENS, GATED_DEPTH = 128, 64  # in a thread block's tile, and the inputs in a step
_TILE_COST = 32  # of a tile's epilogue and its share of reading the tokens, in columns


@dataclasses.dataclass(frozen=True)
class GatedTiling:
    """The tile sizes and the launch of one gated GEMM."""

    cluster: int  # thread blocks that share the rows of the matrix
    clusters: int  # that run at once
    columns: int  # of the result
    stages: int  # steps in shared memory


def choose_gated(tokens: int, inputs: int, outputs: int, target: Target) -> GatedTiling | None:
    """The tiling whose waves end soonest, or None if no tiling suits the shape."""
    cluster = 2 if tokens > GATED_TOKENS else 1
    clusters, tiles_down = target.multiprocessors // cluster, -(-tokens // (cluster * GATED_TOKENS))

    def cost(columns: int) -> int:
        return -(-tiles_down * (outputs // columns) // clusters) * (columns + _TILE_COST)

    widths = [columns for columns in range(32, 129, 16) if outputs % columns == 0]
    if inputs % GATED_DEPTH or not widths:
        return None
    columns = min(widths, key=cost)
    stage_bytes = 2 * GATED_DEPTH * (GATED_TOKENS + 2 * columns)
    stages = min((target.shared_bytes - BARRIER_BYTES) // stage_bytes, 8)
    return GatedTiling(cluster, clusters, columns, stages)
