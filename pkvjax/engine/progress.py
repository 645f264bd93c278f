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


def is_watched() -> bool:
    """Whether standard error is a terminal or a notebook, rather than a log."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    """Counts a call's work. `notices` says when it is compiling, and `bar` shows its tokens."""

    def __init__(self, sequences: list[Sequence], *, notices: bool, bar: bool) -> None:
        self.stats = Stats()
        self._notices = notices
        self._start = time.perf_counter()
        self._num_done, self._num_sequences = 0, len(sequences)
        total = sum(sequence.max_new_tokens for sequence in sequences)
        self._bar: Any = tqdm(desc=self._title(), total=total, unit=" tokens") if bar else None

    def _title(self) -> str:
        return f"{self._num_done}/{self._num_sequences} done"

    def advance(self, sequences: list[Sequence]) -> None:
        """Notes that each of `sequences` has one more token."""
        self.stats.generated_tokens += len(sequences)
        self.stats.seconds = time.perf_counter() - self._start - self.stats.compile_seconds
        if self._bar is not None:
            for sequence in sequences:
                if sequence.finish_reason:
                    self._num_done += 1
                    self._bar.total -= sequence.max_new_tokens - len(sequence.tokens)
            self._bar.set_description(self._title(), refresh=False)
            self._bar.update(len(sequences))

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
