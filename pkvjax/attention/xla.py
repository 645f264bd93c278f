"""Paged attention in plain XLA, a page at a time."""

import jax
import jax.numpy as jnp

from pkvjax.cache.batch import locate_tokens


@jax.jit
def attend(q, pages, batch, options):
    row, position = locate_tokens(batch)
    tokens, _, head_dim = q.shape
    heads, size = pages.num_kv_heads, pages.page_size
    x = q.astype(jnp.float32).reshape(tokens, heads, -1, head_dim) * options.scale

    def step(state, column):
        top, total, acc = state
        kv = pages.data[batch.block_tables[row, column]].astype(jnp.float32)
        if pages.k_scale is not None:
            kv = kv * jnp.stack([pages.k_scale, pages.v_scale])[None, :, :, None, None]
        ahead = (column * size + jnp.arange(size))[None] - position[:, None]
        seen = (ahead <= 0) & (ahead > -(options.window or 2**30))
        kv = jnp.where(seen[:, None, None, :, None], kv, 0)
        s = jnp.einsum("thgd,thkd->thgk", x, kv[:, 0], precision="highest")
        if options.soft_cap:
            s = options.soft_cap * jnp.tanh(s / options.soft_cap)
        if options.alibi_slopes is not None:
            s += options.alibi_slopes.reshape(1, heads, -1, 1) * ahead[:, None, None]
        s = jnp.where(seen[:, None, None], s, -jnp.inf)
        new = jnp.maximum(top, s.max(-1))
        p, decay = jnp.exp(s - new[..., None]), jnp.exp(top - new)
        pv = jnp.einsum("thgk,thkd->thgd", p, kv[:, 1], precision="highest")
        return (new, total * decay + p.sum(-1), acc * decay[..., None] + pv), None

    zero = jnp.zeros_like(x[..., 0])
    state = zero - 1e30, zero, jnp.zeros_like(x)
    if options.sinks is not None:
        state = zero + options.sinks.reshape(1, heads, -1), zero + 1, state[2]
    (top, total, acc), _ = jax.lax.scan(step, state, jnp.arange(batch.block_tables.shape[1]))
    total = jnp.where(position[:, None, None] >= 0, total, 1)
    lse = jnp.where(position[:, None, None] >= 0, top + jnp.log(total), -jnp.inf)
    return (acc / total[..., None]).astype(q.dtype).reshape(q.shape), lse.reshape(q.shape[:2])
