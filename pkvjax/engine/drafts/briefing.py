"""What the host tells a drafter about a row, the first time that the row has drafts.

The device adds every token that it draws to its row of the history, and the host sends those that
came before. Its last columns hold earlier samples of the same prompt, for lookup.
"""

from collections import OrderedDict

import numpy as np
from jaxtyping import Int

from pkvjax.cache.host_table import HostTable
from pkvjax.engine.drafts.lookup import LONGEST_MATCH
from pkvjax.engine.sequence import Sequence

EARLIER_TOKENS = 2**14  # of one prompt's samples
_KEPT_TOKENS = 2**22  # of all prompts' samples
_WATCHED_ROWS = 4
_NONE = np.zeros(0, np.int32)


class EarlierSamples:
    """The latest samples of the latest prompts. They outlive a change of weights."""

    def __init__(self) -> None:
        self._by_prompt: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._size = 0

    def of(self, sequence: Sequence) -> Int[np.ndarray, " tokens"]:
        """End to end, each after the end of the prompt."""
        return self._by_prompt.get(sequence.request.digest, _NONE)

    def add(self, sequence: Sequence) -> None:
        old = self._by_prompt.pop(sequence.request.digest, _NONE)
        start = max(len(sequence.request.prompt) - LONGEST_MATCH, 0)
        own = sequence.known(start, start + EARLIER_TOKENS)
        new = np.concatenate([old[max(len(old) + len(own) - EARLIER_TOKENS, 0) :], own])
        self._by_prompt[sequence.request.digest] = new
        self._size += len(new) - len(old)
        while self._size > _KEPT_TOKENS:
            self._size -= len(self._by_prompt.popitem(last=False)[1])


class Briefing:
    """With `earlier` it is for lookup. A drafter that `shares_pages` has a prefix cache too."""

    def __init__(
        self, table: HostTable, earlier: EarlierSamples | None, shares_pages: bool
    ) -> None:
        self._table, self._earlier, self._shares_pages = table, earlier, shares_pages
        self._entries: list[np.ndarray] = []

    def missed(self, sequences: list[Sequence]) -> int:
        """About how many of their tokens a smaller model has yet to see."""
        fed, size = sum(x.num_fed - x.num_briefed for x in sequences), self._table.sizes.page_size
        used = self._table.sizes.num_pages - self._table.num_free
        return min(fed, used * size) if self._shares_pages else fed

    def are_copying(self, sequences: list[Sequence]) -> bool:
        """Whether lookup would just have been right for one of the first few."""
        if self._earlier is None:
            return False
        for sequence in sequences[:_WATCHED_ROWS]:
            own = sequence.known(0, sequence.num_known)
            seen = np.concatenate([self._earlier.of(sequence), own[:-1]]).tobytes()
            if own[-LONGEST_MATCH:].tobytes() in seen:
                return True
        return False

    def brief(self, sequence: Sequence) -> int:
        """For lookup, the tokens of earlier samples. Else where to start, or -1 to go on."""
        known = -1
        if not sequence.num_briefed:
            self._send(sequence.row, 0, sequence.known(0, sequence.num_known))
            pages, is_marked = self._table.pages_of(sequence.row), self._table.marked.__contains__
            full = pages[: (sequence.num_known - 1) // self._table.sizes.page_size]
            known = [*map(is_marked, full), False].index(False) * self._table.sizes.page_size
            sequence.num_briefed, sequence.earlier = sequence.num_known, _NONE
            self._mark(sequence)
        sequence.num_briefed = sequence.num_known
        if self._earlier is None:
            return known
        if (earlier := self._earlier.of(sequence)) is not sequence.earlier:
            self._send(sequence.row, -len(earlier), earlier)
            sequence.earlier = earlier
        return len(earlier)

    def leave(self, sequence: Sequence) -> None:
        """Before its row is released."""
        self._mark(sequence)
        if self._earlier and sequence.finish_reason and len(sequence.tokens) > 1:
            self._earlier.add(sequence)

    def take_entries(self) -> Int[np.ndarray, "3 entries"]:
        """The rows, columns and tokens to set in the history before the next step."""
        entries, self._entries = self._entries, []
        return np.hstack([np.zeros((3, 0), np.int32), *entries])

    def _mark(self, sequence: Sequence) -> None:
        if self._shares_pages:
            count = max(sequence.num_briefed - 1, 0) // self._table.sizes.page_size
            self._table.marked.update(self._table.pages_of(sequence.row)[:count])

    def _send(self, row: int, first: int, tokens: np.ndarray) -> None:
        """A negative column counts from the end."""
        columns = first + np.arange(len(tokens))
        self._entries.append(np.array([np.full_like(columns, row), columns, tokens], np.int32))
