"""Pallas Mosaic GPU kernels for pkvjax. Private: arrays in, arrays out."""

from pallas_kernels.attention.launch import paged_attention
from pallas_kernels.common.target import why_unsupported
from pallas_kernels.matmul.fusion import Fusion
from pallas_kernels.matmul.launch import choose_matmul

__all__ = ["Fusion", "choose_matmul", "paged_attention", "why_unsupported"]
