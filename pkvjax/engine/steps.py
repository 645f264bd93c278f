"""The programs of the engine.

`forward` runs the model on a step with prompt tokens, and `draw` samples from its logits.
`decode_loop` does both for several decode steps. It returns the last logits too, so that a sampler
with a user's code needs no model of its own. The tokens drawn stay on the device, so a step can be
dispatched before the host has seen those of the one before.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from pkvjax.cache.device.table import Copies
from pkvjax.cache.failure import Failure, first_failure
from pkvjax.cache.kv_cache import KVCache, cache_of_batch
from pkvjax.cache.layout import Layout
from pkvjax.cache.pools import Layers, copy_states
from pkvjax.cache.sizes import TableSizes
from pkvjax.decoding.model import FlatModel, pack_active
from pkvjax.decoding.sampler import Tally
from pkvjax.decoding.sampling import Logits
from pkvjax.decoding.tracing import MAX_PROGRAMS
from pkvjax.engine import batched_sampling, scoring
from pkvjax.engine.adapters import with_choices
from pkvjax.engine.batched_sampling import NO_SETTINGS, NO_TOKEN, FromHost, Kind, Settings
from pkvjax.engine.buckets import Shape
from pkvjax.engine.cost import MAX_LOOP_STEPS
from pkvjax.engine.programs import Program, compiler_options, is_users_code
from pkvjax.engine.scheduler import Feed, Step
from pkvjax.engine.sequence import Drawn
from pkvjax.layers.lora import NO_LORA, Slots
from pkvjax.models.backbone import run_layers
from pkvjax.models.causal_lm import CausalLM, last_tokens
from pkvjax.pages.batch import Batch, locate_tokens

BlockTables = Int[Array, "max_seqs width"]
Bank = dict[str, Slots] | None  # None where no row may choose an adapter
Packed = Int[Array, " packed"]

_COPIES_AT_ONCE = 8


class CacheShape(NamedTuple):
    """What is static about the engine's cache."""

    layout: Layout
    sizes: tuple[TableSizes, ...]  # of each page table
    vocab_size: int


class Drawings(NamedTuple):
    """What the device remembers of the tokens that each row of the cache has drawn."""

    last: Int[Array, " max_seqs"]  # or NO_TOKEN if that ended the row
    tally: Tally  # right only for the rows that have a penalty


class Result(NamedTuple):
    """The `result` and `top` of each step's `Drawing`."""

    drawn: Int[Array, "steps rows 3"]
    top: Int[Array, "steps rows fields"] | None


class Feeds(NamedTuple):
    """What the device is told of each feed. Padding has an id past the cache's rows."""

    ids: Int[Array, " rows"]
    starts: Int[Array, " rows"]
    counts: Int[Array, " rows"]
    drawing: Int[Array, " rows"]  # its id again, unless it draws nothing
    slots: Int[Array, " rows"]  # of their adapters
    settings: Settings


def pack_feeds(
    feeds: list[Feed], rows: int, max_seqs: int, *, may_draw: bool = True
) -> Int[np.ndarray, " packed"]:
    """The fields of `Feeds`, so that one transfer takes all."""
    numbers = [
        (each.row, start, count, each.row if draws and may_draw else max_seqs, each.slot)
        for each, start, count, draws in feeds
    ]
    padding = rows - len(feeds)
    fields = np.array(numbers + [(max_seqs, 0, 0, max_seqs, NO_LORA)] * padding, np.int32).T.ravel()
    settings = b"".join([feed.sequence.settings for feed in feeds]) + NO_SETTINGS * padding
    return np.concatenate([fields, np.frombuffer(settings, np.int32)])


def pack_tokens(step: Step) -> Int[np.ndarray, " packed"]:
    """And after them what is to be scored, if anything."""
    tokens, end = np.full(step.shape.tokens, NO_TOKEN, np.int32), 0
    for sequence, start, count, _ in step.feeds:
        count = 1 if step.loops else count
        end += count
        if start < sequence.num_known:
            tokens[end - count : end] = sequence.known(start, start + count)
    if step.shape.scores is None:
        return tokens
    return np.concatenate([tokens, *scoring.pack_targets(step)])


