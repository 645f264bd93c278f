"""The small programs that bring the device up to date between steps."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from pkvjax.cache.device.table import Copies
from pkvjax.cache.layout import Layout
from pkvjax.cache.pools import Layers, copy_states
from pkvjax.decoding.sampler import Tally

Table = Int[Array, "max_seqs width"]

_ENTRIES_AT_ONCE = 4096
_COPIES_AT_ONCE = 8


def in_pieces(entries: Int[np.ndarray, "fields n"], padding: int) -> Iterator[np.ndarray]:
    """All of one size."""
    for start in range(0, entries.shape[1], _ENTRIES_AT_ONCE):
        some = entries[:, start : start + _ENTRIES_AT_ONCE]
        piece = np.full((len(entries), _ENTRIES_AT_ONCE), padding, np.int32)
        piece[:, : some.shape[1]] = some
        yield piece


@functools.partial(jax.jit, donate_argnums=0)
def set_history(history: Table, entries: Int[Array, "3 entries"]) -> Table:
    """Applies `Briefing.take_entries`. Padding has a row past the end."""
    rows, columns, tokens = entries
    return history.at[rows, columns].set(tokens, mode="drop")


@functools.partial(jax.jit, donate_argnums=0)
def set_entries(block_tables: Table, changes: Int[Array, "2 changes"]) -> Table:
    """Applies `HostTable.take_changes`. Padding has an entry past the table."""
    entries, pages = changes
    return block_tables.ravel().at[entries].set(pages, mode="drop").reshape(block_tables.shape)


@functools.partial(jax.jit, donate_argnums=0)
def add_to_tally(
    tally: Tally, is_cleared: Bool[Array, " max_seqs"], entries: Int[Array, "3 entries"]
) -> Tally:
    """Applies `tally_entries`. Padding has a row past the end."""
    rows, tokens, amounts = entries
    return jnp.where(is_cleared[:, None], 0, tally).at[rows, tokens].add(amounts, mode="drop")


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy_state(layout: Layout, layers: Layers, pairs: Int[Array, "2 copies"]) -> Layers:
    """Copies slots of every recurrent layer onto others."""
    return copy_states(layers, layout, Copies(*pairs))


def in_batches(copies: list[tuple[int, int]]) -> Iterator[Int[np.ndarray, "2 copies"]]:
    """Copies that must be made in order, as arguments of `copy_state` in two sizes.

    A dispatch has a kernel for each of a state's many arrays, which takes longer than the copying.
    """
    runs: list[dict[int, int]] = []  # of the source for each target
    for source, target in copies:
        if not runs or len(runs[-1]) == _COPIES_AT_ONCE or runs[-1].keys() & {source, target}:
            runs.append({})
        runs[-1][target] = source
    for run in runs:
        pairs = np.array([[*run.values()], [*run]], np.int32)
        if 2 * len(run) <= _COPIES_AT_ONCE:
            yield from np.split(pairs, len(run), axis=1)
        else:
            yield np.pad(pairs, ((0, 0), (0, _COPIES_AT_ONCE - len(run))), constant_values=-1)
