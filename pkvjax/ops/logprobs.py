"""The head fused with the log-softmax, so that the logits of all tokens never exist at once."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pkvjax._sharding import varying_alike
from pkvjax.ops.backend import XLA, Backend
from pkvjax.ops.matmul import Operands, dot, sum_of_matmuls
from pkvjax.ops.matrix import Matrix
from pkvjax.ops.norm import Norm
from pkvjax.ops.sums import grouped, logsumexp, row_sums

# The most tokens whose logits are held at a time, going forwards and backwards.
_CHUNK_TOKENS = 2048
_ALIGNMENT = 8  # of a chunk's tokens, which a matmul of the backward pass sums over

Logits = Float[Array, "*tokens vocab"]


class Scores(NamedTuple):
    logprobs: Float[Array, "*tokens"]
    entropy: Float[Array, "*tokens"] | None


class Head(NamedTuple):
    """What is static about the way from hidden states to logits."""

    cap: float | None
    backend: Backend
    gain: float = 1.0

    def capped(self, logits: Logits) -> Logits:
        logits = logits if self.gain == 1 else logits * self.gain
        return logits if self.cap is None else self.cap * jnp.tanh(logits / self.cap)

    def logits(self, terms: Sequence[Operands], norm: Norm | None = None) -> Logits:
        raw = sum_of_matmuls(terms, self.backend, norm)
        return (
            raw
            if (self.cap, self.gain) == (None, 1)
            else self.backend.elementwise(self.capped, raw)
        )


def score_targets(
    settings: Head,
    terms: Sequence[Operands],
    targets: Int[Array, " tokens"],
    temperature: Float[Array, ""],
    *,
    with_entropy: bool,
) -> Scores:
    """Each target's log-probability under the logits `settings.logits(terms) / temperature`."""
    tokens = len(targets)
    chunks = -(-tokens // _CHUNK_TOKENS)
    size = -(-tokens // (chunks * _ALIGNMENT)) * _ALIGNMENT

    def chunked(x: Array) -> Array:
        padded = jnp.pad(x, [(0, chunks * size - tokens), *[(0, 0)] * (x.ndim - 1)])
        return padded.reshape(chunks, size, *x.shape[1:])

    xs = [chunked(term.x.astype(term.matrix.dtype)) for term in terms]
    operands = xs, [term.matrix.dense() for term in terms], chunked(targets), temperature
    scores = _score_chunks(settings, with_entropy, *varying_alike(operands))
    return jax.tree.map(lambda each: each.ravel()[:tokens], scores)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _score_chunks(settings: Head, with_entropy: bool, *operands: Any) -> Scores:
    return _forward(settings, with_entropy, *operands)[0]


def _forward(
    settings: Head,
    with_entropy: bool,
    xs: list[Array],
    heads: list[Array],
    targets: Array,
    temperature: Array,
) -> tuple[Scores, Any]:
    order_free = settings.backend.batch_invariant

    def one(chunk: tuple[list[Array], Array]) -> tuple[Scores, Array]:
        xs, targets = chunk
        logits = settings.logits(list(map(Operands, xs, map(Matrix, heads)))) / temperature
        lse = logsumexp(logits, order_free)[:, None]  # as the sampler takes it
        logprobs = logits - lse
        chosen = jnp.take_along_axis(logprobs, targets[:, None], axis=1, mode="clip")
        terms = grouped(-jnp.exp(logprobs) * logprobs, fill=0)
        entropy = row_sums(terms, order_free)[:, None]
        return Scores(chosen, entropy if with_entropy else None), lse

    scores, lse = jax.lax.map(one, (xs, targets))
    return scores, (xs, heads, targets, temperature, lse, scores.entropy)


def _backward(settings: Head, _: bool, residuals: Any, d_scores: Scores) -> tuple[Any, ...]:
    """Unlike autodiff, this multiplies in the head's dtype and sums the chunks in float32."""
    xs, heads, targets, temperature, lse, entropy = residuals

    def one(d_heads: list[Array], chunk: Any) -> tuple[list[Array], Any]:
        xs, targets, lse, entropy, d = chunk
        raw = sum_of_matmuls(list(map(Operands, xs, map(Matrix, heads))), XLA)
        logits, vjp = jax.vjp(lambda raw, t: settings.capped(raw) / t, raw, temperature)
        logprobs = logits - lse
        weight = d.logprobs if entropy is None else d.logprobs + d.entropy * (logprobs + entropy)
        is_target = jnp.arange(raw.shape[1], dtype=jnp.int32)[None, :] == targets[:, None]
        d_raw, d_temperature = vjp(jnp.where(is_target, d.logprobs, 0) - jnp.exp(logprobs) * weight)
        d_raw = d_raw.astype(dtype)
        d_heads = jax.tree.map(lambda d, x: d + dot(d_raw.T, x.T, jnp.float32), d_heads, xs)
        return d_heads, ([dot(d_raw, head.T) for head in heads], d_temperature)

    dtype, chunks = heads[0].dtype, (xs, targets, lse, entropy, d_scores)
    zeros = varying_alike([jnp.zeros_like(head, jnp.float32) for head in heads], xs)
    d_heads, (d_xs, d_temperature) = jax.lax.scan(one, zeros, chunks)
    return d_xs, [d.astype(dtype) for d in d_heads], None, d_temperature.sum()


_score_chunks.defvjp(_forward, _backward)
