"""The few operations that Pallas has no primitive for, as inline PTX.

Each takes its addresses from an array, one for each row of the value. An address outside the
buffer reads zeros and writes nothing, which is what keeps the kernels inside their arguments.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm, vector
from jaxtyping import Array, Bool, Float32, Int32, Shaped

from pallas_kernels.common import Ref
from pallas_kernels.common.assembly import (
    READ_ONLY,
    SCALAR,
    Layout,
    accesses,
    int_type,
    joined,
    ptx,
    words_of,
)
from pallas_kernels.common.mosaic_private import (
    from_registers,
    offset_pointer,
    pointer_to,
)


def _words(count: int, first: int) -> tuple[str, str]:
    """The type suffix and operand list of an access of `count` 32-bit words."""
    names = ", ".join(f"${first + i}" for i in range(count))
    return (f"v{count}.b32" if count > 1 else "b32"), f"{{{names}}}"


def _row_layout(layout: Layout, ndim: int) -> Layout:
    return layout.reduce(1) if ndim == 2 else layout


def gather(
    ref: Ref,
    rows: Int32[Array, "n"],
    layout: Layout,
    columns: int | None = None,
    *,
    once: bool = False,
) -> Shaped[Array, "n ..."]:
    """`ref[rows]`, from global memory; `columns` pads the rows with zeros to suit the layout.

    `once` marks a streaming load, whose data the caches evict first.
    """
    shape = (rows.size, columns or ref.shape[1]) if ref.ndim == 2 else rows.shape
    signed = True if jnp.issubdtype(ref.dtype, jnp.integer) else None
    policy = ".cs" if once else ""

    @plgpu.inline_mgpu(
        arg_types=(READ_ONLY, _row_layout(layout, ref.ndim)),
        return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout=layout),
    )
    def load(_: Any, ref: ir.Value, rows: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        tiled = layout.to_mgpu()
        register_type = tiled.registers_element_type(ir.MemRefType(ref.type).element_type)
        count = mgpu.bitwidth(register_type) // 32
        suffix, names = _words(count, 0)
        zero = "".join(f"mov.b32 ${i}, 0; " for i in range(count))
        code = f"{zero}@${count} ld.global{policy}.{suffix} {names}, [${count + 1}];"
        registers = np.empty(tiled.registers_shape(shape), object)
        for index, valid, address in accesses(ref, rows, shape, tiled):
            words = ptx(code, "=r," * count + "b,l", [valid, address], count)
            registers[index] = joined(words, register_type)
        return from_registers(registers, tiled, is_signed=signed)

    return load(ref, rows)


def scatter(
    ref: Ref, rows: Int32[Array, "n"], value: Shaped[Array, "n ..."], layout: Layout
) -> None:
    """`ref[rows] = value`, to global memory; columns past the buffer's are dropped."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _row_layout(layout, ref.ndim), layout))
    def store(_: Any, ref: ir.Value, rows: mgpu.FragmentedArray, value: Any) -> None:
        for index, valid, address in accesses(ref, rows, value.shape, value.layout):
            words = words_of(value.registers[index])
            suffix, names = _words(count := len(words), 2)
            code = f"@$0 st.global.{suffix} [$1], {names};"
            ptx(code, "b,l" + ",r" * count, [valid, address, *words])

    store(ref, rows, plgpu.layout_cast(value, layout))


def store_narrow(ref: Ref, value: Array, layout: Layout) -> None:
    """`ref[...] = value`, in a layout that Pallas refuses for its narrow accesses."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    def store(_: Any, ref: ir.Value, value: mgpu.FragmentedArray) -> None:
        value.store_untiled(ref, optimized=False)

    store(ref, value)


def take_ticket(counter: Ref, into: Ref) -> None:
    """Adds one to `counter[0]`, atomically, and leaves its old value in shared `into[0]`."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def take(_: Any, counter: ir.Value, into: ir.Value) -> None:
        address = llvm.ptrtoint(int_type(64), pointer_to(counter))
        with mgpu.single_thread(mgpu.ThreadSubset.WARPGROUP):
            [ticket] = ptx("atom.global.add.u32 $0, [$1], 1;", "=r,l", [address], 1)
            llvm.store(ticket, pointer_to(into))

    take(counter, into)


