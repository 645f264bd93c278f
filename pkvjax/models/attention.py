"""Self-attention over a paged cache, as a Flax NNX layer."""

from typing import Any, Literal, TypeVar

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pkvjax._checks import check_instance, float_array, positive_int
from pkvjax.attention.api import paged_attention
from pkvjax.cache.kv_cache import KVCache
from pkvjax.cache.spec import CacheSpec
from pkvjax.hub.config import is_positive
from pkvjax.models.families import AttentionSettings, Norm
from pkvjax.models.layers import Linear, RMSNorm, project
from pkvjax.models.qkv import Projected, Queries, split
from pkvjax.models.rope import Rope, Rotation
from pkvjax.models.weights import materialise, random_source, weight_dtype
from pkvjax.pages.batch import Batch
from pkvjax.pages.pool import KVPages
from pkvjax.pages.write import write_kv

Store = TypeVar("Store", KVCache, KVPages)


class Attention(nnx.Module):
    """The two halves of self-attention, between which keys and values are written to the cache.

    The rows of `qkv` come in one group for each KV head: its query heads, its key, its value.
    """

    def __init__(self, name: str, settings: AttentionSettings, *, prefused: bool = False) -> None:
        self.settings = s = settings
        q_size, kv_size = s.num_q_heads * s.head_dim, s.num_kv_heads * s.head_dim
        self.qkv = Linear(
            [f"{name}.{part}_proj" for part in (["qkv"] if prefused else ["q", "k", "v"])],
            (q_size, kv_size, kv_size),
            s.hidden_size,
            bias=s.qkv_bias,
            split_axis=0,
            use_kernel=s.use_kernels,
            groups=s.num_kv_heads,
        )
        self.out = Linear(
            [f"{name}.o_proj"],
            (s.hidden_size,),
            q_size,
            bias=s.out_bias,
            split_axis=1,
            use_kernel=s.use_kernels,
        )
        self.q_norm = RMSNorm(f"{name}.q_norm", s.head_dim, s.qk_norm) if s.qk_norm else None
        self.k_norm = RMSNorm(f"{name}.k_norm", s.head_dim, s.qk_norm) if s.qk_norm else None

    def _project(
        self,
        x: Float[Array, "tokens hidden"],
        rotation: Rotation | None,
        norm: RMSNorm | None = None,
    ) -> Projected:
        s = self.settings
        heads = s.num_q_heads // s.num_kv_heads + 2
        qkv = project(self.qkv, x, norm=norm)
        qkv = qkv.reshape(len(x), qkv.shape[1] // (heads * s.head_dim), heads, s.head_dim)
        if self.q_norm is None or self.k_norm is None:
            return Projected(qkv, None, rotation)
        return Projected(qkv, (self.q_norm.weight[...], self.k_norm.weight[...]), rotation)

    def _attend(self, q: Queries, pages: KVPages, batch: Batch) -> Float[Array, "tokens heads"]:
        """The heads' outputs side by side, as `out` takes them."""
        s = self.settings
        heads = paged_attention(
            q,
            pages,
            batch,
            scale=s.scale,
            window=s.window,
            soft_cap=s.soft_cap,
            implementation=s.implementation,
        )
        return heads.reshape(len(q), q.shape[1] * s.head_dim)


class PagedAttention(Attention):
    """Causal self-attention with its projections, for models of your own.

    `num_kv_heads` defaults to `num_q_heads`, and `head_dim` to `hidden_size // num_q_heads`.
    `rope_theta=None` turns rotary embeddings off. `qk_norm` gives queries and keys an RMS norm.
    `window`, `scale`, `soft_cap` and `implementation` are those of `paged_attention`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_q_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        *,
        rope_theta: float | None = 10_000.0,
        window: int | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        use_bias: bool = False,
        qk_norm: bool = False,
        dtype: DTypeLike = jnp.float32,
        implementation: Literal["pallas", "xla"] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_instance("rngs", rngs, nnx.Rngs, "Pass rngs=nnx.Rngs(0).")
        hidden_size = positive_int("hidden_size", hidden_size)
        spec = CacheSpec(
            1,
            num_q_heads,
            num_q_heads if num_kv_heads is None else num_kv_heads,
            hidden_size // positive_int("num_q_heads", num_q_heads)
            if head_dim is None
            else head_dim,
            windows=(window,),
        )
        if rope_theta is not None and (not is_positive(rope_theta) or spec.head_dim % 2):
            raise ValueError(
                f"RoPE needs a positive rope_theta and an even head_dim, got {rope_theta!r} and "
                f"{spec.head_dim}. Pass rope_theta=None to do without."
            )
        settings = AttentionSettings(
            hidden_size=hidden_size,
            num_q_heads=spec.num_q_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            window=spec.windows[0],
            scale=scale,
            soft_cap=soft_cap,
            qkv_bias=use_bias,
            out_bias=use_bias,
            qk_norm=Norm(eps=1e-6) if qk_norm else None,
            implementation=implementation,
        )
        super().__init__("attention", settings)
        self.rope = None if rope_theta is None else Rope.plain(rope_theta, spec.head_dim)
        source = random_source(rngs.params(), weight_dtype(dtype))
        nnx.update(self, materialise(nnx.state(self), source))

    def __call__(
        self, x: Any, cache: Store, batch: Batch, *, layer: int | None = None
    ) -> tuple[Float[Array, "tokens hidden"], Store]:
        """Writes the keys and values of `x` [tokens, hidden], attends, and returns the new cache.

        `cache` is a `KVCache`, of which this is layer `layer`, or one layer's `KVPages`.
        """
        check_instance("batch", batch, Batch, "Pass the batch that cache.extend returned.")
        x = float_array("x", x, "tokens", "hidden")
        expected = (batch.num_tokens, self.settings.hidden_size)
        if x.shape != expected:
            raise ValueError(
                f"x has shape {x.shape}, but the batch's num_tokens and the layer's hidden_size "
                f"make {expected}. Pack the tokens of all rows end to end."
            )
        rotation = None if self.rope is None else self.rope.at(batch.positions)
        q, k, v = split(self._project(x, rotation), self.settings.qk_norm)
        if isinstance(cache, KVCache) and layer is not None:
            written = cache.write(layer, k, v, batch)
            return project(self.out, self._attend(q, written.layers[layer], batch)), written
        if isinstance(cache, KVPages) and layer is None:
            pages = write_kv(cache, k, v, batch)
            return project(self.out, self._attend(q, pages, batch)), pages
        raise TypeError(
            "cache must be a KVCache with layer=, or a KVPages without; "
            f"got a {type(cache).__name__} and layer={layer}."
        )
