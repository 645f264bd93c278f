"""Continuous batching: which sequences hold rows, and which tokens go into each step.

Sequences start in the order given. When pages run out the newest gives up its row and is computed
again later, so the oldest always advances. The scheduler counts pages and never names one.
"""

from collections import deque
from collections.abc import Iterator

from pkvjax.cache.table import pages_for
from pkvjax.engine import steps
from pkvjax.engine.buckets import Buckets
from pkvjax.engine.progress import Stats
from pkvjax.engine.runner import Runner
from pkvjax.engine.sequence import Sequence
from pkvjax.engine.steps import Feed, Step


class Scheduler:
    """Runs the sequences of one call, each of which must fit in the empty cache."""

    def __init__(
        self,
        sequences: list[Sequence],
        runner: Runner,
        buckets: Buckets,
        stats: Stats,
        *,
        prefix_caching: bool,
    ) -> None:
        self._runner, self._buckets, self._stats = runner, buckets, stats
        self._prefix_caching = prefix_caching
        self._page_size = runner.cache.page_size
        self._num_sequences = len(sequences)
        self._waiting = deque(sequences)
        self._running: list[Sequence] = []  # oldest first
        self._free_rows = list(reversed(range(buckets.max_seqs)))

    def run(self) -> Iterator[list[tuple[Sequence, int, float]]]:
        """Yields each step's new tokens and log-probabilities, for the caller to append.

        A step is dispatched before the tokens of the one before are read, so the device never waits
        for the host. The price is one spare token for a sequence that turns out to have stopped.
        """
        previous = None
        while self._waiting or self._running:
            step = self._plan()
            drawn = previous and (previous[0].feeds, self._runner.draw(*previous))
            previous = step and (step, *self._runner.forward(step))
            if drawn:
                feeds, result = drawn
                yield [
                    (feed.sequence, token, logprob)
                    for feed, token, logprob in zip(feeds, *steps.unpack(result), strict=False)
                    if feed.draws and not feed.sequence.finish_reason
                ]
        self._runner.cache.check()

    def _plan(self) -> Step | None:
        self._retire([sequence for sequence in self._running if sequence.finish_reason])
        while self._admit():
            pass
        self._share_prompts()
        while (step := self._fill()) and not self._runner.has_pages(
            self._runner.pages_for(step.feeds)
        ):
            self._preempt(self._running[-1])
        if step:
            self._stats.steps += 1
            for sequence, _, count, draws in step.feeds:
                sequence.num_fed += count
                sequence.num_drawn += draws
                self._stats.computed_tokens += count
        return step

    def _fill(self) -> Step | None:
        """A token for every decoding row, and as much of the prompts as there is room for."""
        decodes, prefills = [], []
        for sequence in self._running:
            if sequence.leader is None and sequence.num_drawn < sequence.max_new_tokens:
                if sequence.num_unfed == 1:
                    decodes.append(Feed(sequence, sequence.num_fed, 1, True))
                else:
                    prefills.append(sequence)
        if not prefills:
            shape = self._buckets.decode(len(decodes), self._num_sequences)
            return Step(shape, decodes) if decodes else None
        pending = len(decodes) + sum(sequence.num_unfed for sequence in prefills)
        step = Step(self._buckets.prefill(pending, len(decodes)), decodes)
        room = step.shape.tokens - len(decodes)
        for sequence in prefills:
            if count := min(sequence.num_unfed, room):
                draws = count == sequence.num_unfed
                step.feeds.append(Feed(sequence, sequence.num_fed, count, draws))
                room -= count
        return step

    def _admit(self) -> bool:
        """Starts what the next step has rows, tokens and pages for. True if more may now fit."""
        if not (self._waiting and self._free_rows):
            return False
        leaders = {id(s.prompt): s for s in self._running if s.leader is None}
        tokens = sum(s.num_unfed for s in self._running if s.leader is None)
        # A spare page for each row keeps a newcomer from being preempted at once.
        pages = sum(self._pages_to_come(sequence) + 1 for sequence in self._running)
        started = []
        while self._waiting and self._free_rows and tokens < self._buckets.max_tokens:
            sequence = self._waiting[0]
            if sequence.finish_reason:  # its last token arrived after it was preempted
                self._waiting.popleft()
                continue
            sequence.leader = leaders.get(id(sequence.prompt)) if self._shared(sequence) else None
            pages += self._pages_to_come(sequence)
            if self._running and not self._runner.has_pages(pages):
                break
            pages += 1
            sequence.row = self._free_rows.pop()
            self._running.append(self._waiting.popleft())
            if sequence.leader is None:
                leaders[id(sequence.prompt)] = sequence
                tokens += sequence.num_unfed
                started.append(sequence)
        if not (started and self._prefix_caching):
            return False
        found = self._runner.attach(started)
        for sequence, length in zip(started, found, strict=True):
            self._start_from(sequence, length)
        return any(found)

    def _shared(self, sequence: Sequence) -> int:
        """The tokens that samples of a prompt share: whole pages, and never its last token."""
        return (len(sequence.prompt) - 1) // self._page_size * self._page_size

    def _pages_to_come(self, sequence: Sequence) -> int:
        """The pages that a sequence will take before it draws its next token."""
        held = self._shared(sequence) if sequence.leader else sequence.num_fed
        length = sequence.num_fed + sequence.num_unfed
        return pages_for(length, self._page_size) - pages_for(held, self._page_size)

    def _share_prompts(self) -> None:
        forks = []
        for sequence in self._running:
            if sequence.leader and sequence.leader.num_fed >= (length := self._shared(sequence)):
                forks.append((sequence.row, sequence.leader.row, length))
                self._start_from(sequence, length)
        if forks:
            self._runner.share(forks)

    def _start_from(self, sequence: Sequence, length: int) -> None:
        sequence.leader, sequence.num_fed, sequence.num_published = None, length, length
        if sequence.num_drawn == 0:
            sequence.num_cached_tokens = length

    def _preempt(self, sequence: Sequence) -> None:
        self._retire([sequence])
        self._waiting.appendleft(sequence)
        self._stats.preemptions += 1

    def _retire(self, leaving: list[Sequence]) -> None:
        """Takes back the rows of `leaving`, after publishing all that others could use."""
        if self._prefix_caching:
            self._publish(leaving)
        if not leaving:
            return
        self._runner.release(leaving)
        for sequence in leaving:
            self._free_rows.append(sequence.row)
            sequence.row, sequence.num_fed, sequence.leader = -1, 0, None
        self._running = [sequence for sequence in self._running if sequence.row >= 0]

    def _publish(self, leaving: list[Sequence]) -> None:
        """Publishes rows that are leaving, and new prompts if another sequence may start.

        Hashing is slow beside a decode step, so it is put off until then.
        """
        ends = {sequence: sequence.num_known for sequence in leaving}
        if self._waiting and (leaving or self._free_rows):
            ends = {sequence: len(sequence.prompt) for sequence in self._running} | ends
        fresh = []
        for sequence, end in ends.items():
            length = min(end, sequence.num_fed) // self._page_size * self._page_size
            if length > sequence.num_published:
                sequence.num_published = length
                fresh.append(sequence)
        if fresh:
            self._runner.publish(fresh)
