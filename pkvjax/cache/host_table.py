"""A page table kept on the host, for a scheduler that plans ahead of the device.

`PageTable` answers on the device, so whoever asks it for free pages or a prefix hit must wait for
all the work in the queue. This one answers at once. In both, rows share only full pages, and a
published page outlives its rows until the pool needs it. They differ in two choices:

- Of pages that rows filled alike, this one publishes the first, and `PageTable` all of them.
- This one queues apart the pages freed behind a window in the middle of a prompt, so the two evict
  in different orders.
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import numpy as np
from jaxtyping import Int

from pkvjax.cache.device.hashing import KEY_WORDS
from pkvjax.cache.device.table import Counts, PageTable
from pkvjax.cache.sizes import TableSizes, first_column, pages_for

FREED = -1


def chained_keys(tokens: Int[np.ndarray, " length"], page_size: int, before: bytes) -> list[bytes]:
    """The key of each full page of `tokens`. `before` is the key of the page before, or a salt."""
    data, size = tokens.astype("<i4").tobytes(), 4 * page_size
    ends = range(size, len(data) + 1, size)
    return [before := blake2b(before + data[end - size : end]).digest() for end in ends]


class HostTable:
    """Which row lists which pages. The device learns of it through `take_changes`.

    Without `keep_prefixes`, a published page can be found only while some row lists it. With a
    window, a row's list has -1 for the pages that it has left behind.
    """

    def __init__(self, sizes: TableSizes, *, keep_prefixes: bool) -> None:
        self.sizes, self._keep_prefixes = sizes, keep_prefixes
        rows = 2 * sizes.max_seqs  # see `set_aside`
        self._rows: list[list[int]] = [[] for _ in range(rows)]
        self._lengths = [0] * rows
        self._firsts = [0] * rows  # the column of each row's first page
        self._branches = [0] * rows  # the column at which each left an earlier prompt
        self._holders = [0] * sizes.num_pages
        self._empty = list(reversed(range(sizes.num_pages)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        # Likewise, the published pages from the middle of prompts, which are seldom wanted again.
        self._passed: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._reused: set[int] = set()  # the published pages that a row started from, or would have
        self._changes: dict[int, int] = {}
        self.marked: set[int] = set()  # by the owner, until they are next taken

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._cached) + len(self._passed)

    def pages_of(self, row: int) -> list[int]:
        return self._rows[row]

    def find(self, keys: Sequence[bytes]) -> list[int]:
        """The pages of the longest prefix of `keys` of which all that a row needs is published."""
        count = len(keys)
        while True:
            first = self._first_column(count * self.sizes.page_size)
            known = itertools.takewhile(self._page_of.__contains__, keys[first:count])
            pages = list(map(self._page_of.__getitem__, known))
            if first == 0 or first + len(pages) == count:
                return [FREED] * first + pages
            count = first + len(pages)

    def pages_to_start(self, found: list[int], length: int) -> int:
        """The free pages that an empty row takes, for `length` tokens that begin as `found`."""
        held = found[self._first_column(len(found) * self.sizes.page_size) :]
        unused = list(map(self._holders.__getitem__, held)).count(0)
        rest = pages_for(length, self.sizes.page_size) - len(found)
        return min(rest, self.sizes.pages_to_hold(length) - len(held)) + unused

    def reach(self, row: int) -> int:
        """The length to which a row could grow with all the free pages."""
        return (len(self._rows[row]) + self.num_free) * self.sizes.page_size

    def pages_to_grow(self, row: int, length: int) -> int:
        """The free pages that `grow` takes."""
        return max(pages_for(length, self.sizes.page_size) - len(self._rows[row]), 0)

    def attach(self, row: int, found: list[int], branch: int = 0) -> None:
        """Starts an empty row with pages that `find` gave.

        `branch` is how many pages it is known to have in common with an earlier row, found or not.
        The next prompt will probably branch there too, so the window before it is worth keeping.
        """
        self._branches[row] = branch
        self._firsts[row] = first = self._first_column(len(found) * self.sizes.page_size)
        self._reused.update(found[first:])
        for page in itertools.filterfalse(self._holders.__getitem__, found[first:]):
            self._leave_queue(page)
        self._list(row, found)

    def grow(self, row: int, length: int) -> None:
        """Makes room in a row for `length` tokens. The caller has seen that there are pages."""
        self._lengths[row] = max(self._lengths[row], length)
        if count := self.pages_to_grow(row, length):
            self._list(row, [self._take_page() for _ in range(count)])

    def publish(self, row: int, first: int, keys: Sequence[bytes]) -> None:
        """Gives keys to the row's pages from `first` on. A key that is known keeps its page."""
        for page, key in zip(self._rows[row][first : first + len(keys)], keys, strict=True):
            if page != FREED and self._page_of.setdefault(key, page) == page:
                self._key_of[page] = key
        branch = self._branches[row]
        start = self._first_column(branch * self.sizes.page_size) if self.sizes.window else branch
        for key in keys[max(start - first, 0) : max(branch - first, 0)]:
            if key in self._page_of:
                self._reused.add(page := self._page_of[key])
                if page in self._passed:
                    self._cached[page] = self._passed.pop(page)

    def unpublish(self, row: int) -> None:
        """Keeps rows that start later from finding any of this row's pages."""
        for page in self._rows[row]:
            self._unpublished(page)

    def free_behind_window(self, row: int, length: int, prompt_length: int) -> None:
        """Gives back the pages that a row does not need to go on from `length` tokens.

        A hit needs the window before its end, and that is seldom in the middle of a prompt. So such
        pages queue apart, lest one long prompt flush every other prefix.
        """
        pages, first = self._rows[row], self._first_column(length)
        last_window = self._first_column(prompt_length - 1)
        for column in range(self._firsts[row], first):
            page, pages[column] = pages[column], FREED
            self._changes[row * self.sizes.width + column] = FREED
            self._let_go(page, is_useful=column >= last_window or page in self._reused)
        self._firsts[row] = max(self._firsts[row], first)

    def set_aside(self, row: int) -> int:
        """Empties a row, and returns one that has its pages but that the device does not have.

        That one can be published and released, which must happen before `row` is set aside again.
        """
        aside = row + self.sizes.max_seqs
        columns: list[Any] = [self._rows, self._lengths, self._firsts, self._branches]
        for column in columns:
            column[row], column[aside] = column[aside], column[row]
        return aside

    def release(self, row: int) -> None:
        # The deepest page is evicted first, so that a prefix outlives its continuation.
        for page in reversed(self._rows[row][self._firsts[row] :]):
            self._let_go(page, is_useful=True)
        self._rows[row], self._lengths[row], self._firsts[row] = [], 0, 0

    def take_changes(self) -> Int[np.ndarray, "2 changes"]:
        """The entries of the flattened block tables set since the last call, and their pages."""
        changes, self._changes = self._changes, {}
        return np.array([list(changes), list(changes.values())], np.int32)

    def snapshot(self) -> PageTable:
        """The table as a `KVCache` has it, in NumPy arrays. It has no keys to attach by."""
        sizes = self.sizes
        block_tables = np.full((sizes.max_seqs, sizes.width), -1, np.int32)
        for line, pages in zip(block_tables, self._rows, strict=False):
            line[: len(pages)] = pages
        free, published = np.zeros(sizes.num_pages, np.int32), np.zeros(sizes.num_pages, bool)
        free[: self.num_free] = [*reversed(self._cached), *reversed(self._passed), *self._empty]
        published[list(self._key_of)] = self._keep_prefixes
        lengths = np.array(self._lengths[: sizes.max_seqs], np.int32)
        arrays: dict[str, Any] = {
            "block_tables": block_tables,
            "lengths": lengths,
            "counts": Counts(*np.stack([lengths, lengths, *[0 * lengths] * 3])),
            "free": free,
            "num_free": np.array(self.num_free, np.int32),
            "keys": np.zeros((sizes.num_pages, KEY_WORDS), np.uint32),
            "published": published,
            "altered": np.zeros_like(published),
            "epoch": np.zeros((), np.int32),
            "failure": np.zeros(3, np.int32),
        }
        static = "page_size", "max_seq_len", "window", "chunk"
        return PageTable(**arrays, **{name: getattr(sizes, name) for name in static})

    def _first_column(self, length: int) -> int:
        return first_column(length, self.sizes.page_size, self.sizes.window)

    def _list(self, row: int, pages: list[int]) -> None:
        first = row * self.sizes.width + len(self._rows[row])
        self._changes.update(enumerate(pages, first))
        self._rows[row] += pages
        for page in pages:
            self._holders[page] += page != FREED

    def _let_go(self, page: int, *, is_useful: bool) -> None:
        self._holders[page] -= 1
        if self._holders[page] > 0:
            return
        if self._keep_prefixes and page in self._key_of:
            (self._cached if is_useful else self._passed)[page] = None
        else:
            self._empty.append(self._unpublished(page))

    def _leave_queue(self, page: int) -> None:
        self._cached.pop(page, None)
        self._passed.pop(page, None)

    def _take_page(self) -> int:
        # From the longer queue, so that neither kind of page can crowd out the other.
        queue = self._passed if len(self._passed) >= len(self._cached) else self._cached
        page = self._empty.pop() if self._empty else self._unpublished(queue.popitem(last=False)[0])
        self.marked.discard(page)
        return page

    def _unpublished(self, page: int) -> int:
        if (key := self._key_of.pop(page, None)) is not None:
            del self._page_of[key]
            self._reused.discard(page)
        return page


def find_in_all(tables: Sequence[HostTable], keys: Sequence[bytes]) -> list[list[int]]:
    """What each table finds of the longest prefix that all of them have."""
    while True:
        found = [table.find(keys) for table in tables]
        if (count := min(map(len, found))) == max(map(len, found)):
            return found
        keys = keys[:count]
