"""Checks the arguments of a call, and turns its prompts into sequences."""

import hashlib
import numbers
import struct
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Int

from pkvjax._checks import int_at_least, positive_int
from pkvjax.cache.kv_cache import KVCache
from pkvjax.cache.table import pages_for
from pkvjax.engine.sequence import Sequence
from pkvjax.hub.tokenizer import Tokenizer

MAX_SEQUENCES = 2**22
# Text with more characters than this for each token allowed is refused without tokenizing it.
MAX_CHARACTERS_PER_TOKEN = 256

_NO_TOKENIZER = "this LLM has no tokenizer. Make it with tokenizer=name_or_folder"

Tokens = Int[np.ndarray, " length"]


def as_list(prompts: Any) -> list[Any]:
    """The prompts of a call. One string, token list or conversation counts as a list of one."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, Mapping | bytes | set | frozenset) or not isinstance(prompts, Iterable):
        raise TypeError(
            "prompts must be a list of strings, token lists or conversations, "
            f"got {type(prompts).__name__}."
        )
    prompts = list(np.asarray(prompts) if hasattr(prompts, "__array__") else prompts)
    is_one = prompts and all(isinstance(item, Mapping | numbers.Integral) for item in prompts)
    return [prompts] if is_one else prompts


def encode(
    name: str, prompt: Any, tokenizer: Tokenizer | None, *, vocab_size: int, max_seq_len: int
) -> Tokens:
    """The checked token ids of a string, a conversation or a token list."""
    is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
    if is_chat or isinstance(prompt, str):
        if tokenizer is None:
            raise ValueError(f"{name} is text, but {_NO_TOKENIZER}, or pass token ids.")
        try:
            text = tokenizer.render_chat(prompt) if is_chat else prompt
            if len(text) > MAX_CHARACTERS_PER_TOKEN * max_seq_len:
                raise ValueError(f"{len(text)} characters cannot fit in {max_seq_len} tokens.")
            # A chat template writes the start token itself.
            prompt = tokenizer.encode(text, add_special_tokens=not is_chat)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    tokens = _token_ids(name, prompt, vocab_size, "a string, a list of token ids or of messages")
    if tokens.size == 0:
        raise ValueError(f"{name} is empty. Give at least one token to continue from.")
    return tokens


def _token_ids(name: str, value: Any, vocab_size: int, expected: str) -> Tokens:
    try:
        ids = np.asarray(value)
    except ValueError:  # ragged
        ids = np.asarray(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be {expected}, got {value!r:.80}.")
    if (bad := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise ValueError(
            f"{name} holds {bad[0]}, but the model's token ids are 0 to {vocab_size - 1}. "
            "Use the model's own tokenizer."
        )
    return ids.astype(np.int32)


def end_tokens(eos_ids: Any, vocab_size: int) -> frozenset[int]:
    if isinstance(eos_ids, set | frozenset):
        eos_ids = list(eos_ids)
    elif np.ndim(eos_ids) == 0:
        eos_ids = [eos_ids]
    return frozenset(_token_ids("eos_ids", eos_ids, vocab_size, "token ids").tolist())


def stop_strings(stop: Any, tokenizer: Tokenizer | None) -> tuple[str, ...]:
    if stop is None:
        return ()
    strings = (stop,) if isinstance(stop, str) or not isinstance(stop, Iterable) else tuple(stop)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(
            f"stop must be a non-empty string or a list of them, got {stop!r}. "
            "For token ids, use eos_ids."
        )
    if strings and tokenizer is None:
        raise ValueError(f"stop strings need text, but {_NO_TOKENIZER}.")
    return strings


def token_limits(max_new_tokens: Any, num_prompts: int) -> list[int]:
    """`max_new_tokens` for each prompt."""
    if np.ndim(max_new_tokens) == 0:
        return [positive_int("max_new_tokens", max_new_tokens)] * num_prompts
    if len(max_new_tokens) != num_prompts:
        raise ValueError(
            f"max_new_tokens has {len(max_new_tokens)} entries, but there are {num_prompts} "
            "prompts. Give one number, or one for each."
        )
    limits = np.asarray(max_new_tokens).tolist()
    return [positive_int(f"max_new_tokens[{i}]", limit) for i, limit in enumerate(limits)]


def check_count(num_prompts: int, n: int) -> None:
    if num_prompts * n > MAX_SEQUENCES:
        raise ValueError(
            f"{num_prompts} prompts with n={n} make {num_prompts * n} sequences, past the limit "
            f"of {MAX_SEQUENCES} for one call. Split them over several."
        )


def check_length(name: str, length: int, new: int, max_seq_len: int) -> None:
    if length + new > max_seq_len:
        raise ValueError(
            f"{_request(name, length, new)}, past max_seq_len={max_seq_len}. "
            "Shorten it, or lower max_new_tokens."
        )


def check_pages(name: str, length: int, new: int, cache: KVCache) -> None:
    # The last token is never fed.
    if (pages := pages_for(length + new - 1, cache.page_size)) > cache.num_pages:
        raise ValueError(
            f"{_request(name, length, new)} and need {pages} pages of {cache.page_size}, but the "
            f"pool has {cache.num_pages} pages ({cache.num_pages * cache.page_size} tokens). "
            "Raise num_pages, or lower max_new_tokens."
        )


def _request(name: str, length: int, new: int) -> str:
    return f"{name} has {length} tokens, which with max_new_tokens={new} make {length + new}"


def make_sequences(prompts: list[Tokens], limits: list[int], n: int, seed: int) -> list[Sequence]:
    """`n` sequences for each prompt.

    A sample's random key comes from the seed, its prompt and how many samples of that prompt came
    before it. So other prompts have no effect on it, and repeats of a prompt still differ.
    """
    seed = int_at_least("seed", seed, 0)
    sequences: list[Sequence] = []
    seen: Counter[bytes] = Counter()
    for prompt, limit in zip(prompts, limits, strict=True):
        content = hashlib.blake2s(prompt.astype("<i4").tobytes()).digest()
        for sample in range(seen[content], seen[content] + n):
            key = hashlib.blake2s(content + f"{seed} {sample}".encode(), digest_size=8)
            high, low = struct.unpack("<ii", key.digest())
            sequences.append(Sequence(len(sequences), prompt, limit, (high, low)))
        seen[content] += n
    return sequences
