"""One sampler for the rows of a step, whatever their options.

Numbers travel with each row, and the device sees from them which work it can skip. So no option
compiles anything, except a user's `process_logits`, a grammar and very many `top_logprobs`.
"""

import functools
import itertools
import operator
import struct
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from pkvjax.decoding.sampler import (
    RANKED_AT_ONCE,
    Draw,
    History,
    RowOptions,
    Tally,
    check_logits,
    sample,
)
from pkvjax.decoding.sampling import PENALTIES, Logits, Sampling
from pkvjax.engine.buckets import padded
from pkvjax.engine.processors import Processors
from pkvjax.engine.sequence import Request, Sequence
from pkvjax.hub.generation_config import Suppressed
from pkvjax.ops.top_k import top_k

# In a step's tokens this stands for the row's last token, and as that, for a row that has ended.
NO_TOKEN = -1

# With the value that has no effect.
_NUMBERS = {"temperature": 0, "top_p": 1, "min_p": 0} | dict(zip(PENALTIES, (1, 0, 0), strict=True))
# The device stops a row at this many end tokens, to save work. The host sees to them all.
_MAX_ENDS = 8
_LAYOUT = struct.Struct(f"<8s3i{len(_NUMBERS)}f{_MAX_ENDS}i")
_LARGEST = float(np.finfo(np.float32).max)


def pack_settings(request: Request, key: bytes) -> bytes:
    """A sample's random key of 8 bytes and its options, as `Settings` reads them."""
    sampling = request.sampling
    numbers = [
        neutral
        if (value := getattr(sampling, name)) is None
        else max(min(value, _LARGEST), -_LARGEST)
        for name, neutral in _NUMBERS.items()
    ]
    ends = (sorted(request.eos_ids) + [-1] * _MAX_ENDS)[:_MAX_ENDS]
    counts = len(request.prompt), request.top_logprobs, min(sampling.top_k or 0, 2**30)
    return _LAYOUT.pack(key, *counts, *numbers, *ends)


NO_SETTINGS = pack_settings(Request("", np.zeros(0, np.int32), 0, Sampling(), frozenset(), 0), b"")


class Kind(NamedTuple):
    """What a sampler is compiled for."""

    order_free: bool
    suppressed: Suppressed
    top_logprobs: int = RANKED_AT_ONCE  # the most


class Drawing(NamedTuple):
    """What the sampler makes of one step's logits."""

    tokens: Int[Array, " rows"]  # that each row goes on with, or NO_TOKEN
    # The token, or NO_TOKEN less a fault, and the bits of its two log-probabilities.
    result: Int[Array, "rows 3"]
    top: Int[Array, "rows fields"]  # the likeliest tokens, and then the bits of theirs
    tally: Tally


class Settings(NamedTuple):
    """What `pack_settings` wrote for each row, on the device."""

    keys: Array
    prompt_lens: Int[Array, " rows"]
    top_logprobs: Int[Array, " rows"]
    options: RowOptions
    eos_ids: Int[Array, "rows ends"]

    @classmethod
    def unpack(cls, words: Int[Array, "rows words"]) -> "Settings":
        keys = jax.random.wrap_key_data(words[:, :2].view(jnp.uint32), impl="threefry2x32")
        prompt_lens, top_logprobs, ranks = words[:, 2:5].T
        numbers = words[:, 5:-_MAX_ENDS].view(jnp.float32).T
        fields: dict[str, Any] = dict(zip(_NUMBERS, numbers, strict=True))
        options = RowOptions(**fields, top_k=ranks)
        return cls(keys, prompt_lens, top_logprobs, options, words[:, -_MAX_ENDS:])

    @property
    def need_more_than_a_temperature(self) -> Bool[Array, " rows"]:
        neutral = _NUMBERS | {"top_k": 0}
        used = [getattr(self.options, x) != neutral[x] for x in neutral if x != "temperature"]
        return functools.reduce(operator.or_, used, self.top_logprobs > 0)


class FromHost(NamedTuple):
    """What some rows need that the host knows only once it has read their last tokens."""

    processors: Processors | None = None
    outputs: Int[Array, "rows length"] | None = None  # for those
    allowed: Int[Array, "rows words"] | None = None  # by their grammars

    @classmethod
    def of(cls, feeds: list[tuple[Sequence, bool]], rows: int, max_seq_len: int) -> "FromHost":
        """Each feed is a sequence, and whether it draws."""
        sequences, allowed = [sequence for sequence, _ in feeds], None
        processors = Processors.of([sequence.request for sequence in sequences], rows)
        guides = {
            row: (sequence.guide, sequence.request.eos_ids)
            for row, (sequence, draws) in enumerate(feeds)
            if sequence.guide and draws and not sequence.is_done
        }
        for guide, _ in itertools.islice(guides.values(), 1):
            allowed = guide.compiler.masks(guides, rows)
        outputs = processors and _pack_outputs(sequences, rows, max_seq_len)
        return cls(processors, outputs, allowed)  # type: ignore[arg-type]


