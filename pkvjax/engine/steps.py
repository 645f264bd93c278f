"""The programs of the engine.

`forward` runs the model on a step with prompt tokens, and `draw` samples from its logits.
`decode_loop` does both for several decode steps, with or without drafts. It returns the last logits
too, so that a sampler with a user's code needs no model of its own. The tokens drawn and the rows'
lengths stay on the device, so a step can be dispatched before the host has seen the one before.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pallas_kernels import CHUNK, ragged_indices
from pkvjax.cache.failure import Failure, first_failure
from pkvjax.cache.internals import cache_of_batch, planning
from pkvjax.cache.layout import Layout
from pkvjax.cache.pools import Layers
from pkvjax.cache.sizes import TableSizes
from pkvjax.decoding.model import FlatModel
from pkvjax.decoding.sampler import Tally
from pkvjax.decoding.sampling import Logits
from pkvjax.decoding.tracing import MAX_PROGRAMS
from pkvjax.engine import batched_sampling, scoring
from pkvjax.engine.adapters import with_choices
from pkvjax.engine.batched_sampling import NO_TOKEN, Drafts, Drawing, FromHost, Kind
from pkvjax.engine.buckets import Shape
from pkvjax.engine.changes import Table
from pkvjax.engine.cost import MAX_LOOP_STEPS
from pkvjax.engine.drafts.drafter import Drafter, Notes, Rows
from pkvjax.engine.feeds import Feeds, Packed, Result
from pkvjax.engine.programs import Program, compiler_options, is_users_code
from pkvjax.layers.lora import Slots
from pkvjax.models.backbone import run_layers
from pkvjax.models.causal_lm import CausalLM, last_tokens
from pkvjax.pages.batch import Batch, locate_tokens


class CacheShape(NamedTuple):
    """What is static about the engine's cache."""

    layout: Layout
    sizes: tuple[TableSizes, ...]  # of each page table
    vocab_size: int


class Drawings(NamedTuple):
    """What the device remembers of the tokens that each row of the cache has drawn."""

    last: Int[Array, " max_seqs"]  # or NO_TOKEN if that ended the row
    lengths: Int[Array, " max_seqs"]  # the position of that token
    tally: Tally  # right only for the rows that have a penalty
    # Only with a drafter: all their tokens, and the drafts that `propose` left.
    history: Table | None = None
    drafts: Int[Array, "max_seqs most"] | None = None


class Pools(NamedTuple):
    """What a step of the model changes."""

    layers: Layers
    notes: Notes  # the drafter's


class _Ran(NamedTuple):
    pools: Pools
    failure: Failure | None
    logits: Logits  # after each row's last token, or in a step with drafts, after each of them
    # The logits after some of the tokens: any if it scores, and otherwise the rows' last.
    head: Callable[[Array], Logits]


