"""The choice between the GPU kernels and the XLA implementation."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from pkvjax._sharding import Split, open_axes, per_shard
from pkvjax.attention.mesh_warning import warn_if_on_several_devices
from pkvjax.attention.options import ScoreOptions
from pkvjax.attention.xla.forward import attend
from pkvjax.pages.batch import Batch
from pkvjax.pages.pool import KVPages

# Takes (return_lse, q, pages, batch, options) and returns (out, lse or None).
Forward = Callable[[bool, Array, KVPages, Batch, ScoreOptions], tuple[Array, Any]]


def default_implementation(
    *, q_dtype: DTypeLike, pool_dtype: DTypeLike, head_dim: int, page_size: int
) -> tuple[str, str]:
    """The implementation that `implementation=None` takes on the default device, and why."""
    if not _has_gpu():
        device = jax.default_backend().upper()
        return "xla", f"the kernels need an NVIDIA GPU, and JAX runs on the {device}"
    reason = _why_unsupported(q_dtype, pool_dtype, head_dim, page_size)
    if reason is not None:
        return "xla", reason
    return "pallas", "the kernels support this GPU, dtype, head_dim and page size"


def check_implementation(implementation: Any) -> None:
    if implementation not in (None, "pallas", "xla"):
        raise ValueError(f"implementation must be 'pallas', 'xla' or None, got {implementation!r}.")


def choose_forward(implementation: str | None, q: Array, pages: KVPages) -> Forward:
    """The forward pass that the `implementation` argument of `paged_attention` asks for."""
    check_implementation(implementation)
    moved_to_cpu = _has_gpu() and (_is_on_cpu(q) or _is_on_cpu(pages.data))
    if implementation == "xla" or (implementation is None and (moved_to_cpu or not _has_gpu())):
        return _xla

    reason = _why_unsupported(q.dtype, pages.dtype, pages.head_dim, pages.page_size)
    if isinstance(pages.data, jax.core.Tracer) and len(axes := open_axes(pages.data, q)) > 1:
        reason = (
            f"under jit there is no telling which of the Auto mesh axes {axes} divide the pool's "
            "heads; make the axes Explicit, or call it inside jax.shard_map"
        )
    if moved_to_cpu:
        reason = "q or the pool is on a CPU device"
    if implementation == "pallas":
        if reason is not None:
            raise ValueError(
                f"implementation='pallas' cannot run: {reason}. Use 'xla', or None to choose."
            )
        return _kernels
    if reason is not None:
        _warn_once(reason)
        return _xla
    # A traced array does not say which device it will be on.
    return _kernels_if_on_gpu if isinstance(pages.data, jax.core.Tracer) else _kernels


def _has_gpu() -> bool:
    return jax.default_backend() == "gpu"


def _is_on_cpu(array: Array) -> bool:
    return not isinstance(array, jax.core.Tracer) and any(
        device.platform == "cpu" for device in array.devices()
    )


def _why_unsupported(
    q_dtype: DTypeLike, pool_dtype: DTypeLike, head_dim: int, page_size: int
) -> str | None:
    import pallas_kernels  # slow to import, and of no use without a GPU

    return pallas_kernels.why_unsupported(
        q_dtype=jnp.dtype(q_dtype),
        pool_dtype=jnp.dtype(pool_dtype),
        head_dim=head_dim,
        page_size=page_size,
    )


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"paged_attention is using its slower XLA implementation: {reason}. "
        "Pass implementation='xla' to choose it without this warning.",
        stacklevel=4,
    )


def _xla(return_lse: bool, *args: Any) -> tuple[Array, Any]:
    out, lse = attend(*args)
    return out, lse if return_lse else None


def _kernels(return_lse: bool, q: Array, pages: KVPages, *args: Any) -> tuple[Array, Any]:
    # XLA cannot divide a kernel, so on Auto axes it would gather the whole pool for it.
    split = Split.over_auto_axes(pages.data, q)
    return _launch(q, pages, *args, split=split, return_lse=return_lse)


@per_shard(whole=[2], head_axis=1)
def _launch(
    q: Array, pages: KVPages, batch: Batch, options: ScoreOptions, *, return_lse: bool
) -> tuple[Array, Any]:
    import pallas_kernels

    return pallas_kernels.paged_attention(
        q,
        pages.data,
        batch.block_tables,
        warn_if_on_several_devices(batch.kv_lens),
        batch.q_lens,
        max_q_len=batch.max_q_len,
        scale=options.scale,
        window=options.window,
        soft_cap=options.soft_cap,
        alibi_slopes=options.alibi_slopes,
        sinks=options.sinks,
        k_scale=pages.k_scale,
        v_scale=pages.v_scale,
        return_lse=return_lse,
    )


def _kernels_if_on_gpu(return_lse: bool, *args: Any) -> tuple[Array, Any]:
    return jax.lax.platform_dependent(
        *args,
        cuda=functools.partial(_kernels, return_lse),
        default=functools.partial(_xla, return_lse),
    )
