"""Paged attention in plain XLA: an online softmax over the work items of `items.py`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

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
from pkvjax.pages.pool import KVPages

# Stands for the largest of no logits. Unlike -inf, it can be subtracted from itself.
_LOWEST = float(jnp.finfo(jnp.float32).min)


class _Partial(NamedTuple):
    """Attention of some tiles to a part of their keys, not yet normalised."""

    tile: Int[Array, " b"]
    peak: Float[Array, "b h t g"]  # the largest logit
    total: Float[Array, "b h t g"]  # the sum of exp(logit - peak)
    values: Float[Array, "b h t g d"]  # the sum of values with those weights


class _State(NamedTuple):
    out: Float[Array, "tokens h g d"]
    lse: Float[Array, "tokens h g"]
    unfinished: _Partial  # the one tile that may go on into the next step


@jax.jit
def attend(
    q: Float[Array, "tokens q_heads head_dim"], pages: KVPages, batch: Batch, options: ScoreOptions
) -> tuple[Float[Array, "tokens q_heads head_dim"], Float[Array, "tokens q_heads"]]:
    """Returns the output and the log-sum-exp. The arguments are checked and not empty."""
    grouped = q.reshape(len(q), pages.num_kv_heads, -1, pages.head_dim)
    _, heads, group, head_dim = grouped.shape
    full = functools.partial(jnp.full, dtype=jnp.float32)
    # Starting from q rather than zeros stops XLA from allocating every layer's output up front.
    out, lse = grouped.astype(jnp.float32), full(grouped.shape[:-1], -jnp.inf)
    for loop in choose_loops(q, pages, batch, options.window):
        shape = (1, heads, loop.tokens, group)
        nothing = _Partial(
            jnp.full(1, -1, jnp.int32),
            full(shape, _LOWEST),
            full(shape, 0),
            full((*shape, head_dim), 0),
        )
        step = functools.partial(_step, grouped, pages, options, loop)
        state = varying_alike(_State(out, lse, nothing), q, pages, batch, options)
        out, lse, _ = fold_items(step, state, pages, batch, options.window, loop)

    if pages.v_scale is not None:
        out *= pages.v_scale[None, :, None, None]
    out, lse = out.reshape(q.shape), lse.reshape(q.shape[:2])
    has_keys = lse != -jnp.inf
    if options.sinks is not None:
        with_sink = jnp.logaddexp(lse, options.sinks[None])
        out *= jnp.exp(lse - with_sink)[..., None]
        lse = jnp.where(has_keys, with_sink, lse)
    return jnp.where(has_keys[..., None], out, 0).astype(q.dtype), lse


def _step(
    q: Float[Array, "tokens h g d"],
    pages: KVPages,
    options: ScoreOptions,
    loop: Loop,
    state: _State,
    items: Items,
) -> _State:
    k, v = load_pages(pages, items, loop.dtype)
    logits = score(matmul("bhtgd,bhkd->bhtgk", load_tokens(q, items), k), options, pages, items)
    peak = logits.max(axis=-1, initial=_LOWEST)
    weights = jnp.exp(logits - peak[..., None])
    new = _Partial(items.tile, peak, weights.sum(axis=-1), matmul("bhtgk,bhkd->bhtgd", weights, v))
    merged = _merge_by_tile(state.unfinished, new)

    out = merged.values / merged.total[..., None]
    lse = merged.peak + jnp.log(merged.total)
    finished = jnp.where(items.ends_tile[:, None], items.token_ids, len(q))
    return _State(
        state.out.at[finished].set(out.swapaxes(1, 2), mode="drop"),
        state.lse.at[finished].set(lse.swapaxes(1, 2), mode="drop"),
        jax.tree.map(lambda x: x[-1:], merged),
    )


def _merge_by_tile(unfinished: _Partial, new: _Partial) -> _Partial:
    """Gives each new item the sum over all items of its tile so far.

    Selecting keeps a NaN within its tile, which a matmul with a 0/1 matrix would not, and the
    order of summation is fixed, which that of a scatter on a GPU is not.
    """
    parts = jax.tree.map(lambda *xs: jnp.concatenate(xs)[None], unfinished, new)
    same = (new.tile[:, None] == parts.tile)[:, :, None, None, None]
    peak = jnp.where(same, parts.peak, _LOWEST).max(axis=1)
    weight = jnp.exp(parts.peak - peak[:, None])
    total = jnp.where(same, weight * parts.total, 0).sum(axis=1)
    values = jnp.where(same[..., None], weight[..., None] * parts.values, 0).sum(axis=1)
    return _Partial(new.tile, peak, total, values)
