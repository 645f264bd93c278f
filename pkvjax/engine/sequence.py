"""One sample of one prompt, from the queue to its result."""

import dataclasses
from typing import Literal

import numpy as np
from jaxtyping import Int

from pkvjax.engine.detokenizer import Detokenizer

FinishReason = Literal["stop", "length"]


@dataclasses.dataclass(frozen=True)
class Completion:
    """One result of `LLM.generate`.

    `text` is what the tokens add to the prompt, less special tokens and the end token. It ends
    before a stop string, and without a tokenizer it is None.
    `tokens` include the end token, or the one that completed a stop string, and `logprobs` are the
    model's own. `num_cached_tokens` of the prompt were found in the cache and not computed.
    """

    text: str | None
    tokens: list[int] = dataclasses.field(repr=False)
    logprobs: list[float] = dataclasses.field(repr=False)
    finish_reason: FinishReason
    num_cached_tokens: int
    prompt_tokens: list[int] = dataclasses.field(repr=False)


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


@dataclasses.dataclass(eq=False, slots=True)
class Sequence:
    """The host's record of a sample. Samples of one prompt hold the same `prompt` array."""

    index: int
    prompt: Int[np.ndarray, " length"]
    max_new_tokens: int
    key: tuple[int, int]
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    text: Detokenizer | None = None
    finish_reason: FinishReason | None = None
    num_cached_tokens: int = 0
    # The device runs a step ahead of the host, so this may be one more than len(tokens).
    num_drawn: int = 0

    # While it has a row of the cache:
    row: int = -1
    num_fed: int = 0  # tokens in the row, once the steps already dispatched have run
    num_published: int = 0
    leader: "Sequence | None" = None  # a sample whose prompt pages it is waiting to share

    @property
    def num_unfed(self) -> int:
        """The tokens to feed before the next one can be drawn."""
        return len(self.prompt) + self.num_drawn - self.num_fed

    @property
    def num_known(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def known(self, start: int, end: int) -> list[int]:
        """Part of the prompt and the output, taken end to end."""
        size = len(self.prompt)
        output = self.tokens[max(start - size, 0) : max(end - size, 0)]
        return self.prompt[start:end].tolist() + output

    def append(self, token: int, logprob: float, eos_ids: frozenset[int]) -> str | None:
        """Records a new token, and returns the text that it settles if text is being followed."""
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in eos_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_new_tokens:
            self.finish_reason = "length"
        if self.text is None:
            return None
        text = self.text.push(
            token, is_end=token in eos_ids, is_last=self.finish_reason is not None
        )
        if self.text.stopped:
            self.finish_reason = "stop"
        return text
