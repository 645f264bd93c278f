"""The public attention call and its checks."""

from typing import Any, Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from pkvjax._checks import check_instance, float_array
from pkvjax.attention import xla
from pkvjax.attention.options import ScoreOptions
from pkvjax.cache.batch import Batch, check_pages_exist
from pkvjax.cache.pages import KVPages


def paged_attention(
    q: Float[Array, "tokens q_heads head_dim"],
    pages: KVPages,
    batch: Batch,
    *,
    scale: float | Float[Array, ""] | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    alibi_slopes: Float[Array, " q_heads"] | None = None,
    sinks: Float[Array, " q_heads"] | None = None,
    return_lse: bool = False,
    implementation: Literal["pallas", "xla"] | None = None,
) -> Any:
    """Causal attention of each new token to the keys and values of its row."""
    check_instance("pages", pages, KVPages, "Wrap an array with KVPages(data).")
    check_instance("batch", batch, Batch, "Make one with Batch.create(block_tables, kv_lens).")
    q = float_array("q", q, "tokens", "q_heads", "head_dim")
    options = ScoreOptions.create(
        q, scale=scale, window=window, soft_cap=soft_cap, alibi_slopes=alibi_slopes, sinks=sinks
    )
    check_pages_exist(batch, pages, window=options.window)
    if batch.num_tokens == 0 or batch.block_tables.size == 0:
        out, lse = jnp.zeros_like(q), jnp.full(q.shape[:2], -jnp.inf, jnp.float32)
    else:
        out, lse = xla.attend(q, pages, batch, options)
    return (out, lse) if return_lse else out
