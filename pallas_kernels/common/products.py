"""Products within a warp, as inline PTX."""

from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector
from jaxtyping import Array, Float32

from pallas_kernels.common.assembly import (
    Layout,
    int_type,
    joined,
    ptx,
    words_of,
)
from pallas_kernels.common.mosaic_private import (
    from_registers,
)


def scaled_products(
    terms: list[tuple[Array, Array, Float32[Array, "8"]]], layouts: tuple[Layout, Layout]
) -> Float32[Array, "4 256"]:
    """An array whose rows sum as those of `a * b * scale` do, over the terms `(a, b, scale)`.

    Each half of a row has a scale, which half a warp holds. `layouts` are those of the float32
    factors and of the scales. A thread sums its own products first, and scales only their sum.
    """
    factors, halves = layouts
    result_type = plgpu.ShapeDtypeStruct(terms[0][0].shape, np.dtype(np.float32), layout=factors)

    @plgpu.inline_mgpu(arg_types=(factors, factors, halves) * len(terms), return_type=result_type)
    def multiply(_: Any, *arrays: Any) -> mgpu.FragmentedArray:
        registers, tiled = arrays[0].registers.copy(), factors.to_mgpu()
        total = nothing = mgpu.c(-0.0, ir.F32Type.get())  # adding it takes no instruction
        for first in range(0, len(arrays), 3):
            a, b, scale = (array.registers.item() for array in arrays[first : first + 3])
            own = nothing
            for i in range(tiled.vector_length):
                own = llvm.intr_fma(vector.extract(a, [], [i]), vector.extract(b, [], [i]), own)
            total = llvm.intr_fma(own, vector.extract(scale, [], [0]), total)
        elements = [total, *[nothing] * (tiled.vector_length - 1)]
        registers.flat[0] = vector.from_elements(registers.item().type, elements)
        return from_registers(registers, tiled)

    return multiply(*(array for term in terms for array in term))


def product_in_warps(a: Array, b: Array, c: Float32[Array, "64 16"]) -> Float32[Array, "64 16"]:
    """`a @ b + c` for each warp's 16 rows of three accumulators. `a` and `b` are float16."""
    layout = plgpu.Layout.WGMMA

    @plgpu.inline_mgpu(
        arg_types=(layout,) * 3, return_type=plgpu.ShapeDtypeStruct(c.shape, c.dtype, layout=layout)
    )
    def multiply(_: Any, a: Any, b: Any, c: Any) -> mgpu.FragmentedArray:
        def of_columns(x: Any, half: int) -> list[ir.Value]:
            return words_of(*x.registers[0, half].flat)

        turn, registers = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", c.registers.copy()
        left = of_columns(a, 0) + of_columns(a, 1)
        for half in range(2):
            right = [ptx(turn, "=r,r", [word], 1)[0] for word in of_columns(b, half)]
            sums = _mma("f16", left, right, of_columns(c, half))
            for i, old in enumerate(c.registers[0, half].flat):
                registers[0, half].flat[i] = joined(sums[2 * i : 2 * i + 2], old.type)
        return from_registers(registers, c.layout)

    return multiply(a, b, c)


def product_of_rows(
    first: Array, second: Array, b: Array, layouts: tuple[Layout, Layout]
) -> Float32[Array, "32 16"]:
    """`[first @ b.T, second @ b.T]` for each warp's 8 rows of three bfloat16 arrays.

    `layouts` are theirs and the result's. Four threads share a row, and each holds 8 numbers at a
    time. An `mma` expects other columns there, but a sum does not care, if both factors agree.
    """
    factors, sums = layouts
    result_type = plgpu.ShapeDtypeStruct((32, 16), np.dtype(np.float32), layout=sums)

    @plgpu.inline_mgpu(arg_types=(factors,) * 3, return_type=result_type)
    def multiply(_: Any, *arrays: Any) -> mgpu.FragmentedArray:
        first, second, b = (words_of(*array.registers.flat) for array in arrays)
        tiled, total = sums.to_mgpu(), [mgpu.c(0, int_type(32))] * 4
        for i in range(0, len(b), 2):
            left = [first[i], second[i], first[i + 1], second[i + 1]]
            total = _mma("bf16", left, b[i : i + 2], total)
        registers = np.empty(tiled.registers_shape(result_type.shape), object)
        for i in range(2):
            pair = total[2 * i : 2 * i + 2]
            registers.flat[i] = joined(pair, tiled.registers_element_type(ir.F32Type.get()))
        return from_registers(registers, tiled)

    return multiply(first, second, b)


def _mma(kind: str, a: list[ir.Value], b: list[ir.Value], c: list[ir.Value]) -> list[ir.Value]:
    """The words of `a @ b + c` in one warp, for 16 rows, 8 columns and a sum of 16."""
    code = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    return ptx(code, "=r," * 4 + ",".join("r" * 10), [*a, *b, *c], 4)
