"""The GEMV kernel: one token times a large matrix, with a fused prologue and epilogue.

Each warp reads a row or two of the matrix from end to end, which memory serves faster than tiles.
Every warp also computes the norm for itself, which is cheaper than launching a kernel for it.
At its end it asks L2 for the start of the next matrix, so that memory stays busy between kernels.
With several matrices, one launch serves each of a few choices of a matrix by a token.
A matrix in fp8 is widened in registers, and its tokens stay as they are.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from pallas_kernels.common import Ref, products, ptx
from pallas_kernels.common.chain import is_chained
from pallas_kernels.common.integers import Ints, div, rem
from pallas_kernels.common.launch import await_inputs, launch
from pallas_kernels.common.layouts import contiguous, filled, row_numbers
from pallas_kernels.common.tracing import default_dtypes
from pallas_kernels.matmul.fusion import Fusion
from pallas_kernels.matmul.scaled import BLOCK, Scaled, values_of

_WARPS = 4  # in a thread block
_PIECE = 256  # the numbers that a warp reads at once
_AHEAD = 12 << 20  # bytes of the next matrix
_SMALL_MATRIX = 12 << 20  # weights
_LOADS = 4  # of weights that a thread has in flight (twice as many with a gate)
_EARLY_STEPS = 3  # in a chain, rows of up to so many steps of loads wait in registers

# The pieces of each row, the scales of each half, and the pieces of the gain.
_Weights = tuple[list[list[Array]], list[list[Array]], list[Array] | None]
_Sums = tuple[list[Array], Array]  # of each row, and of the inputs' squares


def takes(matrix: Array | Scaled, halves: int) -> bool:
    *_, height, inputs = values_of(matrix).shape
    fits = (
        matrix.suits_kernels(halves) if isinstance(matrix, Scaled) else matrix.dtype == jnp.bfloat16
    )
    return fits and height % (2 * _WARPS) == 0 and inputs % _PIECE == 0


@default_dtypes()
def run(
    fusion: Fusion,
    x: Array,
    matrix: Array | Scaled,
    gain: Array | None,
    residual: Array | None,
    following: Array | None,
    choices: Int32[Array, " choices"] | None = None,
) -> Array:
    """Gives a row for each of the `choices` in a stack of matrices. Tokens have equally many."""
    scales, runs = (matrix.scales, matrix.runs) if isinstance(matrix, Scaled) else (None, (1, 1))
    matrix = values_of(matrix)
    (tokens, inputs), height, halves = x.shape, matrix.shape[-2], fusion.halves
    count = 1 if choices is None else len(choices)
    # A warp has two rows for a gate, or to share the work of a norm. In fp8 it has twice as many.
    rows = (2 if halves == 2 or gain is not None else 1) * (1 if scales is None else 2)
    pieces, outputs = inputs // _PIECE, rows // halves
    at_once = _LOADS * halves // rows if scales is None else _LOADS
    if scales is not None and rows == 2 and pieces >= 2 * _LOADS:
        at_once *= 2  # so that a warp has as many bytes in flight as one with four rows
    layout, per_block = contiguous(_PIECE), contiguous(BLOCK)
    per_warp = layout.reduce(1)
    thread_blocks = height // (rows * _WARPS)  # of a matrix
    steps, early_steps = pl.cdiv(pieces, at_once), 0
    if is_chained.value and scales is None and steps * halves <= _EARLY_STEPS:
        early_steps = steps
    ahead = 0  # pieces for each thread block, of which one request takes up to 256
    # A small matrix is read so quickly that asking for it only delays the kernels in between.
    if following is not None and following.size > _SMALL_MATRIX and following.size % _PIECE == 0:
        ahead = min(_AHEAD // (following.dtype.itemsize * _PIECE * thread_blocks), 256)

    def gemv(
        x: Ref,
        matrix: Ref,
        gain: Ref | None,
        following: Ref,
        residual: Ref | None,
        choices: Ref | None,
        scales: Ref | None,
        out: Ref,
    ) -> None:
        warp = row_numbers(_WARPS, layout)
        firsts = [(lax.axis_index("thread_block") * outputs + i) * _WARPS for i in range(outputs)]
        starts = [first * halves + half for first in firsts for half in range(halves)]
        token = 0 * warp
        if choices is not None:
            choice = div(lax.axis_index("thread_block"), thread_blocks)
            starts = [start + (choices[choice] - choice) * height for start in starts]
            token += div(choice, count // tokens)

        def read(ref: Ref, row: Ints, step: Ints | int, once: bool = False) -> list[Array]:
            some = [step * at_once + i for i in range(at_once)]
            addresses = [jnp.where(piece < pieces, row * pieces + piece, -1) for piece in some]
            return [ptx.gather(ref, address, layout, once=once) for address in addresses]

        def read_scales(ref: Ref, start: Ints, step: Ints | int) -> list[Array]:
            """Those of the first row of the run, which other thread blocks have left in L2.

            Half a warp reads a block. Past a row's end the weights are zeros.
            """
            start -= rem(div(start, halves), runs[halves - 1]) * halves
            first = start * (2 * pieces) + rem(row_numbers(2 * _WARPS, per_block), 2)
            some = [jnp.minimum(step * at_once + i, pieces - 1) for i in range(at_once)]
            return [ptx.gather(ref, first + 2 * piece, per_block.reduce(1)) for piece in some]

        def dot(weights: list[Array], scales: list[Array], values: list[Array]) -> Array:
            if not scales:
                return _dot(weights, values)
            wide = [piece.astype(jnp.float16).astype(jnp.float32) for piece in weights]
            terms = list(zip(wide, values, scales, strict=True))
            return products.scaled_products(terms, (layout, per_block.reduce(1))).sum(axis=1)

        def read_weights(step: Ints | int) -> _Weights:
            of_rows = [read(matrix, warp * halves + start, step, once=True) for start in starts]
            of_scales = [
                [] if scales is None else read_scales(scales, x, step) for x in starts[:halves]
            ]
            return of_rows, of_scales, None if gain is None else read(gain, 0 * warp, step)

        def absorb(step: Ints | int, carry: _Sums, early: _Weights | None = None) -> _Sums:
            (sums, squares), (weights, of_scales, gains) = carry, early or read_weights(step)
            values = [value.astype(jnp.float32) for value in read(x, token, step)]
            if gains is not None:
                squares += _dot(values, values)
                values = list(map(jnp.multiply, values, map(fusion.gain, gains)))
            each = zip(sums, weights, of_scales * outputs, strict=True)
            return [old + dot(new, scales, values) for old, new, scales in each], squares

        early = list(map(read_weights, range(early_steps)))
        await_inputs()
        residuals = [
            None
            if residual is None
            else plgpu.load(residual.at[pl.ds(first, _WARPS)], layout=per_warp, optimized=False)
            for first in firsts
        ]
        zero = filled((_WARPS,), 0.0, per_warp)
        carry = [zero] * rows, zero
        for step, weights in enumerate(early):
            carry = absorb(step, carry, weights)
        sums, squares = (
            carry if early_steps == steps else lax.fori_loop(early_steps, steps, absorb, carry)
        )
        if ahead:
            plgpu.async_prefetch(following.at[pl.ds(lax.axis_index("thread_block") * ahead, ahead)])
        scale = None if gain is None else fusion.scale(squares, inputs)
        for i, first in enumerate(firsts):
            value = fusion.epilogue(sums[i * halves : (i + 1) * halves], scale, residuals[i])
            ptx.store_narrow(out.at[pl.ds(first, _WARPS)], value.astype(out.dtype), per_warp)

    in_pieces = jax.tree.map(
        lambda array: array.reshape(-1, _PIECE), (x, matrix, gain, following if ahead else None)
    )
    out = launch(
        gemv,
        (
            *in_pieces,
            None if residual is None else residual[0],
            choices,
            None if scales is None else scales.ravel(),
        ),
        jax.ShapeDtypeStruct((count * height // halves,), x.dtype),
        grid={"thread_block": count * thread_blocks},
        reads_weights_first=choices is None,
    )
    return out.reshape(count, -1)


def _dot(left: list[Array], right: list[Array]) -> Array:
    first, *rest = (a.astype(jnp.float32) * b for a, b in zip(left, right, strict=True))
    return sum(rest, first).sum(axis=1)
