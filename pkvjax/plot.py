"""A picture of a cache: which row lists which pages, and the state of the whole pool."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from pkvjax._checks import check_instance
from pkvjax.cache.kv_cache import KVCache, usage

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "pkvjax.plot needs matplotlib. Install it with: pip install 'pkvjax[plot]'"
    ) from error

__all__ = ["page_map"]

# In the order of their codes. The colours can be told apart with any colour vision.
_STATES = {"in one row": "#56B4E9", "shared": "#E69F00", "cached": "#5FD0AE", "empty": "#E8E8E8"}
_NOTHING = -1

# Up to these sizes there is room to write ids in cells, and names beside rows.
_MAX_COLUMNS, _MAX_ROWS = 32, 16
_CELL_INCHES = 0.26
_MAX_LABEL = 28


def page_map(
    cache: KVCache, *, labels: Sequence[str] | None = None, title: str | None = None
) -> Figure:
    """Draws the pages of each row in use, and below them the pool in the order of page ids.

    `labels[i]` names row `i`. A cached page is free, but holds a prefix until it is needed.
    """
    check_instance("cache", cache, KVCache, "For an LLM, pass llm.cache.")
    pages = usage(cache)
    states = np.select([pages.shared, pages.used, pages.cached], [1, 0, 2], 3)
    lengths = np.asarray(cache.lengths)
    rows = np.flatnonzero(lengths)
    if labels is not None and len(labels) <= rows.max(initial=-1):
        raise ValueError(
            f"labels has {len(labels)} entries, but row {rows.max()} is in use. Name every row."
        )

    columns = max(min(cache.num_pages, _MAX_COLUMNS), math.isqrt(4 * cache.num_pages))
    ids = np.arange(cache.num_pages + -cache.num_pages % columns).reshape(-1, columns)
    pool = np.where(ids < cache.num_pages, ids, _NOTHING)
    heights = [min(len(rows), _MAX_ROWS)] * bool(len(rows)) + [min(len(pool), 10)]
    size = (9, _CELL_INCHES * sum(heights) + 0.65 * len(heights) + 0.3 * bool(title) + 0.3)
    figure, axes = plt.subplots(
        len(heights), figsize=size, height_ratios=heights, squeeze=False, layout="constrained"
    )
    if len(rows):
        _draw_rows(axes[0, 0], cache, rows, states, labels)
    _draw_cells(axes[-1, 0], pool, states)
    axes[-1, 0].set(xticks=[], yticks=[])
    axes[-1, 0].set_title(f"Pool of {cache.num_pages} pages", loc="left", fontsize=10)

    counts = np.bincount(states, minlength=len(_STATES))
    key = [
        Patch(color=colour, label=f"{name} ({count})")
        for (name, colour), count in zip(_STATES.items(), counts, strict=True)
    ]
    figure.legend(handles=key, loc="outside lower center", ncols=len(key), frameon=False)
    if title:
        figure.suptitle(title, parse_math=False)
    return figure


def _draw_rows(
    ax: Axes, cache: KVCache, rows: np.ndarray, states: np.ndarray, labels: Sequence[str] | None
) -> None:
    lengths = np.asarray(cache.lengths)[rows]
    tables = np.asarray(cache.block_tables)[rows]
    tables = tables[:, : (tables >= 0).sum(axis=1).max()]
    _draw_cells(ax, tables, states)
    filled = lengths / cache.page_size
    ax.barh(range(len(rows)), np.ceil(filled) - filled, 1, filled - 0.5, color="white", alpha=0.6)
    shown = range(0, len(rows), -(-len(rows) // _MAX_ROWS))
    names = [f"row {rows[i]}" if labels is None else _shortened(labels[rows[i]]) for i in shown]
    ax.set_yticks(shown, names, parse_math=False)
    width = max(tables.shape[1], 8)
    edges = np.array(MaxNLocator(integer=True, steps=[1, 2, 4, 5, 10]).tick_values(0, width), int)
    ax.set_xticks(edges - 0.5, edges * cache.page_size)
    ax.set(xlim=(-0.5, width - 0.5), ylim=(len(rows) - 0.5, -0.5), xlabel="position in tokens")
    heading = f"Each row's pages of {cache.page_size} tokens, pale where not yet filled"
    ax.set_title(heading, loc="left", fontsize=10)


def _draw_cells(ax: Axes, ids: Int[np.ndarray, "lines columns"], states: np.ndarray) -> None:
    """Colours a grid of page ids by their states. An id of -1 stays blank."""
    colours = ListedColormap(list(_STATES.values()))
    cells = np.ma.masked_where(ids == _NOTHING, states[ids])
    ax.imshow(cells, colours, vmin=0, vmax=len(_STATES) - 1, aspect="auto", interpolation="nearest")
    ax.spines[:].set_visible(False)
    ax.tick_params(axis="y", length=0)
    lines, columns = ids.shape
    if columns <= _MAX_COLUMNS and lines <= _MAX_ROWS:
        ax.hlines(np.arange(lines + 1) - 0.5, -0.5, columns - 0.5, "white", linewidth=1.5)
        ax.vlines(np.arange(columns + 1) - 0.5, -0.5, lines - 0.5, "white", linewidth=1.5)
        for line, column in np.argwhere(ids != _NOTHING):
            ax.text(column, line, str(ids[line, column]), ha="center", va="center", fontsize=7)


def _shortened(label: str) -> str:
    text = " ".join(str(label).split())
    return text if len(text) <= _MAX_LABEL else text[: _MAX_LABEL - 1] + "…"