def set_bits(words: Ref, index: Int32[Array, "n"], bits: Int32[Array, "n"], layout: Layout) -> None:
    """`words[index] |= bits`, atomically, in shared memory."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
    def update(_: Any, words: ir.Value, index: Any, bits: Any) -> None:
        for register, valid, address in accesses(words, index, index.shape, index.layout):
            own = vector.extract(bits.registers[register], [], [0])
            ptx("@$0 red.shared.or.b32 [$1], $2;", "b,l,r", [valid, address, own])

    update(words, index, bits)


def zero_row(tile: Ref, row: Int32[Array, ""], transforms: tuple[Any, ...]) -> None:
    """`tile[row] = 0`, in swizzled shared memory. A swizzle only permutes within a row."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms), SCALAR))
    def zero(_: Any, tile: ir.Value, row: mgpu.FragmentedArray) -> None:
        i32 = int_type(32)
        _, chunks, rows, columns = ir.MemRefType(tile.type).shape
        words = columns // 2  # in one row of a chunk

        def divmod_(x: ir.Value, y: int) -> tuple[ir.Value, ir.Value]:
            return arith.divui(x, mgpu.c(y, i32)), arith.remui(x, mgpu.c(y, i32))

        group, within = divmod_(row.registers.item(), rows)
        thread = divmod_(mgpu.thread_idx(), 128)[1]
        for first in range(0, chunks * words, 128):
            chunk, word = divmod_(arith.addi(thread, mgpu.c(first, i32)), words)
            offset = group
            for size, index in ((chunks, chunk), (rows, within), (words, word)):
                offset = arith.addi(arith.muli(offset, mgpu.c(size, i32)), index)
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, chunk, mgpu.c(chunks, i32))):
                pointer = offset_pointer(pointer_to(tile), offset, i32)
                llvm.store(mgpu.c(0, i32), pointer)

    zero(tile, row)


