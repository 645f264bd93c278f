"""Calls from event loops. A thread takes the steps for them, for as long as there are any."""

import asyncio
import contextlib
import copy
import dataclasses
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor

from pkvjax.engine.delivery import Collector, Desk
from pkvjax.engine.progress import Progress
from pkvjax.engine.results import Chunk
from pkvjax.engine.sequence import Sequence


@dataclasses.dataclass(eq=False)
class _Call:
    collector: Collector
    sequences: Callable[[], list[Sequence]]  # may take long, as by tokenizing
    loop: asyncio.AbstractEventLoop
    news: "asyncio.Queue[list[Chunk] | None]" = dataclasses.field(default_factory=asyncio.Queue)
    is_wanted: bool = True

    def send(self, chunks: list[Chunk] | None) -> None:
        """None ends the call."""
        with contextlib.suppress(RuntimeError):  # its loop has closed, which the thread notices
            self.loop.call_soon_threadsafe(self.news.put_nowait, chunks)


class Coroutines:
    """Calls start in the order in which they came, so that a script's seeds repeat."""

    def __init__(self, desk: Desk, new_progress: Callable[[], Progress]) -> None:
        self._desk, self._new_progress = desk, new_progress
        self._lock = threading.Lock()  # never held for long
        self._new: list[_Call] = []
        self._open: list[_Call] = []
        self._is_working = False
        self._thread = ThreadPoolExecutor(1, "pkvjax-steps")

    async def run(
        self, collector: Collector, sequences: Callable[[], list[Sequence]]
    ) -> AsyncGenerator[Chunk, None]:
        call = _Call(collector, sequences, asyncio.get_running_loop())
        try:
            with self._lock:
                self._new.append(call)
            # Once the tasks that are ready have run, so that calls made together share a step.
            call.loop.call_soon(self._wake)
            while (chunks := await call.news.get()) is not None:
                for chunk in chunks:
                    yield chunk
        finally:
            call.is_wanted = False
            self._desk.close(collector)
        collector.check()

    def _wake(self) -> None:
        with self._lock:
            if not self._is_working:
                self._is_working = True
                self._thread.submit(self._work).add_done_callback(self._after_work)

    def _work(self) -> None:
        while self._new or self._open:
            while self._new:
                with self._lock:
                    self._open.append(call := self._new.pop(0))
                self._start(call)
            if self._desk.use(lambda _: self._deliver()):
                self._desk.step()

    def _start(self, call: _Call) -> None:
        """A call that is refused disturbs no other."""

        def start(_: object) -> None:
            if call.is_wanted:
                sequences = call.sequences()
                call.collector.results = [None] * len(sequences)
                self._desk.open(call.collector, sequences, self._new_progress())

        try:
            self._desk.use(start)
        except (TypeError, ValueError, RuntimeError) as error:
            call.collector.error = error
            self._end(call)

    def _deliver(self) -> bool:
        """Returns whether any call is left."""
        for call in self._open.copy():
            if call.collector.inbox and (chunks := call.collector.take()):
                call.send(chunks)
            if not (call.collector.pending and call.is_wanted) or call.loop.is_closed():
                self._end(call)
        return bool(self._open)

    def _end(self, call: _Call) -> None:
        self._open.remove(call)
        self._desk.close(call.collector)
        call.send(None)

    def _after_work(self, work: Future[None]) -> None:
        """An error in a step ends every call, each with what it has so far."""
        if (error := work.exception()) is not None:
            for call in self._open.copy():
                collector = call.collector
                for id, sequence in collector.pending.items():
                    collector.results[sequence.index] = collector.so_far(id)
                collector.error = copy.copy(error).with_traceback(error.__traceback__)  # type: ignore[assignment]
                self._end(call)
        self._desk.use(lambda _: None)
        with self._lock:
            self._is_working = False
        if self._new:
            self._wake()
