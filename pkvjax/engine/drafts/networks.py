"""The drafters that are networks. They sample with the model's own noise and options."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pkvjax._sharding import placed
from pkvjax.cache.internals import cache_of_batch
from pkvjax.cache.kv_cache import KVCache
from pkvjax.cache.pools import Layers
from pkvjax.cache.spec import CacheSpec
from pkvjax.decoding.model import FlatModel
from pkvjax.decoding.sampling import Logits
from pkvjax.engine.batched_sampling import Drafts
from pkvjax.engine.drafts.drafter import Drafter, Rows, in_turn
from pkvjax.layers.context import Hidden
from pkvjax.models.backbone import run_layers
from pkvjax.models.causal_lm import last_tokens
from pkvjax.ops.matmul import Operands, matmul
from pkvjax.ops.matrix import Matrix
from pkvjax.pages.batch import Batch, locate_tokens
from pkvjax.pages.pool import Pool

_STATIC = {"static": True}
_SHORT_LAG = 4  # in tokens; it is fed as the drafts are


class _Followed(NamedTuple):
    cache: KVCache  # whose tables are unused
    lengths: Int[Array, " max_seqs"]  # of each row's tokens that it has been fed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SmallerModel(Drafter):
    """It runs only in steps with drafts, and first feeds itself whatever it has missed."""

    weights: FlatModel
    vocab_size: int = dataclasses.field(metadata=_STATIC)  # the model's, which may be padded
    at_once: int = dataclasses.field(metadata=_STATIC)  # tokens, in catching up

    @property
    def spec(self) -> CacheSpec:
        return self.weights.whole().spec

    def new_notes(self, **pool: Any) -> _Followed:
        states = pool["max_seqs"] if self.spec.recurrent_layers else None
        cache = KVCache.create(self.spec, **pool, num_states=states)
        return _Followed(cache, jnp.copy(cache.lengths))

    def catch_up(self, notes: _Followed, rows: Rows) -> _Followed:
        def lags(lengths: Array) -> Array:
            return jnp.where(rows.counts > 0, jnp.maximum(rows.lengths - lengths, 0), 0)

        def feed(carry: tuple[Layers, Array]) -> tuple[Layers, Array]:
            (layers, lengths), lag = carry, lags(carry[1])
            q_lens = jnp.clip(self.at_once - jnp.cumsum(lag, dtype=jnp.int32) + lag, 0, lag)
            batch = Batch(rows.block_tables, lengths + q_lens, q_lens, self.at_once, self.at_once)
            tokens = rows.tokens_at(*locate_tokens(batch))
            return self._run(notes.cache, rows, layers, tokens, batch)[0], batch.kv_lens

        lengths = jnp.take(notes.lengths, rows.ids, mode="clip")
        start = notes.cache.layers, jnp.where(rows.known < 0, lengths, rows.known)
        end = jax.lax.while_loop(lambda x: (lags(x[1]) > _SHORT_LAG).any(), feed, start)
        return _updated(notes, rows, *end)

    def propose(self, model: FlatModel, notes: _Followed, rows: Rows) -> tuple[Drafts, _Followed]:
        def step(layers: Layers, tokens: Array, batch: Batch) -> tuple[Layers, Logits]:
            layers, logits = self._run(notes.cache, rows, layers, tokens, batch)
            edges = (0, 0, 0), (0, self.vocab_size - logits.shape[1], 0)
            return layers, jax.lax.pad(logits, jnp.float32(-jnp.inf), edges)

        starts = jnp.minimum(jnp.take(notes.lengths, rows.ids, mode="clip"), rows.lengths)
        drafts, layers = in_turn(step, notes.cache.layers, rows, starts)
        lengths = jnp.where(rows.counts > 0, rows.lengths + rows.counts, starts)
        return drafts, _updated(notes, rows, layers, lengths)

    def observe(
        self, model: FlatModel, notes: _Followed, ids: Array, batch: Batch, fed: Any
    ) -> _Followed:
        """Forgets the drafts that the model has not taken."""
        ids = jnp.where(batch.q_lens > 0, ids, len(notes.lengths))
        return notes._replace(lengths=notes.lengths.at[ids].min(batch.kv_lens - 1, mode="drop"))

    def _run(
        self, like: KVCache, rows: Rows, layers: Layers, tokens: Array, batch: Batch
    ) -> tuple[Layers, Logits]:
        """A row's recurrent state is in the slot of its id."""
        model, sizes = self.weights.whole(), [table.sizes for table in like._tables]
        tables = [rows.block_tables, rows.ids[:, None]][: len(sizes)]
        step = cache_of_batch(layers, like._layout, sizes, tables, batch)
        x, cache = run_layers(model, tokens, model.vocabulary.embed(tokens), *step, may_chain=True)
        return cache.layers, model.vocabulary.logits_at(x, last_tokens(batch))


