"""Whole jobs through `LLM` with its default arguments, beside vLLM if that is installed.

Weights are random and bfloat16, and end tokens are ignored. Each engine has a process of its own,
and runs a job for 4 tokens on other prompts before it is timed by the wall clock. Its imports and
its start are in no rate. Nor is the time that it waits for compiling, with an empty cache of
programs, which stands beside the rate. The engine "invariant" is ours with `batch_invariant=True`,
and runs only if it is named. So does "replay", which is vLLM with `use_replayssm=True`. Ratios are
of the first engine's rate to the last one's.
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
from typing import Any

import numpy as np

from benchmarks import shapes
from benchmarks.job_list import JOBS

MODELS = {
    "qwen3-0.6b": shapes.QWEN3_600M,
    "llama-3-8b": shapes.LLAMA_3_8B,
    "llama-3-8b-fp8": shapes.LLAMA_3_8B | shapes.IN_FP8,
    "qwen3-30b-a3b": shapes.QWEN3_30B_A3B,
    "qwen3.5-9b": shapes.QWEN3_5_9B,
    "small": shapes.SMALL,
}

# Nothing is downloaded, reported or found compiled.
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


# Takes prompts, their new tokens, `n`, `top_logprobs` and sampling options. Returns each sample's
# tokens, and the seconds that it spent compiling.
Run = Callable[..., tuple[list[list[int]], float]]


def start_pkvjax(config: dict[str, Any], batch_invariant: bool = False, draft: Any = None) -> Run:
    import pkvjax
    from benchmarks.experts import random_mixture

    make: Callable[..., Any] = pkvjax.CausalLM.from_config
    if "num_experts" in config:
        # Its weights alone are more than the three quarters of a card that JAX takes.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
        make = random_mixture
    llm = pkvjax.LLM(make(config, batch_invariant=batch_invariant), draft=draft)

    def run(prompts: list[list[int]], new: list[int], n: int, **sampling: Any) -> Any:
        options = {"n": n, "top_logprobs": sampling.pop("top_logprobs", 0)}
        options["sampling"] = pkvjax.Sampling(**sampling)
        results = llm.generate(prompts, max_new_tokens=new, **options)
        return [list(result.tokens) for result in results], llm.stats.compile_seconds

    return run


def start_vllm(config: dict[str, Any], **options: Any) -> Run:
    import vllm

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        options |= {"load_format": "dummy", "skip_tokenizer_init": True, "max_num_seqs": 256}
        llm = vllm.LLM(folder, **options)

    def run(prompts: list[list[int]], new: list[int], **sampling: Any) -> Any:
        sampling |= {"ignore_eos": True, "detokenize": False}
        sampling["logprobs"] = sampling.pop("top_logprobs", None)
        each = [vllm.SamplingParams(max_tokens=count, **sampling) for count in new]
        results = llm.generate([{"prompt_token_ids": x} for x in prompts], each, use_tqdm=False)
        return [list(sample.token_ids) for result in results for sample in result.outputs], 0.0

    return run


ENGINES = {
    "pkvjax": start_pkvjax,
    "invariant": functools.partial(start_pkvjax, batch_invariant=True),
    "vllm": start_vllm,
    "replay": functools.partial(start_vllm, use_replayssm=True),
}
_PACKAGES = {"pkvjax": "pkvjax", "invariant": "pkvjax", "vllm": "vllm", "replay": "vllm"}


def time_job(run: Run, model: str, name: str, *, is_warm_up: bool) -> tuple[float, float]:
    """Its tokens a second, and apart from that its seconds of compiling."""
    rng, seconds = np.random.default_rng([is_warm_up, list(JOBS).index(name)]), np.zeros(2)
    shrink, rows = (32, 4) if model == "small" else (1, None)

    def text(length: int) -> list[int]:
        highest = min(MODELS[model]["vocab_size"], 100_000)
        return rng.integers(100, highest, size=-(-length // shrink)).tolist()

    def generate(prompts: list[list[int]], new: list[int], **options: Any) -> list[list[int]]:
        new = [min(count, 4) if is_warm_up else -(-count // shrink) for count in new[:rows]]
        options, begin = {"n": 1, "temperature": 0.0} | options, time.perf_counter()
        samples, compiling = run(prompts[:rows], new, **options)
        seconds[:] += time.perf_counter() - begin - compiling, compiling
        if sum(map(len, samples)) != options["n"] * sum(new):
            raise RuntimeError(f"Some samples of {name} ended early.")
        return samples + [[]] * (len(prompts) - len(new))

    return JOBS[name](generate, text) / float(seconds[0]), float(seconds[1])


def measure(engine: str, model: str, jobs: list[str]) -> dict[str, float]:
    """The seconds of the engine's start, and its tokens a second in each job."""
    os.environ.update(ENVIRONMENT)
    begin = time.perf_counter()
    _ = importlib.import_module(_PACKAGES[engine]).LLM  # which loads on first use
    figures = {"import": time.perf_counter() - begin}
    run = ENGINES[engine](MODELS[model])
    figures["start"] = time.perf_counter() - begin - figures["import"]
    for name in jobs:
        (_, before), (figures[name], during) = (
            time_job(run, model, name, is_warm_up=is_warm_up) for is_warm_up in (True, False)
        )
        figures[f"{name} compiling"] = before + during
        print(f"{model} {engine} {name}: {_cell(figures, name)}", flush=True)
    return figures


def _cell(figures: dict[str, float], name: str) -> str:
    compiling = figures.get(f"{name} compiling", 0)
    return f"{figures[name]:>9,.0f}" + f" ({compiling:.1f} s compiling)" * (compiling > 0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    installed = [name for name in ("pkvjax", "vllm") if importlib.util.find_spec(name)]
    parser.add_argument("--out", default="results", type=Path)
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, default=list(MODELS)[:2], help="small suits a CPU"
    )
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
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
            cells = [f"{engine} {_cell(each, name)}" for engine, each in figures.items()]
            if len(figures) > 1 and name in JOBS:
                ratios.append(figures[args.engines[0]][name] / figures[args.engines[-1]][name])
                cells.append(f"ratio {ratios[-1]:.2f}")
            lines.append(f"{model:<15}{name:<10}" + "   ".join(cells))
    print("Seconds to import and to start, and tokens a second:", *lines, sep="\n")
    if ratios:
        print(f"Geometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
