"""Moving pages from one pool to another."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jaxtyping import Array, Int

from pkvjax._checks import is_concrete
from pkvjax.cache import host
from pkvjax.cache.copy import (
    Pools,
    checked_pairs,
    pools_in,
    put_pages,
    take_pages,
    valid_destinations,
    with_datas,
)
from pkvjax.cache.pages import KVPages


def swap_blocks(
    source: Any,
    target: Pools,
    src: Int[Array, " pairs"],
    dst: Int[Array, " pairs"],
    *,
    donate: bool = False,
) -> Pools:
    """Returns `target` with page `src[i]` of `source` copied onto its page `dst[i]`, bit for bit.

    Each of the two is a `KVPages` or a pytree of as many. They may differ in size, be on
    different devices or be in pinned host memory, and the result is where `target` was. Ids are
    treated as in `copy_blocks`.

    With `donate=True`, or inside a `jit` that donates it, `target` is updated in place and becomes
    invalid, and the cost follows the pages moved. Otherwise it is copied first.
    """
    sources, targets = pools_in("source", source), pools_in("target", target)
    check_alike(sources, targets)
    sizes = [min(pool.num_pages for pool in pools) for pools in (sources, targets)]
    src, dst = checked_pairs(src, dst, *sizes)
    if is_concrete(src, dst):
        # As NumPy arrays the ids belong to no device, and so can go to both.
        src, dst = jax.device_get((src, dst))
    dst = valid_destinations(src, dst, *sizes)
    if src.size == 0:
        return target
    reading, writing = [pool.data for pool in sources], [pool.data for pool in targets]
    staged = host.take(reading, src) if host.holds("source", reading) else _take(reading, src)
    staged = host.moved(staged, "device", like=writing)
    if host.holds("target", writing):
        return with_datas(target, host.put(writing, dst, staged, donate=donate))
    return with_datas(target, (_put_in_place if donate else _put)(writing, dst, staged))


@jax.jit
def _take(datas: list[Array], ids: Array) -> list[Array]:
    return [take_pages(data, ids) for data in datas]


@jax.jit
def _put(datas: list[Array], ids: Array, staged: list[Array]) -> list[Array]:
    return [put_pages(data, ids, pages) for data, pages in zip(datas, staged, strict=True)]


_put_in_place = jax.jit(_put, donate_argnums=0)


def check_alike(sources: Sequence[KVPages], targets: Sequence[KVPages]) -> None:
    """Raises unless a page's bits mean the same in each source and its target."""
    if len(sources) != len(targets):
        raise ValueError(
            f"The source has {len(sources)} pools and the target has {len(targets)}. "
            "Give both the same layers."
        )
    for source, target in zip(sources, targets, strict=True):
        for name in ("num_kv_heads", "page_size", "head_dim", "dtype"):
            if getattr(source, name) != getattr(target, name):
                _refuse(name, source, target)
        for name in ("k_scale", "v_scale") if source.k_scale is not None else ():
            scales = getattr(source, name), getattr(target, name)
            if is_concrete(scales) and not np.array_equal(*scales):
                _refuse(name, source, target)


def _refuse(name: str, source: KVPages, target: KVPages) -> NoReturn:
    raise ValueError(
        f"The source has {name} {getattr(source, name)}, but the target has {name} "
        f"{getattr(target, name)}. Pages move bit for bit, so create both pools alike."
    )
