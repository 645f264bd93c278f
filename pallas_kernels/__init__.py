"""Pallas Mosaic GPU kernels for pkvjax. Private: arrays in, arrays out."""

from pallas_kernels.attention.launch import paged_attention
from pallas_kernels.common.target import why_unsupported
from pallas_kernels.matmul.fusion import Folded
from pallas_kernels.matmul.launch import dense_product

__all__ = ["Folded", "dense_product", "paged_attention", "why_unsupported"]