class _Step(NamedTuple):
    """The arguments of a program that it does not change."""

    cache_shape: CacheShape
    shape: Shape
    model: FlatModel
    bank: dict[str, Slots] | None  # None where no row may choose an adapter
    drafter: Drafter | None
    feeds: Feeds
    tables: list[Int[Array, "rows width"]]
    starts: Int[Array, " rows"]

    @classmethod
    def of(cls, *fields: Any, tables: list[Table], drawings: Drawings, packed: Packed) -> Any:
        """Also returns the tokens that follow the feeds."""
        feeds, tokens = Feeds.unpack(packed, fields[1].rows)
        starts = jnp.where(feeds.starts < 0, feeds.of_rows(drawings.lengths), feeds.starts)
        return cls(*fields, feeds, list(map(feeds.of_rows, tables)), starts), tokens  # type: ignore[call-arg]

    def run(self, pools: Pools, tokens: Array, kv_lens: Array, q_lens: Array) -> _Ran:
        (layout, sizes, vocab_size), shape, model, bank, drafter, feeds, tables, _ = self
        plain = Batch(tables[0], kv_lens, q_lens, shape.tokens, shape.max_q_len)
        cache, batch = cache_of_batch(pools.layers, layout, sizes, tables, plain)
        cache, rows, hidden = planning(cache, feeds.planned), locate_tokens(batch)[0], None
        keeps_all = shape.is_decode or shape.scores is not None
        keeps_all |= bank is not None or (drafter is not None and drafter.reads_hidden)
        if model.kind is CausalLM and keeps_all:
            whole = model.whole()
            if bank is not None:
                with_choices(whole, bank, jnp.take(feeds.slots, rows, mode="clip"))
            x, may_chain = whole.embed(tokens), bank is None and shape.is_decode
            hidden, cache = run_layers(whole, tokens, x, cache, batch, may_chain=may_chain)
            head = functools.partial(whole.vocabulary.logits_at, hidden)
            logits = head(_all_tokens(batch) if shape.drafts else last_tokens(batch))
        else:
            logits, cache = model(tokens, cache, batch)
            head = functools.partial(_of_rows, logits, rows)
        if logits.shape[1] != vocab_size:
            raise ValueError(
                f"The model returns {logits.shape[1]} logits for a row, but its vocab_size is "
                f"{vocab_size}. Return one for each token."
            )
        notes = drafter and drafter.observe(model, pools.notes, feeds.ids, plain, (tokens, hidden))
        # What our own model would flag in its cache, `LLM` has refused already.
        failure = cache._table.failure if is_users_code(model) else None
        return _Ran(Pools(cache.layers, notes), failure, logits, head)

    def for_drafter(self, kind: Kind, drawings: Drawings, lengths: Array, counts: Array) -> Rows:
        feeds = self.feeds

        def choose(logits: Logits, drafts: Drafts) -> Array:
            rows = feeds.settings, feeds.ids, lengths + 1, drawings.tally
            token, *_, fault = batched_sampling.sample_after(kind, logits, *rows, drafts)
            return jnp.where(fault == 0, token, NO_TOKEN)

        assert drawings.history is not None
        tokens = drawings.history, feeds.known, lengths
        return Rows(feeds.ids, self.tables[0], *tokens, counts, self.shape.drafts, choose)

    def usable(self, rows: Rows) -> Int[Array, " rows"]:
        """How many of the drafts that are wanted each row has room for."""
        settings, spec = self.feeds.settings, self.drafter and self.drafter.spec
        room = settings.prompt_lens + settings.max_new_tokens - rows.lengths - 2
        if self.cache_shape.layout.recurrent or (spec and spec.recurrent_layers):
            # A state cannot be cut back past its checkpoint, which moves at the end of a chunk.
            room = jnp.minimum(room, CHUNK - 2 - rows.lengths % CHUNK)
        return jnp.maximum(jnp.minimum(rows.counts, room), 0)

    def propose(self, rows: Rows, notes: Notes) -> tuple[Drafts, Notes]:
        """The drafter's guesses, up to the first that is no token of the vocabulary."""
        assert self.drafter is not None
        counts = self.usable(rows)
        drafts, notes = self.drafter.propose(self.model, notes, rows._replace(counts=counts))
        is_token = (drafts >= 0) & (drafts < self.cache_shape.vocab_size)
        counts = jnp.minimum(counts, batched_sampling.leading(is_token))
        return jnp.where(_columns(drafts) < counts[:, None], drafts, NO_TOKEN), notes


def _columns(array: Array) -> Int[Array, "1 columns"]:
    return jnp.arange(array.shape[1], dtype=jnp.int32)[None]


def _all_tokens(batch: Batch) -> Int[Array, " places"]:
    """`max_q_len` indices for each row: those of its tokens, and then one past the end."""
    offsets, q_lens = jnp.arange(batch.max_q_len, dtype=jnp.int32)[None], batch.q_lens[:, None]
    places = last_tokens(batch)[:, None] + 1 - q_lens + offsets
    return jnp.where(offsets < q_lens, places, batch.num_tokens).ravel()


def _of_rows(logits: Logits, rows: Int[Array, " tokens"], some: Int[Array, " some"]) -> Logits:
    return jnp.take(logits, jnp.take(rows, some, mode="clip"), axis=0, mode="clip")


def _forward(
    cache_shape: CacheShape,
    shape: Shape,
    model: FlatModel,
    bank: Any,
    drafter: Any,
    pools: Pools,
    tables: list[Table],
    drawings: Drawings,
    packed: Packed,
) -> tuple[Pools, Drawings, Failure | None, Logits, scoring.Scores | None]:
    """Runs the model on just the rows that are fed, so that the others have no logits."""
    given = cache_shape, shape, model, bank, drafter
    step, rest = _Step.of(*given, tables=tables, drawings=drawings, packed=packed)
    tokens, to_score = rest[: shape.tokens], rest[shape.tokens :].reshape(-1, shape.tokens)
    feeds, last = step.feeds, step.feeds.of_rows(drawings.last)
    kv_lens = step.starts + feeds.counts
    drawings = drawings._replace(lengths=drawings.lengths.at[feeds.ids].set(kv_lens, mode="drop"))
    if cache_shape.layout.recurrent or drafter is not None:
        # A row that has ended is left without keys. Its state then stays fit to publish, and drafts
        # may have taken it to the end of its pages.
        kv_lens = jnp.where((feeds.starts < 0) & (last == NO_TOKEN), 0, kv_lens)
    own_last = jnp.take(last, ragged_indices(feeds.counts, shape.tokens)[0], mode="clip")
    tokens = jnp.where(tokens == NO_TOKEN, jnp.maximum(own_last, 0), tokens)
    pools, failure, logits, head = step.run(pools, tokens, kv_lens, feeds.counts)
    if shape.scores is None:
        return pools, drawings, failure, logits, None
    most = min(shape.scores, cache_shape.vocab_size)
    scores = scoring.score(head, to_score, feeds.settings, shape.rows, most, model.batch_invariant)
    return pools, drawings, failure, logits, scores


