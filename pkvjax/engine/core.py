"""The engine of one device or mesh: the samples under way, and the steps that advance them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from pkvjax.cache.failure import Failure, OutOfPagesError, Reason, raise_failure
from pkvjax.cache.kv_cache import KVCache
from pkvjax.decoding.model import FlatModel
from pkvjax.engine import feeds, scoring
from pkvjax.engine.interrupts import uninterrupted
from pkvjax.engine.progress import Progress
from pkvjax.engine.runner import Outcome, Runner
from pkvjax.engine.scheduler import Scheduler, Step
from pkvjax.engine.sequence import Sequence


class _Dispatched(NamedTuple):
    step: Step
    weight_version: int
    retried: set[Sequence]  # have started again since, and so take nothing of it
    finish: Callable[[], Outcome]


class Engine:
    """Runs one step ahead: it dispatches a step, and then collects the tokens of the one before.

    Anything else may be done between the two. A sample's tokens on the host are all that it needs
    to go on. So after new weights, an error or an interrupt, the engine forgets every page and
    computes its samples again.
    """

    def __init__(self, runner: Runner, new_scheduler: Callable[[int], Scheduler]) -> None:
        self.runner, self._new_scheduler = runner, new_scheduler
        self.live: dict[int, Sequence] = {}  # by id, oldest first
        self._weight_version = 0
        self._scheduler = new_scheduler(0)
        self._running: tuple[_Dispatched, Outcome] | None = None
        self._next: _Dispatched | None = None
        self._is_consistent = True

    @property
    def cache(self) -> KVCache:
        with self._changing():
            return self.runner.cache(self._scheduler.tables)

    @property
    def awaited(self) -> Any:
        """An array that `collect` would wait for, or None."""
        return self._running and self._running[1].result.drawn

    def add(self, sequences: Iterable[Sequence]) -> None:
        with self._changing(), uninterrupted():
            for sequence in sequences:
                self.live[sequence.id] = sequence
                self._scheduler.add(sequence)

    def remove(self, ids: Iterable[int]) -> None:
        """Ends those of `ids` that are under way."""
        with self._changing(), uninterrupted():
            for sequence in filter(None, map(self.live.get, ids)):
                self._retire(sequence)

    def renew(self, weight_version: int, *, keep_cache: bool) -> None:
        """For new weights."""
        self._weight_version = weight_version
        if not keep_cache:
            return self.restart()
        with self._changing():
            self._scheduler.renew(weight_version)

    def restart(self) -> None:
        self._is_consistent = False
        self.runner.recover()
        self._scheduler = self._new_scheduler(self._weight_version)
        self._running = self._next = None
        for sequence in self.live.values():
            self._scheduler.add(sequence)
        self._is_consistent = True

    @contextlib.contextmanager
    def dispatching(self, model: FlatModel, progress: Progress) -> Iterator[None]:
        """Plans a step on entry and dispatches it on exit, so that engines compile side by side."""
        with self._changing(), jax.transfer_guard("allow"):
            if self._running is None and self._next is None:
                progress.stats.preemptions += self._scheduler.preempt()
            if step := None if self._next else self._scheduler.plan():
                self.runner.prepare(step.shape, model, self._scheduler, progress)
            yield
            if step:
                finish = self.runner.dispatch(step, model, progress)
                self._next = _Dispatched(step, self._weight_version, set(), finish)

    def collect(self, progress: Progress) -> None:
        """Each sample that gets tokens or ends is put into its inbox."""
        with self._changing(), jax.transfer_guard("allow"):
            if self._running is not None:
                self._read(*self._running, progress)
            self._running, self._next = self._next and (self._next, self._next.finish()), None

    def _read(self, dispatched: _Dispatched, outcome: Outcome, progress: Progress) -> None:
        (step, version, retried, _), stats = dispatched, progress.stats
        if outcome.failure is not None:
            _check_flag(step, outcome.failure)
        all_drawn = feeds.read(outcome.result, len(step.feeds))
        news = [
            (feed, drawn)
            for feed, drawn in zip(step.feeds, all_drawn, strict=True)
            if feed.draws and feed.sequence.request.targets is None
        ]
        news += scoring.read(outcome.scores, step.feeds) if outcome.scores else ()

        def is_current(sequence: Sequence) -> bool:
            return sequence.id in self.live and sequence not in retried

        with uninterrupted():
            self._scheduler.settle(step, all_drawn, is_current)
            counts = [len(drawn.tokens) + bool(drawn.fault) - drawn.accepted for drawn in all_drawn]
            drafted = sum(drawn.drafted for drawn in all_drawn)
            stats.drafted_tokens += drafted
            stats.accepted_tokens += sum(drawn.accepted for drawn in all_drawn)
            stats.steps += max(counts)
            stats.computed_tokens += drafted + sum(
                counts if step.loops else (f.num_tokens for f in step.feeds)
            )
            for (sequence, start, *_), drawn in sorted(news, key=lambda x: x[0].sequence.id):
                if not is_current(sequence):
                    continue
                if sequence.request.targets is None:
                    stats.generated_tokens += sequence.extend(drawn, version)
                else:
                    sequence.add_scores(drawn, start, version)
                self._report(sequence)
            progress.tick()

    def _report(self, sequence: Sequence) -> None:
        if sequence.fault == Reason.MODEL_LOGITS and sequence.has_reused:
            # A NaN spreads to the earlier tokens of its step, so a draft or another prompt's pages
            # may be to blame. The sample gets one more try, without them.
            self._scheduler.remove(sequence)
            sequence.fault, sequence.may_reuse, sequence.num_cached_tokens = 0, False, 0
            self._start_again(sequence)
        elif len(sequence.tokens) == sequence.limit and not sequence.is_done:
            self._scheduler.remove(sequence)  # it has outgrown longrope's original context
            self._start_again(sequence)
        sequence.inbox[sequence.id] = sequence
        if sequence.is_done:
            self._retire(sequence)

    def _start_again(self, sequence: Sequence) -> None:
        self._scheduler.add(sequence, first=True)
        if self._next is not None:
            self._next.retried.add(sequence)

    def _retire(self, sequence: Sequence) -> None:
        del self.live[sequence.id]
        self._scheduler.remove(sequence)
        if not self.live:
            self._running = self._next = None

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """If an exception leaves a change half made, the next change restarts the engine first."""
        if not self._is_consistent:
            self.restart()
        self._is_consistent = False
        yield
        self._is_consistent = True


def _check_flag(step: Step, failure: Failure) -> None:
    """Raises what a user's model met in its cache. No token of that step can be trusted."""
    try:
        raise_failure(failure)
    except (OutOfPagesError, ValueError, FloatingPointError) as error:
        ids = sorted(feed.sequence.id for feed in step.feeds)
        error.add_note(
            f"The model met this in a step of the samples {ids}. The cache that LLM gives it has "
            "only the rows of that step, and no free pages."
        )
        raise
