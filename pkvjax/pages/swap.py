"""Moving pages from one pool to another."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jaxtyping import Array, Int

from pkvjax._checks import is_concrete
from pkvjax._sharding import per_shard
from pkvjax.pages import host
from pkvjax.pages.copy import (
    Pools,
    checked_pairs,
    pools_in,
    put_pages,
    split_of,
    take_pages,
    valid_destinations,
    with_datas,
)
from pkvjax.pages.pool import KVPages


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
    from_host, to_host = host.holds("source", reading), host.holds("target", writing)
    if host.can_map(reading, writing, src, dst):
        return with_datas(target, host.move_mapped(reading, writing, src, dst, donate=donate))
    if from_host:
        staged = host.take(reading, src)
    else:
        staged = take_from_each(reading, src, split=split_of(reading))
    staged = host.moved(staged, "device", like=writing)
    if to_host:
        return with_datas(target, host.put(writing, dst, staged, donate=donate))
    put = _put_in_place if donate else _put
    return with_datas(target, put(writing, dst, staged, split=split_of(writing)))


@per_shard(whole=[1], head_axis=2)
@jax.jit
def take_from_each(datas: list[Array], ids: Array) -> list[Array]:
    """The pages `ids` of each pool."""
    return [take_pages(data, ids) for data in datas]


def _put_in_each(datas: list[Array], ids: Array, staged: list[Array]) -> list[Array]:
    return [put_pages(data, ids, pages) for data, pages in zip(datas, staged, strict=True)]


_put = per_shard(whole=[1], head_axis=2)(jax.jit(_put_in_each))
_put_in_place = per_shard(whole=[1], head_axis=2, donate=[0])(
    jax.jit(_put_in_each, donate_argnums=0)
)


def read_pages(pages: KVPages, ids: np.ndarray) -> np.ndarray:
    """The pages `ids` of a pool, whole, even if other processes hold some of their heads."""
    (taken,) = take_from_each([pages.data], ids, split=split_of([pages.data]))
    return np.asarray(taken) if is_concrete(taken) else process_allgather(taken, tiled=True)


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
