"""One decoder layer, for every family."""

import jax
from flax import nnx
from jaxtyping import Array, Float

from pkvjax.cache.batch import Batch
from pkvjax.cache.pages import KVPages
from pkvjax.models.attention import Attention, Keys, Queries
from pkvjax.models.families import Architecture
from pkvjax.models.layers import GatedMLP, RMSNorm
from pkvjax.models.rope import Rotation

Hidden = Float[Array, "tokens hidden"]


class DecoderLayer(nnx.Module):
    """Attention and an MLP, in two halves with the write to the cache between them.

    Each half has a `jit` of its own. Like layers are then traced and lowered once rather than
    once each, and an eager model compiles one layer rather than all of them.
    """

    def __init__(self, index: int, architecture: Architecture) -> None:
        name, family = f"model.layers.{index}", architecture.family

        def norm(part: str) -> RMSNorm:
            return RMSNorm(f"{name}.{part}_layernorm", architecture.hidden_size, architecture.norm)

        self.attention = Attention(
            f"{name}.self_attn", architecture.attention[index], prefused=family.prefused
        )
        self.mlp = GatedMLP(f"{name}.mlp", architecture)
        self.attention_norm = norm("input")
        self.mlp_norm = norm("pre_feedforward" if family.output_norms else "post_attention")
        self.attention_out_norm = norm("post_attention") if family.output_norms else None
        self.mlp_out_norm = norm("post_feedforward") if family.output_norms else None

    @jax.jit
    def begin(self, x: Hidden, rotation: Rotation) -> tuple[Queries, Keys, Keys]:
        """The queries, keys and values of the new tokens."""
        return self.attention._project(self.attention_norm(x), rotation)

    @jax.jit
    def finish(self, x: Hidden, q: Queries, pages: KVPages, batch: Batch) -> Hidden:
        """The layer's output, once `pages` holds the keys and values from `begin`."""
        x += _normed(self.attention_out_norm, self.attention._attend(q, pages, batch))
        return x + _normed(self.mlp_out_norm, self.mlp(self.mlp_norm(x)))


def _normed(norm: RMSNorm | None, x: Hidden) -> Hidden:
    return x if norm is None else norm(x)
