"""FlashInfer's back ends, which take our pool as it is.

FlashInfer calls its two prefill kernels "fa2" and "fa3". Both are its own, and the second is not
FlashAttention-3, so here it goes by the name of Hopper.
"""

import functools
from typing import Any, NamedTuple

import flashinfer
import numpy as np
import torch

from benchmarks.contenders import Measure
from benchmarks.contenders.in_torch import DEVICE, Layer, ints, replayed, starts
from benchmarks.workloads import Case


class Pages(NamedTuple):
    """A page table in FlashInfer's ragged form."""

    starts: torch.Tensor
    ids: torch.Tensor
    last_page_lens: torch.Tensor


def decode(case: Case) -> Measure:
    return replayed(case, lambda: _plan_decode(case, _pages(case)))


def prefill(case: Case, backend: str = "fa2") -> Measure:
    plan = functools.partial(_plan_prefill, case, backend, case.q_lens, causal=True)
    return replayed(case, lambda: plan(_pages(case)))


def batch(case: Case) -> Measure:
    """`BatchAttention`, the persistent kernel for mixed batches."""

    def plan() -> Layer:
        pages, wrapper = _pages(case), flashinfer.BatchAttention("HND")
        wrapper.plan(
            starts(case.q_lens), pages.starts, pages.ids, ints(case.kv_lens),
            case.q_heads, case.kv_heads, case.head_dim, case.head_dim, case.page_size, causal=True,
        )  # fmt: skip
        return lambda q, pool: wrapper.run(q, pool)[0]

    return replayed(case, plan)


def xqa(case: Case) -> Measure:
    def plan() -> Layer:
        return functools.partial(
            flashinfer.decode.xqa_batch_decode_with_kv_cache,
            workspace_buffer=_workspace(),
            block_tables=ints(case.table),
            seq_lens=ints(case.kv_lens),
            max_seq_len=max(case.kv_lens),
            bmm1_scale=case.scale,
            kv_layout="HND",
        )

    return replayed(case, plan)


def mla(case: Case) -> Measure:
    """It takes the latents and the rope parts apart, and views of one array will do."""
    sizes = [case.value_dim, case.head_dim - case.value_dim]

    def plan() -> Layer:
        pages = _pages(case)
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(), backend="fa3")
        wrapper.plan(
            starts(case.q_lens), pages.starts, pages.ids, ints(case.kv_lens), case.q_heads, *sizes,
            case.page_size, True, case.scale, torch.bfloat16, torch.bfloat16,
        )  # fmt: skip
        return lambda q, pool: wrapper.run(*q.split(sizes, -1), *pool.split(sizes, -1))

    return replayed(case, plan)


def two_levels(case: Case, backend: str = "fa2") -> Measure:
    """A prefill kernel over each prompt, the decode kernel over each row's own keys, and a merge.

    It is told what the rows share. `MultiLevelCascadeAttentionWrapper` does the same more slowly.
    """
    shared = max(case.shared_lens)
    first_rows = np.flatnonzero(np.array(case.shared_lens) == 0)
    samples = np.diff(first_rows, append=len(case.q_lens))

    def plan() -> Layer:
        prompt_pages = _pages(case, first_rows, stop=shared)
        prompts = _plan_prefill(case, backend, samples, prompt_pages, causal=False)
        own = _plan_decode(case, _pages(case, start=shared))
        return lambda q, pool: flashinfer.merge_state(
            *prompts(q, pool, return_lse=True), *own(q, pool, return_lse=True)
        )[0]

    return replayed(case, plan)


prefill_hopper = functools.partial(prefill, backend="fa3")
two_levels_hopper = functools.partial(two_levels, backend="fa3")


def _pages(case: Case, rows: Any = np.s_[:], *, start: int = 0, stop: int | None = None) -> Pages:
    """The pages of some rows' keys from `start`, which begins a page, up to `stop`."""
    lens = np.array(case.kv_lens)[rows].clip(max=stop or max(case.kv_lens)) - start
    counts = -(-lens // case.page_size)
    table = case.table[rows, start // case.page_size :]
    ids = table[np.arange(table.shape[1]) < counts[:, None]]
    return Pages(starts(counts), ints(ids), ints((lens - 1) % case.page_size + 1))


def _plan_decode(case: Case, pages: Pages) -> Layer:
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        _workspace(), "HND", use_tensor_cores=True, backend="fa2"
    )
    geometry = case.q_heads, case.kv_heads, case.head_dim, case.page_size
    wrapper.plan(*pages, *geometry, q_data_type=torch.bfloat16)
    return wrapper.run


def _plan_prefill(case: Case, backend: str, q_lens: Any, pages: Pages, *, causal: bool) -> Layer:
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), "HND", backend=backend)
    geometry = case.q_heads, case.kv_heads, case.head_dim, case.page_size
    wrapper.plan(starts(q_lens), *pages, *geometry, causal=causal, q_data_type=torch.bfloat16)
    return wrapper.run


def _workspace() -> torch.Tensor:
    return torch.zeros(512 << 20, dtype=torch.uint8, device=DEVICE)
