"""How results reach their callers, who all share the engines' steps.

Every sample belongs to a collector. Whoever waits for a result takes the next step, for everyone.
The lock is held to dispatch and to collect, but not while the device works.
"""

import contextlib
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from pkvjax.engine.interrupts import uninterrupted
from pkvjax.engine.progress import Progress
from pkvjax.engine.replicas import Replicas, wait_for_any
from pkvjax.engine.results import Chunk, Completion
from pkvjax.engine.sequence import Sequence
from pkvjax.text.tokenizer import Tokenizer

Value = TypeVar("Value")


class Collector:
    """The samples of one call, or of all the calls of `submit`."""

    def __init__(self, tokenizer: Tokenizer | None, *, streams: bool = False) -> None:
        self._tokenizer, self.streams = tokenizer, streams
        self.pending: dict[int, Sequence] = {}  # by id, those that are yet to be given out whole
        self.inbox: dict[int, Sequence] = {}  # those of them with news
        self.results: list[Any] = []  # of a call, with None for each that is missing
        self.error: Exception | None = None  # the first

    def add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.pending[sequence.id], sequence.inbox = sequence, self.inbox
            if sequence.is_done:
                self.inbox[sequence.id] = sequence

    def forget(self, ids: Iterable[int]) -> None:
        for each in ids:
            self.pending.pop(each, None)
            self.inbox.pop(each, None)

    def so_far(self, id: int) -> Completion | None:
        return self.pending[id].completion(self._tokenizer) if id in self.pending else None

    def take(self, progress: Progress | None = None) -> list[Chunk]:
        """Reads a call's news into `results`, or if it streams, returns them a step at a time."""
        steps: dict[int, list[Chunk]] = {}
        wants_every_token = self.streams or (progress is not None and progress.has_bar)
        for sequence in self.inbox.values():
            if not (wants_every_token or sequence.is_done):
                continue
            positions = range(sequence.num_delivered, len(sequence.logprobs))
            sequence.num_delivered = positions.stop
            if progress is not None:
                progress.advance(sequence, len(positions))
            for step, position in enumerate(positions if self.streams else ()):
                steps.setdefault(step, []).append(sequence.chunk(position))
            if sequence.fault:
                self.error = self.error or sequence.error()
            elif sequence.is_done and not self.streams:
                self.results[sequence.index] = self.so_far(sequence.id)
            if sequence.is_done:
                del self.pending[sequence.id]
        self.inbox.clear()
        return [chunk for step in steps.values() for chunk in step]

    def check(self) -> None:
        """Raises the call's error, if it had one."""
        if self.error is not None:
            if not self.streams:
                self.error.results = self.results  # type: ignore[attr-defined]
            raise self.error


class Desk:
    """The one way to the engines, for any thread."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._lock, self._depth = threading.RLock(), 0
        self._closed: list[Collector] = []
        self.progress = Progress(notices=False)  # of the latest call

    def use(self, work: Callable[[Replicas], Value]) -> Value:
        """Runs `work` while nobody else uses the engines."""
        with self._lock:
            depth = self._depth
            try:
                self._depth = depth + 1
                while self._closed and not depth:
                    with uninterrupted():
                        self._replicas.remove(self._closed.pop().pending)
                return work(self._replicas)
            finally:
                self._depth = depth

    def open(self, collector: Collector, sequences: list[Sequence], progress: Progress) -> None:
        """`progress` counts from now on, unless the call only joins work that is under way."""

        def add(replicas: Replicas) -> None:
            if progress.is_own or (replicas.is_idle and not collector.pending):
                self.progress = progress
            with uninterrupted():
                collector.add(sequences)
                replicas.add([sequence for sequence in sequences if not sequence.is_done])

        self.use(add)

    def close(self, collector: Collector) -> None:
        """Frees what is left of its samples, now if that needs no wait, or else at the next use.

        The garbage collector may close a stream in the middle of a step.
        """
        if not collector.pending:
            return
        with uninterrupted():
            self._closed.append(collector)
            if self._lock.acquire(blocking=False):
                try:
                    self.use(lambda _: None)
                finally:
                    self._lock.release()

    def step(self, progress: Progress | None = None) -> None:
        counted = progress or self.progress
        wait_for_any(self.use(lambda replicas: replicas.dispatch(counted)))
        self.use(lambda replicas: replicas.collect(counted))

    def run(
        self, collector: Collector, sequences: list[Sequence], progress: Callable[[], Progress]
    ) -> Generator[Chunk, None, None]:
        """Takes steps until `sequences` are done."""
        collector.results = [None] * len(sequences)
        with contextlib.closing(progress()) as own:
            try:
                self.open(collector, sequences, own)
                while collector.pending:
                    if not collector.inbox:
                        self.step(own)
                    yield from self.use(lambda _: collector.take(own))
            finally:
                self.close(collector)
        collector.check()
