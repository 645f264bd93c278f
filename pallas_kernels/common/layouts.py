"""How tiles lie in registers and in shared memory."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32, Shaped

from pallas_kernels.common.assembly import Layout
from pallas_kernels.common.mosaic_private import tiled_layout

# The layout of a matmul's accumulator, for `wgmma` and `mma` alike, and of one value for each row
# or column of it.
ACCUMULATOR = plgpu.Layout.WGMMA
PER_ROW = ACCUMULATOR.reduce(1)
PER_COLUMN = ACCUMULATOR.reduce(0)


def swizzled(width: int, item_bytes: int = 2) -> tuple[Any, ...]:
    """The transforms that let tensor cores read a tile from shared memory."""
    columns = math.gcd(width, 128 // item_bytes)
    tiling = plgpu.TilingTransform((8, columns))  # type: ignore[abstract]
    return tiling, plgpu.SwizzleTransform(item_bytes * columns)  # type: ignore[abstract]


def contiguous(columns: int, vector: int | None = None) -> Layout:
    """Neighbouring threads hold neighbouring parts of a row, so global accesses coalesce."""
    vector = vector or (4 if columns % 32 else 8)  # so that a tile needs no more than 32 rows
    lanes = math.gcd(columns // vector, 32)
    rows = 32 // lanes
    tiling = plgpu.Tiling(((4 * rows, lanes * vector), (rows, lanes * vector), (vector,)))
    return tiled_layout(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def one_each(rows: int) -> Layout:
    """Each thread holds a part of just one row, of up to 128."""
    return contiguous(8 * 128 // rows, vector=8)


def for_copies(rows: int, width: int, item_bytes: int) -> Layout:
    """In which `cp.async` fills a tile, 16 bytes at a time unless it is too small."""
    columns = math.gcd(width, 128 // item_bytes)
    return contiguous(columns, vector=min(16 // item_bytes, rows * columns // 128))


def row_numbers(count: int, layout: Layout) -> Int32[Array, "count"]:
    """`0..count`, held by the threads that hold those rows of a tile in `layout`."""
    return plgpu.broadcasted_iota(jnp.int32, (count,), 0, layout=layout.reduce(1))


def column_numbers(shape: tuple[int, ...]) -> Int32[Array, "rows columns"]:
    """The column of each element of an accumulator."""
    return plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=ACCUMULATOR)


def broadcast_columns(values: Shaped[Array, "columns"], rows: int) -> Shaped[Array, "rows columns"]:
    """Repeats each column's value down the column."""
    return plgpu.layout_cast(lax.broadcast_in_dim(values, (rows, values.size), [1]), ACCUMULATOR)


def broadcast_rows(
    values: Shaped[Array, "rows"], columns: int, layout: Layout = ACCUMULATOR
) -> Shaped[Array, "rows columns"]:
    """Repeats each row's value along the row."""
    return plgpu.layout_cast(lax.broadcast_in_dim(values, (values.size, columns), [0]), layout)


def cut_columns(x: Array, count: int) -> list[Array]:
    """`count` equal parts of a tile, from left to right."""
    width = x.shape[1] // count
    return [x[:, i * width : (i + 1) * width] for i in range(count)]


def filled(shape: tuple[int, ...], value: float, layout: Layout, dtype: Any = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)
