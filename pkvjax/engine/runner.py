"""The device's side of the engine: the pools, and dispatching steps on them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array

from pkvjax.cache.failure import Failure
from pkvjax.cache.host_table import HostTable
from pkvjax.cache.kv_cache import KVCache
from pkvjax.decoding.model import FlatModel
from pkvjax.decoding.sampling import Logits
from pkvjax.engine import changes, programs, steps
from pkvjax.engine.adapters import Bank
from pkvjax.engine.batched_sampling import FromHost, Kind, tally_entries
from pkvjax.engine.buckets import Shape
from pkvjax.engine.drafts.drafter import Drafter, Notes
from pkvjax.engine.feeds import Result, pack_feeds, pack_tokens
from pkvjax.engine.progress import Progress
from pkvjax.engine.scheduler import Feed, Scheduler, Step
from pkvjax.engine.scoring import Scores
from pkvjax.engine.sequence import Sequence

# A program of the model goes by its shape, a sampler by its rows, and `propose` by a title.
_Name = Shape | int | str


class Drafting(NamedTuple):
    """A runner's drafter, on its devices."""

    drafter: Drafter
    new_notes: Callable[[], Notes]
    most: int  # drafts of a row
    history_width: int


@dataclasses.dataclass
class _State:
    pools: steps.Pools
    block_tables: list[changes.Table]
    drawings: steps.Drawings


class Outcome(NamedTuple):
    """What a step leaves on the device for the host."""

    result: Result
    scores: Scores | None
    failure: Failure | None  # the flag of the cache that a user's model returned


class _Types:
    """Notices when an argument would need other programs."""

    def __init__(self) -> None:
        self._seen: Any = None

    def change_to(self, tree: Any) -> bool:
        leaves, structure = jax.tree.flatten(tree)
        old, self._seen = self._seen, (structure, [leaf.aval for leaf in leaves])
        return old is not None and old != self._seen


