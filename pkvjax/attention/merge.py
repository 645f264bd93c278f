"""Combining attention over two disjoint sets of keys."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pkvjax._checks import float_array

_Out = Float[Array, "tokens q_heads head_dim"]
_Lse = Float[Array, "tokens q_heads"]


def merge_attention(out_a: _Out, lse_a: _Lse, out_b: _Out, lse_b: _Lse) -> tuple[_Out, _Lse]:
    """Returns the `(out, lse)` of attention over the keys of both `a` and `b`.

    `lse` is in natural log. A side whose `lse` is `-inf` has no keys and is ignored, whatever its
    output holds, and two such sides give 0 and `-inf`. Give `sinks` to only one of the sides.
    """
    out_a = float_array("out_a", out_a, "tokens", "q_heads", "head_dim")
    out_b = float_array("out_b", out_b, "tokens", "q_heads", "head_dim")
    lse_a = float_array("lse_a", lse_a, "tokens", "q_heads")
    lse_b = float_array("lse_b", lse_b, "tokens", "q_heads")
    for name, array in (("out_b", out_b), ("lse_a", lse_a), ("lse_b", lse_b)):
        if array.shape != (expected := out_a.shape[: array.ndim]):
            raise ValueError(
                f"{name} has shape {array.shape}, but out_a has shape {out_a.shape}, so it must be "
                f"{expected}. Both sides must come from the same queries."
            )
    return _merge(out_a, lse_a, out_b, lse_b)


@jax.jit
def _merge(out_a: _Out, lse_a: _Lse, out_b: _Out, lse_b: _Lse) -> tuple[_Out, _Lse]:
    outs = jnp.stack([out_a, out_b])
    lses = jnp.stack([lse_a, lse_b]).astype(jnp.float32)
    peak = jax.lax.stop_gradient(lses.max(axis=0))
    empty = peak == -jnp.inf
    peak = jnp.where(empty, 0, peak)
    weights = jnp.exp(lses - peak[None])
    total = jnp.where(empty, 1, weights.sum(axis=0))
    values = jnp.where(lses[..., None] == -jnp.inf, 0, outs.astype(jnp.float32))
    out = (values * (weights / total[None])[..., None]).sum(axis=0)
    return out.astype(outs.dtype), jnp.where(empty, -jnp.inf, peak + jnp.log(total))


def with_sinks(out: _Out, lse: _Lse, sinks: Float[Array, " q_heads"]) -> tuple[_Out, _Lse]:
    """Adds one logit with a value of zero, for each token that has keys."""
    total = jnp.logaddexp(lse, sinks[None])
    scaled = out.astype(jnp.float32) * jnp.exp(lse - total)[..., None]
    return scaled.astype(out.dtype), jnp.where(lse == -jnp.inf, lse, total)
