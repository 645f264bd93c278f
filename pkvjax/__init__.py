"""Paged attention for JAX on NVIDIA GPUs.

Names load on first use, so that importing the package pulls in neither Flax nor transformers.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pkvjax.attention.api import paged_attention as paged_attention
    from pkvjax.attention.merge import merge_attention as merge_attention
    from pkvjax.cache.failure import OutOfPagesError as OutOfPagesError
    from pkvjax.cache.kv_cache import KVCache as KVCache
    from pkvjax.cache.spec import CacheSpec as CacheSpec
    from pkvjax.decoding.beam import beam_search as beam_search
    from pkvjax.decoding.generate import generate as generate
    from pkvjax.decoding.sampling import Sampling as Sampling
    from pkvjax.engine.llm import LLM as LLM
    from pkvjax.layers.attention import PagedAttention as PagedAttention
    from pkvjax.models.causal_lm import CausalLM as CausalLM
    from pkvjax.ops.conv import causal_conv as causal_conv
    from pkvjax.ops.delta_rule import gated_delta_rule as gated_delta_rule
    from pkvjax.pages.batch import Batch as Batch
    from pkvjax.pages.copy import copy_blocks as copy_blocks
    from pkvjax.pages.latent import LatentPages as LatentPages
    from pkvjax.pages.pool import KVPages as KVPages
    from pkvjax.pages.state import RowState as RowState
    from pkvjax.pages.state import StateSpec as StateSpec
    from pkvjax.pages.swap import swap_blocks as swap_blocks
    from pkvjax.pages.write import write_kv as write_kv
    from pkvjax.text.grammar import Grammar as Grammar

_HOMES = {
    "Batch": "pages.batch",
    "CacheSpec": "cache.spec",
    "CausalLM": "models.causal_lm",
    "Grammar": "text.grammar",
    "KVCache": "cache.kv_cache",
    "KVPages": "pages.pool",
    "LLM": "engine.llm",
    "LatentPages": "pages.latent",
    "OutOfPagesError": "cache.failure",
    "PagedAttention": "layers.attention",
    "RowState": "pages.state",
    "Sampling": "decoding.sampling",
    "StateSpec": "pages.state",
    "beam_search": "decoding.beam",
    "causal_conv": "ops.conv",
    "copy_blocks": "pages.copy",
    "gated_delta_rule": "ops.delta_rule",
    "generate": "decoding.generate",
    "merge_attention": "attention.merge",
    "paged_attention": "attention.api",
    "swap_blocks": "pages.swap",
    "write_kv": "pages.write",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pkvjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"pkvjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
