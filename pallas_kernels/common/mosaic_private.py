"""Every use of a private part of Mosaic GPU, and the check that this JAX has them all.

Any release of JAX may change these. The kernels then give way to XLA, rather than crash.
"""

import functools
import inspect
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

# The names under `mgpu` that the kernels depend on, each with its keywords. The members of
# its arrays and layouts have no underscore, but are no more public. Inline PTX uses them too.
NEEDED = {
    "FragmentedArray": ("_registers", "_layout", "_is_signed"),
    "FragmentedArray.foreach": (),
    "FragmentedArray.layout": (),
    "FragmentedArray.registers": (),
    "FragmentedArray.splat": (),
    "FragmentedArray.store_untiled": (),
    "FragmentedArray.transfer_tiled": (),
    "TiledLayout": ("_check_canonical", "tiling", "warp_dims", "lane_dims", "vector_dim"),
    "TiledLayout.canonicalize": (),
    "TiledLayout.registers_element_type": (),
    "TiledLayout.registers_shape": (),
    "TiledLayout.thread_idxs": (),
    "TiledLayout.vector_length": (),
    "fragmented_array.Tiling.tile_indices": (),
    "fragmented_array.Tiling.untile_indices": (),
    "utils.getelementptr": (),
    "utils.memref_ptr": (),
}


@functools.cache
def first_missing() -> str | None:
    """The first of `NEEDED` that this JAX lacks, or None."""
    for path, keywords in NEEDED.items():
        found: Any = mgpu
        for name in path.split("."):
            found = getattr(found, name, None)
        if found is None:
            return path
        for keyword in keywords:
            if keyword not in inspect.signature(found).parameters:
                return f"{path}({keyword}=...)"
    return None


def from_registers(
    registers: np.ndarray, layout: Any, *, is_signed: bool | None = None
) -> mgpu.FragmentedArray:
    """The array of which each thread holds `registers`. `is_signed` is None for floats."""
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)


def tiled_layout(
    tiling: Any, *, warp_dims: tuple[int, ...], lane_dims: tuple[int, ...], vector_dim: int
) -> Any:
    """`Layout.TILED`, for a tiling that may have dimensions of size 1, which that refuses."""
    layout = plgpu.Layout.TILED(tiling, warp_dims, lane_dims, vector_dim, _check_canonical=False)
    tiled: Any = layout.to_mgpu()
    canonical = tiled.canonicalize()
    return plgpu.Layout.TILED(
        canonical.tiling, canonical.warp_dims, canonical.lane_dims, canonical.vector_dim
    )


def pointer_to(ref: ir.Value) -> ir.Value:
    """The LLVM pointer to the first element of a memref."""
    return mgpu.utils.memref_ptr(ref)


def offset_pointer(pointer: ir.Value, offset: ir.Value, element_type: ir.Type) -> ir.Value:
    return mgpu.utils.getelementptr(pointer, [offset], element_type)


def swizzled_transfers(tile: ir.Value, swizzle: int, layout: Any, shape: tuple[int, ...]) -> Any:
    """For each register: a function that picks it from an array, and its address in `tile`."""
    transfers = mgpu.FragmentedArray.transfer_tiled(tile, swizzle, layout, shape, optimized=False)
    return ((select, address) for select, *_, address in transfers)
