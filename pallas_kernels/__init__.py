"""Pallas Mosaic GPU kernels for pkvjax. Private: arrays in, arrays out."""

from pallas_kernels.attention.backward.launch import paged_attention_backward, why_no_backward
from pallas_kernels.attention.launch import paged_attention, why_no_blocks
from pallas_kernels.common.chain import KERNEL_PRIMITIVES, as_chain
from pallas_kernels.common.integers import locate, ragged_indices
from pallas_kernels.common.target import is_wide, why_not_hopper, why_unsupported
from pallas_kernels.common.tracing import default_dtypes, on_own_device, varying_axes
from pallas_kernels.delta_rule.arrays import CHUNK, UNIT_EPS, Sections, Spans, Tail, Tokens
from pallas_kernels.delta_rule.launch import (
    choose_convolution,
    delta_rule_backward,
    delta_rule_forward,
    why_no_delta_rule,
)
from pallas_kernels.matmul.fusion import Fusion
from pallas_kernels.matmul.groups import Groups
from pallas_kernels.matmul.launch import (
    choose_fp8_gemm,
    choose_gemvs,
    choose_matmul,
    dispatch,
    grouped_alignment,
    grouped_matmul,
    grouped_outer,
    invariant_matmul,
    invariant_rms_norm,
)
from pallas_kernels.matmul.scaled import Scaled
from pallas_kernels.plan.score_program import why_not_in_kernels
from pallas_kernels.rope.launch import choose_rope_and_write

__all__ = [
    "CHUNK",
    "KERNEL_PRIMITIVES",
    "UNIT_EPS",
    "Fusion",
    "Groups",
    "Scaled",
    "Sections",
    "Spans",
    "Tail",
    "Tokens",
    "as_chain",
    "choose_convolution",
    "choose_fp8_gemm",
    "choose_gemvs",
    "choose_matmul",
    "choose_rope_and_write",
    "default_dtypes",
    "delta_rule_backward",
    "delta_rule_forward",
    "dispatch",
    "grouped_alignment",
    "grouped_matmul",
    "grouped_outer",
    "invariant_matmul",
    "invariant_rms_norm",
    "is_wide",
    "locate",
    "on_own_device",
    "paged_attention",
    "paged_attention_backward",
    "ragged_indices",
    "varying_axes",
    "why_no_backward",
    "why_no_blocks",
    "why_no_delta_rule",
    "why_not_hopper",
    "why_not_in_kernels",
    "why_unsupported",
]
