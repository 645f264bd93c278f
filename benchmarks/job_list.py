"""The jobs: what each asks of an engine.

A job gets `generate`, which returns each sample's tokens and ignores end tokens, and `text`, which
makes up a prompt of some length. It returns the tokens that count.
"""

from collections.abc import Callable

import numpy as np

Generate = Callable[..., list[list[int]]]  # of the prompts, their new tokens, and options
Text = Callable[[int], list[int]]


def _count(samples: list[list[int]]) -> int:
    return sum(map(len, samples))


def single(generate: Generate, text: Text) -> int:
    """One prompt of 128 tokens and 512 new ones, greedy."""
    return _count(generate([text(128)], [512]))


def requests(generate: Generate, text: Text) -> int:
    """256 prompts of 100 to 1,024 tokens, with 100 to 1,024 new ones, at temperature 0.6."""
    lengths, new = np.random.default_rng(0).integers(100, 1025, (2, 256)).tolist()
    return _count(generate(list(map(text, lengths)), new, temperature=0.6))


def rollouts(generate: Generate, text: Text) -> int:
    """16 samples of 256 tokens for each of 16 prompts of 2,048, at temperature 1."""
    return _count(generate([text(2048) for _ in range(16)], [256] * 16, n=16, temperature=1.0))


def prefill(generate: Generate, text: Text) -> int:
    """32 prompts of 4,096 tokens and one new one. The prompts' tokens count."""
    prompts = [text(4096) for _ in range(32)]
    generate(prompts, [1] * 32)
    return _count(prompts)


def few(generate: Generate, text: Text) -> int:
    """A notebook's batch: 8 prompts of 512 tokens and 512 new ones, with `top_p`."""
    return _count(generate([text(512) for _ in range(8)], [512] * 8, temperature=1.0, top_p=0.95))


def tail(generate: Generate, text: Text) -> int:
    """8 samples for each of 16 prompts of 256 tokens: most are short, and a few reach 2,048."""
    new = np.random.default_rng(0).lognormal(np.log(350), 0.9, 128).clip(16, 2048).astype(int)
    prompts = [prompt for prompt in map(text, [256] * 16) for _ in range(8)]
    return _count(generate(prompts, new.tolist(), temperature=1.0))


def turns(generate: Generate, text: Text) -> int:
    """64 agents under a system prompt of 1,024 tokens, for 6 turns of 64, with a penalty."""
    options = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}
    system, total = text(1024), 0
    histories = [system + text(128) for _ in range(64)]
    for _ in range(6):
        replies = generate(histories, [64] * 64, **options)
        histories = [old + new + text(192) for old, new in zip(histories, replies, strict=True)]
        total += _count(replies)
    return total


def long(generate: Generate, text: Text) -> int:
    """4 prompts of 32,768 tokens and 256 new ones, greedy."""
    return _count(generate([text(32768) for _ in range(4)], [256] * 4))


def evals(generate: Generate, text: Text) -> int:
    """4,096 short questions after the same 512 tokens, with 8 new ones and their 5 likeliest."""
    shots, lengths = text(512), np.random.default_rng(0).integers(20, 101, 4096).tolist()
    return _count(generate([shots + text(n) for n in lengths], [8] * 4096, top_logprobs=5))


_JOBS = single, requests, rollouts, prefill, few, tail, turns, long, evals
JOBS = {job.__name__: job for job in _JOBS}
