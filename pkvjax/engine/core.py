"""The engine: the samples under way, and the steps that advance them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from pkvjax.cache.failure import Failure, OutOfPagesError, Reason, raise_failure
from pkvjax.cache.kv_cache import KVCache
from pkvjax.engine import steps
from pkvjax.engine.interrupts import uninterrupted
from pkvjax.engine.progress import Progress
from pkvjax.engine.runner import Outcome, Runner
from pkvjax.engine.scheduler import Scheduler, Step
from pkvjax.engine.sequence import Sequence
from pkvjax.engine.weights import Weights


class Engine:
    """Runs one step ahead: it dispatches a step, and then reads the tokens of the one before.

    A sample's tokens on the host are all that it needs to go on. So after new weights, an error or
    an interrupt, the engine forgets every page and computes its samples again.
    """

    def __init__(
        self, weights: Weights, runner: Runner, new_scheduler: Callable[[], Scheduler]
    ) -> None:
        self.weights, self._runner, self._new_scheduler = weights, runner, new_scheduler
        self.sizes = runner.cache_shape.sizes[0]
        self.live: dict[int, Sequence] = {}  # by id, oldest first
        self._num_weight_changes = 0
        self._scheduler = new_scheduler()
        self._in_flight: tuple[Step, Outcome] | None = None
        self._unwanted: list[int] = []
        self._is_consistent, self._is_busy = True, False

    @property
    def cache(self) -> KVCache:
        with self._changing():
            return self._runner.cache(self._scheduler.tables)

    def add(self, sequences: Iterable[Sequence], inbox: dict[int, Sequence]) -> None:
        self.weights.doubt()
        with self._changing(), uninterrupted():
            for sequence in sequences:
                self.live[sequence.id], sequence.inbox = sequence, inbox
                self._scheduler.add(sequence)

    def remove(self, ids: Iterable[int]) -> None:
        """Ends those of `ids` that are under way."""
        self._unwanted += ids
        # The garbage collector can close a stream in the middle of a step.
        if not self._is_busy:
            with self._changing(), uninterrupted():
                while self._unwanted:
                    if sequence := self.live.get(self._unwanted.pop()):
                        self._retire(sequence)

    def set_model(self, model: Any) -> None:
        if self.weights.replace(model):
            self._runner.forget_programs()
        self._forget_old_weights()

    def refresh_weights(self) -> int:
        """Notices weights that were updated in place. Returns how often they have changed."""
        with uninterrupted():
            if self.live and self.weights.refresh():
                self._forget_old_weights()
        return self._num_weight_changes

    def release_memory(self) -> None:
        self._restart()
        self._runner.free()
        self.weights.unload()

    def step(self, progress: Progress) -> None:
        """Advances the samples. Each that gets tokens or ends is put into its inbox."""
        if self._unwanted:
            self.remove(())
        if not self.live:
            return
        self.refresh_weights()
        model = self.weights.loaded
        assert model is not None
        with self._changing(), jax.transfer_guard("allow"):
            if self._in_flight is None:
                progress.stats.preemptions += self._scheduler.preempt()
            step = self._scheduler.plan()
            finish = step and self._runner.dispatch(step, model, self._scheduler, progress)
            if self._in_flight is not None:
                self._collect(*self._in_flight, progress)
            self._in_flight = (step, finish()) if step and finish and self.live else None

    def _collect(self, step: Step, outcome: Outcome, progress: Progress) -> None:
        if outcome.failure is not None:
            _check_flag(step, outcome.failure)
        all_drawn, stats = steps.read(outcome.result, len(step.feeds)), progress.stats
        with uninterrupted():
            counts = [len(drawn.tokens) + bool(drawn.fault) for drawn in all_drawn]
            stats.steps += max(counts)
            stats.computed_tokens += sum(
                counts if step.loops else (f.num_tokens for f in step.feeds)
            )
            pairs = sorted(zip(step.feeds, all_drawn, strict=True), key=lambda x: x[0].sequence.id)
            for (sequence, _, _, draws), drawn in pairs:
                if draws and self.live.get(sequence.id) is sequence:
                    stats.generated_tokens += sequence.extend(drawn)
                    self._report(sequence)
            progress.tick()

    def _report(self, sequence: Sequence) -> None:
        if sequence.fault == Reason.MODEL_LOGITS and sequence.has_reused:
            # A NaN spreads to the earlier tokens of its step, so pages that another prompt wrote
            # may be to blame. The sample gets one more try, on pages of its own.
            self._scheduler.remove(sequence)
            sequence = dataclasses.replace(sequence, fault=0, may_reuse=False, num_cached_tokens=0)
            self.live[sequence.id] = sequence
            self._scheduler.add(sequence, first=True)
        sequence.inbox[sequence.id] = sequence
        if sequence.is_done:
            self._retire(sequence)

    def _retire(self, sequence: Sequence) -> None:
        del self.live[sequence.id]
        self._scheduler.remove(sequence)
        if not self.live:
            self._in_flight = None
            self.weights.unload()

    def _forget_old_weights(self) -> None:
        self._num_weight_changes += 1
        self._restart()

    def _restart(self) -> None:
        self._is_consistent = False
        self._runner.recover()
        self._scheduler, self._in_flight = self._new_scheduler(), None
        for sequence in self.live.values():
            self._scheduler.add(sequence)
        self._is_consistent = True

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """If an exception leaves a change half made, the next change restarts the engine first."""
        if not self._is_consistent:
            self._restart()
        try:
            self._is_consistent, self._is_busy = False, True
            yield
            self._is_consistent = True
        finally:
            self._is_busy = False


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
