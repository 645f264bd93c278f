"""The implementations that the attention benchmark compares, on the same arrays.

A timed launch first reads a buffer larger than L2, whose time is taken off, and then makes many
calls, as the layers of a model would. Small cases take their pages from a new part of the pool
at each call, so no call finds its keys in L2.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import pkvjax
from benchmarks import timing
from benchmarks.workloads import Case
from pallas_kernels.common import target

_BEYOND_L2 = 128 << 20
_SHORT_CALL = 15e-6  # below this the host's jitter is as long as the call


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Arrays:
    q: Any
    pool: Any
    tables: list[Any]  # one for each call
    kv_lens: Any
    q_lens: Any
    flush: Any
    checked_pages: Any  # the last KV head of the first call's first and last row


# Takes the arrays; returns the first call's output, and the seconds that a call takes.
Contender = Callable[[Arrays], tuple[Any, float]]


def prepare(case: Case) -> tuple[Arrays, Callable[[], Arrays]]:
    """The shapes of the case's arrays, and a compiled function that draws them on the device."""
    rough_seconds = max(case.bytes / 3e12, case.operations / 6e14)
    calls = 32 if rough_seconds < 1e-4 else 16
    if sum(case.q_lens) > 2**14:
        calls = 8  # every call keeps its output
    copies = min(calls, -(-2 * _BEYOND_L2 // case.kv_bytes))
    counts = np.array([-(-n // case.page_size) for n in case.kv_lens])
    width = -(-counts.max() * case.table_slack // 16) * 16
    tables = np.zeros((copies, len(counts), width), np.int32)
    used = np.broadcast_to(np.arange(width) < counts[:, None], tables.shape)
    tables[used] = np.random.default_rng(0).permutation(used.sum())
    pool_shape = (int(used.sum()), 2, case.kv_heads, case.page_size, case.head_dim)
    q_shape = (sum(case.q_lens), case.kv_heads * case.group, case.head_dim)

    def draw(tables: Any) -> Arrays:
        q = jax.random.normal(jax.random.key(0), q_shape, jnp.bfloat16)
        pool = jax.random.normal(jax.random.key(1), pool_shape, jnp.bfloat16)
        pool = pool.astype(jnp.float8_e4m3fn) if case.fp8 else pool
        return Arrays(
            q=q,
            pool=pool,
            tables=[tables[i % copies] for i in range(calls)],
            kv_lens=jnp.asarray(case.kv_lens),
            q_lens=jnp.asarray(case.q_lens),
            flush=jnp.ones((_BEYOND_L2 // 2**14, 2**12), jnp.float32),
            checked_pages=pool[tables[0, (0, -1), : counts.max()], :, -1],
        )

    compiled = jax.jit(draw).lower(tables).compile()
    return jax.eval_shape(draw, tables), functools.partial(compiled, tables)


def _chained(
    attend: Callable[[Arrays, Any], Any], shapes: Arrays, *, share: bool = True
) -> Contender:
    """Compiles a launch of `attend(arrays, table)`. Its calls `share` work on the lengths."""
    hidden = ("q",) if share else ("q", "kv_lens", "q_lens")

    def flush(_: Any, arrays: Arrays) -> Any:
        return arrays.flush.sum(axis=1)

    def launch(_: Any, arrays: Arrays) -> list[Any]:
        results = [flush(None, arrays)]
        for table in arrays.tables:
            # The barrier orders the calls, and hides from XLA that their arguments are equal.
            own = {name: getattr(arrays, name) for name in hidden}
            results[-1], own = jax.lax.optimization_barrier((results[-1], own))
            results.append(attend(dataclasses.replace(arrays, **own), table))
        return results

    results = jax.eval_shape(launch, None, shapes)
    run = jax.jit(launch, donate_argnums=0, keep_unused=True).lower(results, shapes).compile()
    run_flush = jax.jit(flush).lower(results[0], shapes).compile()
    blank = (
        jax.jit(lambda: [jnp.full(x.shape, jnp.nan, x.dtype) for x in results]).lower().compile()
    )

    def measure(arrays: Arrays) -> tuple[Any, float]:
        first = run(blank(), arrays)
        out = np.array(first[1])
        overhead = timing.seconds_per_run(run_flush, first[0], arrays)
        return out, (timing.seconds_per_run(run, first, arrays) - overhead) / len(arrays.tables)

    return measure


def ours(
    case: Case, shapes: Arrays, *, implementation: str | None = None, share: bool = True
) -> Contender:
    def attend(arrays: Arrays, table: Any) -> Any:
        batch = pkvjax.Batch.create(
            table,
            arrays.kv_lens,
            arrays.q_lens,
            num_tokens=len(arrays.q),
            max_q_len=max(case.q_lens) if case.bounded else None,
        )
        pages = pkvjax.KVPages(arrays.pool)
        return pkvjax.paged_attention(
            arrays.q, pages, batch, window=case.window, implementation=implementation
        )

    with contextlib.ExitStack() as stack:
        if case.portable:
            gpu = dataclasses.replace(target.current_target(), has_wgmma=False)
            stack.enter_context(mock.patch.object(target, "current_target", lambda: gpu))
        contender = _chained(attend, shapes, share=share)

    def measure(arrays: Arrays) -> tuple[Any, float]:
        out, seconds = contender(arrays)
        if implementation is None and jax.default_backend() == "gpu" and seconds < 2 * _SHORT_CALL:
            on_device = timing.kernel_period("paged_attention", lambda: contender(arrays))
            seconds = on_device if on_device < _SHORT_CALL else seconds
        return out, seconds

    return measure


def first_calls(build: Callable[[Arrays], Contender], shapes: Arrays, calls: int) -> Contender:
    """A slow contender makes fewer calls."""

    def shorten(arrays: Arrays) -> Arrays:
        return dataclasses.replace(arrays, tables=arrays.tables[:calls])

    contender = build(shorten(shapes))
    return lambda arrays: contender(shorten(arrays))


def cudnn(case: Case, shapes: Arrays) -> Contender | None:
    """cuDNN's paged attention, which suits equal rows, and has no causal mask over a prefix."""
    from jax._src.cudnn import fused_attention_stablehlo as fused

    rows, q_len = len(case.q_lens), case.q_lens[0]
    if len(set(zip(case.q_lens, case.kv_lens, strict=True))) > 1 or q_len not in (
        1,
        max(case.kv_lens),
    ):
        return None
    mask = fused.MaskType.PADDING if q_len == 1 else fused.MaskType.PADDING_CAUSAL

    def convert(arrays: Arrays) -> Arrays:
        """To its own layout, outside the timing. It wants a page for every table entry."""
        entries = arrays.tables[0].size
        pool = arrays.pool[arrays.tables[0].reshape(-1)].transpose(1, 0, 3, 2, 4)
        table = jnp.arange(entries, dtype=jnp.int32).reshape(rows, 1, -1, 1)
        return dataclasses.replace(arrays, pool=tuple(pool), tables=[table] * len(arrays.tables))

    def attend(arrays: Arrays, table: Any) -> Any:
        q = arrays.q.reshape(rows, q_len, *arrays.q.shape[1:])
        out = fused.paged_attention(
            q, *arrays.pool, arrays.q_lens, arrays.kv_lens, table, table,
            scale=case.head_dim**-0.5, mask_type=mask,
        )  # fmt: skip
        return out.reshape(arrays.q.shape)

    converter = jax.jit(convert).lower(shapes).compile()
    contender = _chained(attend, jax.eval_shape(convert, shapes))
    return lambda arrays: contender(converter(arrays))


def flashinfer_backends(case: Case) -> dict[str, Contender]:
    names = ["fa2", "fa3", "batch"]
    if case.is_decode:
        names = ["decode", "batch"]
        # XQA is compiled anew for every geometry, so it runs on the usual one only.
        if (case.group, case.head_dim, case.page_size) == (4, 128, 16):
            names.append("xqa")
    return {f"flashinfer-{name}": functools.partial(_flashinfer, name, case) for name in names}


def _flashinfer(backend: str, case: Case, arrays: Arrays) -> tuple[Any, float]:
    """Replays a CUDA graph of the calls on our arrays, shared by DLPack. `plan` is left out."""
    import flashinfer
    import torch

    jax.block_until_ready(arrays)
    torch.cuda.empty_cache()
    q, pool, kv_lens, flush = (
        torch.from_dlpack(x) for x in (arrays.q, arrays.pool, arrays.kv_lens, arrays.flush)
    )
    out, workspace = torch.empty_like(q), torch.zeros(384 << 20, dtype=torch.uint8, device="cuda")
    page, dim, heads = case.page_size, case.head_dim, (q.shape[1], case.kv_heads)
    counts = np.array([-(-n // page) for n in case.kv_lens])

    def ints(values: Any) -> Any:
        return torch.tensor(np.asarray(values), dtype=torch.int32, device="cuda")

    q_starts, page_starts = ints(np.cumsum([0, *case.q_lens])), ints(np.cumsum([0, *counts]))
    last = ints([(n - 1) % page + 1 for n in case.kv_lens])
    used = np.arange(arrays.tables[0].shape[1]) < counts[:, None]
    page_ids = [ints(np.asarray(table)[used]) for table in arrays.tables]
    tables = [torch.from_dlpack(table) for table in arrays.tables]
    if backend == "batch":
        wrapper = flashinfer.BatchAttention("HND")
        wrapper.plan(
            q_starts, page_starts, page_ids[0], kv_lens, *heads, dim, dim, page, causal=True
        )
    elif backend == "decode":
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "HND", use_tensor_cores=True, backend="fa2"
        )
        wrapper.plan(page_starts, page_ids[0], last, *heads, dim, page, q_data_type=q.dtype)
    elif backend != "xqa":
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=backend)
        wrapper.plan(
            q_starts, page_starts, page_ids[0], last, *heads, dim, page,
            causal=True, q_data_type=q.dtype,
        )  # fmt: skip

    def call(i: int) -> None:
        if backend == "xqa":
            flashinfer.decode.xqa_batch_decode_with_kv_cache(
                q, pool, workspace, tables[i], kv_lens, max(case.kv_lens), dim**-0.5, 1.0,
                out=out, kv_layout="HND",
            )  # fmt: skip
            return
        # A plan depends on the lengths alone, so the page ids can change under it.
        name = "_kv_indices" if backend == "batch" else "_paged_kv_indices_buf"
        with mock.patch.object(wrapper, name, page_ids[i]):
            wrapper.run(q, pool, out=out)

    def seconds(calls: int) -> float:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            flush.sum(dim=1)
            for i in range(calls):
                call(i)
        return timing.seconds_per_launch(graph.replay, torch.cuda.synchronize)

    call(0)
    first = out.view(torch.int16).cpu().numpy().view(jnp.bfloat16)
    return first, (seconds(len(tables)) - seconds(0)) / len(tables)
