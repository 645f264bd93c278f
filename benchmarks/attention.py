"""Times `paged_attention` beside FlashInfer, FlashAttention-3, FlashMLA and cuDNN.

The peers are optional: `pip install flashinfer-python vllm`, whose wheel holds FlashAttention-3 and
FlashMLA. The results go to attention.json, and from there to the tables and the chart.
"""

import argparse
import fnmatch
import importlib.metadata
import json
import sys
import time
from pathlib import Path

from benchmarks import attention_report, workloads
from benchmarks.attention_report import Record
from benchmarks.contenders import CONTENDERS, OURS, Contender
from benchmarks.workers import Figures, Workers
from benchmarks.workloads import Case

USUAL = ("main", "shared", "training", "latent", "shared-options", "masks-and-scores")


def choose_cases(groups: dict[str, dict[str, Case]], patterns: list[str]) -> dict[Case, str]:
    """The cases that match some pattern, each with its group."""
    group_of = {case: group for group, cases in groups.items() for case in cases.values()}
    names = [case.name for case in group_of]
    chosen = set()
    for pattern in patterns:
        if not (matches := fnmatch.filter(names, pattern)):
            raise ValueError(f"--cases {pattern!r} matches no case. Choose from {names}.")
        chosen.update(matches)
    return {case: group for case, group in group_of.items() if case.name in chosen}


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def run(group_of: dict[Case, str], contenders: list[Contender], path: Path) -> Record:
    """Measures, and writes the record after each result, so an interrupted run keeps them."""
    wanted = [c for c in contenders if any(c.takes(g, case) for case, g in group_of.items())]
    libraries = {c.package: c.library for c in wanted if c.package}
    peers = {package: version for package in libraries if (version := version_of(package))}
    missing = [
        f"{library} is left out, because {package} is not installed."
        for package, library in libraries.items()
        if package not in peers
    ]
    for line in missing:
        print(line, file=sys.stderr)
    available = [c for c in wanted if c.package in (None, *peers)]
    entries = {case: [c for c in available if c.takes(g, case)] for case, g in group_of.items()}
    if not any(entries.values()):
        sys.exit("None of these contenders can run these cases. Choose others.")

    record, results = {"peers": peers, "missing": missing, "results": {}}, {}
    workers, start = Workers(), time.perf_counter()
    for case, name, figures in workers.run(entries):
        if case not in results:
            sizes = {"bytes": case.bytes, "operations": case.operations}
            results[case] = {"case": case.name, **sizes, "contenders": {}}
            record["results"].setdefault(group_of[case], []).append(results[case])
        results[case]["contenders"][name] = figures
        record = workers.environment | record
        path.write_text(json.dumps(record, indent=1) + "\n")
        _show_progress(time.perf_counter() - start, case, name, figures)
    return record


def _show_progress(seconds: float, case: Case, name: str, figures: Figures) -> None:
    outcome = figures.get("failure", "")[:200] or f"{figures['microseconds']:.1f} us"
    print(f"{seconds:3.0f}s {case.name} {name}: {outcome}", file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", required=True, type=Path, help="folder for the JSON, tables and chart")
    add("--groups", nargs="+", choices=workloads.GROUPS, help=f"by default {' '.join(USUAL)}")
    add("--cases", nargs="+", help="names or patterns, such as 'decode-*x4k', from any group")
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), metavar="NAME",
        help=f"from {', '.join(CONTENDERS)}")  # fmt: skip
    add("--no-peers", dest="contenders", action="store_const", const=[OURS],
        help=f"the same as --contenders {OURS}")  # fmt: skip
    add("--small", action="store_true", help="a dry run for a CPU")
    add("--from-json", type=Path, help="only make the tables and chart, from an earlier run")
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "attention.json"
    if args.from_json:
        record = json.loads(args.from_json.read_text())
    else:
        names = args.groups or (workloads.GROUPS if args.cases else USUAL)
        groups = (
            {"small": workloads.SMALL} if args.small else {g: workloads.GROUPS[g] for g in names}
        )
        try:
            cases = choose_cases(groups, args.cases or ["*"])
        except ValueError as error:
            parser.error(str(error))
        record = run(cases, [c for c in CONTENDERS.values() if c.name in args.contenders], path)

    text = attention_report.text(record)
    path.with_suffix(".md").write_text(text)
    print(text)
    attention_report.chart(record, path.with_suffix(".png"))
    if failures := attention_report.failures(record):
        sys.exit(f"Failed measurements: {len(failures)}. The JSON has their tracebacks.")


if __name__ == "__main__":
    main()
