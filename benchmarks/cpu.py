"""`LLM` on a CPU, beside transformers. Each contender has a process of its own.

  smollm2, smollm2-transformers  SmolLM2 in float32, after a call that warms up
  scaling                        time and Python's peak memory for 1,000 and 10,000 small requests

Compilation is reported apart and is in no rate. Prefill is in every rate.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import pkvjax
from benchmarks import shapes, timing

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
Results = Iterator[dict[str, Any]]


def random_requests(count: int, shortest: int, longest: int, vocab: int) -> tuple[list, list]:
    """Prompts, and the number of new tokens wanted for each."""
    rng = np.random.default_rng(0)
    lengths, limits = rng.integers(shortest, longest + 1, (2, count))
    return [rng.integers(vocab, size=n).tolist() for n in lengths], limits.tolist()


def rate(case: str, tokens: int, seconds: float, **more: Any) -> dict[str, Any]:
    return {"case": case, "tokens_per_s": tokens / seconds, "tokens": tokens, "s": seconds} | more


def smollm2_cases(args: argparse.Namespace, run: Callable[[list, int], Any]) -> Results:
    """Times `run(prompts, new_tokens)`, which returns its seconds of compilation."""
    new_tokens = 4 if args.small else 64
    for rows in (1,) if args.small else (1, 8, 32):
        prompts, _ = random_requests(rows, 20, 100, 49152)
        compile_seconds = run(prompts, 2)
        seconds = []
        for _ in range(args.repeats):
            start = time.perf_counter()
            compiling = run(prompts, new_tokens)
            seconds.append(time.perf_counter() - start - compiling)
            compile_seconds += compiling
        middle = statistics.median(seconds)
        yield rate(f"batch {rows}", rows * new_tokens, middle, compile_s=compile_seconds)


def smollm2(args: argparse.Namespace) -> Results:
    # Repeats would otherwise find their prompts in the cache.
    llm = pkvjax.LLM(SMOLLM2, prefix_caching=False, progress=False)

    def run(prompts: list, new_tokens: int) -> float:
        llm.generate(prompts, max_new_tokens=new_tokens, eos_ids=())
        return llm.stats.compile_seconds

    return smollm2_cases(args, run)


def smollm2_transformers(args: argparse.Namespace) -> Results:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    model.generation_config.eos_token_id = None

    def run(prompts: list, new_tokens: int) -> float:
        width = max(map(len, prompts))  # of one left-padded batch
        ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts])
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts])
        options = {"do_sample": False, "pad_token_id": 0, "max_new_tokens": new_tokens}
        model.generate(ids, attention_mask=mask, **options)
        return 0.0

    return smollm2_cases(args, run)


def scaling(args: argparse.Namespace) -> Results:
    # Next to no model, so that the engine's own work is what is timed.
    tiny = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "head_dim": 2}
    model = pkvjax.CausalLM.from_config(shapes.SMALL | tiny)
    sizes = {"num_pages": 64, "page_size": 4, "max_seq_len": 16, "max_batch_tokens": 64}
    llm = pkvjax.LLM(model, progress=False, **sizes)
    for count in (10, 100) if args.small else (1000, 10_000):
        prompts, limits = random_requests(count, 1, 8, model.vocab_size)
        llm.generate(prompts, max_new_tokens=limits)
        stats = llm.stats
        # Tracing allocations is slow, so memory has a run of its own.
        tracemalloc.start()
        llm.generate(prompts, max_new_tokens=limits)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield rate(f"{count} requests", stats.generated_tokens, stats.seconds, peak_mb=peak / 1e6)


CONTENDERS = {"smollm2": smollm2, "smollm2-transformers": smollm2_transformers, "scaling": scaling}


def run_child(name: str, results: list[dict[str, Any]]) -> bool:
    """Prints and keeps a contender's results as they come. Returns whether it ran to the end."""
    command = [sys.executable, "-m", "benchmarks.cpu", *sys.argv[1:], "--child", name]
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as child:
        for line in child.stdout or ():
            if line.startswith('{"case"'):
                results.append({"contender": name} | (result := json.loads(line)))
                case = result.pop("case")
                figures = (
                    f"{k}={round(v, 3) if type(v) is float else v}" for k, v in result.items()
                )
                print(f"{name:<22}{case:<16}", *figures, flush=True)
    return child.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", default="results")
    parser.add_argument("--small", action="store_true", help="a dry run")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--repeats", type=int, default=3, help="of each SmolLM2 case")
    parser.add_argument("--child", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        for result in CONTENDERS[args.child](args):
            print(json.dumps(result), flush=True)
        return

    results: list[dict[str, Any]] = []
    failed = [name for name in args.contenders if not run_child(name, results)]
    firsts: dict[str, dict[str, Any]] = {}
    for result in results:
        if (first := firsts.setdefault(result["case"], result)) is not result:
            ratio = first["tokens_per_s"] / result["tokens_per_s"]
            print(f"{result['case']}: {first['contender']} / {result['contender']} = {ratio:.2f}")
    timing.save(args.out, "cpu", results)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
