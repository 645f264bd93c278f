"""What drafts cost and gain.

`steps` times a step that checks three drafts for each row against a plain one, with random weights
and 1,024 tokens of context. The drafts are made, and then replaced by a token that is never drawn.
`useless` runs three jobs with such drafts, of which the engine makes as many as it sees fit.
`editing` has a real model correct the spelling in paragraphs of Python's own help, greedily. It
times vLLM and its lookup too, if that is installed. Compiling is in no time.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import jobs

_DRAFTS = 3
_SINGLE_REPEATS = 7  # that job is short, and varies by more than drafts should cost
_TASK = "Correct the spelling mistakes in this text. Reply with the whole corrected text only."


@contextlib.contextmanager
def _never_accepted(*, always: bool) -> Iterator[None]:
    """The engine drafts `always`, or as it sees fit."""
    from pkvjax.engine import steps
    from pkvjax.engine.drafts import ledger

    propose = steps._Step.propose

    def wrong(step: Any, rows: Any, notes: Any) -> Any:
        drafts, notes = propose(step, rows, notes)
        wanted = np.arange(drafts.shape[1])[None] < step.usable(rows)[:, None]
        # XLA cannot tell that every draft becomes 0, and so must still compute it.
        return wanted * (drafts // 2**30 * (drafts >= 0) + 1) - 1, notes

    credit = (
        {"_FIRST_CREDIT": 1e9, "_MOST_CREDIT": math.inf} if always else {"_SHARE": ledger._SHARE}
    )
    with mock.patch.object(steps._Step, "propose", wrong), mock.patch.multiple(ledger, **credit):
        yield


def _model(name: str) -> Any:
    import pkvjax

    return pkvjax.CausalLM.from_config(jobs.MODELS[name] | {"mtp_num_hidden_layers": 1})


def step_seconds(llm: Any, rows: int, context: int, length: int) -> float:
    """Of a decode step: what a long call takes beyond a short one, with no prefix caching."""
    from pkvjax import Sampling

    rng, times = np.random.default_rng(0), []
    prompts = rng.integers(1, llm.model.vocab_size, (rows, context))
    for count in (8, length // 4, length):
        llm.generate(prompts, max_new_tokens=count, sampling=Sampling(1.0), eos_ids=())
        times.append((llm.stats.seconds, llm.stats.steps))
    seconds, steps = np.subtract(times[2], times[1])
    return seconds / steps


def break_even(ratio: float) -> float:
    """The chance of each draft, given those before it, at which such a step gains what it costs."""
    roots = np.roots([*[1] * _DRAFTS, 1 - ratio])
    return float(roots[np.isreal(roots)].real.max())


def steps(args: argparse.Namespace) -> dict[str, Any]:
    from pkvjax import LLM

    model, results = _model(args.model), {}
    context, length = (32, 32) if args.model == "small" else (1024, 256)
    sizes = {"max_seqs": 16, "num_pages": context + length + 64, "max_batch_tokens": 2 * context}
    sizes["prefix_caching"] = False
    drafts = {
        "draft": "mtp" if model.spec.recurrent_layers else "ngram",
        "num_draft_tokens": _DRAFTS,
    }
    plain, drafting = (LLM(model, **sizes, **options) for options in ({}, drafts))
    for rows in args.rows:
        with _never_accepted(always=True):
            alone, checking = (step_seconds(x, rows, context, length) for x in (plain, drafting))
        results[f"{rows} rows"] = {"plain ms": 1e3 * alone, "with drafts": 1e3 * checking}
        results[f"{rows} rows"] |= {
            "ratio": checking / alone,
            "break-even": break_even(checking / alone),
        }
    return results


def useless(args: argparse.Namespace) -> dict[str, Any]:
    rates: dict[str, list[float]] = {"single": [], "tail": [], "requests": []}
    for draft in (None, args.draft):
        with _never_accepted(always=False):
            run = jobs.start_pkvjax(
                jobs.MODELS[args.model] | {"mtp_num_hidden_layers": 1}, draft=draft
            )
            for name, found in rates.items():
                jobs.time_job(run, args.model, name, is_warm_up=True)
                again = range(_SINGLE_REPEATS if name == "single" else 1)
                timed = (jobs.time_job(run, args.model, name, is_warm_up=False) for _ in again)
                found.append(statistics.median(rate for rate, _ in timed))
        del run
    return {name: {"plain": a, "with drafts": b, "ratio": a / b} for name, (a, b) in rates.items()}


def editing_prompts(count: int) -> list[list[dict[str, str]]]:
    """Each has about 150 words of prose, in which one word in twenty has two letters swapped."""
    parts = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    prose = (x for x in parts if x[:1].isupper() and x.endswith(".") and not set("[=_") & set(x))
    rng, prompts = np.random.default_rng(0), []
    for _ in range(count):
        words: list[str] = []
        while len(words) < 150:
            words += next(prose).replace("*", "").split()
        for place in np.flatnonzero(rng.random(len(words)) < 0.05):
            word = words[place]
            words[place] = word[0] + word[2:0:-1] + word[3:]
        prompts.append([{"role": "user", "content": f"{_TASK}\n\n{' '.join(words)}"}])
    return prompts


def _editor(engine: str, model: str, drafts: bool) -> Callable[[list[Any]], list[list[int]]]:
    if engine == "vllm":
        import vllm

        lookup = {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_max": 4}
        lookup["prompt_lookup_min"] = 2
        options = {"speculative_config": lookup if drafts else None, "max_model_len": 1024}
        peer = vllm.LLM(model, max_num_seqs=16, gpu_memory_utilization=0.2, **options)
        sampling = vllm.SamplingParams(temperature=0, max_tokens=300)
        return lambda x: [y.outputs[0].token_ids for y in peer.chat(x, sampling, use_tqdm=False)]
    from pkvjax import LLM

    llm = LLM(model, max_seq_len=1024, max_seqs=16, draft="ngram" if drafts else None)
    return lambda x: [result.tokens for result in llm.generate(x, max_new_tokens=300)]


def edit(edit_all: Callable[[list[Any]], list[list[int]]]) -> dict[str, float]:
    """Tokens a second. No prompt comes twice, so none has an earlier sample."""
    prompts, rates = editing_prompts(28), {}
    for warm_up in (prompts[:1], prompts[1:2], prompts[10:20]):
        edit_all(warm_up)
    for rows, timed in ((1, prompts[2:10]), (8, prompts[20:])):
        start = time.perf_counter()
        samples = [x for i in range(0, len(timed), rows) for x in edit_all(timed[i : i + rows])]
        rates[f"{rows} at a time"] = sum(map(len, samples)) / (time.perf_counter() - start)
    return rates


def editing(args: argparse.Namespace) -> dict[str, Any]:
    if args.child:
        engine, *drafts = args.child.split()
        os.environ.update(jobs.ENVIRONMENT | {"HF_HUB_OFFLINE": "0"})
        return edit(_editor(engine, args.model, bool(drafts)))
    results, engines = {}, filter(importlib.util.find_spec, ("pkvjax", "vllm"))
    for name in (engine + way for engine in engines for way in ("", " with drafts")):
        command = "editing", "--model", args.model, "--out", args.out, "--child", name
        subprocess.run([sys.executable, "-m", "benchmarks.drafts", *command], check=True)
        results[name] = json.loads((args.out / "drafts_editing.json").read_text())
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = {part.__name__: part for part in (steps, useless, editing)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", required=True, help="a shape of jobs, or a checkpoint to edit")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--draft", default="ngram")
    parser.add_argument("--out", default="results", type=Path)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    text = json.dumps(parts[args.part](args), indent=1)
    (args.out / f"drafts_{args.part}.json").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
