"""What a call reports: a progress bar while it runs, and its statistics afterwards."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterator
from typing import Any

from tqdm.auto import tqdm

from pkvjax.engine.sequence import Sequence


@dataclasses.dataclass
class Stats:
    """The work of one call. `seconds` leaves out `compile_seconds`."""

    generated_tokens: int = 0
    computed_tokens: int = 0
    steps: int = 0
    preemptions: int = 0
    seconds: float = 0.0
    compile_seconds: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


def is_shown(progress: bool | None) -> bool:
    """By default, progress is shown if standard error is a terminal or a notebook, and no log."""
    if progress is not None:
        return progress
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    """Counts a call's work. `notices` says when it is compiling, and a bar shows `watched`."""

    def __init__(
        self, *, notices: bool, watched: list[Sequence] | None = None, is_own: bool = False
    ) -> None:
        """Without `is_own`, it goes on counting for later calls until the engine is idle."""
        self.stats, self.is_own = Stats(), is_own
        self._notices = notices
        self._start = time.perf_counter()
        self._num_done, self._num_sequences = 0, len(watched or ())
        self._bar: Any = None
        if watched is not None:
            total = sum(map(_most_tokens, watched))
            self._bar = tqdm(desc=self._title(), total=total, unit=" tokens")

    @property
    def has_bar(self) -> bool:
        return self._bar is not None

    def _title(self) -> str:
        return f"{self._num_done}/{self._num_sequences} done"

    def tick(self) -> None:
        self.stats.seconds = time.perf_counter() - self._start - self.stats.compile_seconds

    def advance(self, sequence: Sequence, count: int) -> None:
        """Shows that a sequence has `count` more tokens."""
        if self._bar is not None:
            if sequence.is_done:
                self._num_done += 1
                self._bar.total -= _most_tokens(sequence) - len(sequence.logprobs)
                self._bar.set_description(self._title(), refresh=False)
            self._bar.update(count)

    @contextlib.contextmanager
    def compiling(self, what: str | None) -> Iterator[None]:
        """Times a compilation, and announces it if it is long enough to have a name."""
        start = time.perf_counter()
        with contextlib.ExitStack() as notice:
            if what and self._bar is not None:
                self._bar.set_postfix_str(f"compiling {what}")
                notice.callback(self._bar.set_postfix_str, "")
            elif what and self._notices:
                line = tqdm(desc=f"compiling {what}", bar_format="{desc}", leave=False)
                notice.enter_context(line)
            yield
        self.stats.compile_seconds += time.perf_counter() - start

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _most_tokens(sequence: Sequence) -> int:
    request = sequence.request
    return request.max_new_tokens if request.targets is None else len(request.targets)
