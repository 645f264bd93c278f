"""The device's side of the engine: the pools, and dispatching steps on them."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable

import jax
import numpy as np
from jaxtyping import Array

from pkvjax.cache.host_table import HostTable, TableSizes
from pkvjax.cache.kv_cache import KVCache
from pkvjax.decoding.model import FlatModel
from pkvjax.engine import steps
from pkvjax.engine.options import Kind, Processors, pack_history
from pkvjax.engine.progress import Progress
from pkvjax.engine.scheduler import Step

_CHANGES_AT_ONCE = 4096


@dataclasses.dataclass
class _State:
    layers: steps.Layers
    block_tables: steps.BlockTables
    last: steps.LastTokens


class Runner:
    """Dispatches steps, and never waits for one. It makes the pools when they are needed."""

    def __init__(
        self, sizes: TableSizes, vocab_size: int, new_cache: Callable[[], KVCache]
    ) -> None:
        self.sizes, self._vocab_size, self._new_cache = sizes, vocab_size, new_cache
        self._compiled: set[Hashable] = set()
        self._held: _State | None = None

    def allocate(self) -> _State:
        """Makes the pools, unless they are there."""
        if self._held is None:
            cache = self._new_cache()
            # `jit` compiles again if an argument becomes tied to its device, so all start so.
            cache = jax.device_put(cache, jax.tree.map(lambda x: x.sharding, cache), may_alias=True)
            self._held = _State(cache.layers, cache.block_tables, cache.lengths)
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

    def cache(self, table: HostTable) -> KVCache:
        """The pools with the scheduler's table, as one cache."""
        state = self.allocate()
        sharding = state.last.sharding
        snapshot = jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
            table.snapshot(),
        )
        return KVCache(state.layers, snapshot)

    def dispatch(
        self, step: Step, model: FlatModel, table: HostTable, progress: Progress
    ) -> Callable[[], steps.Result]:
        """Starts the model on a step, and returns a function that starts whatever is left of it.

        Call that after reading the tokens of the step before, which the sampler may need.
        """
        sizes, state, shape = self.sizes, self.allocate(), step.shape
        sequences = [feed.sequence for feed in step.feeds]
        requests = [sequence.request for sequence in sequences]
        kind = Kind.of(requests, self._vocab_size)
        self._send_changes(table, progress)
        inputs = (
            model,
            state.layers,
            state.block_tables,
            state.last,
            steps.pack(step, sizes.max_seqs),
        )
        if step.loops:
            with self._first_use((shape, kind), progress, str(shape)):
                state.layers, state.last, result = steps.decode_loop(sizes, shape, kind, *inputs)
            result.copy_to_host_async()
            return lambda: result
        with self._first_use(shape, progress, str(shape)):
            state.layers, logits, rows = steps.forward(sizes, shape, *inputs)

        def draw() -> steps.Result:
            history = pack_history(sequences, shape.rows, sizes.max_seq_len)
            processors = Processors.of(requests, shape.rows)
            program = kind, tuple(x.shape for x in history), jax.tree.structure(processors)
            with self._first_use(hash(program), progress):
                state.last, result = steps.draw(
                    kind, logits, rows, state.last, *history, processors
                )
            result.copy_to_host_async()
            return result

        return draw

    def _send_changes(self, table: HostTable, progress: Progress) -> None:
        changes, state = table.take_changes(), self.allocate()
        padding = (0, 0), (0, -changes.shape[1] % _CHANGES_AT_ONCE)
        changes = np.pad(changes, padding, constant_values=state.block_tables.size)
        for start in range(0, changes.shape[1], _CHANGES_AT_ONCE):
            with self._first_use("changes", progress):
                some = changes[:, start : start + _CHANGES_AT_ONCE]
                state.block_tables = steps.set_entries(state.block_tables, some)

    def _first_use(
        self, program: Hashable, progress: Progress, name: str | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Counts the first dispatch of a program as its compilation."""
        if program in self._compiled:
            return contextlib.nullcontext()
        jax.block_until_ready(self._arrays())
        self._compiled.add(program)
        return progress.compiling(name)