def _propose(
    cache_shape: CacheShape,
    shape: Shape,
    kind: Kind,
    model: FlatModel,
    drafter: Drafter,
    notes: Notes,
    tables: list[Table],
    drawings: Drawings,
    packed: Packed,
) -> tuple[Notes, Drawings, Drafts]:
    """Drafts ahead of a step whose sampler needs the host, which must know them too."""
    given = cache_shape, shape, model, None, drafter
    step, _ = _Step.of(*given, tables=tables, drawings=drawings, packed=packed)
    rows = step.for_drafter(kind, drawings, step.starts, step.feeds.drafts)
    drafts, notes = step.propose(rows, drafter.catch_up(notes, rows))
    assert drawings.drafts is not None
    kept = drawings.drafts.at[step.feeds.ids, : shape.drafts].set(drafts, mode="drop")
    return notes, drawings._replace(drafts=kept), drafts


def _left_by_propose(drawings: Drawings, feeds: Feeds, count: int) -> Drafts:
    if drawings.drafts is None:
        return jnp.zeros((len(feeds.ids), 0), jnp.int32)
    return feeds.of_rows(drawings.drafts)[:, :count]


def _with_tokens(drawings: Drawings, ids: Array, kv_lens: Array, drawing: Drawing) -> Drawings:
    """With the tokens that those rows drew in their tallies and their histories."""
    tokens, history = drawing.result[:, :, 0], drawings.history
    ids = jnp.where(tokens >= 0, ids[:, None], len(drawings.last))
    if history is not None:
        history = history.at[ids, kv_lens[:, None] + _columns(tokens)].set(tokens, mode="drop")
    tally = drawings.tally.at[ids, tokens].add(2, mode="drop")
    return drawings._replace(tally=tally, history=history)


def _with_ends(drawings: Drawings, ids: Array, tokens: Array, lengths: Array) -> Drawings:
    last = drawings.last.at[ids].set(tokens, mode="drop")
    return drawings._replace(last=last, lengths=drawings.lengths.at[ids].set(lengths, mode="drop"))


def _counts(drafts: Drafts, drawing: Drawing) -> Int[Array, "3 rows"] | None:
    if not drafts.shape[1]:
        return None
    drafted, accepted = (drafts >= 0).sum(axis=1, dtype=jnp.int32), drawing.accepted
    return jnp.stack([drafted, accepted, (accepted < drafted).astype(jnp.int32)])


