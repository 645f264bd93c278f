"""The kernel that rounds tokens to fp8, since tensor cores take both factors in one width.

A thread block holds one token in registers, applies any norm, and scales its largest magnitude to
that of fp8.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.common import Ref, ptx
from pallas_kernels.common.launch import launch
from pallas_kernels.common.layouts import broadcast_rows, contiguous, filled, row_numbers
from pallas_kernels.matmul.fusion import Fusion
from pallas_kernels.matmul.scaled import BLOCK

_FP8 = jnp.float8_e4m3fn
_LARGEST = float(jnp.finfo(_FP8).max)
_TINY = 1e-30  # which stands for the size of a token of zeros
_AT_ONCE = 8  # blocks, one for each half of a warp


def run(
    fusion: Fusion,
    x: Float[Array, "tokens inputs"],
    gain: Float[Array, " inputs"] | None,
    room: int,
) -> tuple[Float[Array, "room inputs"], Float32[Array, " room"]]:
    """The values and the scale of each token, and then zeros. Only our kernels may read them."""
    inputs, layout = x.shape[1], contiguous(BLOCK)
    blocks, per_row = inputs // BLOCK, layout.reduce(1)

    def quantize_tokens(x: Ref, gain: Ref | None, out: tuple[Ref, Ref], shared: list[Ref]) -> None:
        token, row = lax.axis_index("token"), row_numbers(_AT_ONCE, layout)

        def places(first: Array | int) -> list[Array]:
            starts = range(0, blocks, _AT_ONCE)
            return [jnp.where(row + i < blocks, row + (first + i), -1) for i in starts]

        def read(ref: Ref, first: Array | int) -> list[Array]:
            return [ptx.gather(ref, place, layout).astype(jnp.float32) for place in places(first)]

        def scalars(ref: Ref) -> list[Array]:
            return [ref[i] for i in range(_AT_ONCE)]

        values = read(x, token * blocks)
        if gain is not None:
            squares = functools.reduce(jnp.add, (each * each for each in values))
            ptx.store_narrow(shared[1], squares.sum(axis=1), per_row)
            values = list(map(jnp.multiply, values, map(fusion.gain, read(gain, 0))))
        sizes = functools.reduce(jnp.maximum, map(jnp.abs, values))
        ptx.store_narrow(shared[0], sizes.max(axis=1), per_row)
        ptx.sync()
        tiny = filled((_AT_ONCE,), _TINY, per_row)
        largest = functools.reduce(jnp.maximum, scalars(shared[0]), tiny)
        factor, scale = broadcast_rows(_LARGEST / largest, BLOCK, layout), largest * (1 / _LARGEST)
        for place, value in zip(places(token * blocks), values, strict=True):
            ptx.scatter(out[0], place, (value * factor).astype(_FP8), layout)
        if gain is not None:
            scale *= fusion.scale(functools.reduce(jnp.add, scalars(shared[1])), inputs)
        ptx.scatter(out[1], jnp.where(row == 0, token, -1), scale, per_row)

    values, scales = launch(
        quantize_tokens,
        jax.tree.map(lambda array: array.reshape(-1, BLOCK), (x, gain)),
        (
            jax.ShapeDtypeStruct((room * blocks, BLOCK), _FP8),
            jax.ShapeDtypeStruct((room,), jnp.float32),
        ),
        [plgpu.SMEM((_AT_ONCE,), jnp.float32)] * 2,
        grid={"token": room},
        feeds_our_kernel=True,
    )
    return values.reshape(room, inputs), scales
