"""Pallas Mosaic GPU kernels for pkvjax. Private: arrays in, arrays out."""

from pallas_kernels.launch import paged_attention
from pallas_kernels.target import why_unsupported

__all__ = ["paged_attention", "why_unsupported"]
