"""The head fused with the log-softmax, so that the logits of all tokens never exist at once."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pkvjax._sharding import varying_alike
from pkvjax.ops.backend import Backend
from pkvjax.ops.matmul import Operands, dot, matmul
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

    def logits(self, operands: Operands, norm: Norm | None = None) -> Logits:
        raw = matmul(operands, self.backend, norm=norm, dtype=jnp.float32)
        return (
            raw
            if (self.cap, self.gain) == (None, 1)
            else self.backend.elementwise(self.capped, raw)
        )


def score_targets(
    settings: Head,
    x: Float[Array, "tokens hidden"],
    matrix: Matrix,
    targets: Int[Array, " tokens"],
    temperature: Float[Array, ""],
    *,
    with_entropy: bool,
) -> Scores:
    """Each target's log-probability under the logits `capped(x @ matrix.T) / temperature`."""
    tokens, head = len(x), matrix.dense()
    chunks = -(-tokens // _CHUNK_TOKENS)
    size = -(-tokens // (chunks * _ALIGNMENT)) * _ALIGNMENT
    x = jnp.pad(x.astype(head.dtype), ((0, chunks * size - tokens), (0, 0)))
    targets = jnp.pad(targets, (0, chunks * size - tokens))
    operands = x.reshape(chunks, size, -1), head, targets.reshape(chunks, size), temperature
    scores = _score_chunks(settings, with_entropy, *varying_alike(operands))
    return jax.tree.map(lambda each: each.ravel()[:tokens], scores)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _score_chunks(settings: Head, with_entropy: bool, *operands: Array) -> Scores:
    return _forward(settings, with_entropy, *operands)[0]


def _forward(
    settings: Head, with_entropy: bool, x: Array, head: Array, targets: Array, temperature: Array
) -> tuple[Scores, Any]:
    order_free = settings.backend.batch_invariant

    def one(chunk: tuple[Array, Array]) -> tuple[Scores, Array]:
        x, targets = chunk
        logits = settings.logits(Operands(x, Matrix(head))) / temperature
        lse = logsumexp(logits, order_free)[:, None]  # as the sampler takes it
        logprobs = logits - lse
        chosen = jnp.take_along_axis(logprobs, targets[:, None], axis=1, mode="clip")
        terms = grouped(-jnp.exp(logprobs) * logprobs, fill=0)
        entropy = row_sums(terms, order_free)[:, None]
        return Scores(chosen, entropy if with_entropy else None), lse

    scores, lse = jax.lax.map(one, (x, targets))
    return scores, (x, head, targets, temperature, lse, scores.entropy)


def _backward(settings: Head, _: bool, residuals: Any, d_scores: Scores) -> tuple[Any, ...]:
    """Unlike autodiff, this multiplies in the head's dtype and sums the chunks in float32."""
    x, head, targets, temperature, lse, entropy = residuals

    def one(d_head: Array, chunk: Any) -> tuple[Array, Any]:
        x, targets, lse, entropy, d = chunk
        raw = dot(x, head, jnp.float32)
        logits, vjp = jax.vjp(lambda raw, t: settings.capped(raw) / t, raw, temperature)
        logprobs = logits - lse
        weight = d.logprobs if entropy is None else d.logprobs + d.entropy * (logprobs + entropy)
        is_target = jnp.arange(len(head), dtype=jnp.int32)[None, :] == targets[:, None]
        d_raw, d_temperature = vjp(jnp.where(is_target, d.logprobs, 0) - jnp.exp(logprobs) * weight)
        d_raw = d_raw.astype(head.dtype)
        d_head += dot(d_raw.T, x.T, jnp.float32)
        return d_head, (dot(d_raw, head.T), d_temperature)

    zeros = varying_alike(jnp.zeros_like(head, jnp.float32), x)
    d_head, (d_x, d_temperature) = jax.lax.scan(one, zeros, (x, targets, lse, entropy, d_scores))
    return d_x, d_head.astype(head.dtype), None, d_temperature.sum()


_score_chunks.defvjp(_forward, _backward)
