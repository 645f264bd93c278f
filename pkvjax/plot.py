"""A picture of a cache: which row lists which pages, and the state of the whole pool."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from pkvjax._checks import check_instance
from pkvjax.cache.device.table import PageTable
from pkvjax.cache.internals import num_evicted, usage
from pkvjax.cache.kv_cache import KVCache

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

    `labels[i]` names row `i`. A cached page is free, but holds a prefix until it is needed. Layers
    that free the pages behind a window have page ids of their own, and so a picture of their own.
    So have the states of recurrent layers.
    """
    check_instance("cache", cache, KVCache, "For an LLM, pass llm.cache.")
    rows = np.flatnonzero(np.asarray(cache.lengths))
    if labels is not None and len(labels) <= rows.max(initial=-1):
        raise ValueError(
            f"labels has {len(labels)} entries, but row {rows.max()} is in use. Name every row."
        )
    pools = [_grid(table.num_pages) for table in cache._tables]
    rows_height = [min(len(rows), _MAX_ROWS)] * bool(len(rows))
    # A row has one state, so the states need no picture of the rows.
    each = [
        [*([] if table.chunk else rows_height), min(len(pool), 10)]
        for table, pool in zip(cache._tables, pools, strict=True)
    ]
    heights = [height for own in each for height in own]
    size = (9, _CELL_INCHES * sum(heights) + 0.65 * len(heights) + 0.3 * bool(title) + 0.3)
    figure, axes = plt.subplots(
        len(heights), figsize=size, height_ratios=heights, squeeze=False, layout="constrained"
    )

    counts = np.zeros(len(_STATES), int)
    for index, panels in enumerate(np.split(axes[:, 0], np.cumsum(list(map(len, each)))[:-1])):
        pages, table = usage(cache, index), cache._tables[index]
        states = np.select([pages.shared, pages.used, pages.cached], [1, 0, 2], 3)
        counts += 0 if table.chunk else np.bincount(states, minlength=len(_STATES))
        if len(panels) > 1:
            _draw_rows(panels[0], table, rows, states, labels, np.asarray(num_evicted(cache)))
        _draw_cells(panels[-1], pools[index], states)
        panels[-1].set(xticks=[], yticks=[])
        heading = f"Pool of {table.num_pages} pages{_layers_of(table)}"
        if table.chunk:
            used = f"{pages.used.sum()} in rows, {pages.cached.sum()} cached"
            heading = f"Pool of {table.num_pages} states, in recurrent layers: {used}"
        panels[-1].set_title(heading, loc="left", fontsize=10)

    key = [
        Patch(color=colour, label=f"{name} ({count})")
        for (name, colour), count in zip(_STATES.items(), counts, strict=True)
    ]
    figure.legend(handles=key, loc="outside lower center", ncols=len(key), frameon=False)
    if title:
        figure.suptitle(title, parse_math=False)
    return figure


def _grid(num_pages: int) -> Int[np.ndarray, "lines columns"]:
    columns = max(min(num_pages, _MAX_COLUMNS), math.isqrt(4 * num_pages))
    ids = np.arange(num_pages + -num_pages % columns).reshape(-1, columns)
    return np.where(ids < num_pages, ids, _NOTHING)


def _layers_of(table: PageTable) -> str:
    return "" if table.window is None else f", in layers with a window of {table.window}"


def _draw_rows(
    ax: Axes,
    table: PageTable,
    rows: np.ndarray,
    states: np.ndarray,
    labels: Sequence[str] | None,
    evicted: np.ndarray,
) -> None:
    filled, evicted = np.asarray(table.lengths)[rows] / table.page_size, evicted[rows]
    ids = np.asarray(table.block_tables)[rows, : math.ceil(filled.max())]
    _draw_cells(ax, ids, states)
    ax.barh(range(len(rows)), np.ceil(filled) - filled, 1, filled - 0.5, color="white", alpha=0.6)
    shown = range(0, len(rows), -(-len(rows) // _MAX_ROWS))
    names = [f"row {rows[i]}" if labels is None else _shortened(labels[rows[i]]) for i in shown]
    notes = [f" ({evicted[i]} evicted)" if evicted[i] else "" for i in shown]
    names = [name + note for name, note in zip(names, notes, strict=True)]
    ax.set_yticks(shown, names, parse_math=False)
    width = max(ids.shape[1], 8)
    edges = np.array(MaxNLocator(integer=True, steps=[1, 2, 4, 5, 10]).tick_values(0, width), int)
    ax.set_xticks(edges - 0.5, edges * table.page_size)
    xlabel = "tokens kept" if evicted.any() else "position in tokens"
    ax.set(xlim=(-0.5, width - 0.5), ylim=(len(rows) - 0.5, -0.5), xlabel=xlabel)
    heading = f"Each row's pages of {table.page_size} tokens, pale where not yet filled"
    ax.set_title(heading + _layers_of(table), loc="left", fontsize=10)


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
        for line, column in np.argwhere(ids != _NOTHING).tolist():
            ax.text(column, line, str(ids[line, column]), ha="center", va="center", fontsize=7)


def _shortened(label: str) -> str:
    text = " ".join(str(label).split())
    return text if len(text) <= _MAX_LABEL else text[: _MAX_LABEL - 1] + "…"
