"""Asynchronous gathers into shared memory, as inline PTX. Addresses are as in `ptx`."""

import operator
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm
from jaxtyping import Array, Int32

from pallas_kernels.common import Ref
from pallas_kernels.common.assembly import (
    READ_ONLY,
    SCALAR,
    Layout,
    accesses,
    int_type,
    ptx,
)
from pallas_kernels.common.mosaic_private import (
    offset_pointer,
    pointer_to,
    swizzled_transfers,
)
from pallas_kernels.common.ptx import sync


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

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, layout.reduce(1), plgpu.RefType(transforms)))
    def start(_: Any, ref: ir.Value, rows: mgpu.FragmentedArray, tile: ir.Value) -> None:
        i32, tiled = int_type(32), layout.to_mgpu()
        sources = np.empty(tiled.registers_shape(shape), object)
        for index, valid, address in accesses(ref, rows, shape, tiled):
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

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, SCALAR))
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
