"""What the engine's programs ask of a drafter."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pkvjax.cache.spec import CacheSpec
from pkvjax.decoding.model import FlatModel, pack_active
from pkvjax.decoding.sampling import Logits
from pkvjax.engine.batched_sampling import NO_TOKEN, Drafts
from pkvjax.pages.batch import Batch

Notes = Any  # what a drafter keeps on the device
State = TypeVar("State")
_PerRow = Int[Array, " rows"]


class Rows(NamedTuple):
    """The rows of a step that has drafts."""

    ids: _PerRow  # in the cache; past its end for padding
    block_tables: Int[Array, "rows width"]  # of the layers that see furthest
    history: Int[Array, "max_seqs width"]  # the tokens of each row of the cache; see `Briefing`
    known: _PerRow  # also from `Briefing`
    lengths: _PerRow  # the position of the newest token, which the model has yet to be fed
    counts: _PerRow  # of the drafts that are wanted
    most: int
    # The token that the model would draw from these logits, after these drafts, or NO_TOKEN.
    choose: Callable[[Logits, Drafts], _PerRow]

    def tokens_at(self, rows: Array, positions: Array) -> Array:
        return self.history.at[self.ids[rows], positions].get(mode="clip")


@dataclasses.dataclass(frozen=True)
class Drafter:
    """A pytree of any weights. Its keys and values lie at the same page ids as the model's."""

    reads_hidden: ClassVar[bool] = False

    @property
    def spec(self) -> CacheSpec | None:
        """Of its own layers."""
        return None

    def new_notes(self, **pool: Any) -> Notes:
        """`pool` has the arguments of `KVCache.create`."""

    def catch_up(self, notes: Notes, rows: Rows) -> Notes:
        """Comes once before a run of steps with drafts."""
        return notes

    def propose(self, model: FlatModel, notes: Notes, rows: Rows) -> tuple[Drafts, Notes]:
        """Guesses the tokens after each row's newest. Any may be wrong, or no token at all."""
        raise NotImplementedError

    def observe(
        self, model: FlatModel, notes: Notes, ids: _PerRow, batch: Batch, fed: tuple[Array, Any]
    ) -> Notes:
        """Follows every step. `fed` has its tokens, and their outputs if it `reads_hidden`."""
        return notes


def in_turn(
    step: Callable[[State, Array, Batch], tuple[State, Logits]],
    state: State,
    rows: Rows,
    starts: _PerRow,
) -> tuple[Drafts, State]:
    """Feeds a network each row's tokens from `starts` on, and then its own drafts, one by one."""
    each, columns = (jnp.arange(n, dtype=jnp.int32) for n in (len(starts), rows.most))

    def is_active(positions: Array) -> Array:
        return (rows.counts > 0) & (positions < rows.lengths + rows.counts)

    def advance(carry: tuple[Array, Drafts, State]) -> tuple[Array, Drafts, State]:
        positions, drafts, state = carry
        active, ahead = is_active(positions), positions - rows.lengths
        drafted = drafts.at[each, ahead - 1].get(mode="clip")
        tokens = jnp.where(ahead > 0, drafted, rows.tokens_at(each, positions))
        q_lens, kv_lens = active.astype(jnp.int32), jnp.where(active, positions + 1, 0)
        batch = Batch(rows.block_tables, kv_lens, q_lens, len(each), 1)
        state, logits = step(state, pack_active(tokens, active), batch)
        is_new = active[:, None] & (columns[None] == ahead[:, None])
        drafts = jnp.where(is_new, rows.choose(logits, drafts)[:, None], drafts)
        return positions + q_lens, drafts, state

    start = starts, jnp.full((len(each), rows.most), NO_TOKEN, jnp.int32), state
    return jax.lax.while_loop(lambda carry: is_active(carry[0]).any(), advance, start)[1:]
