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
Drafts = Int[Array, "rows most"]  # each row's, and then NO_TOKEN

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
    drafts: int = 0  # the most of a row

    def only_for(self, requests: list[Request], vocab_size: int) -> "Kind":
        """One that is quick to compile, as it has only what these need."""
        most = max(request.top_logprobs for request in requests)
        return self._replace(
            top_logprobs=most and padded(most, RANKED_AT_ONCE, vocab_size),
            is_plain=_are_plain(requests),
        )

    def serves(self, requests: list[Request]) -> bool:
        """Whether it can draw for these, which otherwise get a sampler of their own."""
        if any(needs_own_sampler(request, self.top_logprobs) for request in requests):
            return False
        return not self.is_plain or _are_plain(requests)


def _are_plain(requests: list[Request]) -> bool:
    samplings = {id(request.sampling): request.sampling for request in requests}.values()
    return all(getattr(each, name) is None for each in samplings for name in _BEYOND_PLAIN)


class Drawing(NamedTuple):
    """What the sampler makes of one step's logits."""

    tokens: Int[Array, " rows"]  # that each row goes on with, or NO_TOKEN
    accepted: Int[Array, " rows"]  # drafts, each of which brought one more token
    # Each token, or NO_TOKEN less any fault, and the bits of its two log-probabilities.
    result: Int[Array, "rows tokens 3"]
    top: Int[Array, "rows tokens fields"]  # the likeliest tokens, and then the bits of theirs


class Settings(NamedTuple):
    """What `pack_settings` wrote for each row, on the device."""

    keys: Array
    prompt_lens: Int[Array, " rows"]
    max_new_tokens: Int[Array, " rows"]
    top_logprobs: Int[Array, " rows"]
    options: RowOptions
    eos_ids: Int[Array, "rows ends"]

    @classmethod
    def unpack(cls, words: Int[Array, "rows words"], limits: Int[Array, " rows"]) -> "Settings":
        keys = jax.random.wrap_key_data(words[:, :2].view(jnp.uint32), impl="threefry2x32")
        prompt_lens, top_logprobs, ranks = words[:, 2:5].T
        numbers = words[:, 5:-_MAX_ENDS].view(jnp.float32).T
        fields: dict[str, Any] = dict(zip(_NUMBERS, numbers, strict=True))
        options = RowOptions(**fields, top_k=ranks)
        return cls(keys, prompt_lens, limits, top_logprobs, options, words[:, -_MAX_ENDS:])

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
    def of(
        cls, feeds: list[tuple[Sequence, bool]], drafts: np.ndarray, max_seq_len: int
    ) -> "FromHost":
        """Each feed is a sequence, and whether it draws. It has a row for each of its logits."""
        rows, width = len(drafts) * (drafts.shape[1] + 1), drafts.shape[1] + 1
        sequences, guides, allowed = [sequence for sequence, _ in feeds], {}, None
        processors = Processors.of([x.request for x in sequences for _ in range(width)], rows)
        for row, ((sequence, draws), own) in enumerate(zip(feeds, drafts.tolist(), strict=False)):
            if sequence.guide and draws and not sequence.is_done:
                for index, guide in enumerate(sequence.guide.along(own), row * width):
                    guides[index] = guide, sequence.request.eos_ids
        if guides:
            guide, _ = next(iter(guides.values()))  # all have the same compiler
            allowed = guide.compiler.masks(guides, rows)
        outputs = processors and _pack_outputs(sequences, drafts, max_seq_len)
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


def leading(flags: Bool[Array, "rows n"]) -> Int[Array, " rows"]:
    """How many of each row's flags are true before the first that is not."""
    return jax.lax.argmin(jnp.pad(flags, ((0, 0), (0, 1))), 1, jnp.int32)


