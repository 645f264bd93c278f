"""Times `paged_attention` beside FlashInfer, cuDNN and the XLA implementation.

Worker processes compile side by side, and take turns on the card.
"""

import argparse
import concurrent.futures
import contextlib
import fcntl
import functools
import importlib.util
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks import contenders, timing, workloads
from benchmarks.workloads import Case
from tests import oracle

GROUPS = {"main": workloads.MAIN, "options": workloads.OPTIONS, "sweep": workloads.SWEEP}
TOLERANCE = 1e-2  # of the error's norm over the result's; bfloat16 alone gives 3e-3
CAPTION = """Speed relative to FlashInfer's best back end
(fa3 is FlashInfer's own kernel, not FlashAttention-3)"""


@contextlib.contextmanager
def holding(lock_file: str, mode: int) -> Iterator[None]:
    """Workers compile under a shared lock, and time under an exclusive one, in quiet."""
    with open(lock_file) as lock:
        fcntl.flock(lock, mode)
        yield


def oracle_error(case: Case, q: np.ndarray, pages: np.ndarray, out: np.ndarray) -> float:
    """The relative error on the last tokens of the first and last row, for the last KV head."""
    ends, errors = np.cumsum(case.q_lens), []
    for row in (0, -1):
        count = min(case.q_lens[row], 3)
        where = np.s_[ends[row] - count : ends[row], -case.group :]
        k, v = pages[row].swapaxes(0, 1).reshape(2, -1, 1, case.head_dim)[:, : case.kv_lens[row]]
        exact, _ = oracle.attention(q[where], [k], [v], [count], window=case.window)
        errors.append(np.linalg.norm(out[where] - exact) / np.linalg.norm(exact))
    return np.max(errors)


def measure(case: Case, everything: bool, lock_file: str) -> dict[str, Any]:
    with holding(lock_file, fcntl.LOCK_SH):
        shapes, draw = contenders.prepare(case)
        start = time.perf_counter()
        entries = {"pkvjax": contenders.ours(case, shapes)}
        compile_seconds = time.perf_counter() - start
        if everything:
            xla = functools.partial(contenders.ours, case, implementation="xla")
            entries["xla"] = contenders.first_calls(xla, shapes, 1)
        if everything and jax.default_backend() == "gpu":
            entries["pkvjax-unshared"] = contenders.ours(case, shapes, share=False)
            entries["cudnn"] = contenders.cudnn(case, shapes)
        if case.name not in workloads.OPTIONS and importlib.util.find_spec("flashinfer"):
            importlib.import_module("flashinfer")  # slow, so before taking the card
            entries |= contenders.flashinfer_backends(case)

    with holding(lock_file, fcntl.LOCK_EX):
        arrays = draw()
        q, pages = jax.device_get((arrays.q, arrays.checked_pages))
        results = {name: run(arrays) for name, run in entries.items() if run is not None}
        del arrays
    with holding(lock_file, fcntl.LOCK_SH):
        for name, (out, _) in results.items():
            # No time is reported for a result that disagrees with the oracle.
            if not (error := oracle_error(case, q, pages, out)) < TOLERANCE:
                raise RuntimeError(f"{name} is wrong on {case.name}: relative error {error:.3g}")
    return {
        "case": case.name,
        "bytes": case.bytes,
        "operations": case.operations,
        "compile_seconds": compile_seconds,
        "microseconds": {name: seconds * 1e6 for name, (_, seconds) in results.items()},
    }


def limits(lock_file: str) -> dict[str, float]:
    with holding(lock_file, fcntl.LOCK_EX):
        return {"bytes": timing.memory_bandwidth(), "operations": timing.matmul_rate()}


def best_peer(result: dict[str, Any]) -> tuple[float, str] | None:
    times = result["microseconds"].items()
    return min(((t, name[11:]) for name, t in times if name.startswith("flashinfer")), default=None)


def table(results: list[dict[str, Any]], rates: dict[str, float]) -> str:
    lines = [
        "| Case | Limit | pkvjax | FlashInfer's best | Ratio | Scheduling | cuDNN | XLA |",
        "|---|---:|---:|---:|---:|---:|---:|---:|",
    ]
    ratios = []
    for result in results:
        times, peer = result["microseconds"], best_peer(result)
        cells = [f"{max(result[k] / rates[k] for k in rates) * 1e6:.1f}", f"{times['pkvjax']:.1f}"]
        if peer:
            ratios.append(peer[0] / times["pkvjax"])
        cells += [f"{peer[0]:.1f} ({peer[1]})", f"{ratios[-1]:.2f}"] if peer else ["", ""]
        unshared = times.get("pkvjax-unshared")
        cells.append(f"{unshared - times['pkvjax']:.0f}" if unshared else "")
        cells += [f"{times[name]:.0f}" if name in times else "" for name in ("cudnn", "xla")]
        lines.append(f"| {result['case']} | {' | '.join(cells)} |")
    if ratios:
        mean = statistics.geometric_mean(ratios)
        lines.append(f"\nRatio: geometric mean {mean:.2f}, lowest {min(ratios):.2f}.")
    return "\n".join(lines)


def chart(results: list[dict[str, Any]], path: Any) -> None:
    from matplotlib.figure import Figure

    peers = [best_peer(result) for result in results]
    ratios = [peer[0] / r["microseconds"]["pkvjax"] for peer, r in zip(peers, results, strict=True)]
    figure = Figure(figsize=(7.5, 3.8), dpi=130, layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([result["case"] for result in results], ratios, color="#2a6fb0")
    labels = [f"{ratio:.2f} ({peer[1]})" for ratio, peer in zip(ratios, peers, strict=True)]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlim=(0, max(ratios) * 1.15), xlabel=CAPTION)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, help="folder for the JSON, tables and chart")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--small", action="store_true", help="a dry run for a CPU")
    args = parser.parse_args()
    groups = {"main": workloads.SMALL} if args.small else {g: GROUPS[g] for g in args.groups}

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share the card's memory
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # idle threads would spin while another worker times
    context = multiprocessing.get_context("spawn")
    workers = max(min(os.cpu_count() - 1, 12), 1)
    with (
        tempfile.NamedTemporaryFile() as lock,
        concurrent.futures.ProcessPoolExecutor(workers, context) as pool,
    ):
        measured_limits = pool.submit(limits, lock.name)
        pending = {
            group: [
                pool.submit(measure, case, group == "main", lock.name) for case in cases.values()
            ]
            for group, cases in groups.items()
        }
        results, failures = {group: [] for group in groups}, []
        for group, jobs in pending.items():
            for name, job in zip(groups[group], jobs, strict=True):
                if (error := job.exception()) is None:
                    results[group].append(job.result())
                else:
                    failures.append(f"{name}: {error!r}")
                print(name, error or json.dumps(job.result()), file=sys.stderr, flush=True)
        rates = measured_limits.result()

    path = timing.save(args.out, "attention", {"limits": rates, **results})
    text = f"Limits: {rates['bytes'] / 1e12:.2f} TB/s, {rates['operations'] / 1e12:.0f} TFLOP/s.\n"
    text += "".join(f"\n{table(rows, rates)}\n" for rows in results.values())
    path.with_suffix(".md").write_text(text)
    print(text)
    if results.get("main") and best_peer(results["main"][0]):
        chart(results["main"], path.with_suffix(".png"))
    if failures:
        sys.exit("\n".join(["These cases failed:", *failures]))


if __name__ == "__main__":
    main()
