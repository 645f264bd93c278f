"""Self-attention over a paged cache, as a Flax NNX layer."""

import dataclasses
import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pkvjax._checks import (
    check_instance,
    float_array,
    positive_int,
    positive_number,
)
from pkvjax.attention.options import ScoreFn
from pkvjax.cache.internals import with_altered
from pkvjax.cache.kv_cache import KVCache
from pkvjax.cache.model_checks import check_window
from pkvjax.cache.spec import CacheSpec
from pkvjax.layers.context import Context, Hidden
from pkvjax.layers.linear import Divided, Linear, RMSNorm, parameter, project
from pkvjax.layers.mixer import Heads, Mixer
from pkvjax.layers.weights import Weight, materialise, random_source, weight_dtype
from pkvjax.ops.backend import Backend, Implementation
from pkvjax.ops.norm import Norm, rms_norm
from pkvjax.ops.qkv import Projected, Queries, split, split_and_write
from pkvjax.ops.rope import Rope, rotate
from pkvjax.pages.batch import Batch
from pkvjax.pages.pool import AnyPool, KVPages, Pool, PoolData, with_data
from pkvjax.pages.write import write_kv

Store = TypeVar("Store", KVCache, KVPages)
_QKV = Float[Array, "tokens kv_heads heads head_dim"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionSettings:
    """One layer's attention."""

    hidden_size: int
    num_q_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None = None
    scale: float | None = None
    soft_cap: float | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    sinks: bool = False
    qk_norm: Norm | None = None  # on each head
    wide_qk_norm: Norm | None = None  # on all heads as one vector
    v_norm: Norm | None = None  # on each head, without a weight
    kv_parts: int = 2  # 1 where one projection gives keys and values, and 0 where they are borrowed
    gated: bool = False  # whether each query is followed by a gate for its head's output
    # A weight and a period: queries grow with the logarithm of the periods before their position.
    query_growth: tuple[float, int] | None = None
    projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # as the checkpoint has them

    @property
    def widths(self) -> dict[str, int]:
        return {"num_kv_heads": self.num_kv_heads}

    def make(self, layer: str) -> Mixer:
        return Attention(f"{layer}.self_attn", self)


class Sinks(Divided):
    """For each query head, a logit that has no value."""

    def __init__(self, name: str, heads: int) -> None:
        self.split_axis = 0
        self.logits = parameter(Weight((name,), (heads,), split_axis=0))


class Attention(nnx.Module):
    """Self-attention, a mixer whose store is a pool of keys and values.

    The rows of `qkv` come in one group for each KV head: its query heads, its key, its value.
    Some families have no rows for the value, or for either, and some a gate after each query.
    """

    def __init__(self, name: str, settings: AttentionSettings) -> None:
        self.settings = s = settings
        q_size, kv_size = s.num_q_heads * s.head_dim, s.num_kv_heads * s.head_dim
        self.qkv = Linear(
            [f"{name}.{projection}" for projection in s.projections],
            (q_size * (1 + s.gated), *[kv_size] * s.kv_parts),
            s.hidden_size,
            bias=s.qkv_bias,
            split_axis=0,
            groups=s.num_kv_heads,
        )
        self.out = Linear(
            [f"{name}.o_proj"], (s.hidden_size,), q_size, bias=s.out_bias, split_axis=1
        )

        def norm(part: str, size: int) -> RMSNorm | None:
            if s.wide_qk_norm:
                return RMSNorm(f"{name}.{part}", size, s.wide_qk_norm, split_axis=0)
            return RMSNorm(f"{name}.{part}", s.head_dim, s.qk_norm) if s.qk_norm else None

        self.q_norm = norm("q_norm", q_size)
        self.k_norm = norm("k_norm", kv_size) if s.kv_parts else None
        self.sinks = Sinks(f"{name}.sinks", s.num_q_heads) if s.sinks else None

    def _mix(
        self, x: Hidden, context: Context, norm: RMSNorm | None, pages: KVPages
    ) -> tuple[Heads, KVPages | None]:
        s = self.settings
        if not s.kv_parts:
            q = project(self.qkv, x, context, norm=norm)
            q = q.reshape(len(x), q.shape[1] // s.head_dim, s.head_dim)
            q = rotate(q if self.q_norm is None else self.q_norm(q, context), context.rotation)
            return self._attend(q, context, pages), None
        projected, backend = self._project(x, context, norm), context.backend
        q, data = split_and_write(projected, pages, context.batch, s.qk_norm, backend, s.gated)
        pages = forked(pages, data, context)
        heads = self._attend(q, context, pages)
        return backend.elementwise(_gated, heads, projected.qkv) if s.gated else heads, pages

    def _project(self, x: Hidden, context: Context, norm: RMSNorm | None = None) -> Projected:
        s = self.settings
        heads = s.num_q_heads // s.num_kv_heads * (1 + s.gated) + s.kv_parts
        qkv = project(self.qkv, x, context, norm=norm, then=self.out)
        qkv = qkv.reshape(len(x), qkv.shape[1] // (heads * s.head_dim), heads, s.head_dim)
        return self._normed(qkv, context)

    def _normed(self, qkv: _QKV, context: Context) -> Projected:
        """Applies the norms that are not fused with RoPE."""
        s, rotation = self.settings, context.rotation
        group = s.num_q_heads // s.num_kv_heads
        if s.v_norm:
            v = rms_norm(qkv[:, :, -1:], jnp.ones(s.head_dim, qkv.dtype), s.v_norm)
            qkv = jnp.concatenate([qkv[:, :, : group + 1], v], axis=2)
        if self.q_norm is None or self.k_norm is None:
            return Projected(qkv, None, rotation)
        if s.wide_qk_norm is None:
            return Projected(qkv, (self.q_norm.weight[...], self.k_norm.weight[...]), rotation)

        def as_one_vector(norm: RMSNorm, heads: Array) -> Array:
            return norm(jax.lax.collapse(heads, 1), context).reshape(heads.shape)

        q, k, v = jnp.split(qkv, [group, group + 1], axis=2)
        parts = as_one_vector(self.q_norm, q), as_one_vector(self.k_norm, k), v
        return Projected(jnp.concatenate(parts, axis=2), None, rotation)

    def _attend(self, q: Queries, context: Context, pages: KVPages) -> Heads:
        sinks = None if self.sinks is None else self.sinks.logits[...]
        if growth := self.settings.query_growth:
            grown = functools.partial(_grown, *growth)
            q = context.backend.elementwise(grown, q, context.batch.positions)
        return jax.lax.collapse(attend(self.settings, q, context, pages, sinks), 1)


def _grown(weight: float, period: int, q: Queries, positions: Int[Array, " tokens"]) -> Queries:
    gain = 1 + weight * jnp.log1p((jnp.maximum(positions, 0) // period).astype(jnp.float32))
    return (q.astype(jnp.float32) * gain[:, None, None]).astype(q.dtype)


def _gated(heads: Heads, qkv: _QKV) -> Heads:
    gates = jax.lax.collapse(jax.lax.slice_in_dim(qkv, 1, qkv.shape[2] - 2, 2, axis=2), 1)
    return (heads.astype(jnp.float32) * jax.nn.sigmoid(gates.astype(jnp.float32))).astype(
        heads.dtype
    )


def forked(pages: AnyPool, data: PoolData, context: Context) -> AnyPool:
    """The pool with the `data` that a write has left, and with any forks that follow it."""
    return with_data(pages, data if context.forks is None else context.forks.copy(data))


def attend(
    settings: AttentionSettings,
    q: Queries,
    context: Context,
    pages: Pool,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "tokens heads value_dim"]:
    return context.attend(
        q,
        pages,
        context.batch,
        scale=settings.scale,
        window=settings.window,
        soft_cap=settings.soft_cap,
        sinks=sinks,
        score_fn=context.score_fn,
        implementation=context.backend.implementation,
        batch_invariant=context.backend.batch_invariant,
    )


class PagedAttention(Attention):
    """Self-attention with its projections, for models of your own.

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
        implementation: Implementation = None,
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
        self.rope = None
        if rope_theta is not None:
            if spec.head_dim % 2:
                raise ValueError(
                    f"RoPE needs an even head_dim, got {spec.head_dim}. "
                    "Pass rope_theta=None to do without."
                )
            theta = positive_number("rope_theta", rope_theta, ", or None for no RoPE")
            self.rope = Rope.plain(theta, spec.head_dim)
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
        )
        super().__init__("attention", settings)
        self.backend = Backend(implementation)
        source = random_source(rngs.params(), weight_dtype(dtype))
        nnx.update(self, materialise(nnx.state(self), source))

    def __call__(
        self,
        x: Any,
        cache: Store,
        batch: Batch,
        *,
        layer: int | Int[Array, ""] | None = None,
        score_fn: ScoreFn | None = None,
    ) -> tuple[Float[Array, "tokens hidden"], Store]:
        """Writes the keys and values of `x` [tokens, hidden], attends, and returns the new cache.

        `cache` is a `KVCache`, of which this is layer `layer`, or one layer's `KVPages`.
        `layer` may be traced if the cache is stacked. `score_fn` is that of `paged_attention`.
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
        context = Context(batch, self.backend, rotation, score_fn)
        q, k, v = split(self._project(x, context), self.settings.qk_norm)
        if isinstance(cache, KVCache) and layer is not None:
            check_window(cache, layer, self.settings.window)
            written = cache.write(layer, k, v, batch)
            pages, own = written.view(layer, batch)
            heads = self._attend(q, dataclasses.replace(context, batch=own), pages)
            written = written if score_fn is None else with_altered(written, batch)
            return project(self.out, heads, context), written
        if isinstance(cache, KVPages) and layer is None:
            pages = write_kv(cache, k, v, batch)
            return project(self.out, self._attend(q, context, pages), context), pages
        raise TypeError(
            "cache must be a KVCache with layer=, or a KVPages without; "
            f"got a {type(cache).__name__} and layer={layer}."
        )
