"""FlashAttention-3, as built into vLLM's wheel, with its own choice of splits."""

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

from benchmarks.contenders import Measure
from benchmarks.contenders.in_torch import Layer, ints, replayed, starts
from benchmarks.workloads import Case


def paged(case: Case) -> Measure:
    # It takes K and V apart, each `[pages, page_size, kv_heads, head_dim]`.
    return replayed(
        case, lambda: _plan(case), lambda pool: pool.permute(1, 0, 3, 2, 4).contiguous()
    )


def _plan(case: Case) -> Layer:
    table = ints(case.table[:, : case.page_counts.max()])
    q_starts, kv_lens = starts(case.q_lens), ints(case.kv_lens)
    max_q_len, max_kv_len = max(case.q_lens), max(case.kv_lens)
    schedule = get_scheduler_metadata(
        len(kv_lens), max_q_len, max_kv_len, case.q_heads, case.kv_heads, case.head_dim, kv_lens,
        cu_seqlens_q=q_starts, page_size=case.page_size, causal=True,
    )  # fmt: skip
    return lambda q, pool: flash_attn_varlen_func(
        q, pool[0], pool[1], max_q_len, q_starts, max_kv_len,
        seqused_k=kv_lens, causal=True, block_table=table, out=torch.empty_like(q),
        scheduler_metadata=schedule, fa_version=3,
    )  # fmt: skip
