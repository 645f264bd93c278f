"""Checks the arguments of a call, and turns its prompts into sequences."""

import hashlib
import numbers
import struct
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pkvjax._checks import int_at_least, positive_int
from pkvjax.cache.kv_cache import KVCache
from pkvjax.cache.table import pages_for
from pkvjax.engine.encoding import NO_TOKENIZER, Tokens, token_ids
from pkvjax.engine.sequence import Sequence
from pkvjax.hub.tokenizer import Tokenizer

MAX_SEQUENCES = 2**22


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


def end_tokens(eos_ids: Any, vocab_size: int) -> frozenset[int]:
    if isinstance(eos_ids, set | frozenset):
        eos_ids = list(eos_ids)
    elif np.ndim(eos_ids) == 0:
        eos_ids = [eos_ids]
    return frozenset(token_ids("eos_ids", eos_ids, vocab_size, "token ids").tolist())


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
        raise ValueError(f"stop strings need text, but {NO_TOKENIZER}.")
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
