"""Multi-head latent attention (MLA), which attends to the latents without expanding them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pkvjax.layers.attention import AttentionSettings, attend, forked
from pkvjax.layers.context import Context, Hidden
from pkvjax.layers.linear import Linear, RMSNorm, matrix_of, project
from pkvjax.layers.mixer import Heads
from pkvjax.ops.matmul import precision_for
from pkvjax.ops.norm import Norm
from pkvjax.ops.rope import rotate
from pkvjax.pages.latent import LatentPages
from pkvjax.pages.write import write_kv


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentSettings(AttentionSettings):
    """One layer's latent attention. A head's key is its own `key_dim`, and a shared `rope_dim`."""

    latent_dim: int
    key_dim: int
    rope_dim: int
    value_dim: int
    q_rank: int | None  # of the latent that queries pass through, if they do
    norm: Norm
    interleaved: bool  # whether RoPE turns neighbouring features together

    @property
    def widths(self) -> dict[str, int]:
        return {"num_q_heads": self.num_q_heads}

    def make(self, layer: str) -> "LatentAttention":
        return LatentAttention(f"{layer}.self_attn", self)


class LatentAttention(nnx.Module):
    """A mixer whose store is a pool of latents.

    `kv_up` would turn a latent into each head's key and value. Its part for the keys is applied to
    the queries instead, and its part for the values to the output. On a mesh every device computes
    the latents, and has its own heads.
    """

    def __init__(self, name: str, settings: LatentSettings) -> None:
        def linear(
            part: str, inputs: int, outputs: int, axis: int | None, bias: bool = False
        ) -> Linear:
            names, groups = [f"{name}.{part}"], settings.num_q_heads if axis == 0 else 1
            return Linear(names, (outputs,), inputs, bias=bias, split_axis=axis, groups=groups)

        self.settings = s = settings
        hidden, heads, bias = s.hidden_size, s.num_q_heads, s.qkv_bias
        rank, q_size = s.q_rank, heads * (s.key_dim + s.rope_dim)
        self.q_down = linear("q_a_proj", hidden, rank, None, bias) if rank else None
        self.q_norm = RMSNorm(f"{name}.q_a_layernorm", rank, s.norm) if rank else None
        self.q = linear("q_b_proj" if rank else "q_proj", rank or hidden, q_size, 0)
        self.kv_down = linear("kv_a_proj_with_mqa", hidden, s.head_dim, None, bias)
        self.kv_norm = RMSNorm(f"{name}.kv_a_layernorm", s.latent_dim, s.norm)
        self.kv_up = linear("kv_b_proj", s.latent_dim, heads * (s.key_dim + s.value_dim), 0)
        self.out = linear("o_proj", heads * s.value_dim, hidden, 1, s.out_bias)

    def _mix(
        self, x: Hidden, context: Context, norm: RMSNorm | None, pages: LatentPages
    ) -> tuple[Heads, LatentPages]:
        s = self.settings
        down = project(self.kv_down, x, context, norm=norm)
        latents, k_rope = jnp.split(down, [s.latent_dim], axis=1)
        k_rope = self._rotate(k_rope[:, None], context)[:, 0]
        pages = write_kv(pages, self.kv_norm(latents, context), k_rope, context.batch)

        if self.q_down is not None:
            x, norm = project(self.q_down, x, context, norm=norm), self.q_norm
        q, size = project(self.q, x, context, norm=norm), s.key_dim + s.rope_dim
        q, q_rope = jnp.split(q.reshape(len(q), q.shape[1] // size, size), [s.key_dim], 2)
        q = self._times_kv_up(q, is_query=True)
        q = jnp.concatenate([q, self._rotate(q_rope, context)], axis=2)

        pages = forked(pages, pages.data, context)
        latents = attend(s, q, context, pages)
        values = self._times_kv_up(latents, is_query=False)
        return jax.lax.collapse(values, 1), pages

    def _times_kv_up(self, x: Array, *, is_query: bool) -> Array:
        """Takes each head's queries into the latents' space, or its outputs out of that."""
        if not isinstance(self.kv_up, Linear):
            raise TypeError(
                f"A layer's attention.kv_up has been replaced by a {type(self.kv_up).__name__}, "
                "but latent attention needs its matrix. Use model.with_lora."
            )
        einsum = functools.partial(jnp.einsum, precision=precision_for(x.dtype))

        def by_head(x: Array, matrix: Array) -> Array:
            heads = matrix.reshape(x.shape[1], -1, matrix.shape[1])
            keys, values = jnp.split(heads, [self.settings.key_dim], axis=1)
            return (
                einsum("thk,hkl->thl", x, keys) if is_query else einsum("thl,hvl->thv", x, values)
            )

        y = by_head(x, matrix_of(self.kv_up.weight).dense())
        for update in self.kv_up.updates():
            a, b = (factor.astype(x.dtype) for factor in update.factors)
            if is_query:
                y += einsum("thr,rl->thl", update.masked(by_head(x, b)), a)
            else:
                y += by_head(update.masked(einsum("thl,rl->thr", x, a)), b)
        return y

    def _rotate(self, x: Float[Array, "tokens heads rope_dim"], context: Context) -> Array:
        if self.settings.interleaved:
            x = jnp.concatenate([x[..., ::2], x[..., 1::2]], axis=-1)
        return rotate(x, context.rotation)
