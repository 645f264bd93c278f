"""What `LLM` returns."""

import dataclasses
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclasses.dataclass(frozen=True)
class Completion:
    """One sample, or one text that was scored.

    `text` is what the tokens add to the prompt, less the end token and by default special tokens.
    It ends before a stop string, and without a tokenizer it is None. `tokens` include the end
    token, or the one that completed a stop string. `logprobs` are the model's own, and
    `sampling_logprobs` those of the distribution that each token was drawn from. `weight_versions`
    has the `LLM.weight_version` that made each token. `finish_reason` is None until the end.
    `num_cached_tokens` of the prompt were found in the cache and not computed. If `top_logprobs`
    were asked for, they and `top_tokens` list the likeliest tokens at each position.
    """

    text: str | None
    tokens: list[int] = dataclasses.field(repr=False)
    logprobs: list[float] = dataclasses.field(repr=False)
    finish_reason: FinishReason | None
    num_cached_tokens: int
    prompt_tokens: list[int] = dataclasses.field(repr=False)
    top_tokens: list[list[int]] | None = dataclasses.field(default=None, repr=False)
    top_logprobs: list[list[float]] | None = dataclasses.field(default=None, repr=False)
    sampling_logprobs: list[float] = dataclasses.field(default_factory=list, repr=False)
    # Not compared, since the same weights may come back under a later number.
    weight_versions: list[int] = dataclasses.field(default_factory=list, repr=False, compare=False)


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
    sampling_logprob: float = dataclasses.field(default=0.0, repr=False)
    weight_version: int = dataclasses.field(default=0, repr=False, compare=False)
