"""Pools in pinned host memory.

XLA cannot gather from host memory or scatter into it, but it can copy a slice. Pages therefore
cross the link in runs of consecutive ids, a transfer for each run.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pkvjax._checks import is_concrete

Space = jax.memory.Space


def holds(name: str, datas: list[Array]) -> bool:
    """Whether the pools are in host memory."""
    spaces = {jax.typeof(data).memory_space for data in datas}
    if len(spaces) > 1:
        raise ValueError(f"{name} has pools both on the host and on a device. Swap them apart.")
    return spaces == {Space.Host}


def moved(tree: Any, memory_kind: str, *, like: Any) -> Any:
    """`tree` on the devices of `like`, leaf for leaf, in memory of the given kind."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((tree, like))):
        return jax.device_put(tree, Space.Device if memory_kind == "device" else Space.Host)
    return jax.device_put(
        tree, jax.tree.map(lambda x: x.sharding.with_memory_kind(memory_kind), like)
    )


def take(datas: list[Array], ids: Any) -> list[Array]:
    """The pages `ids` of host pools, on the device. An id outside the pools gives zeros."""
    staged = [jnp.zeros((ids.size, *data.shape[1:]), data.dtype) for data in datas]
    staged = moved(staged, "device", like=datas)
    for size, count, pages, places in _runs(ids, min(map(len, datas))):
        staged = _copy_runs(datas, staged, pages, places, count, size)
    return staged


def put(datas: list[Array], ids: Any, staged: list[Array], *, donate: bool) -> list[Array]:
    """Stores `staged` at `ids` of host pools, skipping ids outside them."""
    if not donate and not isinstance(datas[0], jax.core.Tracer):
        datas = jax.device_put(datas, may_alias=False)
    for size, count, pages, places in _runs(ids, min(map(len, datas))):
        datas = _copy_runs(staged, datas, places, pages, count, size)
    return datas


def _runs(ids: Any, num_pages: int) -> Iterator[tuple[int, Any, Any, Any]]:
    """Splits the valid ids into runs whose sizes are powers of two.

    For each size, yields it, the number of runs, their first pages and their places in `ids`.
    The two lists are padded to the length of `ids`, so that new ids never recompile.
    """
    valid = (ids >= 0) & (ids < num_pages)
    if not is_concrete(ids):
        (places,) = jnp.nonzero(valid, size=ids.size)
        yield 1, valid.sum(), ids[places], places
        return
    continues = valid[:-1] & valid[1:] & (np.diff(ids) == 1)
    starts = np.flatnonzero(valid & np.append(True, ~continues))
    lengths = np.flatnonzero(valid & np.append(~continues, True)) + 1 - starts
    for bit in range(int(lengths.max(initial=0)).bit_length()):
        size = 1 << bit
        firsts = (starts + lengths % size)[lengths & size > 0]
        if firsts.size:
            padded = np.resize(firsts, ids.size)
            yield size, firsts.size, ids[padded], padded


@functools.partial(jax.jit, static_argnames="size", donate_argnames="targets")
def _copy_runs(
    sources: list[Array], targets: list[Array], src: Array, dst: Array, count: Array, size: int
) -> list[Array]:
    def copy(source: Array, target: Array, i: Array) -> Array:
        run = jax.lax.dynamic_slice_in_dim(source, src[i], size, allow_negative_indices=False)
        run = jax.device_put(run, jax.typeof(target).memory_space)
        return jax.lax.dynamic_update_slice_in_dim(
            target, run, dst[i], axis=0, allow_negative_indices=False
        )

    return jax.lax.fori_loop(
        0,
        count,
        lambda i, targets: jax.tree.map(lambda *pair: copy(*pair, i), sources, targets),
        targets,
    )
