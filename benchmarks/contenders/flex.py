"""FlexAttention with the logarithmic bias, on keys and values that are not paged."""

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks import timing
from benchmarks.contenders import Measure
from benchmarks.contenders.in_torch import DEVICE, checked, ints, noise
from benchmarks.workloads import Case, logarithmic_bias


def unpaged(case: Case) -> Measure:
    """For equal rows of whole pages. A call takes far longer than its dispatch, so no graph."""
    rows, length = len(case.q_lens), case.q_lens[0]
    table = ints(case.table[:, : case.page_counts.max()]).flatten().long()
    causal = create_block_mask(lambda b, h, q, k: k <= q, None, None, length, length, DEVICE)
    compiled = torch.compile(flex_attention)

    def by_head(q: torch.Tensor, pool: torch.Tensor) -> list[torch.Tensor]:
        arrays = q, *pool[table].permute(1, 0, 3, 2, 4)
        shape = rows, length, -1, case.head_dim
        return [x.reshape(shape).transpose(1, 2).contiguous() for x in arrays]

    def score_mod(score: torch.Tensor, _: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
        return logarithmic_bias(torch, score, *indices)

    def attend(qkv: list[torch.Tensor]) -> torch.Tensor:
        return compiled(*qkv, score_mod, causal, enable_gqa=True)

    attend(by_head(noise(case.q_shape), noise(case.pool_shape)))  # compiles

    def run() -> tuple[float, dict[str, torch.Tensor]]:
        q, pools = noise(case.q_shape), [noise(case.pool_shape) for _ in range(case.num_pools)]
        layers = case.for_each_layer([by_head(q, pool) for pool in pools])
        seconds = timing.seconds_per_launch(
            lambda: list(map(attend, layers)), torch.cuda.synchronize
        )
        out = attend(layers[-1]).transpose(1, 2).reshape(case.q_shape)
        return seconds, {"q": q, "pool": pools[0], "out": out}

    return checked(case, run)