def count_bits(x: Int32[Array, "..."], layout: Layout) -> Int32[Array, "..."]:
    @plgpu.inline_mgpu(
        arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    )
    def count(_: Any, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return x.foreach(lambda value, _: llvm.intr_ctpop(value), create_array=True, is_signed=True)

    return count(x)


def fma(a: Array, b: Array, c: Array, layout: Layout) -> Float32[Array, "..."]:
    """`a * b + c`, of float32 arrays of one shape, rounded once wherever it stands."""

    @plgpu.inline_mgpu(
        arg_types=(layout,) * 3, return_type=plgpu.ShapeDtypeStruct(a.shape, a.dtype, layout=layout)
    )
    def fuse(_: Any, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        tiled, code = layout.to_mgpu(), "fma.rn.f32 $0, $1, $2, $3;"
        registers = np.empty(arrays[0].registers.shape, object)
        for index, register in np.ndenumerate(arrays[0].registers):
            operands = (
                [vector.extract(array.registers[index], [], [i]) for array in arrays]
                for i in range(tiled.vector_length)
            )
            sums = [llvm.inline_asm(ir.F32Type.get(), each, code, "=f,f,f,f") for each in operands]
            registers[index] = vector.from_elements(register.type, sums)
        return from_registers(registers, tiled)

    return fuse(a, b, c)


def new_zeros(shape: tuple[int, ...], layout: Layout) -> Float32[Array, "..."]:
    """Zeros that are made where they stand. Only of those does ptxas see that a `wgmma` need not
    read them, and otherwise it clears a register for each.
    """

    @plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct(shape, np.dtype("f"), layout=layout))
    def make(_: Any) -> mgpu.FragmentedArray:
        tiled, zero = layout.to_mgpu(), ptx("mov.b32 $0, 0;", "=r", [], 1)
        register = joined(
            zero * tiled.vector_length, tiled.registers_element_type(ir.F32Type.get())
        )
        registers = np.empty(tiled.registers_shape(shape), object)
        registers.fill(register)
        return from_registers(registers, tiled)

    return make()


def plus_columns(
    x: Float32[Array, "rows"], columns: int, layout: Layout
) -> Float32[Array, "rows columns"]:
    """`x[:, None] + arange(columns)`, in one addition of a constant for each element.

    The same made of an iota would take a conversion too, or a register for each column.
    """
    shape = (x.size, columns)

    @plgpu.inline_mgpu(
        arg_types=(layout.reduce(1),),
        return_type=plgpu.ShapeDtypeStruct(shape, x.dtype, layout=layout),
    )
    def add(_: Any, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        tiled, f32 = layout.to_mgpu(), ir.F32Type.get()
        own_first = arith.index_cast(int_type(32), next(iter(tiled.thread_idxs(shape)))[1])
        registers = (
            x.broadcast_in_dim(shape, (0,), tiled) + arith.sitofp(f32, own_first)
        ).registers
        for index, register in np.ndenumerate(registers):
            first = tiled.tiling.untile_indices(index)[1]
            offsets = [mgpu.c(first + i, f32) for i in range(tiled.vector_length)]
            registers[index] = arith.addf(register, vector.from_elements(register.type, offsets))
        return from_registers(registers, tiled)

    return add(x)


def any_in_warp(flags: Bool[Array, "..."], layout: Layout) -> Bool[Array, ""]:
    """Whether any flag that this warp holds is set. The four warps may disagree."""
    scalar = plgpu.ShapeDtypeStruct((), np.dtype(bool), layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=scalar)
    def vote(_: Any, flags: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        own = [
            vector.extract(register, [], [i])
            for register in flags.registers.flat
            for i in range(layout.to_mgpu().vector_length)
        ]
        result = nvvm.vote_sync(mgpu.c(-1, int_type(32)), functools.reduce(arith.ori, own), "any")
        return mgpu.FragmentedArray.splat(result, (), is_signed=False)

    return vote(flags)


def sync() -> None:
    """Waits for the warpgroup's four warps: `commit_smem` without its costly fence."""
    plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def sync_thread_block() -> None:
    plgpu.inline_mgpu()(lambda _: ptx("bar.sync 0;", "~{memory}", []) or None)()


def pin(values: Any) -> Any:
    """Keeps the compiler from postponing the computation of `values`."""
    return jax.tree.map(jax.lax.optimization_barrier, values)


def end_block(natural: Int32[Array, ""]) -> None:
    """Keeps ptxas from moving later instructions before earlier ones, as `pin` does for LLVM.

    It is a loop that would repeat if `natural` were negative.
    """

    @plgpu.inline_mgpu(arg_types=(SCALAR,))
    def loop(_: Any, natural: mgpu.FragmentedArray) -> None:
        code = (
            "{ .reg .pred p; again: setp.lt.s32 p, $0, 0; @p nanosleep.u32 1; @p bra.uni again; }"
        )
        ptx(code, "r", [natural.registers.item()])

    loop(natural)


def relabel(x: Array, source: Layout, target: Layout) -> Array:
    """Changes between two layouts that give every thread the same elements in another order."""

    @plgpu.inline_mgpu(
        arg_types=(source,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=target)
    )
    def reorder(_: Any, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        tiled = target.to_mgpu()
        registers = np.empty(tiled.registers_shape(x.shape), object)
        for index, register in np.ndenumerate(x.registers):
            element = source.to_mgpu().tiling.untile_indices(index)
            registers[tiled.tiling.tile_indices(element)] = register
        return from_registers(registers, tiled)

    return reorder(x)
