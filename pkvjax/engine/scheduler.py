"""Continuous batching: which sequences hold rows and pages, and which tokens go into each step.

Sequences start in the order given, but that one may wait a step for a recurrent state that it can
reuse. When pages run out the newest gives up its row and is computed again later, so the oldest
always advances. Nothing here waits for the device or reads a clock, so every process of a mesh
plans the same steps.
"""

import functools
import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pkvjax.cache.failure import Reason
from pkvjax.cache.host_states import HostStates
from pkvjax.cache.host_table import HostTable, find_in_all
from pkvjax.cache.sizes import TableSizes
from pkvjax.decoding.sampler import RANKED_AT_ONCE
from pkvjax.engine.adapters import SlotTable
from pkvjax.engine.batched_sampling import needs_own_sampler
from pkvjax.engine.buckets import Buckets, Shape, padded
from pkvjax.engine.checkpoints import Checkpoints
from pkvjax.engine.cost import Cost, Load
from pkvjax.engine.drafts.briefing import Briefing
from pkvjax.engine.drafts.ledger import Ledger, Offer, Terms
from pkvjax.engine.sequence import Drawn, PageKeys, Sequence


class Feed(NamedTuple):
    """A sequence's part in a step: `num_tokens` from `start`, and whether it draws after them."""

    sequence: Sequence
    start: int
    num_tokens: int
    draws: bool
    drafts: int = 0  # for each token, in a loop
    known: int = 0  # from `Briefing.brief`


class Step(NamedTuple):
    """One dispatch."""

    shape: Shape
    feeds: list[Feed]

    @property
    def loops(self) -> bool:
        """Whether a feed's tokens go one at a time, with a draw after each."""
        return self.shape.is_decode


