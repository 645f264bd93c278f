"""Gradients of a Qwen3-0.6B-shaped model with random bfloat16 weights: time, compiling and memory.

`rows` is `score` over a batch of full rows, and `transformers` is the same loss in torch. `groups`
is `score_samples` for prompts with several samples each, and `whole-rows` is `score` on the same
samples, each with its own copy of the prompt. Each case has a process of its own, so that none
finds another's compiled code or memory.
"""

import argparse
import dataclasses
import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import shapes, timing
from pkvjax import CausalLM

Figures = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Workload:
    config: dict[str, Any]
    rows: int
    length: int  # of a row, and of a prompt
    prompts: int
    samples: int  # of each prompt
    sample_length: int

    def tokens(self, rows: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Random full rows, and their lengths."""
        rng = np.random.default_rng(length)
        tokens = rng.integers(self.config["vocab_size"], size=(rows, length), dtype=np.int32)
        return tokens, np.full(rows, length, np.int32)

    def groups(self) -> tuple[np.ndarray, ...]:
        samples = self.tokens(self.prompts * self.samples, self.sample_length)
        return *self.tokens(self.prompts, self.length), *samples


def measure(work: Workload, logprobs: Callable[..., jax.Array], *args: np.ndarray) -> Figures:
    """The gradient of the mean of `logprobs(model, *args)`, whose arguments are all traced."""
    model = CausalLM.from_config(work.config, dtype=jnp.bfloat16)
    inputs = jax.device_put(args)
    start = time.perf_counter()
    gradient = jax.jit(jax.grad(lambda *all_args: -logprobs(*all_args).mean()))
    compiled = gradient.lower(model, *inputs).compile()
    compile_seconds = time.perf_counter() - start
    return {
        "ms": 1e3 * timing.seconds_per_run(lambda _: compiled(model, *inputs), None),
        "compile_s": compile_seconds,
        "temporary_gib": compiled.memory_analysis().temp_size_in_bytes / 2**30,
    }


def rows(work: Workload) -> Figures:
    return measure(work, CausalLM.score, *work.tokens(work.rows, work.length))


def groups(work: Workload) -> Figures:
    return measure(work, CausalLM.score_samples, *work.groups())


def whole_rows(work: Workload) -> Figures:
    prompts, _, samples, lengths = work.groups()
    tokens = np.concatenate([prompts.repeat(work.samples, axis=0), samples], axis=1)

    def sampled(model: CausalLM, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        return model.score(tokens, lengths)[:, work.length - 1 :]

    return measure(work, sampled, tokens, work.length + lengths)


def torch_rows(work: Workload) -> Figures:
    """transformers with its default settings, which keep every activation."""
    import torch
    import transformers

    on_gpu = torch.cuda.is_available()
    config = transformers.AutoConfig.for_model(**work.config)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.tensor(work.tokens(work.rows, work.length)[0], dtype=torch.long)

    def launch() -> None:
        model.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()

    wait = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
    return {"ms": 1e3 * timing.seconds_per_launch(launch, wait)}


CASES = {"rows": rows, "groups": groups, "whole-rows": whole_rows, "transformers": torch_rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="results", help="folder for training.json")
    parser.add_argument("--small", action="store_true", help="a dry run that suits a CPU")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:-1])
    parser.add_argument("--child", choices=CASES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    work = Workload(shapes.QWEN3_600M, 8, 2048, 4, 16, 256)
    if args.small:
        work = Workload(shapes.SMALL, 2, 128, 2, 4, 16)
    if args.child:
        print(json.dumps(CASES[args.child](work)))
        return

    print(f"{'':14}{'ms':>14}{'compile s':>14}{'temporary GiB':>14}")
    results = {}
    for case in args.cases:
        command = [sys.executable, "-m", "benchmarks.training", *sys.argv[1:], "--child", case]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        results[case] = figures = json.loads(output.splitlines()[-1])
        print(f"{case:14}" + "".join(f"{value:14.2f}" for value in figures.values()), flush=True)
    if {"groups", "whole-rows"} <= results.keys():
        ratio = results["whole-rows"]["ms"] / results["groups"]["ms"]
        print(f"score_samples is {ratio:.2f} times as fast as score on whole rows")
    timing.save(args.out, "training", results)


if __name__ == "__main__":
    main()
