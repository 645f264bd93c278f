"""The inverse of `I - L`, for a chunk's strictly lower triangular `L`.

Each warp inverts its own block of the diagonal in its registers, by joining ever larger blocks.
Forward substitution then gives the other blocks. Both are stable where keys repeat, and a series in
powers of `L` is not. The entries are small, so they are multiplied in float16, which is the more
precise.
"""

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.common import Ref, products, ptx
from pallas_kernels.common.layouts import (
    ACCUMULATOR,
    broadcast_rows,
    column_numbers,
    cut_columns,
    filled,
)
from pallas_kernels.delta_rule import tiles
from pallas_kernels.delta_rule.arrays import CHUNK

_BLOCK = 16  # a warp's rows
_BLOCKS = CHUNK // _BLOCK
_GOLDEN = 40503  # 2 ** 16 over the golden ratio, whose multiples are spread evenly


def invert(
    lower: Float32[Array, "chunk chunk"], factors: Float32[Array, " chunk"], scratch: Ref
) -> BFloat16[Array, "chunk chunk"]:
    """`L` is `lower` less its diagonal, with a factor for each row. `scratch` has two tiles."""
    own, parts = tiles.places(ACCUMULATOR) >> 4, cut_columns(lower, _BLOCKS)
    is_own = [broadcast_rows(own, _BLOCK) == i for i in range(_BLOCKS)]
    blocks = parts[0]
    for flags, part in zip(is_own[1:], parts[1:], strict=True):
        blocks = jnp.where(flags, part, blocks)
    rest = [tiles.scaled(part, jnp.where(own > i, factors, 0.0)) for i, part in enumerate(parts)]
    below = ptx.pin(_narrow(jnp.concatenate(rest, axis=1)))
    blocks = _invert_blocks(tiles.scaled(blocks, factors))
    diagonal = jnp.concatenate([jnp.where(flags, blocks, 0.0) for flags in is_own], axis=1)

    scratch[0] = _narrow(diagonal)
    plgpu.commit_smem()
    scratch[1] = _narrow(tiles.product(below, scratch.at[0]))
    plgpu.commit_smem()
    inverse = diagonal
    for _ in range(_BLOCKS - 1):  # each makes one more band of blocks right
        inverse = tiles.product(_narrow(inverse), scratch.at[1], diagonal)
    return _dithered(inverse)


def _dithered(x: Float32[Array, "chunk chunk"]) -> BFloat16[Array, "chunk chunk"]:
    """Rounds each row at another threshold.

    Where a key repeats the rows are alike, and their errors would otherwise add up in the state.
    """
    threshold = (tiles.places(ACCUMULATOR) * _GOLDEN) & 0xFFFF
    bits = lax.bitcast_convert_type(x, jnp.int32) + broadcast_rows(threshold, CHUNK)
    return tiles.rounded(lax.bitcast_convert_type(bits & ~0xFFFF, jnp.float32))


def _invert_blocks(lower: Float32[Array, "chunk block"]) -> Float32[Array, "chunk block"]:
    rows = broadcast_rows(tiles.places(ACCUMULATOR) & (_BLOCK - 1), _BLOCK)
    apart, zeros = rows ^ column_numbers(lower.shape), filled(lower.shape, 0.0, ACCUMULATOR)
    inverse = jnp.where(apart == 0, 1.0, jnp.where(apart == 1, lower, 0.0))
    for level in range(1, (_BLOCK - 1).bit_length()):
        corners, narrow = _narrow(jnp.where(apart >> level == 1, lower, 0.0)), _narrow(inverse)
        corners = _narrow(products.product_in_warps(narrow, corners, zeros))
        inverse = products.product_in_warps(corners, narrow, inverse)
    return inverse


def _narrow(x: Array) -> Array:
    return x.astype(jnp.float16)
