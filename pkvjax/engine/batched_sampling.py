"""One sampler for the rows of a step, whatever their options.

Numbers travel with each row, and the device sees from them which work it can skip. So no option
compiles anything, except a user's `process_logits`, a grammar and very many `top_logprobs`.
"""

import functools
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
_BEYOND_PLAIN = {"top_k": 0} | {x: _NUMBERS[x] for x in _NUMBERS if x != "temperature"}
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
    is_plain: bool | None = None  # with only a temperature; None leaves that to the device

    def only_for(self, requests: list[Request], vocab_size: int) -> "Kind":
        """One that is quick to compile, as it has only what these need."""
        most = max(request.top_logprobs for request in requests)
        samplings = {id(request.sampling): request.sampling for request in requests}.values()
        used = (getattr(sampling, name) for sampling in samplings for name in _BEYOND_PLAIN)
        return self._replace(
            top_logprobs=most and padded(most, RANKED_AT_ONCE, vocab_size),
            is_plain=all(value is None for value in used),
        )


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
        used = [getattr(self.options, name) != neutral for name, neutral in _BEYOND_PLAIN.items()]
        return functools.reduce(operator.or_, used)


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
        if guides:
            guide, _ = next(iter(guides.values()))  # all have the same compiler
            allowed = guide.compiler.masks(guides, rows)
        outputs = processors and _pack_outputs(sequences, rows, max_seq_len)
        return cls(processors, outputs, allowed)  # type: ignore[arg-type]


_NOTHING = FromHost()


def likeliest(
    logits: Logits, count: int, is_wanted: Bool[Array, ""], order_free: bool
) -> Int[Array, "rows fields"]:
    """Each row's likeliest tokens, and then the bits of their log-probabilities."""

    def find() -> Array:
        top_logits, tokens = top_k(logits, count)
        log_total, _ = check_logits(logits, order_free)
        return jnp.concatenate([tokens, (top_logits - log_total[:, None]).view(jnp.int32)], axis=1)

    none = jnp.zeros((len(logits), 2 * count), jnp.int32)
    return jax.lax.cond(is_wanted, find, lambda: none) if count else none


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
    draws, nothing = ids < len(tally), jnp.zeros((rows, 0), jnp.int32)
    lengths = jnp.maximum(kv_lens - settings.prompt_lens, 0)
    outputs = nothing if own.outputs is None else own.outputs
    history = History(nothing, settings.prompt_lens, outputs, lengths)
    always: Any = {"allowed": own.allowed, "suppressed": kind.suppressed}
    always["process_logits"] = own.processors

    def plainly() -> Draw:
        options = RowOptions(settings.options.temperature, **always)
        return sample(logits, options, settings.keys, history, kind.order_free)

    def with_every_option() -> Draw:
        options = replace(settings.options, **always)
        counted = history._replace(tally=jnp.take(tally, ids, axis=0, mode="clip"))
        return sample(logits, options, settings.keys, counted, kind.order_free)

    if kind.is_plain is None:
        needs_more = (draws & settings.need_more_than_a_temperature).any()
        token, *logprobs, fault = jax.lax.cond(needs_more, with_every_option, plainly)
    else:
        token, *logprobs, fault = plainly() if kind.is_plain else with_every_option()
    wants_top = (draws & (settings.top_logprobs > 0)).any()
    top = likeliest(logits, min(kind.top_logprobs, width), wants_top, kind.order_free)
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
