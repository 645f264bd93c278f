"""The backward pass of paged attention, in XLA whichever implementation ran the forward pass.

It keeps only the output and the log-sum-exp, and recomputes the scores item by item.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pkvjax._sharding import varying_alike
from pkvjax.attention.options import ScoreOptions
from pkvjax.attention.xla.items import (
    Items,
    fold_items,
    load_pages,
    load_tokens,
    matmul,
    score,
)
from pkvjax.attention.xla.tuning import Loop, choose_loops
from pkvjax.pages.batch import Batch
from pkvjax.pages.pool import KVPages, with_data


class _PerToken(NamedTuple):
    q: Float[Array, "tokens h g d"]
    d_out: Float[Array, "tokens h g d"]
    lse: Float[Array, "tokens h g"]
    # The gradient of a logit is its probability times (d_out . value - baseline).
    baseline: Float[Array, "tokens h g"]


class _Gradients(NamedTuple):
    q: Float[Array, "tokens h g d"]
    pool: Float[Array, "pages 2 h page_size d"] | None
    options: ScoreOptions


@functools.partial(jax.jit, static_argnames="wants_pool")
def backward(
    q: Array,
    pages: KVPages,
    batch: Batch,
    options: ScoreOptions,
    out: Array,
    lse: Array,
    d_out: Array,
    d_lse: Array,
    *,
    wants_pool: bool,
) -> tuple[Array, KVPages | None, None, ScoreOptions]:
    # Whatever padding tokens hold must not reach the gradients of the pool.
    has_keys = lse != -jnp.inf
    d_out = jnp.where(has_keys[..., None], d_out, 0)
    baseline = (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(axis=-1)
    baseline -= jnp.where(has_keys, d_lse, 0)
    lse = jnp.where(has_keys, lse, jnp.inf)
    per_token = jax.tree.map(
        lambda x: x.reshape(len(q), pages.num_kv_heads, -1, *x.shape[2:]),
        _PerToken(jnp.where(has_keys[..., None], q, 0), d_out, lse, baseline),
    )

    zeros = functools.partial(jnp.zeros, dtype=jnp.float32)
    grads = _Gradients(
        zeros(per_token.q.shape),
        zeros(pages.data.shape) if wants_pool else None,
        jax.tree.map(lambda x: zeros(x.shape), options),
    )
    grads = varying_alike(grads, per_token, pages, batch, options)
    for loop in choose_loops(q, pages, batch, options.window):
        step = functools.partial(_step, per_token, pages, options, loop)
        grads = fold_items(step, grads, pages, batch, options.window, loop)

    d_options = grads.options
    if options.sinks is not None:
        d_sinks = -(jnp.exp(options.sinks[None] - lse) * baseline).sum(axis=0)
        d_options = dataclasses.replace(d_options, sinks=d_sinks)
    d_pages = None if grads.pool is None else with_data(pages, grads.pool.astype(pages.dtype))
    return grads.q.reshape(q.shape).astype(q.dtype), d_pages, None, d_options


def _step(
    per_token: _PerToken,
    pages: KVPages,
    options: ScoreOptions,
    loop: Loop,
    grads: _Gradients,
    items: Items,
) -> _Gradients:
    q, d_out, lse, baseline = (load_tokens(x, items) for x in per_token)
    q, d_out = q.astype(loop.dtype), d_out.astype(loop.dtype)
    k, v = load_pages(pages, items, loop.dtype)
    logits, score_vjp = jax.vjp(
        lambda qk, options: score(qk, options, pages, items),
        matmul("bhtgd,bhkd->bhtgk", q, k),
        options,
    )
    probs = jnp.exp(logits - lse[..., None])
    d_probs = matmul("bhtgd,bhkd->bhtgk", d_out, v)
    if pages.v_scale is not None:
        d_probs *= pages.v_scale[None, :, None, None, None]
    d_qk, d_options = score_vjp(probs * (d_probs - baseline[..., None]))

    d_q = matmul("bhtgk,bhkd->bhtgd", d_qk, k)
    d_pool = grads.pool
    if d_pool is not None:
        d_k = matmul("bhtgk,bhtgd->bhkd", d_qk, q)
        d_v = matmul("bhtgk,bhtgd->bhkd", probs, d_out)
        d_kv = jnp.where(items.key_is_used[:, None, None, :, None], jnp.stack([d_k, d_v], 1), 0)
        d_kv = d_kv.reshape(*d_kv.shape[:3], loop.pages, pages.page_size, pages.head_dim)
        d_pool = d_pool.at[items.page_ids].add(
            jnp.moveaxis(d_kv, 3, 1), mode="drop", wrap_negative_indices=False
        )
    return _Gradients(
        grads.q.at[items.token_ids].add(d_q.swapaxes(1, 2), mode="drop"),
        d_pool,
        jax.tree.map(jnp.add, grads.options, d_options),
    )
