"""Choosing the next token from logits."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, Key

from pkvjax._checks import is_concrete, positive_int
from pkvjax._sharding import varying_alike

Logits = Float[Array, "rows vocab"]
LogitsProcessor = Callable[[Logits, Int[Array, "rows length"], Int[Array, " rows"]], Logits]

_BLOCK = 128


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Sampling:
    """How to choose each token. The default is greedy.

    Logits pass through `process_logits`, are divided by `temperature`, and are then cut to the
    `top_k` likeliest tokens, to the fewest of those whose probability reaches `top_p`, and to those
    at least `min_p` times as likely as the likeliest.

    `process_logits(logits, tokens, lengths)` gets float32 logits [rows, vocab] and the tokens
    generated so far, of which row `i` has `lengths[i]`, and returns new logits. It is traced.

    This is a pytree. New values of a positive `temperature`, `top_p` and `min_p` do not recompile,
    and they may be traced.
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    process_logits: LogitsProcessor | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self._check("temperature", lambda t: 0 <= t < math.inf, "0, for greedy, or more")
        if self.top_k is not None:
            object.__setattr__(self, "top_k", positive_int("top_k", self.top_k))
        if self.top_p is not None:
            self._check("top_p", lambda p: 0 < p <= 1, "above 0 and at most 1, or None")
        if self.min_p is not None:
            self._check("min_p", lambda p: 0 <= p <= 1, "from 0 to 1, or None")
        if self.process_logits is not None and not callable(self.process_logits):
            raise TypeError(
                "process_logits must be a function of (logits, tokens, lengths), "
                f"got {self.process_logits!r}."
            )

    def _check(self, name: str, is_valid: Callable[[float], bool], valid: str) -> None:
        value = getattr(self, name)
        if np.ndim(value) != 0 or (
            is_concrete(value) and np.asarray(value).dtype.kind not in "iuf"
        ):
            raise TypeError(f"{name} must be one number, got {value!r}.")
        if is_concrete(value):
            if not is_valid(float(value)):
                raise ValueError(f"{name} must be {valid}, got {value}.")
            object.__setattr__(self, name, float(value))

    def tree_flatten(self) -> tuple[tuple[Any, ...], int | None]:
        # A temperature of 0 is part of the structure, so that greedy compiles to a bare argmax.
        temperature = None if is_greedy(self) else self.temperature
        hook = self.process_logits and as_pytree(self.process_logits)
        return (temperature, self.top_p, self.min_p, hook), self.top_k

    @classmethod
    def tree_unflatten(cls, top_k: int | None, children: Iterable[Any]) -> Self:
        # JAX rebuilds pytrees around placeholders, so no checks here.
        temperature, top_p, min_p, hook = children
        values = (0.0 if temperature is None else temperature, top_k, top_p, min_p, hook)
        sampling = object.__new__(cls)
        for field, value in zip(dataclasses.fields(cls), values, strict=True):
            object.__setattr__(sampling, field.name, value)
        return sampling


def is_greedy(sampling: Sampling) -> bool:
    return isinstance(sampling.temperature, float) and sampling.temperature == 0


def as_pytree(function: Any) -> Any:
    """A callable that can be an argument of a jitted function."""
    return Partial(function) if jax.tree_util.all_leaves([function]) else function


