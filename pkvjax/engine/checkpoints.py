"""Where the engine publishes the states of recurrent layers, so that prefixes can be reused.

Every full page is a prefix for attention, but a state is large and is kept at few places: where
prompts are known to part, at the end of a prompt, and at the end of a sample. Each is known by its
anchor, the first page boundary in its run of `CHUNK` tokens. The delta rule's state serves every
page from there to its own length, so a prompt's or a sample's last state usually will do.
Otherwise a feed is cut where it can still serve the anchor.

A prompt that runs alone cannot be compared with the next, which will probably part from it near its
end. So it also keeps the anchors that are 1, 2, 4, 8 and so on before its last.
"""

from collections import Counter
from collections.abc import Iterator

from pallas_kernels import CHUNK
from pkvjax.cache.failure import Reason
from pkvjax.cache.host_states import HostStates
from pkvjax.cache.sizes import pages_to_checkpoint
from pkvjax.engine.batched_sampling import device_sees_ends
from pkvjax.engine.sequence import PageKeys, Sequence


class Checkpoints:
    """The scheduler tells it of each sequence that waits, is fed or leaves."""

    def __init__(self, table: HostStates, keys: PageKeys) -> None:
        self.table, self._keys, self._chunk = table, keys, table.sizes.chunk or 1
        # For the key of each anchor, how many waiting sequences could start there.
        self._wanted: Counter[bytes] = Counter()
        self._due: dict[bytes, Sequence] = {}  # to be saved after the step that is being planned

    def note_waiting(self, sequence: Sequence, change: int) -> None:
        for _, key in self._prompt_anchors(sequence, 0):
            self._wanted[key] += change
            if not self._wanted[key]:
                del self._wanted[key]

    def is_coming(self, keys: list[bytes]) -> bool:
        """Whether the step that is being planned gives a checkpoint for one of these."""
        return not self._due.keys().isdisjoint(keys)

    def save_due(self) -> None:
        """Call it once the step that was last planned has been dispatched."""
        for sequence in self._due.values():
            self.table.save(sequence.row, *self._served(sequence, sequence.num_fed))
        self._due.clear()

    def feed_prompt(self, sequence: Sequence, count: int, *, is_alone: bool) -> int:
        """How many of `count` tokens to feed, so as not to pass a state that is worth saving."""
        start, end = sequence.num_fed, sequence.num_fed + count
        anchors = list(self._prompt_anchors(sequence, start))
        for i, (anchor, key) in enumerate(anchors):
            if anchor > end or self.table.num_free <= len(self._due):
                break
            later = len(anchors) - 1 - i
            parts = self._wanted[key] > (self._wanted[anchors[i + 1][1]] if later else 0)
            is_guess = is_alone and later.bit_count() == 1
            may_return = not later or is_guess or anchor == self._anchor(sequence.branch)
            is_wanted = parts or (may_return and self._keys.are_kept)
            if is_wanted and key not in self.table and key not in self._due:
                self._due[key] = sequence
                return min(end, self._reach(anchor)) - start
        return count

    def feed_sample(self, sequence: Sequence, start: int, count: int) -> int:
        """How many of `count` decode steps to take from `start`, so that an end can be published.

        If a sample's last state might not serve its last anchor, a copy is set aside before each
        anchor is passed. That has a private key until the sample's tokens are known.
        """
        is_needless = device_sees_ends(sequence.request) and self._chunk % self._keys.size == 0
        # With drafts the host does not know where a step starts.
        if (
            is_needless
            or sequence.num_drafts
            or not self._keys.are_kept
            or start < len(sequence.request.prompt)
        ):
            return count
        count = min(count, self._reach(self._anchor_after(start)) - start)
        anchor = self._anchor(start)
        is_passed = self._serves(start, anchor) and not self._serves(start + count, anchor)
        if is_passed and anchor >= len(sequence.request.prompt) and anchor not in sequence.spares:
            self._drop_spares(sequence, before=self._anchor(sequence.num_known - 1))
            self.table.save(sequence.row, _private(sequence, anchor))
            sequence.spares.append(anchor)
        return count

    def leave(self, sequence: Sequence, written: int) -> None:
        """Publishes what it can of the first `written` tokens, before the row is released."""
        self._due = {key: each for key, each in self._due.items() if each is not sequence}
        if sequence.fault == Reason.MODEL_LOGITS:
            for key in self._keys.of(sequence, written):
                self.table.rename(key, None)
        elif self._keys.are_kept and (anchor := self._anchor(written)):
            keys, request = self._served(sequence, written), sequence.request
            # Steps that were booked past the end have run, unless the device saw the end token.
            has_stopped = device_sees_ends(request) and sequence.finish_reason is not None
            if self._serves(written if has_stopped else sequence.most_fed(), anchor):
                self.table.keep(sequence.row, *keys)
            self.table.rename(_private(sequence, anchor), keys[0])
        self._drop_spares(sequence, before=sequence.num_fed + 1)

    def _drop_spares(self, sequence: Sequence, before: int) -> None:
        while sequence.spares and sequence.spares[0] < before:
            self.table.rename(_private(sequence, sequence.spares.pop(0)), None)

    def _prompt_anchors(self, sequence: Sequence, start: int) -> Iterator[tuple[int, bytes]]:
        """Those after `start` from which the prompt could be continued, with their keys."""
        last = sequence.request.first_scored
        keys = self._keys.of(sequence, last)
        while (start := self._anchor_after(start)) <= last:
            yield start, keys[start // self._keys.size - 1]

    def _served(self, sequence: Sequence, length: int) -> list[bytes]:
        """The keys of the pages from the last anchor within `length` on."""
        return self._keys.of(sequence, length)[self._anchor(length) // self._keys.size - 1 :]

    def _anchor(self, length: int) -> int:
        """The last anchor within `length` tokens, or 0."""
        size = self._keys.size
        return size * pages_to_checkpoint(length - length % size, size, CHUNK)

    def _anchor_after(self, length: int) -> int:
        size = self._keys.size
        own, later = (size * pages_to_checkpoint(x, size, CHUNK) for x in (length, length + CHUNK))
        return own if own > length else later

    def _reach(self, anchor: int) -> int:
        """The longest row whose state can be cut back to `anchor`."""
        return anchor - anchor % self._chunk + self._chunk - 1

    def _serves(self, length: int, anchor: int) -> bool:
        return anchor <= length <= self._reach(anchor)


def _private(sequence: Sequence, anchor: int) -> bytes:
    return b"spare of sample %d at %d" % (sequence.id, anchor)
