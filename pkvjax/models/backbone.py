"""The residual stream's way through the layers, unrolled for inference and scanned for training."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pallas_kernels import as_chain
from pkvjax._sharding import varying_alike
from pkvjax.attention.options import ScoreFn, traced_score_fn
from pkvjax.cache.internals import planned_for, with_altered, withholding
from pkvjax.cache.kv_cache import KVCache, store_of, with_written
from pkvjax.cache.pools import empty_pool
from pkvjax.layers.context import Context, Hidden
from pkvjax.layers.mlp import GatedMLP
from pkvjax.models.decoder import DecoderLayer
from pkvjax.ops.rope import Rope
from pkvjax.pages.batch import Batch, locate_tokens
from pkvjax.pages.copy import Forks
from pkvjax.pages.pool import Pool

Hook = Callable[[int, Hidden], Hidden]
Carry = TypeVar("Carry")
Step = Callable[[Carry, Any], Carry]  # takes the carry and a layer

# What the backward pass keeps of a layer besides its input. The rest is recomputed.
_REMAT_POLICY = jax.checkpoint_policies.save_only_these_names("paged_attention")
# In layers. Gemma 3's pattern of windows repeats after six.
_LONGEST_PATTERN = 8
_FEW_TOKENS = 64  # with more, some matmuls are XLA's
PAGE_SIZE = 16

_rotation = jax.jit(Rope.at, static_argnums=0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scratch:
    """Stands in for a cache. Each layer gets an empty pool, which lives only while it runs.

    The exceptions are in `lent`: by their layers' indices, the pools that later layers borrow.
    """

    forks: Forks | None
    num_pages: int = field(metadata={"static": True})
    lent: dict[int, Pool] = field(default_factory=dict)
    planned: Int[Array, " rows"] | None = None  # as a cache has it, for longrope


Cache = TypeVar("Cache", KVCache, Scratch)


def run_layers(
    model: Any,
    tokens: Int[Array, " tokens"] | None,
    x: Hidden,
    cache: Cache,
    batch: Batch,
    *,
    hook: Hook | None = None,
    only: Int[Array, " some"] | None = None,
    score_fn: ScoreFn | None = None,
    may_chain: bool = False,
) -> tuple[Hidden, Cache]:
    """The last layer's output, for all tokens or `only` some, and the cache with their keys.

    `x` embeds `tokens`, which only a model with per-layer inputs reads again.
    `hook`, `only` and `score_fn` need a `KVCache`, with which the layers are unrolled.
    With `may_chain` the caller promises what `as_chain` asks.
    """
    layers, per_layer, positions = list(model.layers), model.vocabulary.per_layer, batch.positions
    x = _with_zeros_for_padding(x, batch.q_lens)
    inputs = [None] * len(layers) if per_layer is None else per_layer(tokens, x)
    traced = traced_score_fn(score_fn, model.spec.num_q_heads)
    backend = model._architecture.backend
    if backend.batch_invariant:
        # Of constant positions, XLA would take the sines on the host, which rounds them otherwise.
        positions = jax.lax.optimization_barrier(positions)
    ropes = dict.fromkeys(layer.rope for layer in layers)
    planned: Any = cache.planned if isinstance(cache, Scratch) else None
    original = model._architecture.original_context
    if original and isinstance(cache, KVCache):
        cache, planned = planned_for(cache, batch, original)  # type: ignore[assignment]
    by_token = original and jnp.take(planned, locate_tokens(batch)[0], mode="clip")
    rotations = {rope: rope and _rotation(rope, positions, by_token) for rope in ropes}

    custom = model._attention

    def run(index: int, layer: DecoderLayer, x: Hidden, context: Context, store: Any) -> Any:
        if custom is None or layer.spec.state:
            return layer(x, context, store)
        # The user's function may differ by layer, and may close over what a `jit` must not keep.
        return layer.without_jit(x, replace(context, custom=replace(custom, layer=index)), store)

    def uncached(carry: tuple[Hidden, Any], item: Any, index: int = -1) -> tuple[Hidden, Any]:
        """A scan gives no index, and needs none."""
        (x, scratch), (layer, layer_input) = carry, item
        source = layer.spec.borrows_from
        pages = _empty_pool(model, layer, scratch, x) if source is None else scratch.lent[source]
        context = Context(batch, backend, rotations[layer.rope], layer_input=layer_input)
        x, pages = run(index, layer, x, replace(context, forks=scratch.forks), pages)
        if layer.lends_as is not None:
            scratch = replace(scratch, lent=scratch.lent | {layer.lends_as: pages})
        return x, scratch

    items = list(zip(layers, inputs, strict=True))
    if isinstance(cache, Scratch):
        lenders = (layer for layer in layers if layer.lends_as is not None)
        lent = {each.lends_as: _empty_pool(model, each, cache, x) for each in lenders}
        carry = x, Scratch(cache.forks, cache.num_pages, lent)
        if custom is None:
            return _scanned(uncached, carry, items)[0], cache
        for index, item in enumerate(items):
            step = functools.partial(uncached, index=index)
            carry = jax.checkpoint(step, policy=_REMAT_POLICY)(carry, item)
        return carry[0], cache

    def unrolled(x: Hidden, cache: KVCache) -> tuple[Hidden, KVCache]:
        for index, (layer, layer_input) in enumerate(items):
            pages, layer_batch = cache.view(index, batch)
            pages = pages if custom is None else store_of(cache, index)
            kept = only if index == len(layers) - 1 else None
            context = Context(
                layer_batch, backend, rotations[layer.rope], traced, layer_input, kept
            )
            out, written = run(index, layer, x, context, pages)
            if written is not None:
                cache = with_written(cache, index, written, batch)
            x = out if hook is None else _hooked(hook, index, out)
            if x is not out or ((traced or custom) and index == 0):
                cache = with_altered(cache, batch)
        return x, withholding(cache, planned > original) if original else cache

    # Only these have a chance, and trying costs a trace.
    is_usual = all(isinstance(each.mlp, GatedMLP) and not each.spec.state for each in layers)
    is_usual &= custom is None and model.mesh is None and not backend.batch_invariant
    if may_chain and is_usual and len(x) <= _FEW_TOKENS:
        return as_chain(unrolled, x, cache)
    return unrolled(x, cache)


@jax.jit
def _with_zeros_for_padding(x: Hidden, q_lens: Int[Array, " rows"]) -> Hidden:
    """Padding may hold any id, and so NaN, which would reach the gradient of every weight."""
    is_real = jnp.arange(len(x), dtype=jnp.int32) < jnp.maximum(q_lens, 0).sum(dtype=jnp.int32)
    return jnp.where(is_real[:, None], x, 0)


def _empty_pool(model: Any, layer: DecoderLayer, scratch: Scratch, x: Hidden) -> Any:
    """A recurrent layer needs none, since every row starts in this batch."""
    if layer.spec.state:
        return None
    spec = replace(layer.spec, _beside=model.spec._beside)
    return empty_pool(spec, scratch.num_pages, PAGE_SIZE, x.dtype, layer.mesh)


def _hooked(hook: Hook, index: int, x: Hidden) -> Hidden:
    if (result := hook(index, x)) is x:
        return x
    if getattr(result, "shape", None) != x.shape:
        found = f"shape {result.shape}" if hasattr(result, "shape") else type(result).__name__
        raise ValueError(
            f"After layer {index}, hook returned {found}. It must return the residual stream, "
            f"changed or not, in its shape {x.shape}."
        )
    return jnp.asarray(result, x.dtype)


def _scanned(step: Step[Carry], carry: Carry, layers: Sequence[Any]) -> Carry:
    """Runs `step` on each layer, rematerialised. A pattern that repeats is compiled once."""
    carry = varying_alike(carry, layers)
    for start, period, repeats in _patterns(list(map(_kind, layers))):
        starts = range(start, start + period * repeats, period)
        carry = _scan(step, carry, [layers[i : i + period] for i in starts])
    return carry


def _scan(step: Step[Carry], carry: Carry, repeats: list[Sequence[Any]]) -> Carry:
    """Scans over layers without stacking them, which would hold a second copy of the weights.

    Each iteration picks its weights with a switch. The stack only collects their gradients.
    """
    constants = jax.lax.stop_gradient(repeats)
    stack = jax.tree.map(lambda *weights: jnp.stack(weights), *repeats)

    def body(carry: Carry, repeat_and_slices: tuple[Int[Array, ""], Any]) -> tuple[Carry, None]:
        repeat, slices = repeat_and_slices

        def run(offset: int, carry: Carry, sliced: Any) -> Carry:
            choices = [lambda layer=layers[offset]: layer for layers in constants]
            layer = jax.tree.map(_with_gradient_to, jax.lax.switch(repeat, choices), sliced)
            return step(carry, layer)

        for offset, sliced in enumerate(slices):
            carry = jax.checkpoint(functools.partial(run, offset), policy=_REMAT_POLICY)(
                carry, sliced
            )
        return carry, None

    return jax.lax.scan(body, carry, (jnp.arange(len(repeats), dtype=jnp.int32), stack))[0]


@jax.custom_jvp
def _with_gradient_to(value: Array, twin: Array) -> Array:
    """`value`, whose gradient goes to an equal array that is never read."""
    return value


_with_gradient_to.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def _kind(layer: Any) -> Any:
    """Layers of one kind can share their compiled code."""
    weights, structure = jax.tree.flatten(layer)
    return structure, list(map(jax.typeof, weights))


def _patterns(kinds: list[Any]) -> Iterator[tuple[int, int, int]]:
    """Cuts `kinds` into repeating patterns, and gives the start, period and repeats of each."""

    def repeats(period: int) -> int:
        blocks = [kinds[i : i + period] for i in range(start, len(kinds), period)]
        return next((n for n, block in enumerate(blocks) if block != blocks[0]), len(blocks))

    start = 0
    while start < len(kinds):
        period = max(range(1, _LONGEST_PATTERN + 1), key=lambda p: p * (repeats(p) - 1))
        yield start, period, repeats(period)
        start += period * repeats(period)
