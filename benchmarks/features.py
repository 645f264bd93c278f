"""What coroutines, adapters and grammars cost, in the requests job on the shape of Qwen3-0.6B.

Each way runs once for 4 tokens on other prompts, and is then timed by the wall clock, less any
compiling. The adapters have rank 16 on every projection, and the requests take them in turn. The
schema is a list of records that never ends, so every way draws equally many tokens. Its tokenizer
is made up, and is as large as the model's vocabulary.
"""

import argparse
import asyncio
import itertools
import string
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tokenizers

import pkvjax
from benchmarks import job_list, shapes, timing

ADAPTERS = [f"adapter {number}" for number in range(8)]
_RECORD = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["reader", "writer", "owner"]},
    "active": {"type": "boolean"},
}
SCHEMA = {
    "type": "array",
    "minItems": 1000,
    "items": {
        "properties": _RECORD,
        "required": list(_RECORD),
        "additionalProperties": False,
        "type": "object",
    },
}


def save_tokenizer(folder: str, size: int) -> None:
    """Every byte, pairs of punctuation marks, and then random words."""
    rng, letters = np.random.default_rng(0), np.array(list(string.ascii_lowercase))
    vocabulary = dict.fromkeys(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))
    vocabulary |= dict.fromkeys(map("".join, itertools.product(string.punctuation, repeat=2)))
    while len(vocabulary) < size:
        for word in letters[rng.integers(26, size=(size, 12))]:
            vocabulary["Ġ" * (word[0] < "n") + "".join(word[1 : 3 + ord(word[0]) % 10])] = None
    ids = dict(zip(vocabulary, range(size), strict=False))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(f"{folder}/tokenizer.json")


def ways(llm: pkvjax.LLM) -> dict[str, Callable[..., list[Any]]]:
    async def concurrently(prompts: Any, max_new_tokens: Any, **options: Any) -> list[Any]:
        calls = (
            llm.agenerate(prompt, max_new_tokens=count, **options)
            for prompt, count in zip(prompts, max_new_tokens, strict=True)
        )
        return [result for (result,) in await asyncio.gather(*calls)]

    def adapted(prompts: Any, **options: Any) -> list[Any]:
        names = itertools.islice(itertools.cycle(ADAPTERS), len(prompts))
        return llm.generate(prompts, adapter=list(names), **options)

    grammar = pkvjax.Grammar.json_schema(SCHEMA)
    return {
        "generate": llm.generate,
        "coroutines": lambda *prompts, **options: asyncio.run(concurrently(*prompts, **options)),
        "adapters": adapted,
        "grammar": lambda *prompts, **options: llm.generate(*prompts, grammar=grammar, **options),
    }


def engine(config: dict[str, Any]) -> pkvjax.LLM:
    model = pkvjax.CausalLM.from_config(config)
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(folder, model.vocab_size)
        llm = pkvjax.LLM(model, tokenizer=folder, progress=False)
    for seed, name in enumerate(ADAPTERS):
        llm.add_adapter(name, model.with_lora(16, seed=seed))
    return llm


def seconds(llm: pkvjax.LLM, way: str, *, most: int = 1 << 20, rows: int = 256) -> float:
    """Of the job's first `rows` requests, for at `most` so many new tokens."""
    rng, taken = np.random.default_rng([most, *way.encode()]), []

    def generate(prompts: Any, new: Any, temperature: float) -> list[list[int]]:
        new, start = [min(count, most) for count in new[:rows]], time.perf_counter()
        sampling = pkvjax.Sampling(temperature)
        results = ways(llm)[way](prompts[:rows], max_new_tokens=new, sampling=sampling)
        taken.append(time.perf_counter() - start - llm.stats.compile_seconds)
        if [len(result.tokens) for result in results] != new:
            raise RuntimeError(f"Some samples of {way} ended early.")
        return []

    job_list.requests(generate, lambda n: rng.integers(llm.model.vocab_size, size=n).tolist())
    return taken[0]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", default="results")
    parser.add_argument("--small", action="store_true", help="a dry run that suits a CPU")
    args = parser.parse_args()
    llm, results = engine(shapes.SMALL if args.small else shapes.QWEN3_600M), {}
    sizes = {"rows": 1, "most": 8} if args.small else {}
    for way in ways(llm):
        seconds(llm, way, **sizes | {"most": 4})
        results[way] = seconds(llm, way, **sizes)
        print(
            f"{way:<12}{results[way]:6.2f} s, {results[way] / results['generate']:.2f} of generate"
        )
    timing.save(args.out, "features", results)


if __name__ == "__main__":
    main()