def _unpack(packed: Packed, rows: int) -> tuple[Feeds, Int[Array, " tokens"]]:
    """What `pack_feeds` gave, and any tokens after it."""
    fields, settings, tokens = jnp.split(packed, [5 * rows, (5 + len(NO_SETTINGS) // 4) * rows])
    columns: Any = *fields.reshape(5, rows), Settings.unpack(settings.reshape(rows, -1))
    return Feeds(*columns), tokens


def read(result: Result, num_feeds: int) -> list[Drawn]:
    """Waits for a result, and returns what each feed drew."""
    fields = np.asarray(result.drawn)[:, :num_feeds].T
    tokens = fields[0]
    counts = (tokens >= 0).sum(axis=1)
    faults, most = np.maximum(NO_TOKEN - tokens.min(axis=1), 0).tolist(), counts.max()
    tokens, logprobs = tokens[:, :most].tolist(), fields[1:, :, :most].view(np.float32).tolist()
    tops: Any = [None] * num_feeds
    if result.top is not None:
        tops = np.asarray(result.top).swapaxes(0, 1)
    return [
        Drawn(tokens[i][:count], logprobs[0][i], logprobs[1][i], tops[i], faults[i])
        for i, count in enumerate(counts.tolist())
    ]


@functools.partial(jax.jit, donate_argnums=0)
def set_entries(block_tables: BlockTables, changes: Int[Array, "2 changes"]) -> BlockTables:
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


def _rows_of(block_tables: list[BlockTables], feeds: Feeds) -> list[Int[Array, "rows width"]]:
    return [jnp.take(each, feeds.ids, axis=0, mode="clip") for each in block_tables]


def _run_model(
    model: FlatModel,
    bank: Bank,
    feeds: Feeds,
    tokens: Array,
    cache: KVCache,
    batch: Batch,
    vocab_size: int,
    *,
    keeps_all: bool = False,
) -> tuple[Layers, Failure | None, Logits, Callable[[Array], Logits]]:
    """Also returns a function for the logits after some of the tokens.

    That serves for any token if a `CausalLM` `keeps_all`, and otherwise for the rows' last.
    """
    rows = locate_tokens(batch)[0]
    if model.kind is CausalLM and (keeps_all or bank is not None or batch.max_q_len == 1):
        whole = model.whole()
        if bank is not None:
            with_choices(whole, bank, jnp.take(feeds.slots, rows, mode="clip"))
        x, may_chain = whole.embed(tokens), bank is None and not model.batch_invariant
        hidden, cache = run_layers(whole, tokens, x, cache, batch, may_chain=may_chain)
        head = functools.partial(whole.vocabulary.logits_at, hidden)
        logits = head(last_tokens(batch))
    else:
        logits, cache = model(tokens, cache, batch)
        head = functools.partial(_of_rows, logits, rows)
    if logits.shape[1] != vocab_size:
        raise ValueError(
            f"The model returns {logits.shape[1]} logits for a row, but its vocab_size is "
            f"{vocab_size}. Return one for each token."
        )
    # What our own model would flag in its cache, `LLM` has refused already.
    return cache.layers, cache._table.failure if is_users_code(model) else None, logits, head


def _of_rows(logits: Logits, rows: Int[Array, " tokens"], some: Int[Array, " some"]) -> Logits:
    return jnp.take(logits, jnp.take(rows, some, mode="clip"), axis=0, mode="clip")


def _forward(
    cache_shape: CacheShape,
    shape: Shape,
    model: FlatModel,
    bank: Bank,
    layers: Layers,
    block_tables: list[BlockTables],
    last: Int[Array, " max_seqs"],
    packed: Packed,
) -> tuple[Layers, Failure | None, Logits, scoring.Scores | None]:
    """Runs the model on just the rows that are fed, so that the others have no logits."""
    feeds, rest = _unpack(packed, shape.rows)
    tokens, to_score = rest[: shape.tokens], rest[shape.tokens :].reshape(-1, shape.tokens)
    tables = _rows_of(block_tables, feeds)
    kv_lens = feeds.starts + feeds.counts
    if cache_shape.layout.recurrent:
        # A row that has ended is left without keys, so that its state stays fit to publish.
        newest = jnp.take(tokens, jnp.cumsum(feeds.counts) - 1, mode="clip")
        has_ended = (newest == NO_TOKEN) & (jnp.take(last, feeds.ids, mode="clip") == NO_TOKEN)
        kv_lens = jnp.where(has_ended, 0, kv_lens)
    batch = Batch(tables[0], kv_lens, feeds.counts, shape.tokens, shape.max_q_len)
    own_last = jnp.take(last, feeds.ids[locate_tokens(batch)[0]], mode="clip")
    tokens = jnp.where(tokens == NO_TOKEN, jnp.maximum(own_last, 0), tokens)
    cache = cache_of_batch(layers, *cache_shape[:2], tables, batch)
    layers, failure, logits, head = _run_model(
        model, bank, feeds, tokens, *cache, cache_shape.vocab_size, keeps_all=len(to_score) > 0
    )
    if shape.scores is None:
        return layers, failure, logits, None
    most = min(shape.scores, cache_shape.vocab_size)
    scores = scoring.score(head, to_score, feeds.settings, shape.rows, most, model.batch_invariant)
    return layers, failure, logits, scores


def _draw(
    kind: Kind, logits: Logits, drawings: Drawings, packed: Packed, *own: FromHost
) -> tuple[Drawings, Result]:
    feeds, _ = _unpack(packed, len(logits))
    arrays = feeds.settings, feeds.drawing, feeds.starts + feeds.counts, drawings.tally
    tokens, drawn, top, tally = batched_sampling.draw(kind, logits, *arrays, *own)
    last = drawings.last.at[feeds.ids].set(tokens, mode="drop")
    return Drawings(last, tally), Result(drawn[None], top[None])


@functools.lru_cache(MAX_PROGRAMS)
def own_draw(layout: Hashable) -> Any:
    """One for each layout of `Processors`, so that what was compiled for an old one is freed."""
    options = compiler_options(has_loops_in_graph=layout is None)
    own = functools.partial(_draw)
    return jax.jit(own, static_argnums=0, donate_argnums=2, compiler_options=options)


class _Loop(NamedTuple):
    step: Int[Array, ""]
    tokens: Int[Array, " rows"]
    layers: Layers
    failure: Failure | None
    logits: Logits
    tally: Tally
    result: Result


def _decode_loop(
    cache_shape: CacheShape,
    shape: Shape,
    kind: Kind,
    model: FlatModel,
    bank: Bank,
    layers: Layers,
    block_tables: list[BlockTables],
    drawings: Drawings,
    packed: Packed,
) -> tuple[Layers, Failure | None, Logits, Drawings, Result]:
    """Decodes each row for its count of steps, or until it ends. Its pages are listed already."""
    feeds, tokens = _unpack(packed, shape.rows)
    tables = _rows_of(block_tables, feeds)

    def is_active(loop: _Loop) -> Array:
        return (loop.step < feeds.counts) & (loop.tokens != NO_TOKEN)

    def advance(loop: _Loop) -> _Loop:
        active, kv_lens = is_active(loop), feeds.starts + loop.step + 1
        batch = Batch(
            tables[0], jnp.where(active, kv_lens, 0), active.astype(jnp.int32), shape.rows, 1
        )
        tokens = pack_active(loop.tokens, active)
        cache = cache_of_batch(loop.layers, *cache_shape[:2], tables, batch)
        layers, failure, logits, _ = _run_model(model, bank, feeds, tokens, *cache, width)
        failure = jax.tree.map(first_failure, loop.failure, failure)
        drawing = jnp.where(active, feeds.drawing, len(loop.tally))
        tokens, drawn, top, tally = batched_sampling.draw(
            kind, logits, feeds.settings, drawing, kv_lens, loop.tally
        )
        latest = Result(jnp.where(active[:, None], drawn, NO_TOKEN), top)
        result = jax.tree.map(lambda all_, new: all_.at[loop.step].set(new), loop.result, latest)
        tokens = jnp.where(active, tokens, loop.tokens)
        return _Loop(loop.step + 1, tokens, layers, failure, logits, tally, result)

    width = cache_shape.vocab_size
    tokens = jnp.where(tokens == NO_TOKEN, jnp.take(drawings.last, feeds.ids, mode="clip"), tokens)
    failure = jnp.zeros(3, jnp.int32) if is_users_code(model) else None
    drawn, top = (
        jnp.full((MAX_LOOP_STEPS, shape.rows, fields), NO_TOKEN, jnp.int32)
        for fields in (3, 2 * min(kind.top_logprobs, width))
    )
    logits = jax.lax.empty((shape.rows, width), jnp.float32)
    start = _Loop(jnp.int32(0), tokens, layers, failure, logits, drawings.tally, Result(drawn, top))
    end = jax.lax.while_loop(lambda loop: is_active(loop).any(), advance, start)
    drawings = Drawings(drawings.last.at[feeds.ids].set(end.tokens, mode="drop"), end.tally)
    return end.layers, end.failure, end.logits, drawings, end.result


forward = Program(_forward, 2, "layers")
draw = Program(_draw, 1, "drawings")
decode_loop = Program(_decode_loop, 3, "layers", "drawings")