def sample(
    logits: Logits,
    sampling: Sampling,
    keys: Key[Array, " rows"] | None,
    tokens: Int[Array, "rows length"],
    lengths: Int[Array, " rows"],
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """Each row's next token, and its log-probability under the unprocessed `logits`.

    `keys` are the rows' own, and may be None for greedy. `tokens` and `lengths` are what the rows
    have generated so far. A row's draw is a function of its logits, its key and its length, and so
    never of its neighbours or its place in the batch.
    """
    scores = logits = logits.astype(jnp.float32)
    if sampling.process_logits is not None:
        scores = jnp.asarray(sampling.process_logits(logits, tokens, lengths), jnp.float32)
        if scores.shape != logits.shape:
            raise ValueError(
                f"process_logits must return logits of shape {logits.shape}, got {scores.shape}."
            )
    if is_greedy(sampling):
        chosen = jnp.argmax(scores, axis=1)
    elif keys is None:
        raise ValueError("Sampling at a temperature above 0 needs a random key for each row.")
    else:
        chosen = _draw(scores, sampling, jax.vmap(jax.random.fold_in)(keys, lengths))
    return chosen.astype(jnp.int32), _pick(logits, chosen) - jax.nn.logsumexp(logits, axis=1)


def _draw(scores: Logits, sampling: Sampling, keys: Key[Array, " rows"]) -> Int[Array, " rows"]:
    ids = None
    if sampling.top_k is not None and sampling.top_k < scores.shape[1]:
        scores, ids = top_k(scores, sampling.top_k)
    # With the best at 0, a tiny temperature, or a traced 0, sends the rest to -inf and not to NaN.
    temperature = jnp.maximum(jnp.float32(sampling.temperature), jnp.finfo(jnp.float32).tiny)
    scores = scores - scores.max(axis=1, keepdims=True)
    scores = jnp.where(scores < 0, scores / temperature, 0)

    noise = jax.vmap(lambda key: jax.random.gumbel(key, scores.shape[1:], jnp.float32))(keys)
    noisy = scores + noise
    if sampling.min_p is not None:
        noisy = jnp.where(jnp.exp(scores) >= jnp.minimum(sampling.min_p, 1), noisy, -jnp.inf)
    if sampling.top_p is None:
        chosen = jnp.argmax(noisy, axis=1)
    else:
        chosen = _best_in_nucleus(noisy, jax.nn.softmax(scores, axis=1), sampling.top_p)
    return chosen if ids is None else _pick(ids, chosen)


def _best_in_nucleus(noisy: Logits, probs: Logits, top_p: float) -> Int[Array, " rows"]:
    """The argmax of `noisy` over the likeliest tokens that reach `top_p`, without sorting.

    If the tokens ranked ahead of the winner already reach `top_p`, the nucleus lies among them, and
    the contest is held again for those alone. On average each round halves the probability left.
    """
    ids = jnp.arange(probs.shape[1])[None]

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        chosen = state[0]
        own = _pick(probs, chosen)[:, None]
        ahead = (probs > own) | ((probs == own) & (ids < chosen[:, None]))
        mass = jnp.where(ahead, probs, 0).sum(axis=1)
        outside = (mass >= top_p) & (mass > 0) & (top_p < 1)
        rival = jnp.argmax(jnp.where(ahead, noisy, -jnp.inf), axis=1)
        return jnp.where(outside, rival, chosen), (outside & _pick(ahead, rival)).any()

    start = varying_alike((jnp.argmax(noisy, axis=1), jnp.array(True)), top_p)
    return jax.lax.while_loop(lambda state: state[1], retry, start)[0]


def top_k(values: Float[Array, "rows n"], k: int) -> tuple[Array, Array]:
    """`jax.lax.top_k`, which a GPU may do by sorting everything, on a few blocks of each row.

    The `k` largest values all lie in the `k` blocks with the largest maxima.
    """
    rows, n = values.shape
    if n <= 2 * k * _BLOCK:
        return jax.lax.top_k(values, k)
    blocks = jnp.pad(values, ((0, 0), (0, -n % _BLOCK)), constant_values=-jnp.inf)
    blocks = blocks.reshape(rows, -1, _BLOCK)
    # In the order of their ids, so that ties still go to the lowest.
    best = jnp.sort(jax.lax.top_k(blocks.max(axis=2), k)[1], axis=1)
    finalists = jnp.take_along_axis(blocks, best[:, :, None], axis=1).reshape(rows, -1)
    found, places = jax.lax.top_k(finalists, k)
    return found, jnp.take_along_axis(best, places // _BLOCK, axis=1) * _BLOCK + places % _BLOCK


def _pick(values: Array, columns: Int[Array, " rows"]) -> Array:
    return jnp.take_along_axis(values, columns[:, None], axis=1, mode="clip")[:, 0]
