"""The public attention call and its checks."""

from typing import Any, Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from pkvjax._checks import check_instance, float_array
from pkvjax._sharding import Split, per_shard, varying_alike
from pkvjax.attention.dispatch import Forward, choose_forward
from pkvjax.attention.gradient import differentiable
from pkvjax.attention.options import ScoreOptions
from pkvjax.pages.batch import Batch, check_pages_exist
from pkvjax.pages.pool import KVPages, check_head_dim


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
    """Causal attention of each new token to the keys and values of its row.

    Write the new keys and values first. The token at position `p` sees keys `0..p`, or with a
    `window` the last `window` of them, its own included. Query head `h` reads KV head
    `h // (q_heads // kv_heads)`. Memory that a row cannot see has no effect, even if it is NaN.

    A score is `scale * q.k` (by default `head_dim ** -0.5`), then
    `soft_cap * tanh(score / soft_cap)`, then `+ alibi_slopes[h] * (key position - p)`.
    `sinks[h]` is one more logit, with a value of zero.

    Returns the output, in the shape and dtype of `q`. With `return_lse` it returns
    `(out, lse)`, where `lse` is the float32 natural log of the softmax's denominator,
    `[tokens, q_heads]`. Padding tokens and tokens with no keys give 0 and `-inf`.

    `implementation="xla"` runs anywhere, and `"pallas"` runs the GPU kernels or raises. `None`
    takes the kernels where they apply, and warns once if it cannot on a GPU. All are
    differentiable in reverse mode.
    """
    check_instance("pages", pages, KVPages, "Wrap an array with KVPages(data).")
    check_instance("batch", batch, Batch, "Make one with Batch.create(block_tables, kv_lens).")
    q = _checked_queries(q, pages, batch)
    options = ScoreOptions.create(
        q, scale=scale, window=window, soft_cap=soft_cap, alibi_slopes=alibi_slopes, sinks=sinks
    )
    check_pages_exist(batch, pages, window=options.window)
    forward = choose_forward(implementation, q, pages)
    if batch.num_tokens == 0 or batch.block_tables.size == 0:
        out, lse = jnp.zeros_like(q), jnp.full(q.shape[:2], -jnp.inf, jnp.float32)
    else:
        split = Split.of_pool(pages.data, q)
        out, lse = _attend(
            q, pages, batch, options, split=split, forward=forward, lse=bool(return_lse)
        )
    return (out, lse) if return_lse else out


@per_shard(whole=[2], head_axis=1)
def _attend(*args: Any, forward: Forward, lse: bool) -> tuple[Array, Any]:
    # Under shard_map, the gradient of an input that devices share is then summed over them.
    return differentiable(forward, lse, *varying_alike(args))


def _checked_queries(
    value: Any, pages: KVPages, batch: Batch
) -> Float[Array, "tokens q_heads head_dim"]:
    q = float_array("q", value, "tokens", "q_heads", "head_dim")
    num_tokens, q_heads, head_dim = q.shape
    if q.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        raise ValueError(f"q must be bfloat16, float16 or float32, got {q.dtype}. Cast it first.")
    check_head_dim("q", head_dim, pages)
    if q_heads == 0 or q_heads % pages.num_kv_heads:
        raise ValueError(
            f"q has {q_heads} heads, which is not a multiple of the pool's num_kv_heads "
            f"{pages.num_kv_heads}. Create the pool with the model's KV heads."
        )
    if num_tokens != batch.num_tokens:
        raise ValueError(
            f"q has {num_tokens} tokens, but the batch describes {batch.num_tokens}. "
            "Check q_lens, or for a padded token axis give the batch num_tokens."
        )
    return q