def _draw(
    kind: Kind, logits: Logits, drawings: Drawings, packed: Packed, *own: FromHost
) -> tuple[Drawings, Result]:
    feeds, _ = Feeds.unpack(packed, len(logits) // (kind.drafts + 1))
    kv_lens, drafts = (
        feeds.of_rows(drawings.lengths),
        _left_by_propose(drawings, feeds, kind.drafts),
    )
    rows = feeds.settings, feeds.drawing, kv_lens, drawings.tally
    drawing = batched_sampling.draw(kind, logits, *rows, drafts, *own)
    drawings = _with_tokens(drawings, feeds.drawing, kv_lens, drawing)
    drawings = _with_ends(drawings, feeds.ids, drawing.tokens, kv_lens + drawing.accepted)
    by_token = (each.swapaxes(0, 1) for each in (drawing.result, drawing.top))
    return drawings, Result(next(by_token), next(by_token), _counts(drafts, drawing))


@functools.lru_cache(MAX_PROGRAMS)
def own_draw(layout: Hashable) -> Any:
    """One for each layout of `Processors`, so that what was compiled for an old one is freed."""
    options = compiler_options(has_loops_in_graph=layout is None)
    own = functools.partial(_draw)
    return jax.jit(own, static_argnums=0, donate_argnums=2, compiler_options=options)


class _Loop(NamedTuple):
    step: Int[Array, ""]
    tokens: Int[Array, " rows"]
    lengths: Int[Array, " rows"]
    pools: Pools
    drawings: Drawings
    failure: Failure | None
    logits: Logits
    result: Result


def _decode_loop(
    cache_shape: CacheShape,
    shape: Shape,
    kind: Kind,
    is_one_step: bool,
    model: FlatModel,
    bank: Any,
    drafter: Any,
    pools: Pools,
    tables: list[Table],
    drawings: Drawings,
    packed: Packed,
) -> tuple[Pools, Drawings, Failure | None, Logits, Result]:
    """Decodes each row for its count of steps, or until it ends. Its pages are listed already."""
    given = cache_shape, shape, model, bank, drafter
    step, tokens = _Step.of(*given, tables=tables, drawings=drawings, packed=packed)
    feeds, each = step.feeds, jnp.arange(shape.rows, dtype=jnp.int32)[:, None]
    draws = feeds.drawing == feeds.ids  # or else `propose` has run
    proposed, wanted = _left_by_propose(drawings, feeds, shape.drafts), draws * feeds.drafts

    def is_active(loop: _Loop) -> Array:
        return (loop.step < feeds.counts) & (loop.tokens != NO_TOKEN)

    def advance(loop: _Loop) -> _Loop:
        active, pools, drafts, kv_lens = is_active(loop), loop.pools, proposed, loop.lengths + 1
        if shape.drafts:
            rows = step.for_drafter(kind, loop.drawings, loop.lengths, active * wanted)
            drafts, notes = step.propose(rows, pools.notes)
            is_given = (active & ~draws)[:, None]
            drafts, pools = jnp.where(is_given, proposed, drafts), Pools(pools.layers, notes)
        fed = jnp.concatenate([loop.tokens[:, None], drafts], axis=1)
        q_lens = jnp.where(active, (fed != NO_TOKEN).sum(axis=1, dtype=jnp.int32), 0)
        row, index, is_real = ragged_indices(q_lens, shape.tokens)
        tokens = jnp.where(is_real, fed.at[row, index].get(mode="clip"), 0)
        ran = step.run(pools, tokens, jnp.where(active, loop.lengths + q_lens, 0), q_lens)

        ids = jnp.where(active, feeds.drawing, len(drawings.last))
        arrays = feeds.settings, ids, kv_lens, loop.drawings.tally, drafts
        drawing = batched_sampling.draw(kind, ran.logits, *arrays)
        places = (loop.lengths - step.starts)[:, None] + _columns(fed)
        places = jnp.where(active[:, None], places, MAX_LOOP_STEPS)
        old, new = loop.result[:2], (drawing.result, drawing.top)
        drawn, top = jax.tree.map(lambda x, y: x.at[places, each].set(y, mode="drop"), old, new)
        counts = jax.tree.map(jnp.add, loop.result.counts, _counts(drafts, drawing))
        return _Loop(
            loop.step + 1,
            jnp.where(active, drawing.tokens, loop.tokens),
            jnp.where(active, kv_lens + drawing.accepted, loop.lengths),
            ran.pools,
            _with_tokens(loop.drawings, ids, kv_lens, drawing),
            jax.tree.map(first_failure, loop.failure, ran.failure),
            ran.logits,
            Result(drawn, top, counts),
        )

    if shape.drafts:
        rows = step.for_drafter(kind, drawings, step.starts, wanted)
        pools = pools._replace(notes=drafter.catch_up(pools.notes, rows))
    width = cache_shape.vocab_size
    tokens = jnp.where(tokens == NO_TOKEN, feeds.of_rows(drawings.last), tokens)
    failure = jnp.zeros(3, jnp.int32) if is_users_code(model) else None
    drawn, top = (
        jnp.full((MAX_LOOP_STEPS, shape.rows, fields), NO_TOKEN, jnp.int32)
        for fields in (3, 2 * min(kind.top_logprobs, width))
    )
    result = Result(drawn, top, jnp.zeros((3, shape.rows), jnp.int32) if shape.drafts else None)
    logits = jax.lax.empty((shape.tokens, width), jnp.float32)
    start = _Loop(jnp.int32(0), tokens, step.starts, pools, drawings, failure, logits, result)
    if is_one_step:
        end = advance(start)
    else:
        end = jax.lax.while_loop(lambda loop: is_active(loop).any(), advance, start)
    drawings = _with_ends(end.drawings, feeds.ids, end.tokens, end.lengths)
    return end.pools, drawings, end.failure, end.logits, end.result


forward = Program(_forward, 2, "pools", "drawings")
propose = Program(_propose, 3, "notes", "drawings")
draw = Program(_draw, 1, "drawings")
decode_loop = Program(_decode_loop, 4, "pools", "drawings")
