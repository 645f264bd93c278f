"""Four whole jobs through `LLM` with its default arguments, beside vLLM if that is installed.

  single    one prompt of 128 tokens and 512 new ones, greedy
  requests  256 prompts of 100 to 1,024 tokens, with 100 to 1,024 new ones, at temperature 0.6
  rollouts  16 samples of 256 tokens for each of 16 prompts of 2,048, at temperature 1
  prefill   32 prompts of 4,096 tokens and one new one

Weights are random and bfloat16, and end tokens are ignored. Each engine has a process of its own,
and runs a job for 4 tokens on other prompts before it is timed by the wall clock. Its start is the
time to load and to compile, after its imports, and is in no rate. The engine "invariant" is ours
with `batch_invariant=True`, and runs only if it is named. Ratios are of the first engine's rate to
the last one's.
"""

import argparse
import functools
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import shapes

MODELS = {
    "qwen3-0.6b": shapes.QWEN3_600M,
    "llama-3-8b": shapes.LLAMA_3_8B,
    "qwen3-30b-a3b": shapes.QWEN3_30B_A3B,
    "small": shapes.SMALL,
}
JOBS = ("single", "requests", "rollouts", "prefill")

# vLLM downloads and reports nothing, and FlashInfer and DeepGEMM need not be installed.
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}


class Job(NamedTuple):
    prompts: list[list[int]]
    new_tokens: list[int]
    n: int
    temperature: float


def make_job(name: str, seed: int, model: str) -> Job:
    sizes = np.random.default_rng(0).integers(100, 1025, (2, 256)).tolist()
    lengths, new_tokens, n, temperature = {
        "single": ([128], [512], 1, 0.0),
        "requests": (*sizes, 1, 0.6),
        "rollouts": ([2048] * 16, [256] * 16, 16, 1.0),
        "prefill": ([4096] * 32, [1] * 32, 1, 0.0),
    }[name]
    if model == "small":
        lengths, new_tokens = ([-(-size // 32) for size in x[:4]] for x in (lengths, new_tokens))
    rng = np.random.default_rng([seed, JOBS.index(name)])
    highest = min(MODELS[model]["vocab_size"], 100_000)
    prompts = [rng.integers(100, highest, size=length).tolist() for length in lengths]
    return Job(prompts, new_tokens, n, temperature)


# Runs a job, and returns the tokens that it made and the seconds that it spent compiling.
Run = Callable[[Job], tuple[int, float]]


def start_pkvjax(config: dict[str, Any], batch_invariant: bool = False) -> Run:
    import pkvjax
    from benchmarks.experts import random_mixture

    make: Callable[..., Any] = pkvjax.CausalLM.from_config
    if "num_experts" in config:
        # Its weights alone are more than the three quarters of a card that JAX takes.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
        make = random_mixture
    llm = pkvjax.LLM(make(config, batch_invariant=batch_invariant))

    def run(job: Job) -> tuple[int, float]:
        sampling = pkvjax.Sampling(job.temperature)
        results = llm.generate(
            job.prompts, max_new_tokens=job.new_tokens, n=job.n, sampling=sampling
        )
        return sum(len(result.tokens) for result in results), llm.stats.compile_seconds

    return run


def start_vllm(config: dict[str, Any]) -> Run:
    import vllm

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        llm = vllm.LLM(folder, load_format="dummy", skip_tokenizer_init=True, max_num_seqs=256)

    def run(job: Job) -> tuple[int, float]:
        shared = {
            "n": job.n,
            "temperature": job.temperature,
            "ignore_eos": True,
            "detokenize": False,
        }
        options = [vllm.SamplingParams(max_tokens=count, **shared) for count in job.new_tokens]
        prompts = [{"prompt_token_ids": prompt} for prompt in job.prompts]
        results = llm.generate(prompts, options, use_tqdm=False)
        return sum(len(sample.token_ids) for result in results for sample in result.outputs), 0.0

    return run


ENGINES = {
    "pkvjax": start_pkvjax,
    "invariant": functools.partial(start_pkvjax, batch_invariant=True),
    "vllm": start_vllm,
}
_PACKAGES = {"pkvjax": "pkvjax", "invariant": "pkvjax", "vllm": "vllm"}


def measure(engine: str, model: str, jobs: list[str]) -> dict[str, float]:
    """The seconds of the engine's start, and its tokens a second in each job."""
    os.environ.update(_ENVIRONMENT)
    begin = time.perf_counter()
    # These load on first use. Where torch is installed, transformers imports it for either engine.
    for module, name in ((_PACKAGES[engine], "LLM"), ("transformers", "LlamaConfig")):
        getattr(importlib.import_module(module), name)
    figures = {"import": time.perf_counter() - begin}
    run = ENGINES[engine](MODELS[model])
    figures["start"] = time.perf_counter() - begin - figures["import"]
    for name in jobs:
        warm_up, job = make_job(name, 1, model), make_job(name, 0, model)
        figures["start"] += run(warm_up._replace(new_tokens=[min(n, 4) for n in job.new_tokens]))[1]
        begin = time.perf_counter()
        made, compiling = run(job)
        seconds = time.perf_counter() - begin - compiling
        if made != job.n * sum(job.new_tokens):
            raise RuntimeError(f"{engine} made {made} tokens in {name}, which is not all of them")
        figures["start"] += compiling
        figures[name] = (sum(map(len, job.prompts)) if name == "prefill" else made) / seconds
        print(f"{model} {engine} {name}: {figures[name]:,.0f} tokens/s", flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    installed = [name for name in ("pkvjax", "vllm") if importlib.util.find_spec(name)]
    parser.add_argument("--out", default="results", type=Path)
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, default=list(MODELS)[:2], help="small suits a CPU"
    )
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=installed)
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        args.child.write_text(json.dumps(measure(args.engines[0], args.models[0], args.jobs)))
        return

    args.out.mkdir(parents=True, exist_ok=True)
    lines, ratios = [], []
    for model in args.models:
        figures = {}
        for engine in args.engines:
            path = args.out / f"jobs_{model}_{engine}.json"
            options = [
                "--child",
                path,
                "--models",
                model,
                "--engines",
                engine,
                "--jobs",
                *args.jobs,
            ]
            subprocess.run([sys.executable, "-m", "benchmarks.jobs", *options], check=True)
            figures[engine] = json.loads(path.read_text())
        for name in ("import", "start", *args.jobs):
            cells = [f"{engine} {each[name]:>9,.0f}" for engine, each in figures.items()]
            if len(figures) > 1 and name in JOBS:
                ratios.append(figures[args.engines[0]][name] / figures[args.engines[-1]][name])
                cells.append(f"ratio {ratios[-1]:.2f}")
            lines.append(f"{model:<15}{name:<10}" + "   ".join(cells))
    print("Seconds to import and to start, and tokens a second:", *lines, sep="\n")
    if ratios:
        print(f"Geometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
