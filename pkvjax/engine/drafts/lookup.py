"""Drafts by lookup: what followed where a row's last tokens were seen before."""

import dataclasses

import jax
import jax.numpy as jnp

from pkvjax.decoding.model import FlatModel
from pkvjax.engine.batched_sampling import NO_TOKEN, Drafts
from pkvjax.engine.drafts.drafter import Drafter, Notes, Rows

LONGEST_MATCH = 7  # with a place in the history, its length fits 31 bits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lookup(Drafter):
    """It searches the prompt, the sample so far, and earlier samples of the prompt."""

    def propose(self, model: FlatModel, notes: Notes, rows: Rows) -> tuple[Drafts, Notes]:
        """The longest match wins, and then the last."""
        tokens = jnp.take(rows.history, rows.ids, axis=0, mode="clip")
        width, newest = tokens.shape[1], rows.lengths[:, None]
        each, places = (jnp.arange(n, dtype=jnp.int32) for n in (len(tokens), width))
        each, places = each[:, None], places[None]
        padded = jnp.pad(tokens, ((0, 0), (LONGEST_MATCH, 0)), constant_values=NO_TOKEN)
        is_earlier = (places >= width - rows.known[:, None]) & (places < width - 1)
        matches, scores = (places < newest) | is_earlier, places
        for back in range(LONGEST_MATCH):
            own = rows.tokens_at(each, jnp.maximum(newest - back, 0))
            matches &= padded[:, LONGEST_MATCH - back :][:, :width] == own
            scores += width * matches.astype(jnp.int32)
        best = scores.max(axis=1, keepdims=True)
        found, offsets = best % width, jnp.arange(rows.most, dtype=jnp.int32)[None]
        # A match that runs into the newest token is of a text that repeats.
        sources = found + 1 + jnp.where(found < newest, offsets % (newest - found), offsets)
        is_found = (best >= width) & (sources < width)
        return jnp.where(is_found, rows.tokens_at(each, sources), NO_TOKEN), notes
