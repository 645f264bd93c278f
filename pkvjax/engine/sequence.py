"""One sample of one prompt, from the queue to its result."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int

from pkvjax.cache.failure import BAD_LOGITS, Reason
from pkvjax.cache.host_table import chained_keys
from pkvjax.decoding.sampling import Sampling
from pkvjax.decoding.tracing import Traced
from pkvjax.text.detokenizer import Detokenizer, detokenize
from pkvjax.text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]


@dataclasses.dataclass(frozen=True)
class Completion:
    """One result of `LLM.generate` or `LLM.step`.

    `text` is what the tokens add to the prompt, less the end token and by default special tokens.
    It ends before a stop string, and without a tokenizer it is None. `tokens` include the end
    token, or the one that completed a stop string, and `logprobs` are the model's own.
    `num_cached_tokens` of the prompt were found in the cache and not computed. If `top_logprobs`
    were asked for, they and `top_tokens` list the likeliest tokens at each position.
    """

    text: str | None
    tokens: list[int] = dataclasses.field(repr=False)
    logprobs: list[float] = dataclasses.field(repr=False)
    finish_reason: FinishReason
    num_cached_tokens: int
    prompt_tokens: list[int] = dataclasses.field(repr=False)
    top_tokens: list[list[int]] | None = dataclasses.field(default=None, repr=False)
    top_logprobs: list[list[float]] | None = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True)
class Chunk:
    """One new token of result `index`, with the text that it settles.

    `finish_reason` is None until the result's last chunk.
    """

    index: int
    text: str | None
    token: int
    logprob: float
    finish_reason: FinishReason | None
    top_tokens: list[int] | None = dataclasses.field(default=None, repr=False)
    top_logprobs: list[float] | None = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    """A checked prompt and its options, which its samples share."""

    name: str  # for errors
    prompt: Int[np.ndarray, " length"]
    max_new_tokens: int
    sampling: Sampling
    eos_ids: frozenset[int]
    top_logprobs: int
    skip_special_tokens: bool = True
    has_stop_strings: bool = False
    processor: Traced | None = None  # its `process_logits`, as that was at the call
    # A salt and then the keys of the prompt's full pages, from when they are first needed.
    page_keys: list[bytes] | None = None


class Drawn(NamedTuple):
    """What one dispatch drew for a sequence. A `fault` stopped it after these tokens."""

    tokens: list[int]
    logprobs: list[float]
    top: Int[np.ndarray, "steps fields"] | None  # the likeliest tokens, and the bits of theirs
    fault: int


@dataclasses.dataclass(eq=False, slots=True)
class Sequence:
    """The host's record of a sample."""

    id: int
    request: Request
    settings: bytes  # its random key and options, as the device reads them
    # Where its caller looks for the sequences that have news, by id.
    inbox: "dict[int, Sequence]" = dataclasses.field(default_factory=dict)
    detokenizer: Detokenizer | None = None
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_tokens: list[list[int]] = dataclasses.field(default_factory=list)
    top_logprobs: list[list[float]] = dataclasses.field(default_factory=list)
    texts: list[str] = dataclasses.field(default_factory=list)  # if there is a detokenizer
    finish_reason: FinishReason | None = None
    fault: int = 0
    num_cached_tokens: int | None = None  # until it first starts
    may_reuse: bool = True  # pages that it did not compute itself
    has_reused: bool = False

    # While it has a row of the cache. These count the steps dispatched, which the tokens lag.
    row: int = -1
    num_fed: int = 0
    num_drawn: int = 0
    branch: int = 0  # how many of its tokens an earlier prompt was known to share when it started
    spares: list[int] = dataclasses.field(default_factory=list)  # see `Checkpoints.feed_sample`

    @property
    def is_done(self) -> bool:
        return self.finish_reason is not None or self.fault != 0

    @property
    def num_unfed(self) -> int:
        """The tokens to feed before the next one can be drawn."""
        return len(self.request.prompt) + self.num_drawn - self.num_fed

    @property
    def num_to_draw(self) -> int:
        return self.request.max_new_tokens - self.num_drawn

    @property
    def num_known(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    def known(self, start: int, end: int) -> Int[np.ndarray, " length"]:
        """Part of the prompt and the output, taken end to end."""
        prompt = self.request.prompt
        output = self.tokens[max(start - len(prompt), 0) : max(end - len(prompt), 0)]
        return np.concatenate([prompt[start:end], np.array(output, np.int32)])

    def extend(self, drawn: Drawn) -> int:
        """Records new tokens, up to the one that ends the sample, and returns how many."""
        request, room = self.request, self.request.max_new_tokens - len(self.tokens)
        count = 0
        for count, token in enumerate(drawn.tokens, start=1):
            is_end = token in request.eos_ids
            if is_end or count == room:
                self.finish_reason = "stop" if is_end else "length"
            if self.detokenizer is not None:
                self.texts.append(self.detokenizer.push(token, is_end=is_end, is_last=self.is_done))
                if self.detokenizer.stopped:
                    self.finish_reason = "stop"
            if self.finish_reason:
                break
        else:
            self.fault = drawn.fault
        self.tokens += drawn.tokens[:count]
        self.logprobs += drawn.logprobs[:count]
        if (k := request.top_logprobs) and drawn.top is not None:
            half = drawn.top.shape[1] // 2
            self.top_tokens += drawn.top[:count, :k].tolist()
            self.top_logprobs += drawn.top[:count, half : half + k].view(np.float32).tolist()
        return count

    def completion(self, tokenizer: Tokenizer | None) -> Completion:
        request, text = self.request, None
        if self.detokenizer is not None:
            text = self.detokenizer.text
        elif tokenizer is not None:
            ended, skips = self.tokens[-1] in request.eos_ids, request.skip_special_tokens
            text = detokenize(
                tokenizer, request.prompt, self.tokens, ended=ended, skip_special_tokens=skips
            )
        return Completion(
            text,
            self.tokens,
            self.logprobs,
            self.finish_reason or "length",
            self.num_cached_tokens or 0,
            request.prompt.tolist(),
            self.top_tokens if request.top_logprobs else None,
            self.top_logprobs if request.top_logprobs else None,
        )

    def chunk(self, index: int, position: int) -> Chunk:
        has_top = self.request.top_logprobs > 0
        return Chunk(
            index,
            None if self.detokenizer is None else self.texts[position],
            self.tokens[position],
            self.logprobs[position],
            self.finish_reason if position == len(self.tokens) - 1 else None,
            self.top_tokens[position] if has_top else None,
            self.top_logprobs[position] if has_top else None,
        )

    def error(self) -> FloatingPointError:
        """What its `fault` stands for."""
        error = FloatingPointError(
            f"{self.request.name} (id {self.id}), after {len(self.tokens)} new tokens: "
            + BAD_LOGITS[Reason(self.fault)]
        )
        error.id = self.id  # type: ignore[attr-defined]
        return error


@dataclasses.dataclass
class PageKeys:
    """The keys by which sequences find each other's pages."""

    size: int  # of a page
    are_kept: bool  # Without prefix caching, only the samples of one prompt find each other's.
    _latest: Request | None = None  # to be hashed; the next prompt often begins alike

    def of(self, sequence: Sequence, length: int) -> list[bytes]:
        """The keys of the full pages among a sequence's first `length` tokens."""
        request, size = sequence.request, self.size
        if request.page_keys is None:
            keys = self._known(request) if self.are_kept else [b"%16d" % sequence.id]
            rest = request.prompt[(len(keys) - 1) * size :]
            request.page_keys, self._latest = keys + chained_keys(rest, size, keys[-1]), request
        keys = request.page_keys[: 1 + length // size]
        if (done := (len(keys) - 1) * size) + size <= length:
            keys += chained_keys(sequence.known(done, length), size, keys[-1])
        return keys[1:]

    def _known(self, request: Request) -> list[bytes]:
        """The salt, and the keys that it has in common with the latest prompt."""
        if self._latest is None or self._latest.page_keys is None:
            return [b""]
        ours, theirs = request.prompt[: len(self._latest.prompt)], self._latest.prompt
        differs = np.append(ours != theirs[: len(ours)], True)
        return self._latest.page_keys[: 1 + int(differs.argmax()) // self.size]