def sample_after(
    kind: Kind,
    logits: Logits,
    settings: Settings,
    ids: Int[Array, " rows"],
    kv_lens: Int[Array, " rows"],
    tally: Tally,
    drafts: Drafts,
    own: FromHost = _NOTHING,
) -> Draw:
    """The token that each row draws once it has drawn its `drafts`, which `kv_lens` leaves out.

    `ids` are the rows' places in `tally`, and lie past its end for those that draw nothing.
    """
    width, nothing = logits.shape[1], jnp.zeros((len(logits), 0), jnp.int32)
    lengths = jnp.maximum(kv_lens - settings.prompt_lens, 0) + leading(drafts >= 0)
    outputs = nothing if own.outputs is None else own.outputs
    history = History(nothing, settings.prompt_lens, outputs, lengths)
    always: Any = {"allowed": own.allowed, "suppressed": kind.suppressed}
    always["process_logits"] = own.processors

    def plainly() -> Draw:
        options = RowOptions(settings.options.temperature, **always)
        return sample(logits, options, settings.keys, history, kind.order_free)

    def with_every_option() -> Draw:
        options, counts = replace(settings.options, **always), jnp.take(tally, ids, 0, mode="clip")
        for draft in drafts.T:
            counts += 2 * (draft[:, None] == jnp.arange(width, dtype=jnp.int32)[None])
        counted = history._replace(tally=counts)
        return sample(logits, options, settings.keys, counted, kind.order_free)

    if kind.is_plain is not None:
        return plainly() if kind.is_plain else with_every_option()
    needs_more = ((ids < len(tally)) & settings.need_more_than_a_temperature).any()
    return jax.lax.cond(needs_more, with_every_option, plainly)


def draw(
    kind: Kind,
    logits: Logits,
    settings: Settings,
    ids: Int[Array, " rows"],
    kv_lens: Int[Array, " rows"],
    tally: Tally,
    drafts: Drafts,
    own: FromHost = _NOTHING,
) -> Drawing:
    """Draws after each row's last token and each of its drafts, and keeps those that were reached.

    `logits` has them row by row.
    """
    (rows, most), draws = drafts.shape, ids < len(tally)
    offsets = jnp.arange(most + 1, dtype=jnp.int32)
    is_before = (offsets[None, :most] < offsets[:, None])[None]
    before = jnp.where(is_before, drafts[:, None], NO_TOKEN).reshape(len(logits), most)
    repeat = functools.partial(jax.tree.map, lambda x: jnp.repeat(x, most + 1, axis=0))
    drawn = sample_after(
        kind, logits, repeat(settings), repeat(ids), repeat(kv_lens), tally, before, own
    )
    token, *logprobs, fault = (x.reshape(rows, most + 1) for x in drawn)
    wants_top = (draws & (settings.top_logprobs > 0)).any()
    top = likeliest(logits, min(kind.top_logprobs, logits.shape[1]), wants_top, kind.order_free)

    room = settings.prompt_lens + settings.max_new_tokens - kv_lens
    ends = (fault != 0) | (offsets[None] + 1 >= room[:, None])
    ends |= (token[:, :, None] == settings.eos_ids[:, None]).any(axis=2)
    accepted = leading((token[:, :most] == drafts) & ~ends[:, :most] & draws[:, None])
    is_last, is_kept = (f(offsets[None], accepted[:, None]) for f in (jnp.equal, jnp.less_equal))
    last = jnp.where(is_last & ~ends, token, NO_TOKEN).max(axis=1)
    token = jnp.where(is_kept, jnp.where(fault == 0, token, NO_TOKEN - fault), NO_TOKEN)
    result = jnp.stack([token, *(logprob.view(jnp.int32) for logprob in logprobs)], axis=2)
    return Drawing(last, accepted, result, top.reshape(rows, most + 1, top.shape[1]))


def needs_own_sampler(request: Request, most_logprobs: int = RANKED_AT_ONCE) -> bool:
    """Whether its tokens are drawn by a program that is compiled apart from the model."""
    asks_host = request.processor is not None or request.guide is not None
    return asks_host or (request.top_logprobs > most_logprobs and request.targets is None)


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


def _pack_outputs(sequences: list[Sequence], drafts: np.ndarray, max_seq_len: int) -> np.ndarray:
    """The right-padded outputs of the rows that have a `process_logits`, after each draft."""
    needy = {row: s for row, s in enumerate(sequences) if s.request.processor is not None}
    longest, (rows, most) = max(s.request.max_new_tokens for s in needy.values()), drafts.shape
    outputs = np.zeros((rows, most + 1, history_width(longest, max_seq_len)), np.int32)
    for row, sequence in needy.items():
        tokens = sequence.tokens + drafts[row, drafts[row] >= 0].tolist()
        for line, length in zip(
            outputs[row], range(len(sequence.tokens), len(tokens) + 1), strict=False
        ):
            line[:length] = tokens[: min(length, len(line))]
    return outputs.reshape(-1, outputs.shape[2])
