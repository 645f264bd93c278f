"""One engine for each device, all with the same weights. Most often there is just one."""

import contextlib
import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import jax

from pkvjax.engine.adapters import Adapter
from pkvjax.engine.core import Engine
from pkvjax.engine.interrupts import uninterrupted
from pkvjax.engine.progress import Progress
from pkvjax.engine.sequence import PageKeys, Sequence
from pkvjax.engine.weights import Weights

_POLL_SECONDS = 2e-4


class Replicas:
    """A sequence stays on the engine that it is first given to."""

    def __init__(self, weights: Weights, engines: list[Engine], *, prefix_caching: bool) -> None:
        self.weights, self.engines = weights, engines
        self.sizes = engines[0].runner.cache_shape.sizes[0]
        self.weight_version = 0
        self._keys = PageKeys(self.sizes.page_size, prefix_caching)
        # The keys of the pages that each engine was given last, as many as it has room for.
        self._given: list[OrderedDict[bytes, None]] = [OrderedDict() for _ in engines]

    @property
    def is_idle(self) -> bool:
        return not any(engine.live for engine in self.engines)

    def add(self, sequences: list[Sequence]) -> None:
        self.weights.doubt()
        self.refresh_weights()
        for engine, own in zip(self.engines, self._shared_out(sequences), strict=True):
            engine.add(own)

    def remove(self, ids: Iterable[int]) -> None:
        for engine in self.engines:
            engine.remove(ids)
        self.unload_if_idle()

    def expect(self, adapter: Adapter) -> None:
        for engine in self.engines:
            engine.runner.bank.make_room_for(adapter)

    def update(self, model: Any, *, keep_cache: bool) -> None:
        with uninterrupted():
            self.weights.replace(model)
            self._renew(keep_cache=keep_cache)
        self.unload_if_idle()

    def refresh_weights(self) -> None:
        """Notices weights that were updated in place."""
        with uninterrupted():
            if self.weights.refresh():
                self._renew(keep_cache=False)

    def unload_if_idle(self) -> None:
        if self.is_idle:
            self.weights.unload()

    def release_memory(self) -> None:
        for engine in self.engines:
            engine.restart()
            engine.runner.free()
        self.weights.unload(copies_too=True)

    def dispatch(self, progress: Progress) -> list[Any]:
        """Gives each engine its next step. Returns what `wait_for_any` takes."""
        busy = [(index, engine) for index, engine in enumerate(self.engines) if engine.live]
        if busy:
            self.refresh_weights()
        with contextlib.ExitStack() as stack:
            for index, engine in busy:
                stack.enter_context(engine.dispatching(self.weights.on(index), progress))
        return [engine.awaited for _, engine in busy]

    def collect(self, progress: Progress) -> None:
        """From the engines that are ready."""
        for engine in self.engines:
            if engine.live and _is_ready(engine.awaited):
                engine.collect(progress)
        self.unload_if_idle()

    def _renew(self, *, keep_cache: bool) -> None:
        self.weight_version += 1
        for engine in self.engines:
            engine.renew(self.weight_version, keep_cache=keep_cache)

    def _shared_out(self, sequences: list[Sequence]) -> list[list[Sequence]]:
        """Each goes where the most of its prompt is, of the engines that are within their share."""
        if len(self.engines) == 1:
            return [sequences]
        loads, shares = (
            [len(x.live) for x in self.engines],
            [list[Sequence]() for _ in self.engines],
        )
        # The next turn of an episode should not have to move because its engine is one ahead.
        limit = -(-(sum(loads) + len(sequences)) // len(loads)) + any(loads)
        for sequence in sequences:
            sequence.salt = self._keys.salt(sequence.request, self.weight_version)
            keys = self._keys.of(sequence, sequence.request.first_scored)
            *_, index = min(
                (-sum(map(given.__contains__, keys)), loads[index], index)
                for index, given in enumerate(self._given)
                if loads[index] < limit
            )
            shares[index].append(sequence)
            loads[index] += 1
            self._remember(self._given[index], keys)
        return shares

    def _remember(self, given: OrderedDict[bytes, None], keys: list[bytes]) -> None:
        for key in reversed(keys):
            given[key] = given.pop(key, None)
        while len(given) > self.sizes.num_pages:
            given.popitem(last=False)


def wait_for_any(awaited: list[Any]) -> None:
    """Until an engine has something to collect. It changes nothing, and so needs no lock."""
    if len(awaited) == 1:
        # `collect` meets any error again, where the engine can recover from it.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.block_until_ready(awaited)
    while len(awaited) > 1 and not any(map(_is_ready, awaited)):
        time.sleep(_POLL_SECONDS)


def _is_ready(array: Any) -> bool:
    return array is None or array.is_ready()
