"""One sample of one prompt, from the queue to its result."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from pkvjax.cache.failure import BAD_LOGITS, Reason
from pkvjax.cache.host_table import chained_keys
from pkvjax.decoding.sampling import Sampling
from pkvjax.decoding.tracing import Traced
from pkvjax.engine.adapters import Adapter
from pkvjax.engine.results import Chunk, Completion, FinishReason
from pkvjax.text.detokenizer import Detokenizer, detokenize
from pkvjax.text.grammar import Guide
from pkvjax.text.tokenizer import Tokenizer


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
    guide: Guide | None = None  # at the start of its grammar
    adapter: Adapter | None = None
    # The tokens to score. All but the last of them then end `prompt`, and what it draws is dropped.
    targets: Int[np.ndarray, " length"] | None = None
    id: int = 0
    digest: bytes = b""  # of the prompt
    # For each salt, that and then the keys of the prompt's full pages, once they are needed.
    page_keys: dict[bytes, list[bytes]] = dataclasses.field(default_factory=dict)

    @property
    def first_scored(self) -> int:
        """The first position whose logits are needed, and so the most that a prefix hit gives."""
        return len(self.prompt) - (1 if self.targets is None else max(len(self.targets), 1))


class Drawn(NamedTuple):
    """What one dispatch drew or scored for a sequence. A `fault` stopped it after these tokens."""

    tokens: list[int]
    logprobs: list[float]
    sampling_logprobs: list[float]
    top: Int[np.ndarray, "steps fields"] | None  # the likeliest tokens, and the bits of theirs
    fault: int
    drafted: int = 0
    accepted: int = 0
    rejected: int = 0  # steps in which a draft was


@dataclasses.dataclass(eq=False, slots=True)
class Sequence:
    """The host's record of a sample."""

    id: int
    request: Request
    settings: bytes  # its random key and options, as the device reads them
    index: int = 0  # among the results of its call
    # Where its caller looks for the sequences that have news, by id.
    inbox: "dict[int, Sequence]" = dataclasses.field(default_factory=dict)
    num_delivered: int = 0  # of its tokens
    detokenizer: Detokenizer | None = None
    guide: Guide | None = None
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    sampling_logprobs: list[float] = dataclasses.field(default_factory=list)
    weight_versions: list[int] = dataclasses.field(default_factory=list)
    top_tokens: list[list[int]] = dataclasses.field(default_factory=list)
    top_logprobs: list[list[float]] = dataclasses.field(default_factory=list)
    texts: list[str] = dataclasses.field(default_factory=list)  # if there is a detokenizer
    finish_reason: FinishReason | None = None
    fault: int = 0
    num_cached_tokens: int | None = None  # until it first starts
    may_reuse: bool = True  # pages that it did not compute itself, and drafts
    has_reused: bool = False
    salt: bytes = b""  # of its pages' keys

    # While it has a row of the cache. These count the steps dispatched, which the tokens lag.
    # A step with drafts counts as one token until the host has read it.
    row: int = -1
    slot: int = 0  # of its adapter
    planned: int = 0  # its length when it started, by which longrope chooses its frequencies
    limit: int = 0  # of its new tokens, until it must start again with the others
    num_fed: int = 0
    num_drawn: int = 0
    num_drafts: int = 0  # that those steps may add
    num_briefed: int = 0  # its length when it last had drafts
    earlier: np.ndarray | None = None  # the samples that the device has for lookup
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
        return max(self.limit - self.num_drawn, 0)

    def most_fed(self, more: int = 0) -> int:
        """The length that its row may have after the steps dispatched, and `more` tokens."""
        longest = len(self.request.prompt) + self.limit - 1
        return min(self.num_fed + self.num_drafts + more, longest)

    @property
    def num_known(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    def known(self, start: int, end: int) -> Int[np.ndarray, " length"]:
        """Part of the prompt and the output, taken end to end."""
        prompt = self.request.prompt
        output = self.tokens[max(start - len(prompt), 0) : max(end - len(prompt), 0)]
        return np.concatenate([prompt[start:end], np.array(output, np.int32)])

    def extend(self, drawn: Drawn, weight_version: int) -> int:
        """Records new tokens, up to the one that ends the sample, and returns how many."""
        request, room = self.request, self.request.max_new_tokens - len(self.tokens)
        count = 0
        for count, token in enumerate(drawn.tokens, start=1):
            is_end = token in request.eos_ids
            # Where there are end tokens, a text that is whole goes on to one.
            is_whole = self.guide and not is_end and self.guide.push(token) and not request.eos_ids
            if is_end or is_whole or count == room:
                self.finish_reason = "stop" if is_end or is_whole else "length"
            if self.detokenizer is not None:
                self.texts.append(self.detokenizer.push(token, is_end=is_end, is_last=self.is_done))
                if self.detokenizer.stopped:
                    self.finish_reason = "stop"
            if self.finish_reason:
                break
        else:
            self.fault = drawn.fault
        self.tokens += drawn.tokens[:count]
        self._record(drawn, slice(count), weight_version)
        return count

    def add_scores(self, scored: Drawn, start: int, weight_version: int) -> None:
        """Records the scores of the tokens that were fed from `start` on, if they are new."""
        first = len(self.logprobs) - max(start - self.request.first_scored, 0)
        self._record(scored, slice(first, len(scored.tokens)), weight_version)
        self.fault = scored.fault
        if self.request.first_scored + len(self.logprobs) == len(self.request.prompt):
            self.finish_reason = "length"

    def _record(self, drawn: Drawn, some: slice, weight_version: int) -> None:
        self.logprobs += (logprobs := drawn.logprobs[some])
        self.sampling_logprobs += drawn.sampling_logprobs[some]
        self.weight_versions += [weight_version] * len(logprobs)
        if (k := self.request.top_logprobs) and drawn.top is not None:
            half = drawn.top.shape[1] // 2
            self.top_tokens += drawn.top[some, :k].tolist()
            self.top_logprobs += drawn.top[some, half : half + k].view(np.float32).tolist()

    def completion(self, tokenizer: Tokenizer | None) -> Completion:
        """What it has so far."""
        request, text, has_top = self.request, None, self.request.top_logprobs > 0
        prompt = request.prompt[: request.first_scored + 1]
        tokens = self.tokens.copy() if request.targets is None else request.targets.tolist()
        if self.detokenizer is not None:
            text = self.detokenizer.text
        elif tokenizer is not None:
            ended, skips = not request.eos_ids.isdisjoint(tokens[-1:]), request.skip_special_tokens
            text = detokenize(tokenizer, prompt, tokens, ended=ended, skip_special_tokens=skips)
            # The next token may bring the rest of a character.
            text = text if self.finish_reason else text.removesuffix("\ufffd")
        return Completion(
            text,
            tokens,
            self.logprobs.copy(),
            self.finish_reason,
            self.num_cached_tokens or 0,
            prompt.tolist(),
            self.top_tokens.copy() if has_top else None,
            self.top_logprobs.copy() if has_top else None,
            self.sampling_logprobs.copy(),
            self.weight_versions.copy(),
        )

    def chunk(self, position: int) -> Chunk:
        has_top = self.request.top_logprobs > 0
        return Chunk(
            self.index,
            None if self.detokenizer is None else self.texts[position],
            self.tokens[position],
            self.logprobs[position],
            self.finish_reason if position == len(self.tokens) - 1 else None,
            self.top_tokens[position] if has_top else None,
            self.top_logprobs[position] if has_top else None,
            self.sampling_logprobs[position],
            self.weight_versions[position],
        )

    def error(self) -> FloatingPointError:
        """What its `fault` stands for."""
        why = BAD_LOGITS[Reason(self.fault)]
        if self.guide and self.fault == Reason.ALL_BANNED:
            cause = self.guide.error or "all that it allows are banned, or are end tokens"
            why = f"its grammar leaves no token to draw: {cause}. Allow more, or simplify it."
        error = FloatingPointError(
            f"{self.request.name} (id {self.id}), after {len(self.logprobs)} new tokens: {why}"
        )
        error.id = self.id  # type: ignore[attr-defined]
        return error


class PageKeys:
    """The keys by which sequences find each other's pages.

    Without `are_kept`, which is prefix caching, only the samples of one prompt find each other's.
    """

    def __init__(self, size: int, are_kept: bool) -> None:
        self.size, self.are_kept = size, are_kept
        # The prompt that was last hashed and its keys, since the next one often begins alike.
        self._latest: tuple[np.ndarray, list[bytes]] = np.zeros(0, np.int32), [b""]

    def salt(self, request: Request, weight_version: int) -> bytes:
        adapter = request.adapter and request.adapter.id
        return f"{weight_version} {adapter} {self.are_kept or request.id};".encode()

    def of(self, sequence: Sequence, length: int) -> list[bytes]:
        """The keys of the full pages among a sequence's first `length` tokens."""
        request, size = sequence.request, self.size
        if (keys := request.page_keys.get(sequence.salt)) is None:
            keys = self._known(request.prompt, sequence.salt)
            keys += chained_keys(request.prompt[(len(keys) - 1) * size :], size, keys[-1])
            request.page_keys[sequence.salt], self._latest = keys, (request.prompt, keys)
        keys = keys[: 1 + length // size]
        if (done := (len(keys) - 1) * size) + size <= length:
            keys += chained_keys(sequence.known(done, length), size, keys[-1])
        return keys[1:]

    def _known(self, prompt: np.ndarray, salt: bytes) -> list[bytes]:
        """The salt, and the keys that `prompt` has in common with the latest one."""
        other, keys = self._latest
        if keys[0] != salt:
            return [salt]
        length = min(len(prompt), len(other))
        differs = prompt[:length] != other[:length]
        first = int(differs.argmax())
        return keys[: 1 + (first if differs[first] else length) // self.size]