class Scheduler:
    """Plans steps for sequences that each fit in the empty pool."""

    def __init__(
        self,
        sizes: tuple[TableSizes, ...],
        buckets: Buckets,
        cost: Cost,
        weight_version: int = 0,
        *,
        prefix_caching: bool,
        max_adapters: int = 0,
        scores_every_token: bool = True,
        original_context: int | None = None,
        terms: Terms | None = None,
        brief: Callable[[HostTable], Briefing] | None = None,
    ) -> None:
        """Without `scores_every_token`, the model has logits only for the last token of a feed."""
        self.slots, self._scores_every_token = SlotTable(max_adapters), scores_every_token
        self.weight_version, self._original_context = weight_version, original_context
        self.tables = [HostTable(x, keep_prefixes=prefix_caching) for x in sizes if not x.chunk]
        self._buckets, self._cost, self._page_size = buckets, cost, sizes[0].page_size
        self._keys, self._checkpoints = PageKeys(self._page_size, prefix_caching), None
        if sizes[-1].chunk:
            self._checkpoints = Checkpoints(HostStates(sizes[-1]), self._keys)
            self.tables.append(self._checkpoints.table)
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._running: dict[Sequence, None] = {}  # oldest first
        self._free_rows = list(range(sizes[0].max_seqs))  # a heap, so that rows start from 0
        self._started: list[Sequence] = []
        # Since there were last no sequences.
        self._most_at_once, self._has_adapters = 0, False
        self._ledger = terms and Ledger(terms)
        self.briefing = brief and brief(self.tables[0])

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        if not (first or self._waiting or self._running):
            self._most_at_once, self._has_adapters = 0, False
            self._ledger = self._ledger and Ledger(self._ledger.terms)
        self._has_adapters |= sequence.request.adapter is not None
        sequence.salt = self._keys.salt(request := sequence.request, self.weight_version)
        sequence.planned = sequence.num_known + (request.targets is not None)
        sequence.limit, original = request.max_new_tokens, self._original_context
        if original and sequence.planned > original:
            sequence.salt += b"long"
        elif original:
            sequence.limit = min(sequence.limit, original + 1 - len(request.prompt))
        sequence.row, sequence.num_fed, sequence.num_drawn = -1, 0, len(sequence.tokens)
        sequence.num_drafts = sequence.num_briefed = 0
        sequence.spares.clear()
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=not first)
        self._most_at_once = max(self._most_at_once, len(self._waiting) + len(self._running))
        if self._checkpoints:
            self._checkpoints.note_waiting(sequence, 1)

    def renew(self, weight_version: int) -> None:
        """The running sequences go on from their pages, which no other will find any more."""
        self.weight_version = weight_version
        for sequence in list(self._waiting):
            self._stop_waiting(sequence)
            self.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forgets a sequence. Its full pages stay cached, for the next turn of a chat."""
        if sequence.row < 0:
            self._stop_waiting(sequence)
            return
        # The last token may have been fed too, but only as a guess that the sample goes on.
        written = min(sequence.num_fed, sequence.num_known - 1)
        if sequence.fault == Reason.MODEL_LOGITS:
            for table in self.tables:
                table.unpublish(sequence.row)
        elif self._keys.are_kept:
            self._publish(sequence, len(sequence.request.prompt) // self._page_size, written)
        if self._checkpoints:
            self._checkpoints.leave(sequence, written)
        if self.briefing:
            self.briefing.leave(sequence)
        for table in self.tables:
            table.release(sequence.row)
        if sequence.row < self._buckets.max_seqs:
            heapq.heappush(self._free_rows, sequence.row)
        self.slots.release(sequence.request.adapter)
        del self._running[sequence]
        sequence.row = -1

    def preempt(self) -> int:
        """Sends the newest back to wait until the rest have pages, and returns how many went.

        Every token that has been drawn must have reached its sequence.
        """
        count = 0
        self._free_behind_windows()
        while not self._has_pages(self._decoding(), 1):
            self.remove(sequence := next(reversed(self._running)))
            self.add(sequence, first=True)
            count += 1
        return count

    def plan(self) -> Step | None:
        """The next step, or None if there is no work or too few pages for it."""
        self._free_behind_windows()
        if self._checkpoints:
            self._checkpoints.save_due()
        elif self._waiting:
            self._free_rows_early()
        decoding = self._decoding()
        if not self._has_pages(decoding, 1):
            return None
        prefilling = [sequence for sequence in self._running if sequence.num_unfed > 1]
        feeds = [self._feed(each, self._steps(each, each.num_fed, 1)) for each in decoding]
        room = self._budget(len(feeds), prefilling) - len(feeds)
        unfinished = itertools.chain(prefilling, self._admitted())
        has_windows = any(table.sizes.window for table in self.tables)
        while room > 0 and (sequence := next(unfinished, None)):
            reach = min(table.reach(sequence.row) for table in self.tables)
            count = min(sequence.num_unfed, room, reach - sequence.num_fed)
            if sequence.request.targets is not None and not self._scores_every_token:
                count = min(count, max(sequence.request.first_scored - sequence.num_fed, 0) + 1)
            if count and self._checkpoints:
                is_alone = len(self._running) + len(self._waiting) == 1
                count = self._checkpoints.feed_prompt(sequence, count, is_alone=is_alone)
            if count:
                feeds.append(self._feed(sequence, count))
            # With windows, none starts behind an unfinished prompt, whose pages it might take.
            room = room - count if count and (feeds[-1].draws or not has_windows) else 0
        if not feeds:
            return None
        # Attention reads a prefix once only for short rows that are next to each other.
        pages_of = self.tables[0].pages_of
        feeds.sort(key=lambda feed: (feed.num_tokens > 1, pages_of(feed.sequence.row)))
        num_tokens = sum(feed.num_tokens for feed in feeds)
        scores = _most_scores(feed.sequence for feed in feeds)
        if num_tokens > len(feeds) or scores is not None:
            return Step(self._prefill(num_tokens, scores), feeds)
        return self._lengthened(Step(self._decode(len(feeds)), feeds))

    def settle(
        self, step: Step, all_drawn: list[Drawn], is_current: Callable[[Sequence], bool]
    ) -> None:
        """Counts the drafts that a step has accepted, before its tokens reach their sequences."""
        if not (step.shape.drafts and self._ledger):
            return
        self._ledger.settle(sum(x.accepted for x in all_drawn), sum(x.rejected for x in all_drawn))
        for feed, drawn in zip(step.feeds, all_drawn, strict=True):
            if is_current(sequence := feed.sequence):
                sequence.num_drafts -= feed.num_tokens * feed.drafts
                sequence.num_fed += drawn.accepted
                sequence.num_drawn += drawn.accepted

    def forecast(self) -> list[Shape]:
        """The shapes that the sequences will probably need, in that order, to compile early."""
        sequences = [*self._running, *itertools.islice(self._waiting, len(self._free_rows))]
        shapes: list[Shape] = []
        if sum(sequence.num_unfed - 1 for sequence in sequences) > self._buckets.tokens[-1]:
            scores = _most_scores(sequences)
            shapes += (self._prefill(size, scores) for size in reversed(self._buckets.tokens))
        if decoding := sum(s.request.max_new_tokens > max(s.num_drawn, 1) for s in sequences):
            plain = [self._decode(min(rows, decoding)) for rows in reversed(self._buckets.rows)]
            shapes += plain
            if self._ledger:
                shapes += (x.with_drafts(self._ledger.terms.most(x.rows)) for x in plain)
        return shapes

    def take_started(self) -> list[Sequence]:
        """Those that have got a row since the last call, and still have it."""
        started, self._started = self._started, []
        return [sequence for sequence in started if sequence.row >= 0]

    def take_copies(self) -> list[tuple[int, int]]:
        """The slots of recurrent layers to copy, in order, before the step that was planned."""
        return self._checkpoints.table.take_copies() if self._checkpoints else []

    def _prefill(self, tokens: int, scores: int | None) -> Shape:
        shape = self._buckets.prefill(tokens)
        return shape._replace(has_adapters=self._has_adapters, scores=scores)

    def _decode(self, rows: int) -> Shape:
        shape = self._buckets.decode(rows, self._most_at_once)
        return shape._replace(has_adapters=self._has_adapters)

    def _steps(self, sequence: Sequence, start: int, count: int) -> int:
        """How many of `count` decode steps from `start` one dispatch may take. At least one."""
        return self._checkpoints.feed_sample(sequence, start, count) if self._checkpoints else count

    def _stop_waiting(self, sequence: Sequence) -> None:
        del self._waiting[sequence]
        if self._checkpoints:
            self._checkpoints.note_waiting(sequence, -1)

    def _decoding(self) -> list[Sequence]:
        return [
            sequence
            for sequence in self._running
            if sequence.num_unfed == 1 and sequence.num_to_draw
        ]

    def _has_pages(self, sequences: list[Sequence], tokens: int) -> bool:
        """Whether every table has the free pages that so many more tokens of each would take."""
        most = len(sequences) * -(-tokens // self._page_size)
        if all(most <= table.num_free or table.sizes.chunk for table in self.tables):
            return True
        lengths = [(s.row, s.most_fed(tokens)) for s in sequences]
        return all(
            sum(itertools.starmap(table.pages_to_grow, lengths)) <= table.num_free
            for table in self.tables
        )

    def _free_rows_early(self) -> None:
        """Takes the rows of those whose last step is running, so that the device need not wait.

        They keep their pages until the host has the tokens to publish them by.
        """
        for sequence in self._running:
            if not sequence.num_to_draw and (row := sequence.row) < self._buckets.max_seqs:
                heapq.heappush(self._free_rows, row)
                for table in self.tables:
                    sequence.row = table.set_aside(row)

    def _free_behind_windows(self) -> None:
        """The device runs steps in order, so a later one may reuse what the one in flight reads."""
        for table in self.tables:
            for s in self._running if table.sizes.window else ():
                # Tokens that the host has not seen may follow an end, where `remove` will publish.
                length = min(s.num_fed, s.num_known - 1)
                table.free_behind_window(s.row, length, len(s.request.prompt))

    def _budget(self, num_decoding: int, prefilling: list[Sequence]) -> int:
        """The tokens that the step may hold."""
        most = self._buckets.tokens[-1]
        if len(self._waiting) > len(self._free_rows):
            # Small steps take rows in evenly, and so carry more of the decoding for free.
            most = self._buckets.prefill(max(self._cost.efficient_tokens, 2 * num_decoding)).tokens
        wanted = num_decoding + sum(sequence.num_unfed for sequence in prefilling)
        coming: set[bytes] = set()  # the pages that earlier prompts of this step will fill
        for sequence in itertools.islice(self._waiting, len(self._free_rows)):
            if wanted >= most:
                break
            keys, (found, *_) = self._find(sequence)
            new = set(keys[len(found) :]) - coming
            wanted += sequence.num_unfed - (len(keys) - len(new)) * self._page_size
            coming |= new
        return self._buckets.budget(min(wanted, most), num_decoding)

    def _find(self, sequence: Sequence) -> tuple[list[bytes], list[list[int]]]:
        """The keys of a waiting sequence's pages, and its cached prefix in each table."""
        # The token whose logits are needed next is always computed.
        keys = self._keys.of(sequence, sequence.request.first_scored + len(sequence.logprobs))
        return keys, find_in_all(self.tables, keys if sequence.may_reuse else [])

    def _admitted(self) -> Iterator[Sequence]:
        """Starts waiting sequences from their cached prefixes, while there is room for them."""
        for sequence in list(itertools.islice(self._waiting, len(self._free_rows))):
            if not self.slots.has_room_for(sequence.request.adapter):
                return
            keys, found = self._find(sequence)
            usable = keys if sequence.may_reuse else []
            if self._checkpoints and self._checkpoints.is_coming(usable[len(found[0]) :]):
                continue  # a row is left free for it
            # A spare page for each running row keeps a newcomer from being preempted at once.
            if any(
                table.pages_to_start(pages, sequence.num_known) + len(self._running)
                > table.num_free
                for table, pages in zip(self.tables, found, strict=True)
                if not table.sizes.chunk
            ):
                return
            self._start(sequence, keys, found)
            yield sequence

    def _start(self, sequence: Sequence, keys: list[bytes], found: list[list[int]]) -> None:
        self._stop_waiting(sequence)
        self._running[sequence] = None
        self._started.append(sequence)
        sequence.row = heapq.heappop(self._free_rows)
        sequence.slot = self.slots.take(sequence.request.adapter)
        sequence.num_fed = len(found[0]) * self._page_size
        # The layers that see furthest may know more of the prompt than the others still hold.
        branch = len(self.tables[0].find(keys)) if len(self.tables) > 1 else 0
        sequence.branch = branch * self._page_size
        for table, pages in zip(self.tables, found, strict=True):
            table.attach(sequence.row, pages, branch)
            # A table with a window need not hold the whole prompt, and takes pages as it is fed.
            table.grow(sequence.row, sequence.num_fed if table.sizes.window else sequence.num_known)
        sequence.has_reused = sequence.num_fed > 0
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_fed

    def _feed(self, sequence: Sequence, count: int) -> Feed:
        """Puts tokens into the step, and publishes the pages of the prompt that they fill.

        A layer writes for all rows before it attends, so even a row of the same step can use them.
        """
        feed = Feed(sequence, sequence.num_fed, count, draws=count == sequence.num_unfed)
        sequence.num_fed += count
        sequence.num_drawn += feed.draws
        self._grow(sequence)
        if feed.start < len(sequence.request.prompt):
            length = min(sequence.num_fed, len(sequence.request.prompt))
            self._publish(sequence, feed.start // self._page_size, length)
        return feed

    def _grow(self, sequence: Sequence) -> None:
        for table in self.tables:
            table.grow(sequence.row, sequence.most_fed())

    def _publish(self, sequence: Sequence, first_page: int, length: int) -> None:
        keys = self._keys.of(sequence, length)[first_page:]
        for table in self.tables:
            table.publish(sequence.row, first_page, keys)

    def _lengthened(self, step: Step) -> Step:
        """One decode step, with as many more steps and drafts as time and pages allow."""
        (shape, feeds), sequences = step, [feed.sequence for feed in step.feeds]
        # A sample's first token should not wait for later ones.
        if any(not feed.draws or feed.sequence.num_drawn <= 1 for feed in feeds):
            return step
        asks_host = any(needs_own_sampler(sequence.request) for sequence in sequences)
        if asks_host and not self._ledger:
            return step
        stored = (self.tables[0].sizes.num_pages - self.tables[0].num_free) * self._page_size
        load = Load(len(feeds), sum(sequence.num_fed for sequence in sequences), stored)
        offer = self._offer(shape, load, sequences)
        steps, drafts, _ = offer or Offer(self._cost.loop_steps(shape.rows, load), 0, 0)
        if asks_host:
            steps = 1
        elif not offer and self._ledger and self._ledger.num_unsettled:
            # The counts of drafts that are still running may pay for more of them.
            steps = min(steps, self._cost.fewest_steps(self._cost.decode_seconds(shape.rows, load)))
        if self._waiting:  # for a row or for pages, which the first to finish will free
            steps = min(steps, 1 + min(x.num_to_draw for x in sequences) // (drafts + 1))
        while steps > 1 and not self._has_pages(sequences, steps * (drafts + 1) - 1):
            steps = (steps + 1) // 2
        if self._ledger and offer:
            self._ledger.take(offer._replace(steps=steps))
            shape = shape.with_drafts(self._ledger.terms.most(shape.rows))
        elif self._ledger:
            self._ledger.save(steps)
        return Step(shape, [self._longer(feed, steps, drafts) for feed in feeds])

    def _offer(self, shape: Shape, load: Load, sequences: list[Sequence]) -> Offer | None:
        if not (self._ledger and self.briefing and self._ledger.terms.most(shape.rows)):
            return None
        missed, remaining = self.briefing.missed(sequences), sum(x.num_to_draw for x in sequences)
        sign = functools.partial(self.briefing.are_copying, sequences)
        offer = self._ledger.offer(
            shape.rows, load, missed=missed, remaining=remaining, has_sign=sign
        )
        return offer if offer and self._has_pages(sequences, offer.drafts) else None

    def _longer(self, feed: Feed, steps: int, drafts: int) -> Feed:
        sequence, count, known = feed.sequence, min(steps, 1 + feed.sequence.num_to_draw), -1
        if drafts := drafts * sequence.may_reuse:
            assert self.briefing is not None
            known, sequence.has_reused = self.briefing.brief(sequence), True
            sequence.num_drafts += count * drafts
        count = self._steps(sequence, feed.start, count)
        sequence.num_fed += count - 1
        sequence.num_drawn += count - 1
        self._grow(sequence)
        return Feed(sequence, feed.start, count, True, drafts, known)


def _most_scores(sequences: Iterable[Sequence]) -> int | None:
    """`Shape.scores` for a step with these."""
    counts = [each.request.top_logprobs for each in sequences if each.request.targets is not None]
    return padded(max(counts), RANKED_AT_ONCE, 2**30) if counts else None
