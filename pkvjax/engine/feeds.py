"""What the host tells the device of a step, in one array, and what it reads back."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pkvjax.engine import scoring
from pkvjax.engine.batched_sampling import NO_SETTINGS, NO_TOKEN, Settings
from pkvjax.engine.scheduler import Feed, Step
from pkvjax.engine.sequence import Drawn
from pkvjax.layers.lora import NO_LORA

Packed = Int[Array, " packed"]


class Feeds(NamedTuple):
    """What the device is told of each feed. Padding has an id past the cache's rows."""

    ids: Int[Array, " rows"]
    starts: Int[Array, " rows"]  # or -1 where the host has yet to see the row's last token
    counts: Int[Array, " rows"]
    drawing: Int[Array, " rows"]  # its id again, unless it draws nothing
    slots: Int[Array, " rows"]  # of their adapters
    drafts: Int[Array, " rows"]
    known: Int[Array, " rows"]
    planned: Int[Array, " rows"]
    settings: Settings

    @classmethod
    def unpack(cls, packed: Packed, rows: int) -> tuple[Self, Int[Array, " tokens"]]:
        """What `pack_feeds` gave, and any tokens after it."""
        count = len(cls._fields)  # the last column has the settings' limits
        ends = [count * rows, (count + len(NO_SETTINGS) // 4) * rows]
        fields, settings, tokens = jnp.split(packed, ends)
        *columns, limits = fields.reshape(count, rows)
        return cls._make([*columns, Settings.unpack(settings.reshape(rows, -1), limits)]), tokens

    def of_rows(self, array: Array) -> Array:
        """Their part of an array that has one for each row of the cache."""
        return jnp.take(array, self.ids, axis=0, mode="clip")


def pack_feeds(
    feeds: list[Feed], rows: int, max_seqs: int, *, may_draw: bool = True
) -> Int[np.ndarray, " packed"]:
    """The fields of `Feeds`, so that one transfer takes all."""
    numbers = [
        (
            each.row,
            start if start < each.num_known else -1,
            count,
            each.row if draws and may_draw else max_seqs,
            each.slot,
            drafts,
            known,
            each.planned,
            each.limit,
        )
        for each, start, count, draws, drafts, known in feeds
    ]
    padding = rows - len(feeds)
    numbers += [(max_seqs, 0, 0, max_seqs, NO_LORA, 0, 0, 0, 0)] * padding
    settings = b"".join([feed.sequence.settings for feed in feeds]) + NO_SETTINGS * padding
    return np.concatenate(
        [np.array(numbers, np.int32).T.ravel(), np.frombuffer(settings, np.int32)]
    )


def pack_tokens(step: Step) -> Int[np.ndarray, " packed"]:
    """And after them what is to be scored, if anything."""
    size = step.shape.rows if step.loops else step.shape.tokens
    tokens, end = np.full(size, NO_TOKEN, np.int32), 0
    for sequence, start, count, *_ in step.feeds:
        count = 1 if step.loops else count
        end += count
        if start < sequence.num_known:
            tokens[end - count : end] = sequence.known(start, start + count)
    if step.shape.scores is None:
        return tokens
    return np.concatenate([tokens, *scoring.pack_targets(step)])


class Result(NamedTuple):
    """The `result` and `top` of each row's tokens, as a `Drawing` has them."""

    drawn: Int[Array, "tokens rows 3"]
    top: Int[Array, "tokens rows fields"] | None
    # With drafts: how many each row had, how many were accepted, and in how many steps not all.
    counts: Int[Array, "3 rows"] | None


def read(result: Result, num_feeds: int) -> list[Drawn]:
    """Waits for a result, and returns what each feed drew."""
    fields = np.asarray(result.drawn)[:, :num_feeds].T
    tokens = fields[0]
    counts = (tokens >= 0).sum(axis=1)
    faults, most = np.maximum(NO_TOKEN - tokens.min(axis=1), 0).tolist(), counts.max()
    tokens, logprobs = tokens[:, :most].tolist(), fields[1:, :, :most].view(np.float32).tolist()
    tops: Any = [None] * num_feeds
    if result.top is not None:
        tops = np.asarray(result.top).swapaxes(0, 1)
    drafts = [()] * num_feeds if result.counts is None else np.asarray(result.counts).T.tolist()
    return [
        Drawn(tokens[i][:count], logprobs[0][i], logprobs[1][i], tops[i], faults[i], *drafts[i])
        for i, count in enumerate(counts.tolist())
    ]
