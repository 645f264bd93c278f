"""What the kernels do with a chunk's tiles: address them, turn them and multiply them."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float32

from pallas_kernels.common import Ref, gathers
from pallas_kernels.common.assembly import Layout
from pallas_kernels.common.integers import Ints
from pallas_kernels.common.layouts import (
    ACCUMULATOR,
    PER_COLUMN,
    broadcast_columns,
    broadcast_rows,
    column_numbers,
    contiguous,
    row_numbers,
    swizzled,
)
from pallas_kernels.delta_rule.arrays import CHUNK, DIM, HALF, Spans

LOG2_E = math.log2(math.e)
COPY = contiguous(HALF)  # the layout of tiles on their way between global and shared memory
SQUARE = (CHUNK, CHUNK)


def tile(*shape: int, dtype: Any = jnp.bfloat16) -> Any:
    """Shared memory that tensor cores can read."""
    return plgpu.SMEM(shape, dtype, transforms=swizzled(HALF))


def places(layout: Layout = COPY) -> Ints:
    return row_numbers(CHUNK, layout)


def start_copy(source: Ref, rows: Ints, target: Ref) -> None:
    gathers.start_gather(source, rows, target, COPY, swizzled(HALF))


def await_copies() -> None:
    """Afterwards tensor cores may read them."""
    gathers.commit_gathers()
    gathers.await_gathers(0)
    plgpu.commit_smem()


def with_usable_slot(row: Spans, num_slots: int) -> Spans:
    """A slot outside the pool becomes -1, which makes all of its addresses negative."""
    return row._replace(slots=jnp.where((row.slots >= 0) & (row.slots < num_slots), row.slots, -1))


def token_rows(row: Spans, place: Ints, heads: int, head: Ints) -> Ints:
    """Where a head of the row's new tokens lies, and -1 for places that have no new token."""
    is_new = (place >= row.offset) & (place < row.end)
    return jnp.where(is_new, (place + (row.firsts - row.offset)) * heads + head, -1)


def tail_rows(row: Spans, place: Ints, heads: int, head: Ints) -> Ints:
    """Where a head's keys or values lie in the tail."""
    return place + (row.slots * heads + head) * CHUNK


def tail_gates(row: Spans, place: Ints, heads: int, head: Ints) -> Ints:
    return (place + row.slots * CHUNK) * heads + head


def if_held(row: Spans, place: Ints, address: Ints) -> Ints:
    return jnp.where(place < row.offset, address, -1)


def checkpoint_rows(row: Spans, value: Ints, heads: int, head: Ints) -> Ints:
    """A checkpoint is the transposed state, with a row for each feature of the values."""
    return value + (row.slots * heads + head) * DIM


def if_past_a_chunk(row: Spans, address: Ints) -> Ints:
    """Before that a row has no checkpoint, whatever its slot holds."""
    return jnp.where(0 * address + row.starts >= CHUNK, address, -1)


def is_in_turn(row: Spans, held: Ints) -> Bool[Array, "..."]:
    """Whether a slot that has taken `held` tokens can go on from the row's start."""
    starts = 0 * held + row.starts
    return (starts == 0) | ((starts <= held) & (held < starts + (CHUNK - row.offset)))


def transposed(ref: Ref) -> Array:
    return plgpu.load(ref.T, layout=ACCUMULATOR)


def by_column(ref: Ref) -> Array:
    """A vector in memory, repeated for each of a tile's rows."""
    return broadcast_columns(plgpu.load(ref, layout=PER_COLUMN, optimized=False), CHUNK)


def scaled(x: Array, by_row: Array) -> Array:
    return x.astype(jnp.float32) * broadcast_rows(by_row, x.shape[1])


def row_dots(a: Array, b: Array) -> Array:
    return (a.astype(jnp.float32) * b.astype(jnp.float32)).sum(axis=1)


def lag() -> Ints:
    """For each pair of a chunk's places, how much later the row's is than the column's."""
    return broadcast_rows(places(ACCUMULATOR), CHUNK) - column_numbers(SQUARE)


def decays(by_row: Array, columns: Array) -> Float32[Array, "chunk chunk"]:
    """`D`, from the running sums of the gates. It is 0 above the diagonal."""
    return jnp.where(lag() >= 0, jnp.exp2(broadcast_rows(by_row, CHUNK) - columns), 0.0)


def product(a: Any, b: Ref, plus: Array | None = None) -> Array:
    """`a @ b + plus`, in float32. `a` is in registers or in shared memory."""
    if plus is not None:
        return pl.run_state(lambda total: plgpu.wgmma(total, a, b))(plgpu.ACC.init(plus))

    def multiply(total: Ref) -> Array:
        plgpu.wgmma(total, a, b)
        return total[...]

    return pl.run_scoped(multiply, accumulator(b.shape[1]))


def accumulator(columns: int = CHUNK) -> Any:
    return plgpu.ACC((CHUNK, columns), jnp.float32)


def rounded(x: Array) -> Array:
    return x.astype(jnp.bfloat16)


def block_index(*sizes: int) -> list[Ints]:
    """The thread block's index along each axis. The first has no size, and the last is fastest."""
    rest, indices = lax.axis_index("thread_block"), list[Ints]()
    for size in reversed(sizes):
        rest, indices = lax.div(rest, size), [lax.rem(rest, size), *indices]
    return [rest, *indices]
