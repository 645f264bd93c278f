"""Pallas Mosaic GPU kernels for pkvjax. Private: arrays in, arrays out."""

from pallas_kernels.folded import Folded
from pallas_kernels.launch import dense_product, paged_attention
from pallas_kernels.target import why_unsupported

__all__ = ["Folded", "dense_product", "paged_attention", "why_unsupported"]
