"""Continuous batching: which sequences hold rows and pages, and which tokens go into each step.

Sequences start in the order given. When pages run out the newest gives up its row and is computed
again later, so the oldest always advances. Nothing here waits for the device or reads a clock, so
every process of a mesh plans the same steps.
"""

import heapq
import itertools
from collections import OrderedDict
from typing import NamedTuple

from pkvjax.cache.failure import Reason
from pkvjax.cache.host_table import HostTable, TableSizes, chained_keys
from pkvjax.engine.buckets import Buckets, Shape
from pkvjax.engine.cost import Cost
from pkvjax.engine.options import needs_history
from pkvjax.engine.sequence import Sequence


class Feed(NamedTuple):
    """A sequence's part in a step: `num_tokens` from `start`, and whether it draws after them."""

    sequence: Sequence
    start: int
    num_tokens: int
    draws: bool


class Step(NamedTuple):
    """One dispatch. If it `loops`, a feed's tokens go one at a time, with a draw after each."""

    shape: Shape
    feeds: list[Feed]
    loops: bool


class Scheduler:
    """Plans steps for sequences that each fit in the empty pool."""

    def __init__(
        self, sizes: TableSizes, buckets: Buckets, cost: Cost, *, prefix_caching: bool
    ) -> None:
        self.table = HostTable(sizes, keep_prefixes=prefix_caching)
        self._buckets, self._cost, self._prefix_caching = buckets, cost, prefix_caching
        self._page_size = sizes.page_size
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._running: dict[Sequence, None] = {}  # oldest first
        self._free_rows = list(range(sizes.max_seqs))  # a heap, so that a call has rows from 0 on
        self._most_at_once = 0  # since there were last none

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        if not (first or self._waiting or self._running):
            self._most_at_once = 0
        sequence.row, sequence.num_fed, sequence.num_drawn = -1, 0, len(sequence.tokens)
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=not first)
        self._most_at_once = max(self._most_at_once, len(self._waiting) + len(self._running))

    def remove(self, sequence: Sequence) -> None:
        """Forgets a sequence. Its full pages stay cached, for the next turn of a chat."""
        if sequence.row < 0:
            del self._waiting[sequence]
            return
        if sequence.fault == Reason.MODEL_LOGITS:
            self.table.unpublish(sequence.row)
        elif self._prefix_caching:
            first = len(sequence.request.prompt) // self._page_size
            # The last token may have been fed too, but only as a guess that the sample goes on.
            written = min(sequence.num_fed, sequence.num_known - 1)
            self.table.publish(sequence.row, first, self._keys(sequence, written)[first:])
        self.table.release(sequence.row)
        heapq.heappush(self._free_rows, sequence.row)
        del self._running[sequence]
        sequence.row = -1

    def preempt(self) -> int:
        """Sends the newest back to wait until the rest have pages, and returns how many went.

        Every token that has been drawn must have reached its sequence.
        """
        count = 0
        while self._pages_for(self._decoding(), 1) > self.table.num_free:
            self.remove(sequence := next(reversed(self._running)))
            self.add(sequence, first=True)
            count += 1
        return count

    def plan(self) -> Step | None:
        """The next step, or None if there is no work or too few pages for it."""
        decoding = self._decoding()
        if self._pages_for(decoding, 1) > self.table.num_free:
            return None
        prefilling = [sequence for sequence in self._running if sequence.num_unfed > 1]
        feeds = [self._feed(sequence, 1) for sequence in decoding]
        room = self._budget(len(feeds), prefilling) - len(feeds)
        unfinished = iter(prefilling)
        while room > 0 and (sequence := next(unfinished, None) or self._admit()):
            feeds.append(self._feed(sequence, min(sequence.num_unfed, room)))
            room -= feeds[-1].num_tokens
        if not feeds:
            return None
        num_tokens = sum(feed.num_tokens for feed in feeds)
        if num_tokens > len(feeds):
            return Step(self._buckets.prefill(num_tokens), feeds, loops=False)
        # Attention reads a prefix once only for rows that are next to each other.
        feeds.sort(key=lambda feed: self.table.pages_of(feed.sequence.row))
        shape = self._buckets.decode(len(feeds), self._most_at_once)
        if not self._can_loop([feed.sequence for feed in feeds]):
            return Step(shape, feeds, loops=False)
        return Step(shape, self._lengthened(feeds, shape), loops=True)

    def forecast(self) -> list[Step]:
        """Steps of the shapes that the sequences will probably need, to compile early."""
        sequences = [*self._running, *itertools.islice(self._waiting, len(self._free_rows))]
        steps = []
        if sum(sequence.num_unfed - 1 for sequence in sequences) > self._buckets.tokens[-1]:
            steps += [Step(self._buckets.prefill(size), [], False) for size in self._buckets.tokens]
        if decoding := [s for s in sequences if s.request.max_new_tokens > max(s.num_drawn, 1)]:
            counts = (min(rows, len(decoding)) for rows in self._buckets.rows)
            feeds = [Feed(sequence, 0, 0, False) for sequence in decoding]
            for shape in dict.fromkeys(self._buckets.decode(n, self._most_at_once) for n in counts):
                steps.append(Step(shape, feeds, self._can_loop(decoding)))
        return steps

    def _can_loop(self, sequences: list[Sequence]) -> bool:
        return self._cost.loop_pays and not any(needs_history(s.request) for s in sequences)

    def _decoding(self) -> list[Sequence]:
        return [
            sequence
            for sequence in self._running
            if sequence.num_unfed == 1 and sequence.num_to_draw
        ]

    def _pages_for(self, sequences: list[Sequence], steps: int) -> int:
        """The free pages that further decode steps would take."""
        return sum(
            self.table.pages_to_grow(s.row, s.num_fed + min(steps, s.num_to_draw))
            for s in sequences
        )

    def _budget(self, num_decoding: int, prefilling: list[Sequence]) -> int:
        """The tokens that the step may hold. Prefix hits are not yet known, so it may get fewer."""
        wanted = num_decoding
        for sequence in (*prefilling, *itertools.islice(self._waiting, len(self._free_rows))):
            wanted += sequence.num_unfed
        return self._buckets.budget(wanted, num_decoding)

    def _admit(self) -> Sequence | None:
        """Starts the first waiting sequence from its cached prefix, if it has a row and pages."""
        if not (self._waiting and self._free_rows):
            return None
        sequence = next(iter(self._waiting))
        # The last token is always computed, since the next one comes from its logits.
        keys = self._keys(sequence, sequence.num_known - 1)
        found = self.table.find(keys) if sequence.may_reuse else []
        # A spare page for each running row keeps a newcomer from being preempted at once.
        pages = self.table.pages_to_start(found, sequence.num_known) + len(self._running)
        if pages > self.table.num_free:
            return None
        del self._waiting[sequence]
        self._running[sequence] = None
        sequence.row = heapq.heappop(self._free_rows)
        sequence.num_fed = len(found) * self._page_size
        self.table.attach(sequence.row, found)
        self.table.grow(sequence.row, sequence.num_known)
        sequence.has_reused = bool(found)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_fed
        return sequence

    def _feed(self, sequence: Sequence, count: int) -> Feed:
        """Puts tokens into the step, and publishes the pages of the prompt that they fill.

        A layer writes for all rows before it attends, so even a row of the same step can use them.
        """
        feed = Feed(sequence, sequence.num_fed, count, draws=count == sequence.num_unfed)
        sequence.num_fed += count
        sequence.num_drawn += feed.draws
        self.table.grow(sequence.row, sequence.num_fed)
        if feed.start < len(sequence.request.prompt):
            first = feed.start // self._page_size
            keys = self._keys(sequence, min(sequence.num_fed, len(sequence.request.prompt)))
            self.table.publish(sequence.row, first, keys[first:])
        return feed

    def _lengthened(self, feeds: list[Feed], shape: Shape) -> list[Feed]:
        """The feeds of one decode step, with as many more steps as time and pages allow."""
        sequences = [feed.sequence for feed in feeds]
        # A sample's first token should not wait for later ones.
        if not all(feed.draws and feed.sequence.num_drawn > 1 for feed in feeds):
            return feeds
        context = sum(sequence.num_fed for sequence in sequences)
        stored = (self.table.sizes.num_pages - self.table.num_free) * self._page_size
        more = self._cost.loop_steps(shape.rows, context, stored) - 1
        if self._waiting:  # for a row or for pages, which the first to finish will free
            more = min(more, *(sequence.num_to_draw for sequence in sequences))
        while more and self._pages_for(sequences, more) > self.table.num_free:
            more //= 2
        longer = []
        for sequence, start, _, _ in feeds:
            count = min(more, sequence.num_to_draw)
            sequence.num_fed += count
            sequence.num_drawn += count
            self.table.grow(sequence.row, sequence.num_fed)
            longer.append(Feed(sequence, start, 1 + count, draws=True))
        return longer

    def _keys(self, sequence: Sequence, length: int) -> list[bytes]:
        """The keys of the full pages among a sequence's first `length` tokens."""
        request, size = sequence.request, self._page_size
        if request.page_keys is None:
            # Without prefix caching, only the samples of one prompt find each other's pages.
            salt = b"" if self._prefix_caching else b"%16d" % sequence.id
            request.page_keys = [salt, *chained_keys(request.prompt, size, salt)]
        keys = request.page_keys[: 1 + length // size]
        if (done := (len(keys) - 1) * size) + size <= length:
            keys += chained_keys(sequence.known(done, length), size, keys[-1])
        return keys[1:]
