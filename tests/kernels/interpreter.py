"""JAX's GPU interpreter, with the gaps filled that these kernels would fall into.

It cannot run inline PTX, so that is replaced by plain Pallas models that touch
the same memory. A race raises.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, shared_memory
from jax._src.pallas.mosaic_gpu.interpret.race_detection_state import GPURaceDetectionState
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import gathers, products, ptx


def gather(ref, rows, layout, columns=None, once=False):
    """Only its last row is checked for races, since reading row by row would be slow."""
    valid = (rows >= 0) & (rows < ref.shape[0])
    with jax.named_scope("unchecked"):
        values = ref[...][jnp.where(valid, rows, 0)]

    @pl.when(valid.any())
    def _():
        ref[jnp.where(valid, rows, 0).max()]

    if ref.ndim == 1:
        return jnp.where(valid, values, 0)
    values = jnp.where(valid[:, None], values, 0)
    return jnp.pad(values, ((0, 0), (0, (columns or ref.shape[1]) - ref.shape[1])))


def scatter(ref, rows, value, layout):
    value = value[:, : ref.shape[1]] if ref.ndim == 2 else value

    @pl.loop(0, rows.size)
    def _(i):
        @pl.when((rows[i] >= 0) & (rows[i] < ref.shape[0]))
        def _():
            ref[rows[i]] = value[i]


def start_gather(ref, rows, tile, layout, transforms):
    tile[...] = gather(ref, rows, layout)


def commit_gathers():
    """The models' copies are done at once."""


def await_gathers(pending):
    """Likewise."""


def open_landing(landings, index):
    """With nothing to wait for, a landing only makes the copies visible."""


def land_gathers(landings, index):
    plgpu.commit_smem()


def await_landing(landings, index, phase):
    pass


def store_narrow(ref, value, layout):
    ref[...] = value


def take_ticket(counter, into):
    with jax.named_scope("unchecked"):
        ticket = counter[0]
        counter[0] = ticket + 1
    into[0] = ticket


def zero_row(tile, row, transforms):
    tile[pl.ds(row, 1)] = jnp.zeros((1, tile.shape[1]), tile.dtype)


def set_bits(words, index, bits, layout):
    is_own = index[:, None] == jnp.arange(len(words), dtype=jnp.int32)[None]
    words[...] |= jnp.bitwise_or.reduce(jnp.where(is_own, bits[:, None], 0), axis=0)


def count_bits(x, layout):
    return jax.lax.population_count(x)


def fma(a, b, c, layout):
    def exactly(a, b, c):
        with np.errstate(all="ignore"):
            return np.float32(np.float64(a) * np.float64(b) + np.float64(c))

    return jax.pure_callback(exactly, jax.ShapeDtypeStruct(a.shape, a.dtype), a, b, c)


def scaled_products(terms, layouts):
    return sum(a * b * scale.reshape(4, 2).repeat(128, axis=1) for a, b, scale in terms)


def product_in_warps(a, b, c):
    a, b = (x.astype(jnp.float32).reshape(4, 16, 16) for x in (a, b))
    return (a @ b).reshape(c.shape) + c


def new_zeros(shape, layout):
    return jnp.zeros(shape, jnp.float32)


def plus_columns(x, columns, layout):
    return x[:, None] + jnp.arange(columns, dtype=x.dtype)[None]


def any_in_warp(flags, layout):
    return flags.any()


def end_block(natural):
    pass


def sync():
    """The interpreter runs a warpgroup as one thread."""


def wgmma(accumulator, a, b):
    """The interpreter does not check a product's operands for races, so they are also read."""
    b[...]
    plgpu.commit_smem()  # the real read is by the tensor cores, and needs no fence
    primitives.wgmma(accumulator, a, b)


class _NumPyInOneOrder:
    """NumPy, but a product does not depend on its shape, as with tensor cores and unlike BLAS."""

    def __getattr__(self, name):
        return getattr(np, name)

    def matmul(self, a, b, dtype):
        return np.matmul(a, b, dtype=np.float64).astype(dtype)


def _exempting_private_memory(check):
    """Registers belong to one thread, and an atomic operation cannot race."""
    registers = shared_memory.get_memory_space_idx(plgpu.MemorySpace.REGS)

    def filtered(self, thread, clock, key, access, source_info=None):
        unchecked = source_info and "unchecked" in str(source_info.name_stack)
        if key.memory_space_id != registers and not unchecked:
            check(self, thread, clock, key, access, source_info)

    return filtered


def _modelled(module, *models):
    return mock.patch.multiple(module, **{model.__name__: model for model in models})


@contextlib.contextmanager
def interpreter():
    memory = gather, scatter, store_narrow, take_ticket, zero_row, set_bits
    arithmetic = count_bits, fma, new_zeros, plus_columns
    landings = open_landing, land_gathers, await_landing
    races = GPURaceDetectionState
    gpu_callbacks.reset_gpu_interpret_mode_state()
    with (
        _modelled(ptx, *memory, *arithmetic, any_in_warp, sync, end_block),
        _modelled(gathers, start_gather, commit_gathers, await_gathers, *landings),
        _modelled(products, product_in_warps, scaled_products),
        mock.patch.object(gpu_callbacks, "np", _NumPyInOneOrder()),
        mock.patch.multiple(
            plgpu,
            wgmma=wgmma,
            async_prefetch=lambda ref: None,
            griddepcontrol_wait=lambda: None,
            griddepcontrol_launch_dependents=lambda: None,
        ),
        mock.patch.object(
            primitives, "wgmma_accumulator_store", lambda ref, x: jax.ref.set(ref, ..., x)
        ),
        mock.patch.multiple(
            races,
            check_read=_exempting_private_memory(races.check_read),
            check_write=_exempting_private_memory(races.check_write),
        ),
        # The interpreter's callbacks cannot be rematerialised.
        mock.patch.object(jax, "checkpoint", lambda function, **_: function),
        plgpu.force_gpu_interpret_mode(
            plgpu.InterpretGPUParams(detect_races=True, on_race="raise")
        ),
    ):
        yield
        jax.effects_barrier()