class Runner:
    """Dispatches steps, and never waits for one. It makes the pools when they are needed."""

    def __init__(
        self,
        cache_shape: steps.CacheShape,
        new_cache: Callable[[], KVCache],
        max_adapters: int,
        drafting: Drafting | None,
        *,
        is_one_step: bool,
    ) -> None:
        """If every dispatch `is_one_step`, its program is spared the loop and sampling options."""
        self._is_one_step = is_one_step
        self.cache_shape, self._new_cache, self.bank = cache_shape, new_cache, Bank(max_adapters)
        self._drafting, self._drafter = drafting, drafting and drafting.drafter
        self._max_seqs = cache_shape.sizes[0].max_seqs
        self._programs: dict[_Name, programs.Compiling] = {}
        self._model, self._bank = _Types(), _Types()  # that the programs are for
        self._used: set[Hashable] = set()
        self._held: _State | None = None

    def allocate(self) -> _State:
        """Makes the pools, unless they are there."""
        if self._held is None:
            made = self._new_cache(), self._drafting and self._drafting.new_notes()
            # `jit` compiles again if an argument becomes tied to its device, so all start so.
            shardings = jax.tree.map(lambda x: x.sharding, made)
            cache, notes = jax.device_put(made, shardings, may_alias=True)

            def zeros(*shape: int) -> Array:
                return jnp.zeros(
                    (self._max_seqs, *shape), jnp.int32, device=_repeated(cache.lengths)
                )

            drawings = steps.Drawings(zeros(), zeros(), zeros(self.cache_shape.vocab_size))
            if own := self._drafting:
                drawings = drawings._replace(
                    history=zeros(own.history_width), drafts=zeros(own.most)
                )
            block_tables = [table.block_tables for table in cache._tables]
            self._held = _State(steps.Pools(cache.layers, notes), block_tables, drawings)
        return self._held

    def _arrays(self) -> list[Array]:
        return [] if self._held is None else jax.tree.leaves(vars(self._held))

    def recover(self) -> None:
        """Gives up the pools if a step took them, and was interrupted before it gave them back."""
        if any(array.is_deleted() for array in self._arrays()):
            self.free()

    def free(self) -> None:
        arrays, self._held, self.bank.arrays = self._arrays(), None, None
        for array in arrays:
            array.delete()

    def cache(self, tables: list[HostTable]) -> KVCache:
        """The pools with the scheduler's tables, as one cache."""
        state = self.allocate()
        sharding = _repeated(state.drawings.last)
        snapshot = jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
            tuple(table.snapshot() for table in tables),
        )
        return KVCache(state.pools.layers, snapshot, self.cache_shape.layout)

    def prepare(
        self, shape: Shape, model: FlatModel, scheduler: Scheduler, progress: Progress
    ) -> None:
        """Brings the device up to date, and starts to compile what a step of this shape needs."""
        self._send_changes(scheduler, progress)
        if self._model.change_to(model):
            self._forget(lambda _: True)
        if shape.has_adapters and self._bank.change_to(self.bank.follow(scheduler.slots, model)):
            self._forget(lambda name: isinstance(name, Shape) and name.has_adapters)
        if shape not in self._programs:
            self._compile([shape, *scheduler.forecast()], model, progress)

    def dispatch(self, step: Step, model: FlatModel, progress: Progress) -> Callable[[], Outcome]:
        """Starts the model on a step, and returns a function that starts whatever is left of it.

        Call that after reading the tokens of the step before, which the sampler may need.
        """
        state, (shape, feeds), kind = self.allocate(), step, self._kind(model)
        is_drawn = step.loops and kind.serves([feed.sequence.request for feed in feeds])
        fields = pack_feeds(feeds, shape.rows, self._max_seqs, may_draw=is_drawn)
        packed, drafts = np.concatenate([fields, pack_tokens(step)]), np.zeros((shape.rows, 0))
        if shape.drafts and not is_drawn:
            drafts = self._propose(shape, model, packed, progress)
        outputs = self._run(shape, progress, *self._arguments(shape, model, packed))
        state.pools, state.drawings, failure, logits, last = outputs
        if is_drawn:
            outcome = Outcome(_fetched(last, feeds), None, failure)
            return lambda: outcome
        scores = None if shape.scores is None else _fetched(last, feeds)
        # Now, since a sample that turns out to have ended will have lost its row.
        fields = pack_feeds(feeds, shape.rows, self._max_seqs)
        draw = functools.partial(self._draw, kind, logits, feeds, fields, drafts, progress)
        return lambda: Outcome(draw(), scores, failure)

    def _propose(
        self, shape: Shape, model: FlatModel, packed: np.ndarray, progress: Progress
    ) -> Any:
        state, name = self.allocate(), f"the drafter for {shape}"
        arguments = model, self._drafter, state.pools.notes, state.block_tables, state.drawings
        if name not in self._programs:
            with progress.compiling(name):
                static = self.cache_shape, shape, self._kind(model)
                self._programs[name], _ = steps.propose.start(*static, *arguments, packed)
        notes, state.drawings, drafts = self._run(name, progress, *arguments, packed)
        state.pools = state.pools._replace(notes=notes)
        return jax.copy_to_host_async(drafts)

    def _draw(
        self,
        kind: Kind,
        logits: Logits,
        feeds: list[Feed],
        fields: np.ndarray,
        drafts: Any,
        progress: Progress,
    ) -> Result:
        state, (rows, width) = self.allocate(), logits.shape
        arguments = logits, state.drawings, fields
        requests = [feed.sequence.request for feed in feeds]
        if kind.serves(requests):
            state.drawings, result = self._run(rows, progress, *arguments)
            return _fetched(result, feeds)
        kind = kind.only_for(requests, width)._replace(drafts=drafts.shape[1])
        pairs = [(feed.sequence, feed.draws) for feed in feeds]
        known = FromHost.of(pairs, np.asarray(drafts), self.cache_shape.sizes[0].max_seq_len)
        layout = known.processors and known.processors.layout
        shapes = [array.shape for array in jax.tree.leaves(known[1:])]
        with self._first_use(hash((kind, rows, layout, *shapes)), progress):
            state.drawings, result = steps.own_draw(layout)(kind, *arguments, known)
        return _fetched(result, feeds)

    def _kind(self, model: FlatModel) -> Kind:
        kind = Kind(model.batch_invariant, model.suppressed)
        return kind._replace(top_logprobs=0, is_plain=True) if self._is_one_step else kind

    def _arguments(self, shape: Shape, model: FlatModel, packed: np.ndarray) -> tuple[Any, ...]:
        state, bank = self.allocate(), self.bank.arrays if shape.has_adapters else None
        return model, bank, self._drafter, state.pools, state.block_tables, state.drawings, packed

    def _run(self, name: _Name, progress: Progress, *arguments: Any) -> Any:
        with self._first_use(name, progress, "sampler" if isinstance(name, int) else str(name)):
            try:
                program = programs.result_of(self._programs[name])
            except jax.errors.JaxRuntimeError:
                self._forget(lambda _: True)  # so that the next call tries again
                raise
            return program(*arguments)

    def _forget(self, is_stale: Callable[[_Name], bool]) -> None:
        for name in list(filter(is_stale, self._programs)):
            self._used.discard(name)
            del self._programs[name]

    def _compile(self, wanted: list[Shape], model: FlatModel, progress: Progress) -> None:
        # A decode step is needed right after the first, and takes longer to compile.
        wanted = [shape for shape in wanted if shape.is_decode][:1] + wanted
        shapes = [shape for shape in dict.fromkeys(wanted) if shape not in self._programs]
        state, kind = self.allocate(), self._kind(model)
        jax.block_until_ready(self._arrays())
        with progress.compiling(", ".join(map(str, shapes))), programs.collecting_once():
            for shape in shapes:
                fields = pack_feeds([], shape.rows, self._max_seqs)
                packed = np.concatenate([fields, pack_tokens(Step(shape, []))])
                static = self.cache_shape, shape, *[kind, self._is_one_step] * shape.is_decode
                program = steps.decode_loop if shape.is_decode else steps.forward
                future, types = program.start(*static, *self._arguments(shape, model, packed))
                if not shape.is_decode and shape.rows not in self._programs:
                    logits = types[3].update(sharding=state.drawings.tally.sharding)
                    arguments = kind, logits, state.drawings, fields
                    self._programs[shape.rows], _ = steps.draw.start(*arguments)
                self._programs[shape] = future

    def _send_changes(self, scheduler: Scheduler, progress: Progress) -> None:
        """Tells the device what the scheduler has done since the last step."""
        state = self.allocate()
        for index, table in enumerate(scheduler.tables):
            for some in changes.in_pieces(table.take_changes(), state.block_tables[index].size):
                with self._first_use("changes", progress):
                    state.block_tables[index] = changes.set_entries(state.block_tables[index], some)
        for pairs in changes.in_batches(scheduler.take_copies()):
            with self._first_use(("states", pairs.shape), progress):
                layers = changes.copy_state(self.cache_shape.layout, state.pools.layers, pairs)
            state.pools = state.pools._replace(layers=layers)
        if scheduler.briefing:
            for some in changes.in_pieces(scheduler.briefing.take_entries(), self._max_seqs):
                with self._first_use("history", progress):
                    history = changes.set_history(state.drawings.history, some)
                state.drawings = state.drawings._replace(history=history)
        self._start_tallies(scheduler.take_started(), progress)

    def _start_tallies(self, started: list[Sequence], progress: Progress) -> None:
        entries = {s.row: x for s in started if (x := tally_entries(s)) is not None}
        if not entries:
            return
        state, is_cleared = self.allocate(), np.isin(np.arange(self._max_seqs), list(entries))
        nothing = np.full((3, 1), self._max_seqs, np.int32)  # so that there is a piece
        for some in changes.in_pieces(np.hstack([nothing, *entries.values()]), self._max_seqs):
            with self._first_use("tally", progress):
                tally = changes.add_to_tally(state.drawings.tally, is_cleared, some)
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


def _repeated(array: Array) -> Sharding:
    """For an array of any rank that is whole on each of this one's devices."""
    sharding = array.sharding
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=PartitionSpec())
    return sharding


def _fetched(result: Any, feeds: list[Feed]) -> Any:
    """Starts to copy to the host as much of a result or of scores as the feeds have asked for."""
    if not any(feed.sequence.request.top_logprobs for feed in feeds):
        result = result._replace(top=None)
    return jax.copy_to_host_async(result)