_NOTHING = FromHost()


def likeliest(logits: Logits, count: int, order_free: bool) -> Int[Array, "rows fields"]:
    """Each row's likeliest tokens, and then the bits of their log-probabilities."""
    top_logits, tokens = top_k(logits, count)
    log_total, _ = check_logits(logits, order_free)
    return jnp.concatenate([tokens, (top_logits - log_total[:, None]).view(jnp.int32)], axis=1)


def draw(
    kind: Kind,
    logits: Logits,
    settings: Settings,
    ids: Int[Array, " rows"],
    kv_lens: Int[Array, " rows"],
    tally: Tally,
    own: FromHost = _NOTHING,
) -> Drawing:
    """`ids` are the rows' places in `tally`, and lie past its end for those that draw nothing."""
    rows, width = logits.shape
    most, nothing = min(kind.top_logprobs, width), jnp.zeros((rows, 0), jnp.int32)
    lengths = jnp.maximum(kv_lens - settings.prompt_lens, 0)
    outputs = nothing if own.outputs is None else own.outputs
    history = History(nothing, settings.prompt_lens, outputs, lengths)
    always: Any = {"allowed": own.allowed, "suppressed": kind.suppressed}
    no_top, draws = jnp.zeros((rows, 2 * most), jnp.int32), ids < len(tally)

    def plainly() -> tuple[Draw, Array]:
        options = RowOptions(settings.options.temperature, **always)
        return sample(logits, options, settings.keys, history, kind.order_free), no_top

    def with_every_option() -> tuple[Draw, Array]:
        options = replace(settings.options, process_logits=own.processors, **always)
        counted = history._replace(tally=jnp.take(tally, ids, axis=0, mode="clip"))
        wants_top = (draws & (settings.top_logprobs > 0)).any()
        top = jax.lax.cond(
            wants_top, lambda: likeliest(logits, most, kind.order_free), lambda: no_top
        )
        return sample(logits, options, settings.keys, counted, kind.order_free), top

    if own.processors is None:
        needs_more = (draws & settings.need_more_than_a_temperature).any()
        (token, *logprobs, fault), top = jax.lax.cond(needs_more, with_every_option, plainly)
    else:
        (token, *logprobs, fault), top = with_every_option()
    ends = (fault != 0) | (token[:, None] == settings.eos_ids).any(axis=1)
    bits = (logprob.view(jnp.int32) for logprob in logprobs)
    result = jnp.stack([jnp.where(fault == 0, token, NO_TOKEN - fault), *bits], axis=1)
    tally = tally.at[ids, token].add(2, mode="drop")
    return Drawing(jnp.where(ends, NO_TOKEN, token), result, top, tally)


def needs_own_sampler(request: Request) -> bool:
    """Whether its tokens are drawn by a program that is compiled apart from the model."""
    asks_host = request.processor is not None or request.guide is not None
    return asks_host or (request.top_logprobs > RANKED_AT_ONCE and request.targets is None)


def device_sees_ends(request: Request) -> bool:
    """Whether the device stops a sample where it ends, with no need of the host."""
    ends_by_text = request.has_stop_strings or (request.guide is not None and not request.eos_ids)
    return len(request.eos_ids) <= _MAX_ENDS and not ends_by_text


def tally_entries(sequence: Sequence) -> Int[np.ndarray, "3 entries"] | None:
    """The row, the tokens and the amounts of its tally as it starts. None without a penalty."""
    sampling = sequence.request.sampling
    if all(getattr(sampling, name) is None for name in PENALTIES):
        return None
    prompt = () if sampling.repetition_penalty is None else np.unique(sequence.request.prompt)
    tokens = np.concatenate([prompt, sequence.tokens])
    amounts = np.repeat([1, 2], [len(prompt), len(sequence.tokens)])
    return np.array([np.full(len(tokens), sequence.row), tokens, amounts], np.int32)


def history_width(length: int, max_seq_len: int) -> int:
    return padded(length, 1024, max_seq_len)


def _pack_outputs(sequences: list[Sequence], rows: int, max_seq_len: int) -> Int[np.ndarray, "_ _"]:
    """The right-padded outputs of the rows that have a `process_logits`."""
    needy = {row: s for row, s in enumerate(sequences) if s.request.processor is not None}
    longest = max(s.request.max_new_tokens for s in needy.values())
    outputs = np.zeros((rows, history_width(longest, max_seq_len)), np.int32)
    for row, sequence in needy.items():
        outputs[row, : len(sequence.tokens)] = sequence.tokens
    return outputs
