"""The attention benchmark's tables and chart, made from its JSON record alone."""

import statistics
from pathlib import Path
from typing import Any

from benchmarks.contenders import CONTENDERS, OURS

Record = dict[str, Any]
Result = dict[str, Any]  # of one case

_PEERS = list(dict.fromkeys(c.library for c in CONTENDERS.values() if c.is_peer))
_CHARTED = {
    "main": ("Plain batches", "#2a6fb0"),
    "shared": ("Shared prefixes", "#3d9a6a"),
    "training": ("Forward and backward", "#c9803a"),
    "latent": ("Latent attention", "#8a5fb0"),
}
_NOTE = """Microseconds a call. The ratio is the best peer's time over pkvjax's. Scheduling is what
a call costs more when it builds a schedule of its own. The names in brackets are FlashInfer's back
ends, none of which is FlashAttention-3."""


def fastest(result: Result, libraries: list[str]) -> str | None:
    """The name of the fastest of these libraries' contenders, if any has a time."""
    times = _times(result)
    names = [name for name in times if CONTENDERS[name].library in libraries]
    return min(names, key=times.get, default=None)


def ratio(result: Result) -> float | None:
    """The time of the best of all peers over ours."""
    times, peer = _times(result), fastest(result, _PEERS)
    return times[peer] / times[OURS] if peer and OURS in times else None


def failures(record: Record) -> list[str]:
    return [
        f"{name} failed on {result['case']}: {figures['failure']}"
        for results in record["results"].values()
        for result in results
        for name, figures in result["contenders"].items()
        if "failure" in figures
    ]


def text(record: Record) -> str:
    rates = record["limits"]
    versions = "".join(f", {name} {version}" for name, version in record["peers"].items())
    paragraphs = [
        f"{record['device']}, JAX {record['jax']}{versions}. Limits: {rates['bytes'] / 1e12:.2f} "
        f"TB/s, {rates['operations'] / 1e12:.0f} TFLOP/s.",
        _NOTE,
        *record["missing"],
        *failures(record),
    ]
    for group, results in record["results"].items():
        paragraphs += [f"## {group}", _table([_cells(result, rates) for result in results])]
        if ratios := [x for x in map(ratio, results) if x]:
            paragraphs.append(
                f"Ratio: geometric mean {statistics.geometric_mean(ratios):.2f}, "
                f"lowest {min(ratios):.2f}, over {len(ratios)} of {len(results)} cases."
            )
    return "\n\n".join(paragraphs) + "\n"


def chart(record: Record, path: Path) -> None:
    """Draws the ratios of the charted groups' cases, if there are any."""
    groups = {g: [r for r in record["results"].get(g, []) if ratio(r)] for g in _CHARTED}
    ratios = [ratio(result) for results in groups.values() for result in results]
    if not ratios:
        return

    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1.1 + 0.28 * len(ratios)), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=1)
    for group, results in groups.items():
        if results:
            label, color = _CHARTED[group]
            cases, widths = [r["case"] for r in results], [ratio(r) for r in results]
            peers = [CONTENDERS[fastest(r, _PEERS)].library for r in results]
            axes.barh(cases, widths, color=color, label=label, zorder=0)
            for case, width, peer in zip(cases, widths, peers, strict=True):
                axes.annotate(
                    f"{width:.2f} ({peer})", (max(width, 1), case), (4, 0),
                    textcoords="offset points", va="center", fontsize=9,
                )  # fmt: skip
    axes.set(xlim=(0, max(1, *ratios) * 1.4), xlabel="Speed relative to the best peer in each case")
    axes.margins(y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(groups), frameon=False, fontsize=9)
    figure.savefig(path)


def _times(result: Result) -> dict[str, float]:
    return {
        name: x["microseconds"] for name, x in result["contenders"].items() if "failure" not in x
    }


def _cells(result: Result, rates: dict[str, float]) -> dict[str, str | None]:
    """A row of a table, by its headings."""
    times = _times(result)

    def time_of(name: str | None) -> str | None:
        if name in times:
            return f"{times[name]:,.1f}"
        return "failed" if name in result["contenders"] else None

    cells = {
        "Case": result["case"],
        "Limit": f"{max(result[kind] / rate for kind, rate in rates.items()) * 1e6:,.1f}",
        OURS: time_of(OURS),
    }
    for library in _PEERS:
        tried = [name for name in result["contenders"] if CONTENDERS[name].library == library]
        best = fastest(result, [library]) or next(iter(tried), None)
        cells[library] = time_of(best)
        if best in times and library == "FlashInfer":
            cells[library] += f" ({best.removeprefix('flashinfer-')})"
    cells["Ratio"] = f"{x:.2f}" if (x := ratio(result)) else None
    has_both = {OURS, "pkvjax-rescheduled"} <= times.keys()
    cells["Scheduling"] = f"{times['pkvjax-rescheduled'] - times[OURS]:.0f}" if has_both else None
    cells["XLA"] = time_of("pkvjax-xla")
    return cells


def _table(rows: list[dict[str, str | None]]) -> str:
    """Markdown, without the columns that are empty."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    lines = [headings, ["---", *["--:"] * (len(headings) - 1)]]
    lines += [[row[heading] or "" for heading in headings] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
