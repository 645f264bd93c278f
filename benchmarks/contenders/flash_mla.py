"""FlashMLA, as built into vLLM's wheel. It takes our latent pool as it is."""

from vllm.v1.attention.ops.flashmla import flash_mla_with_kvcache, get_mla_metadata

from benchmarks.contenders import Measure
from benchmarks.contenders.in_torch import Layer, ints, replayed
from benchmarks.workloads import Case


def paged(case: Case) -> Measure:
    return replayed(case, lambda: _plan(case), lambda pool: pool[:, :, None])


def _plan(case: Case) -> Layer:
    table, kv_lens = ints(case.table), ints(case.kv_lens)
    schedule, _ = get_mla_metadata()  # the first call fills it in
    return lambda q, pool: flash_mla_with_kvcache(
        q.unflatten(0, (len(kv_lens), -1)), pool, table, kv_lens, case.latent_dim, schedule,
        softmax_scale=case.scale, causal=True,
    )[0].flatten(0, 1)  # fmt: skip
