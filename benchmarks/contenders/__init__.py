"""The implementations that the attention benchmark compares, and the cases that each takes.

All are timed alike. A launch makes one call for each layer of a model, each waiting for the last,
with one page table. The layers take random pools in turn, and each writes an output of its own.
pkvjax builds its schedule in the launch. The peers plan beforehand, and that is not counted.

This file imports none of them. Each is loaded in the process that times it.
"""

import dataclasses
from collections.abc import Callable

from benchmarks.workloads import Case

# Makes arrays and times a contender on them. Returns "microseconds" a call, and other figures.
Measure = Callable[[], dict[str, float]]

OURS = "pkvjax"


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    library: str
    function: str  # "module:function" in this package, from a case to its `Measure`
    groups: tuple[str, ...] | None = None  # those that it takes part in, if not all
    suits: Callable[[Case], bool] = lambda _: True
    package: str | None = None  # the optional package that it runs from, on torch

    @property
    def prepare(self) -> str:
        return f"{__name__}.{self.function}"

    @property
    def is_peer(self) -> bool:
        return self.library != OURS

    def takes(self, group: str, case: Case) -> bool:
        return (self.groups is None or group in self.groups) and self.suits(case)


_PLAIN = ("main", "sweep")


def _flashinfer(
    backend: str, groups: tuple[str, ...], suits: Callable[[Case], bool] = lambda _: True
) -> Contender:
    function = f"flashinfer_backends:{backend.replace('-', '_')}"
    name = f"flashinfer-{backend}"
    return Contender(name, "FlashInfer", function, groups, suits, "flashinfer-python")


def _suits_xqa(case: Case) -> bool:
    """XQA is compiled anew for every geometry, so it runs on the usual one only."""
    return case.is_decode and (case.group, case.head_dim, case.page_size) == (4, 128, 16)


def _suits_paged_cudnn(case: Case) -> bool:
    """It wants a page for every table entry, and has no causal mask over a prefix."""
    is_uniform = len(set(zip(case.q_lens, case.kv_lens, strict=True))) == 1
    is_full = case.table.size == case.pool_shape[0]
    return is_uniform and is_full and (case.is_decode or case.q_lens == case.kv_lens)


CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender(OURS, OURS, "in_jax:default"),
        Contender("pkvjax-rescheduled", OURS, "in_jax:rescheduled", ("main", "shared", "small")),
        Contender("pkvjax-xla", OURS, "in_jax:xla", ("main", "small")),
        Contender("cudnn-paged", "cuDNN", "in_jax:cudnn", ("main",), _suits_paged_cudnn),
        Contender("cudnn-unpaged", "cuDNN", "cudnn_unpaged:train", ("training",), package="torch"),
        Contender(
            "flashattention-3",
            "FlashAttention-3",
            "flash_attention:paged",
            (*_PLAIN, "shared"),
            package="vllm",
        ),
        Contender("flashmla", "FlashMLA", "flash_mla:paged", ("latent",), package="vllm"),
        Contender(
            "flex",
            "FlexAttention",
            "flex:unpaged",
            suits=lambda case: case.log_bias,
            package="torch",
        ),
        _flashinfer("decode", _PLAIN, lambda case: case.is_decode),
        _flashinfer("xqa", _PLAIN, _suits_xqa),
        _flashinfer("prefill", _PLAIN, lambda case: not case.is_decode),
        _flashinfer("prefill-hopper", _PLAIN, lambda case: not case.is_decode),
        _flashinfer("batch", _PLAIN),
        _flashinfer("mla", ("latent",)),
        _flashinfer("two-levels", ("shared",)),
        _flashinfer("two-levels-hopper", ("shared",)),
    )
}
