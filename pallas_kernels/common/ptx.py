"""The few operations that Pallas has no primitive for, as inline PTX.

Each takes its addresses from an array, one for each row of the value. An address outside the
buffer reads zeros and writes nothing, which is what keeps the kernels inside their arguments.
"""

import functools
import math
import operator
from collections.abc import Iterator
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
from pallas_kernels.common.mosaic_private import (
    from_registers,
    offset_pointer,
    pointer_to,
    swizzled_transfers,
)

Layout = Any  # of an array over the threads of a warpgroup

_SCALAR = plgpu.Layout.WG_SPLAT(())
# From JAX 0.12 on, inline code must say that it does not write to a kernel's input.
_NO_WRITE: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
_READ_ONLY = plgpu.RefType(**_NO_WRITE)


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


def _accesses(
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


def _words(count: int, first: int) -> tuple[str, str]:
    """The type suffix and operand list of an access of `count` 32-bit words."""
    names = ", ".join(f"${first + i}" for i in range(count))
    return (f"v{count}.b32" if count > 1 else "b32"), f"{{{names}}}"


def _split(*registers: ir.Value) -> list[ir.Value]:
    """Their 32-bit words."""
    words = []
    for register in registers:
        count = mgpu.bitwidth(register.type) // 32
        packed = vector.bitcast(ir.VectorType.get((count,), int_type(32)), register)
        words += [vector.extract(packed, [], [i]) for i in range(count)]
    return words


def _joined(words: list[ir.Value], register_type: ir.Type) -> ir.Value:
    packed = vector.from_elements(ir.VectorType.get((len(words),), int_type(32)), words)
    return vector.bitcast(register_type, packed)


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
        arg_types=(_READ_ONLY, _row_layout(layout, ref.ndim)),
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
        for index, valid, address in _accesses(ref, rows, shape, tiled):
            words = ptx(code, "=r," * count + "b,l", [valid, address], count)
            registers[index] = _joined(words, register_type)
        return from_registers(registers, tiled, is_signed=signed)

    return load(ref, rows)


def scatter(
    ref: Ref, rows: Int32[Array, "n"], value: Shaped[Array, "n ..."], layout: Layout
) -> None:
    """`ref[rows] = value`, to global memory; columns past the buffer's are dropped."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _row_layout(layout, ref.ndim), layout))
    def store(_: Any, ref: ir.Value, rows: mgpu.FragmentedArray, value: Any) -> None:
        for index, valid, address in _accesses(ref, rows, value.shape, value.layout):
            words = _split(value.registers[index])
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
        for register, valid, address in _accesses(words, index, index.shape, index.layout):
            own = vector.extract(bits.registers[register], [], [0])
            ptx("@$0 red.shared.or.b32 [$1], $2;", "b,l,r", [valid, address, own])

    update(words, index, bits)


def zero_row(tile: Ref, row: Int32[Array, ""], transforms: tuple[Any, ...]) -> None:
    """`tile[row] = 0`, in swizzled shared memory. A swizzle only permutes within a row."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms), _SCALAR))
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
            return _split(*x.registers[0, half].flat)

        turn, registers = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", c.registers.copy()
        left = of_columns(a, 0) + of_columns(a, 1)
        for half in range(2):
            right = [ptx(turn, "=r,r", [word], 1)[0] for word in of_columns(b, half)]
            sums = _mma("f16", left, right, of_columns(c, half))
            for i, old in enumerate(c.registers[0, half].flat):
                registers[0, half].flat[i] = _joined(sums[2 * i : 2 * i + 2], old.type)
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
        first, second, b = (_split(*array.registers.flat) for array in arrays)
        tiled, total = sums.to_mgpu(), [mgpu.c(0, int_type(32))] * 4
        for i in range(0, len(b), 2):
            left = [first[i], second[i], first[i + 1], second[i + 1]]
            total = _mma("bf16", left, b[i : i + 2], total)
        registers = np.empty(tiled.registers_shape(result_type.shape), object)
        for i in range(2):
            pair = total[2 * i : 2 * i + 2]
            registers.flat[i] = _joined(pair, tiled.registers_element_type(ir.F32Type.get()))
        return from_registers(registers, tiled)

    return multiply(first, second, b)


def _mma(kind: str, a: list[ir.Value], b: list[ir.Value], c: list[ir.Value]) -> list[ir.Value]:
    """The words of `a @ b + c` in one warp, for 16 rows, 8 columns and a sum of 16."""
    code = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    return ptx(code, "=r," * 4 + ",".join("r" * 10), [*a, *b, *c], 4)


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
    scalar = plgpu.ShapeDtypeStruct((), np.dtype(bool), layout=_SCALAR)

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

    @plgpu.inline_mgpu(arg_types=(_SCALAR,))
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


def _plain_transfers(tile: ir.Value, layout: Any, shape: tuple[int, ...]) -> Iterator[Any]:
    """As `swizzled_transfers`, for a tile that lies row by row."""
    i32, element_type = int_type(32), ir.MemRefType(tile.type).element_type
    indices = np.ndindex(layout.registers_shape(shape))
    for index, element in zip(indices, layout.thread_idxs(shape), strict=True):
        row, column = (arith.index_cast(i32, x) for x in element)
        offset = arith.addi(arith.muli(row, mgpu.c(shape[1], i32)), column)
        offset = arith.muli(offset, mgpu.c(mgpu.bytewidth(element_type), i32))
        yield operator.itemgetter(index), offset_pointer(pointer_to(tile), offset, int_type(8))


def start_gather(
    ref: Ref, rows: Int32[Array, "n"], tile: Ref, layout: Layout, transforms: tuple[Any, ...]
) -> None:
    """Starts `tile[...] = ref[rows]`, from global to shared memory, with `cp.async`."""
    shape, item_bytes = tile.shape, tile.dtype.itemsize

    @plgpu.inline_mgpu(arg_types=(_READ_ONLY, layout.reduce(1), plgpu.RefType(transforms)))
    def start(_: Any, ref: ir.Value, rows: mgpu.FragmentedArray, tile: ir.Value) -> None:
        i32, tiled = int_type(32), layout.to_mgpu()
        sources = np.empty(tiled.registers_shape(shape), object)
        for index, valid, address in _accesses(ref, rows, shape, tiled):
            sources[index] = valid, address
        size = item_bytes * tiled.vector_length
        # Only 16-byte copies may bypass the L1 cache.
        code = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
        if transforms:
            transfers = swizzled_transfers(tile, transforms[1].swizzle, tiled, shape)
        else:
            transfers = _plain_transfers(tile, tiled, shape)
        for select, target in transfers:
            valid, address = select(sources)
            read = arith.select(valid, mgpu.c(size, i32), mgpu.c(0, i32))  # the rest is zeroed
            ptx(code, "r,l,r", [target, address, read])

    start(ref, rows, tile)


def _on_landing(code: str, landings: Ref, index: Array | int, operand: Array | int = 0) -> None:
    """A *landing* is a barrier for gathers, which those of Pallas cannot be. It takes two words."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _SCALAR, _SCALAR))
    def run(_: Any, landings: ir.Value, *scalars: mgpu.FragmentedArray) -> None:
        index, operand = (scalar.registers.item() for scalar in scalars)
        pointer = offset_pointer(pointer_to(landings), index, int_type(64))
        ptx(code, "r,r,~{memory}", [llvm.ptrtoint(int_type(32), pointer), operand])

    run(landings, jnp.int32(index), jnp.int32(operand))


def open_landing(landings: Ref, index: int) -> None:
    """Before its first use. Every thread of the warpgroup stores the same."""
    _on_landing("mbarrier.init.shared.b64 [$0], $1;", landings, index, 128)


def land_gathers(landings: Ref, index: Int32[Array, ""]) -> None:
    """The landing's phase ends when the gathers that the warpgroup has started are done."""
    _on_landing("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", landings, index)


def await_landing(landings: Ref, index: Int32[Array, ""], phase: Int32[Array, ""]) -> None:
    wait = "mbarrier.try_wait.parity.shared.b64 done, [$0], $1;"
    _on_landing(
        f"{{ .reg .pred done; AGAIN: {wait} @!done bra AGAIN; }}", landings, index, phase & 1
    )


def commit_gathers() -> None:
    """Closes a group of started gathers."""
    plgpu.inline_mgpu()(lambda _: ptx("cp.async.commit_group;", "", []) or None)()


def await_gathers(pending: int) -> None:
    """Waits until at most `pending` of the warpgroup's groups are unfinished."""
    plgpu.inline_mgpu()(lambda _: ptx(f"cp.async.wait_group {pending};", "", []) or None)()
    sync()
