"""Pallas Mosaic GPU kernels for pkvjax. Private: arrays in, arrays out."""

from pallas_kernels.attention.launch import paged_attention
from pallas_kernels.common.target import why_unsupported
from pallas_kernels.matmul.fusion import Fusion
from pallas_kernels.matmul.launch import choose_matmul
from pallas_kernels.rope.launch import choose_rope_and_write

__all__ = ["Fusion", "choose_matmul", "choose_rope_and_write", "paged_attention", "why_unsupported"]
