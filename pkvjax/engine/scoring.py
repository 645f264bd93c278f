"""The log-probabilities of given tokens, within a step that may also draw for other rows."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pkvjax.cache.failure import Reason
from pkvjax.decoding.sampler import check_logits
from pkvjax.decoding.sampling import Logits
from pkvjax.engine.batched_sampling import Settings, likeliest
from pkvjax.engine.scheduler import Feed, Step
from pkvjax.engine.sequence import Drawn


class Scores(NamedTuple):
    """Of the step's targets, in order."""

    logprobs: Float[Array, " targets"]  # NaN where the logits are not finite
    top: Int[Array, "targets fields"] | None  # as in `Drawing`


def _targets(feeds: list[Feed]) -> Iterator[tuple[Feed, int, Int[np.ndarray, " targets"]]]:
    """Each feed that scores, its end on the token axis, and the targets of its last tokens."""
    end = 0
    for feed in feeds:
        request, end = feed.sequence.request, end + feed.num_tokens
        if request.targets is not None:
            first = feed.start - request.first_scored
            yield feed, end, request.targets[max(first, 0) : max(first + feed.num_tokens, 0)]


def pack_targets(step: Step) -> Int[np.ndarray, "2 tokens"]:
    """The places of the tokens that have a target, and those targets. Padding is -1."""
    packed, done = np.full((2, step.shape.tokens), -1, np.int32), 0
    for _, end, targets in _targets(step.feeds):
        packed[:, done : done + len(targets)] = np.arange(end - len(targets), end), targets
        done += len(targets)
    return packed


def score(
    head: Callable[[Array], Logits],
    packed: Int[Array, "2 tokens"],
    settings: Settings,
    at_once: int,
    most: int,
    order_free: bool,
) -> Scores:
    """`head` gives the logits at some places, of which only `at_once` exist at a time."""
    places, targets = packed
    chunks, count = -(-len(places) // at_once), (targets >= 0).sum(dtype=jnp.int32)
    places, targets = (
        jnp.pad(x.clip(0), (0, -len(x) % at_once)).reshape(chunks, at_once)
        for x in (places, targets)
    )

    def take(state: tuple[Array, Scores]) -> tuple[Array, Scores]:
        chunk, scores = state
        logits = head(places[chunk])
        log_total, fault = check_logits(logits, order_free)
        chosen = jnp.take_along_axis(logits, targets[chunk][:, None], axis=1, mode="clip")[:, 0]
        top = likeliest(logits, most, (settings.top_logprobs > 0).any(), order_free)
        new = Scores(jnp.where(fault == 0, chosen - log_total, jnp.nan), top)
        return chunk + 1, jax.tree.map(lambda old, new: old.at[chunk].set(new), scores, new)

    start = Scores(
        jnp.zeros(places.shape, jnp.float32), jnp.zeros((*places.shape, 2 * most), jnp.int32)
    )
    _, scores = jax.lax.while_loop(lambda x: x[0] * at_once < count, take, (jnp.int32(0), start))
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), scores)


def read(scores: Scores, feeds: list[Feed]) -> Iterator[tuple[Feed, Drawn]]:
    """Waits for the scores, and gives those of each feed that has targets."""
    (logprobs, top), done = jax.device_get(scores), 0
    for feed, _, targets in _targets(feeds):
        own, done = slice(done, done + len(targets)), done + len(targets)
        good = int(np.append(np.isnan(logprobs[own]), True).argmax())
        values, fault = logprobs[own].tolist(), Reason.MODEL_LOGITS * (good < len(targets))
        tops = None if top is None else top[own]
        yield feed, Drawn(targets[:good].tolist(), values, values, tops, fault)
