"""Times the peers that run on torch. A launch is the replay of a CUDA graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks import timing
from benchmarks.contenders import Measure, check
from benchmarks.workloads import Case

DEVICE = "cuda"

# One layer's call, from `q` and a pool to the output.
Layer = Callable[..., Any]


def ints(values: Any) -> torch.Tensor:
    return torch.tensor(np.ascontiguousarray(values), dtype=torch.int32, device=DEVICE)


def starts(counts: Any) -> torch.Tensor:
    """Where each row starts if rows of these lengths are packed, and where the last one ends."""
    return ints(np.cumsum([0, *counts]))


def noise(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def probe() -> None:
    """Raises if this process can no longer use the device."""
    noise((1,)).item()


def replayed(
    case: Case, plan: Callable[[], Layer], layout: Callable[[torch.Tensor], Any] = lambda pool: pool
) -> Measure:
    """Times the call that `plan` returns. `layout` converts a pool to the peer's own beforehand."""
    plan()  # FlashInfer compiles in its first plan, which can overlap the others' compiling

    def run() -> tuple[float, dict[str, torch.Tensor]]:
        q, pools = noise(case.q_shape), [noise(case.pool_shape) for _ in range(case.num_pools)]
        layer, layers = plan(), case.for_each_layer([layout(pool) for pool in pools])
        layer(q, layers[0])  # a first call loads the kernels, which a capture must not
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = [layer(q, pool) for pool in layers]
        seconds = timing.seconds_per_launch(graph.replay, torch.cuda.synchronize)
        return seconds, {"q": q, "pool": pools[0], "out": outputs[-1]}

    return checked(case, run)


def checked(case: Case, run: Callable[[], tuple[float, dict[str, torch.Tensor]]]) -> Measure:
    """`run` gives the seconds of a launch, and its last layer's arrays for `check.take_sample`."""

    def measure() -> dict[str, float]:
        torch.manual_seed(0)
        seconds, arrays = run()
        sample = {k: x.float().cpu().numpy() for k, x in check.take_sample(case, arrays).items()}
        del arrays
        torch.cuda.empty_cache()  # the other workers need the memory
        error = check.checked_error(case, sample)
        return {"microseconds": seconds / case.layers * 1e6, "error": error}

    return measure
