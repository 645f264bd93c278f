"""What all inline PTX is made with: the call itself, and the words and addresses of registers."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.common.mosaic_private import (
    pointer_to,
)

Layout = Any  # of an array over the threads of a warpgroup

SCALAR = plgpu.Layout.WG_SPLAT(())
# From JAX 0.12 on, inline code must say that it does not write to a kernel's input.
_NO_WRITE: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
READ_ONLY = plgpu.RefType(**_NO_WRITE)


def int_type(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def ptx(code: str, constraints: str, operands: list[ir.Value], results: int = 0) -> list[ir.Value]:
    """Runs `code`, whose first `results` operands are 32-bit outputs."""
    word = int_type(32)
    types = {0: ir.Type.parse("!llvm.void"), 1: word}
    result_type = types.get(results) or llvm.StructType.get_literal([word] * results)
    result = llvm.inline_asm(result_type, operands, code, constraints, has_side_effects=True)
    if results == 1:
        return [result]
    return [llvm.extractvalue(word, result, [i]) for i in range(results)]


def accesses(
    ref: ir.Value, rows: mgpu.FragmentedArray, shape: tuple[int, ...], layout: Any
) -> Iterator[tuple[tuple[int, ...], ir.Value, ir.Value]]:
    """For each register of a value: its index, whether it is in bounds, and its address."""
    i32, i64 = int_type(32), int_type(64)
    ref_type = ir.MemRefType(ref.type)
    length, width = ref_type.shape[0], math.prod(ref_type.shape[1:])
    stride = ref_type.get_strides_and_offset()[0][0]  # more than `width` in a slice of columns
    base = llvm.ptrtoint(i64, pointer_to(ref))
    item_bytes = mgpu.bytewidth(ref_type.element_type)
    if len(shape) == 2:
        rows = rows.broadcast_in_dim(shape, (0,), layout)
        first = arith.index_cast(i64, next(iter(layout.thread_idxs(shape)))[1])
        base = arith.addi(base, arith.muli(first, mgpu.c(item_bytes, i64)))
    for index, register in np.ndenumerate(rows.registers):
        row = vector.extract(register, [], [0])
        valid = arith.cmpi(arith.CmpIPredicate.ult, row, mgpu.c(length, i32))
        offset = arith.muli(arith.extui(i64, row), mgpu.c(stride * item_bytes, i64))
        address = arith.addi(base, offset)
        if len(shape) == 2:
            # Added last, a constant becomes part of the instruction, so a row needs one address.
            further = int(layout.tiling.untile_indices(index)[1])
            address = arith.addi(address, mgpu.c(further * item_bytes, i64))
            if shape[1] > width:
                is_inside = arith.cmpi(arith.CmpIPredicate.slt, first, mgpu.c(width - further, i64))
                valid = arith.andi(valid, is_inside)
        yield index, valid, address


def words_of(*registers: ir.Value) -> list[ir.Value]:
    """Their 32-bit words."""
    words = []
    for register in registers:
        count = mgpu.bitwidth(register.type) // 32
        packed = vector.bitcast(ir.VectorType.get((count,), int_type(32)), register)
        words += [vector.extract(packed, [], [i]) for i in range(count)]
    return words


def joined(words: list[ir.Value], register_type: ir.Type) -> ir.Value:
    packed = vector.from_elements(ir.VectorType.get((len(words),), int_type(32)), words)
    return vector.bitcast(register_type, packed)