def _updated(notes: _Followed, rows: Rows, layers: Layers, lengths: Array) -> _Followed:
    cache = dataclasses.replace(notes.cache, layers=layers)
    return _Followed(cache, notes.lengths.at[rows.ids].set(lengths, mode="drop"))


class _Outputs(NamedTuple):
    pages: Pool
    # The model's normed outputs at each row's latest positions, as a ring, and those positions.
    hidden: Float[Array, "max_seqs ring hidden"]
    positions: Int[Array, "max_seqs ring"]

    def at(self, ids: Array, positions: Array) -> Hidden:
        """Zeros for the last token of a prefix that another row computed."""
        place = ids, positions % self.positions.shape[1]
        is_held = self.positions.at[place].get(mode="clip") == positions
        return jnp.where(is_held[:, None], self.hidden.at[place].get(mode="clip"), 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MTP(Drafter):
    """The checkpoint's own head. Its keys need the model's outputs, so every step writes them."""

    weights: FlatModel
    narrow_head: Matrix | None  # stands in for the model's output matrix
    most: int = dataclasses.field(metadata=_STATIC)
    reads_hidden: ClassVar[bool] = True

    @property
    def spec(self) -> CacheSpec:
        settings = self.weights.whole().layer.attention.settings
        return CacheSpec(1, settings.num_q_heads, settings.num_kv_heads, settings.head_dim)

    def new_notes(self, **pool: Any) -> _Outputs:
        (pages,), ring = KVCache.create(self.spec, **pool).layers, (pool["max_seqs"], self.most + 1)
        gain = self.weights.whole().norm.weight
        arrays = jnp.zeros((*ring, *gain.shape), gain.dtype), jnp.zeros(ring, jnp.int32)
        return _Outputs(pages, *(placed(array, pool["mesh"]) for array in arrays))

    def propose(self, model: FlatModel, notes: _Outputs, rows: Rows) -> tuple[Drafts, _Outputs]:
        head, vocabulary = self.weights.whole(), model.whole().vocabulary

        def step(state: tuple[Pool, Hidden], tokens: Array, batch: Batch) -> tuple[Any, Logits]:
            previous = jnp.take(state[1], locate_tokens(batch)[0], axis=0, mode="clip")
            x, pages = head(vocabulary.embed(tokens), previous, state[0], batch)
            x = jnp.take(x, last_tokens(batch), axis=0, mode="clip")
            if self.narrow_head is None:
                return (pages, x), vocabulary.logits_of_normed(x)
            return (pages, x), matmul(Operands(x, self.narrow_head), head.backend).astype("f")

        start = notes.pages, notes.at(rows.ids, rows.lengths - 1)
        drafts, (pages, _) = in_turn(step, start, rows, rows.lengths)
        return drafts, notes._replace(pages=pages)

    def observe(
        self, model: FlatModel, notes: _Outputs, ids: Array, batch: Batch, fed: tuple[Array, Hidden]
    ) -> _Outputs:
        """Only the keys and values are kept, so XLA leaves out the rest of the head."""
        vocabulary, (row, positions) = model.whole().vocabulary, locate_tokens(batch)
        x, starts = vocabulary.norm(fed[1]), batch.kv_lens - batch.q_lens
        is_first = (positions == starts[row])[:, None]
        previous = jnp.where(is_first, notes.at(ids, starts - 1)[row], jnp.roll(x, 1, axis=0))
        _, pages = self.weights.whole()(vocabulary.embed(fed[0]), previous, notes.pages, batch)
        max_seqs, ring = notes.positions.shape
        is_kept = positions >= jnp.maximum(batch.kv_lens[row] - ring, 0)
        place = jnp.where(is_kept, ids[row], max_seqs), positions % ring
        hidden = notes.hidden.at[place].set(x, mode="drop")
        return _Outputs(pages, hidden, notes.positions.at[place].set(positions, mode="drop"))
