"""`LLM` against the jitted `generate` and against transformers, each in a process of its own.

By default the model has the shape of Llama 3 8B, with random weights in bfloat16:

  pkvjax        256 requests of 100 to 1,024 tokens in and out; then steady decode at context 2,048
  generate      the same steady decode in the jitted `generate`
  transformers  its batched `generate` on the first 64 of those requests, as one left-padded batch
  continuous    its continuous batching on all of them

The last two are stopped after --seconds, and their rate is over the tokens that they had made by
then and that a request asked for. With --cpu:

  smollm2, smollm2-transformers  SmolLM2 in float32, after a call that warms up
  scaling                        time and Python's peak memory for 1,000 and 10,000 small requests

Compilation is reported apart and is in no rate. Prefill is in every rate but steady decode's.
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

import jax.numpy as jnp
import numpy as np

import pkvjax
from benchmarks import decode_step, shapes, timing

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
Results = Iterator[dict[str, Any]]


def decoding(args: argparse.Namespace) -> decode_step.Workload:
    if args.small:
        return decode_step.Workload(shapes.SMALL, 64, 8, (2,))
    return decode_step.Workload(shapes.LLAMA_3_8B, decode_step.CONTEXT, 64, (1, 64))


def random_requests(count: int, shortest: int, longest: int, vocab: int) -> tuple[list, list]:
    """Prompts, and the number of new tokens wanted for each."""
    rng = np.random.default_rng(0)
    lengths, limits = rng.integers(shortest, longest + 1, (2, count))
    return [rng.integers(vocab, size=n).tolist() for n in lengths], limits.tolist()


def requests(args: argparse.Namespace) -> tuple[list, list]:
    sizes = (8, 4, 24) if args.small else (256, 100, 1024)
    return random_requests(*sizes, decoding(args).config["vocab_size"])


def rate(case: str, tokens: int, seconds: float, **more: Any) -> dict[str, Any]:
    return {"case": case, "tokens_per_s": tokens / seconds, "tokens": tokens, "s": seconds} | more


def ours(args: argparse.Namespace) -> Results:
    work = decoding(args)
    llm = pkvjax.LLM(pkvjax.CausalLM.from_config(work.config, dtype=jnp.bfloat16), progress=False)
    prompts, limits = requests(args)
    llm.generate(prompts, max_new_tokens=limits)
    stats = llm.stats
    more = {"compile_s": stats.compile_seconds, "preemptions": stats.preemptions}
    yield rate("requests", stats.generated_tokens, stats.seconds, **more)

    for rows in work.batches:
        # Rows decode while later ones are prefilled, about a step for each, hence the allowance.
        length = work.start - rows // 2
        prompts, _ = random_requests(rows, length, length, work.config["vocab_size"])
        settling, times = 4, []
        for chunk in llm.stream(prompts, max_new_tokens=work.context):
            if chunk.index == rows - 1:
                times.append(time.perf_counter())
            if len(times) > settling + work.steps:
                break
        yield rate(f"decode {rows}", rows * work.steps, times[-1] - times[settling])


def jitted(args: argparse.Namespace) -> Results:
    work = decoding(args)
    for rows, seconds in zip(work.batches, decode_step.paged(work), strict=True):
        yield rate(f"decode {rows}", rows * work.steps, seconds * work.steps)


def torch_model(args: argparse.Namespace) -> Any:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**decoding(args).config, eos_token_id=None)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def torch_generate(model: Any, prompts: list, **options: Any) -> tuple[int, float]:
    """The steps and seconds of one greedy, left-padded batch."""
    import torch

    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts]).to(ids)
    start = time.perf_counter()
    out = model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **options).cpu()
    return out.shape[1] - width, time.perf_counter() - start


def batched(args: argparse.Namespace) -> Results:
    model = torch_model(args)
    prompts, limits = (part[:64] for part in requests(args))
    torch_generate(model, prompts[:2], max_new_tokens=2)
    steps, seconds = torch_generate(
        model, prompts, max_new_tokens=max(limits), max_time=args.seconds
    )
    tokens = sum(min(limit, steps) for limit in limits)
    yield rate("requests", tokens, seconds, finished=sum(limit <= steps for limit in limits))


def continuous(args: argparse.Namespace) -> Results:
    import transformers

    model = torch_model(args)
    prompts, limits = requests(args)
    pool = {"num_blocks": 16, "max_batch_tokens": 64} if args.small else {}
    made: dict[str, int] = {}
    with model.continuous_batching_context_manager(
        generation_config=transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**pool),
    ) as manager:
        start, finished = time.perf_counter(), 0
        for prompt, limit in zip(prompts, limits, strict=True):
            manager.add_request(prompt, max_new_tokens=limit, streaming=True)
        while finished < len(prompts) and time.perf_counter() - start < args.seconds:
            result = manager.get_result(timeout=0.1)
            if result is None and manager.is_running():
                continue
            if result is None or result.error:
                raise RuntimeError(f"continuous batching stopped: {result and result.error}")
            made[result.request_id] = len(result.generated_tokens)
            finished += result.is_finished()
        seconds = time.perf_counter() - start
        attention = model.config._attn_implementation
        yield rate("requests", sum(made.values()), seconds, finished=finished, attention=attention)
        manager.stop(hard_stop=True)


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
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    model.generation_config.eos_token_id = None

    def run(prompts: list, new_tokens: int) -> float:
        torch_generate(model, prompts, max_new_tokens=new_tokens)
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


ON_GPU = {"pkvjax": ours, "generate": jitted, "transformers": batched, "continuous": continuous}
ON_CPU = {"smollm2": smollm2, "smollm2-transformers": smollm2_transformers, "scaling": scaling}
CONTENDERS = ON_GPU | ON_CPU


def run_child(name: str, results: list[dict[str, Any]]) -> bool:
    """Prints and keeps a contender's results as they come. Returns whether it ran to the end."""
    command = [sys.executable, "-m", "benchmarks.serving", *sys.argv[1:], "--child", name]
    env = os.environ | ({"JAX_PLATFORMS": "cpu"} if name in ON_CPU else {})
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
    parser.add_argument("--small", action="store_true", help="a dry run that suits a CPU")
    parser.add_argument("--cpu", action="store_true", help="run the CPU's contenders")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument("--seconds", type=float, default=45, help="for each of transformers' runs")
    parser.add_argument("--repeats", type=int, default=3, help="of each SmolLM2 case")
    parser.add_argument("--child", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        for result in CONTENDERS[args.child](args):
            print(json.dumps(result), flush=True)
        return

    results: list[dict[str, Any]] = []
    names = args.contenders or (ON_CPU if args.cpu else ON_GPU)
    failed = [name for name in names if not run_child(name, results)]
    firsts: dict[str, dict[str, Any]] = {}
    for result in results:
        if (first := firsts.setdefault(result["case"], result)) is not result:
            ratio = first["tokens_per_s"] / result["tokens_per_s"]
            print(f"{result['case']}: {first['contender']} / {result['contender']} = {ratio:.2f}")
    timing.save(args.out, "serving_cpu" if args.cpu else "serving", results)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
