"""cuDNN's attention and its gradient through torch, on keys and values that are not paged."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import timing
from benchmarks.contenders import Measure
from benchmarks.contenders.in_torch import checked, ints, noise
from benchmarks.workloads import Case


def train(case: Case) -> Measure:
    """For equal rows of whole pages. A call takes far longer than its dispatch, so no graph."""
    rows = len(case.q_lens)

    def by_head(x: torch.Tensor) -> torch.Tensor:
        """A view as `[rows, heads, length, head_dim]` of an array that has the length first."""
        return x.reshape(rows, case.q_lens[0], -1, case.head_dim).transpose(1, 2)

    def run() -> tuple[float, dict[str, torch.Tensor]]:
        table = ints(case.table[:, : case.page_counts.max()]).flatten().long()
        q, d_out = noise(case.q_shape), noise(case.q_shape)
        pools = [noise(case.pool_shape) for _ in range(case.num_pools)]
        unpaged = [pool[table].permute(1, 0, 3, 2, 4).contiguous() for pool in pools]
        layers = [
            [by_head(x).detach().requires_grad_() for x in (q, *kv)]
            for kv in case.for_each_layer(unpaged)
        ]
        gradients = []

        def launch() -> None:
            for qkv in layers:
                out = scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
                gradients[:] = torch.autograd.grad(out, qkv, by_head(d_out))

        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            seconds = timing.seconds_per_launch(launch, torch.cuda.synchronize)

        d_q, *d_kv = (x.transpose(1, 2) for x in gradients)
        d_pages = torch.stack(d_kv).reshape(unpaged[0].shape).permute(1, 0, 3, 2, 4)
        results = {"d_q": d_q.reshape(case.q_shape), "d_pool": d_pages[table.argsort()]}
        return seconds, {"q": q, "pool": pools[0], "d_out": d_out, **results}

    return checked(case, run)
