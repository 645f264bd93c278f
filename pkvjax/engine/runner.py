"""The device's side of the engine: the pools, and dispatching steps on them."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array, Int

from pkvjax.cache.failure import Failure
from pkvjax.cache.host_table import HostTable
from pkvjax.cache.kv_cache import KVCache
from pkvjax.cache.pools import Layers
from pkvjax.decoding.model import FlatModel
from pkvjax.decoding.sampling import Logits
from pkvjax.engine import programs, steps
from pkvjax.engine.batched_sampling import Kind, needs_own_sampler, pack_outputs, tally_entries
from pkvjax.engine.buckets import Shape, padded
from pkvjax.engine.processors import Processors
from pkvjax.engine.progress import Progress
from pkvjax.engine.scheduler import Feed, Scheduler, Step
from pkvjax.engine.sequence import Sequence

_ENTRIES_AT_ONCE = 4096


@dataclasses.dataclass
class _State:
    layers: Layers
    block_tables: list[steps.BlockTables]
    drawings: steps.Drawings


class Outcome(NamedTuple):
    """What a step leaves on the device for the host."""

    result: steps.Result
    failure: Failure | None  # the flag of the cache that a user's model returned


class Runner:
    """Dispatches steps, and never waits for one. It makes the pools when they are needed."""

    def __init__(self, cache_shape: steps.CacheShape, new_cache: Callable[[], KVCache]) -> None:
        self.cache_shape, self._new_cache = cache_shape, new_cache
        self._max_seqs = cache_shape.sizes[0].max_seqs
        # The model's by their shapes, and the sampler's by its rows.
        self._programs: dict[Shape | int, programs.Compiling] = {}
        self._compiled_for = jax.tree.structure(None)  # what is static about the model
        self._used: set[Hashable] = set()
        self._held: _State | None = None

    def allocate(self) -> _State:
        """Makes the pools, unless they are there."""
        if self._held is None:
            cache = self._new_cache()
            # `jit` compiles again if an argument becomes tied to its device, so all start so.
            cache = jax.device_put(cache, jax.tree.map(lambda x: x.sharding, cache), may_alias=True)
            block_tables = [table.block_tables for table in cache._tables]
            shape = self._max_seqs, self.cache_shape.vocab_size
            tally = jnp.zeros(shape, jnp.int32, device=_repeated(cache.lengths))
            self._held = _State(cache.layers, block_tables, steps.Drawings(cache.lengths, tally))
        return self._held

    def _arrays(self) -> list[Array]:
        return [] if self._held is None else jax.tree.leaves(vars(self._held))

    def recover(self) -> None:
        """Gives up the pools if a step took them, and was interrupted before it gave them back."""
        if any(array.is_deleted() for array in self._arrays()):
            self.free()

    def free(self) -> None:
        arrays, self._held = self._arrays(), None
        for array in arrays:
            array.delete()

    def forget_programs(self) -> None:
        """For a model of another structure, whose steps are yet to be compiled."""
        self._programs.clear()
        self._used.clear()

    def cache(self, tables: list[HostTable]) -> KVCache:
        """The pools with the scheduler's tables, as one cache."""
        state = self.allocate()
        sharding = _repeated(state.drawings.last)
        snapshot = jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
            tuple(table.snapshot() for table in tables),
        )
        return KVCache(state.layers, snapshot, self.cache_shape.layout)

    def dispatch(
        self, step: Step, model: FlatModel, scheduler: Scheduler, progress: Progress
    ) -> Callable[[], Outcome]:
        """Starts the model on a step, and returns a function that starts whatever is left of it.

        Call that after reading the tokens of the step before, which the sampler may need.
        """
        state, shape = self.allocate(), step.shape
        self._send_changes(scheduler, progress)
        self._compile(shape, model, scheduler, progress)
        is_drawn = step.loops and not any(needs_own_sampler(x.sequence.request) for x in step.feeds)
        feeds = steps.pack_feeds(step.feeds, shape.rows, self._max_seqs, may_draw=is_drawn)
        packed = np.concatenate([feeds, steps.pack_tokens(step)])
        outputs = self._run(shape, progress, *self._arguments(shape, model, packed))
        state.layers, failure, logits = outputs[:3]
        if step.loops:
            state.drawings, result = outputs[3:]
        if is_drawn:
            outcome = Outcome(_fetched(result, step.feeds), failure)
            return lambda: outcome
        # Now, since a sample that turns out to have ended will have lost its row.
        packed = steps.pack_feeds(step.feeds, shape.rows, self._max_seqs)
        return lambda: Outcome(self._draw(logits, step.feeds, packed, model, progress), failure)

    def _draw(
        self,
        logits: Logits,
        feeds: list[Feed],
        packed: np.ndarray,
        model: FlatModel,
        progress: Progress,
    ) -> steps.Result:
        state, rows, sequences = self.allocate(), len(logits), [feed.sequence for feed in feeds]
        requests = [sequence.request for sequence in sequences]
        arguments = logits, state.drawings, packed
        if not any(map(needs_own_sampler, requests)):
            state.drawings, result = self._run(rows, progress, *arguments)
            return _fetched(result, feeds)
        kind, most = _kind(model), max(request.top_logprobs for request in requests)
        kind = kind._replace(top_logprobs=padded(most, kind.top_logprobs, logits.shape[1]))
        outputs = pack_outputs(sequences, rows, self.cache_shape.sizes[0].max_seq_len)
        processors = Processors.of(requests, rows)
        layout = processors and processors.layout
        with self._first_use(hash((kind, outputs.shape, layout)), progress):
            state.drawings, result = steps.own_draw(layout)(kind, *arguments, processors, outputs)
        return _fetched(result, feeds)

    def _arguments(self, shape: Shape, model: FlatModel, packed: np.ndarray) -> tuple[Any, ...]:
        state = self.allocate()
        drawings = state.drawings if shape.is_decode else state.drawings.last
        return model, state.layers, state.block_tables, drawings, packed

    def _run(self, name: Shape | int, progress: Progress, *arguments: Any) -> Any:
        with self._first_use(name, progress, str(name) if isinstance(name, Shape) else "sampler"):
            try:
                program = programs.result_of(self._programs[name])
            except jax.errors.JaxRuntimeError:
                self.forget_programs()  # so that the next call tries again
                raise
            return program(*arguments)

    def _compile(
        self, shape: Shape, model: FlatModel, scheduler: Scheduler, progress: Progress
    ) -> None:
        """Starts to compile a new shape, and those that will probably follow it."""
        if (static := jax.tree.structure(model)) != self._compiled_for:
            self.forget_programs()
            self._compiled_for = static
        if shape in self._programs:
            return
        shapes = [
            x for x in dict.fromkeys([shape, *scheduler.forecast()]) if x not in self._programs
        ]
        state, kind = self.allocate(), _kind(model)
        jax.block_until_ready(self._arrays())
        with progress.compiling(", ".join(map(str, shapes))), programs.collecting_once():
            for each in shapes:
                feeds = steps.pack_feeds([], each.rows, self._max_seqs)
                packed = np.concatenate([feeds, np.zeros(each.tokens, np.int32)])
                sizes = self.cache_shape, each, *[kind] * each.is_decode
                program = steps.decode_loop if each.is_decode else steps.forward
                future, types = program.start(*sizes, *self._arguments(each, model, packed))
                if not each.is_decode and each.rows not in self._programs:
                    logits = types[2].update(sharding=state.drawings.tally.sharding)
                    self._programs[each.rows], _ = steps.draw.start(
                        kind, logits, state.drawings, feeds
                    )
                self._programs[each] = future

    def _send_changes(self, scheduler: Scheduler, progress: Progress) -> None:
        """Tells the device what the scheduler has done since the last step."""
        state = self.allocate()
        for index, table in enumerate(scheduler.tables):
            for some in _in_pieces(table.take_changes(), state.block_tables[index].size):
                with self._first_use("changes", progress):
                    state.block_tables[index] = steps.set_entries(state.block_tables[index], some)
        for pairs in steps.in_batches(scheduler.take_copies()):
            with self._first_use(("states", pairs.shape), progress):
                state.layers = steps.copy_state(self.cache_shape.layout, state.layers, pairs)
        self._start_tallies(scheduler.take_started(), progress)

    def _start_tallies(self, started: list[Sequence], progress: Progress) -> None:
        entries = {s.row: x for s in started if (x := tally_entries(s)) is not None}
        if not entries:
            return
        state, is_cleared = self.allocate(), np.isin(np.arange(self._max_seqs), list(entries))
        nothing = np.full((3, 1), self._max_seqs, np.int32)  # so that there is a piece
        for some in _in_pieces(np.hstack([nothing, *entries.values()]), self._max_seqs):
            with self._first_use("tally", progress):
                tally = steps.add_to_tally(state.drawings.tally, is_cleared, some)
            state.drawings, is_cleared = state.drawings._replace(tally=tally), is_cleared & False

    def _first_use(
        self, program: Hashable, progress: Progress, what: str | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Counts a program's first dispatch, which loads it and may compile it, as compiling."""
        if program in self._used:
            return contextlib.nullcontext()
        jax.block_until_ready(self._arrays())
        self._used.add(program)
        return progress.compiling(what)


def _kind(model: FlatModel) -> Kind:
    return Kind(model.batch_invariant, model.suppressed)


def _repeated(array: Array) -> Sharding:
    """For an array of any rank that is whole on each of this one's devices."""
    sharding = array.sharding
    is_named = isinstance(sharding, NamedSharding)
    return sharding.update(spec=PartitionSpec()) if is_named else sharding


def _in_pieces(entries: Int[np.ndarray, "fields n"], padding: int) -> Iterator[np.ndarray]:
    """All of one size."""
    for start in range(0, entries.shape[1], _ENTRIES_AT_ONCE):
        some = entries[:, start : start + _ENTRIES_AT_ONCE]
        piece = np.full((len(entries), _ENTRIES_AT_ONCE), padding, np.int32)
        piece[:, : some.shape[1]] = some
        yield piece


def _fetched(result: steps.Result, feeds: list[Feed]) -> steps.Result:
    """Starts to copy to the host as much of it as the feeds have asked for."""
    if not any(feed.sequence.request.top_logprobs for feed in feeds):
        result = result._replace(top=None)
    return jax.copy_to_host_async(result)
