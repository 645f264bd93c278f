"""A page table kept on the host, for a scheduler that plans ahead of the device.

`PageTable` answers on the device, so whoever asks it for free pages or a prefix hit must wait for
all the work in the queue. This one answers at once. Its rules are the same: rows share only full
pages, and a published page outlives its rows until the pool needs it.
"""

import dataclasses
import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from pkvjax.cache.hashing import KEY_WORDS
from pkvjax.cache.table import PageTable, pages_for


@dataclasses.dataclass(frozen=True)
class TableSizes:
    num_pages: int
    max_seqs: int
    max_seq_len: int
    page_size: int

    @property
    def width(self) -> int:
        return pages_for(self.max_seq_len, self.page_size)


def chained_keys(tokens: Int[np.ndarray, " length"], page_size: int, before: bytes) -> list[bytes]:
    """The key of each full page of `tokens`. `before` is the key of the page before, or a salt."""
    data, size = tokens.astype("<i4").tobytes(), 4 * page_size
    keys = []
    for end in range(size, len(data) + 1, size):
        before = hashlib.blake2s(before + data[end - size : end], digest_size=16).digest()
        keys.append(before)
    return keys


class HostTable:
    """Which row lists which pages. The device learns of it through `take_changes`.

    Without `keep_prefixes`, a published page can be found only while some row lists it.
    """

    def __init__(self, sizes: TableSizes, *, keep_prefixes: bool) -> None:
        self.sizes, self._keep_prefixes = sizes, keep_prefixes
        self._rows: list[list[int]] = [[] for _ in range(sizes.max_seqs)]
        self._lengths = [0] * sizes.max_seqs
        self._holders = [0] * sizes.num_pages
        self._empty = list(reversed(range(sizes.num_pages)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._changes: dict[int, int] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._cached)

    def pages_of(self, row: int) -> list[int]:
        return self._rows[row]

    def find(self, keys: Sequence[bytes]) -> list[int]:
        """The published pages with these keys, up to the first that is missing."""
        pages = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            pages.append(page)
        return pages

    def pages_to_start(self, found: list[int], length: int) -> int:
        """The free pages that an empty row takes, to hold `length` tokens that begin as `found`."""
        in_use = sum(self._holders[page] > 0 for page in found)
        return pages_for(length, self.sizes.page_size) - in_use

    def pages_to_grow(self, row: int, length: int) -> int:
        """The free pages that `grow` takes."""
        return max(pages_for(length, self.sizes.page_size) - len(self._rows[row]), 0)

    def attach(self, row: int, found: list[int]) -> None:
        """Starts an empty row with pages that `find` gave."""
        for page in found:
            self._cached.pop(page, None)
        self._list(row, found)

    def grow(self, row: int, length: int) -> None:
        """Makes room in a row for `length` tokens. The caller has seen that there are pages."""
        self._lengths[row] = max(self._lengths[row], length)
        if count := self.pages_to_grow(row, length):
            self._list(row, [self._take_page() for _ in range(count)])

    def publish(self, row: int, first: int, keys: Sequence[bytes]) -> None:
        """Gives keys to the row's pages from `first` on. A key that is known keeps its page."""
        for page, key in zip(self._rows[row][first : first + len(keys)], keys, strict=True):
            if self._page_of.setdefault(key, page) == page:
                self._key_of[page] = key

    def unpublish(self, row: int) -> None:
        """Keeps rows that start later from finding any of this row's pages."""
        for page in self._rows[row]:
            self._unpublished(page)

    def release(self, row: int) -> None:
        # The deepest page is evicted first, so that a prefix outlives its continuation.
        for page in reversed(self._rows[row]):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if self._keep_prefixes and page in self._key_of:
                    self._cached[page] = None
                else:
                    self._empty.append(self._unpublished(page))
        self._rows[row], self._lengths[row] = [], 0

    def take_changes(self) -> Int[np.ndarray, "2 changes"]:
        """The entries of the flattened block tables set since the last call, and their pages."""
        changes, self._changes = self._changes, {}
        return np.array([list(changes), list(changes.values())], np.int32)

    def snapshot(self) -> PageTable:
        """The table as a `KVCache` has it, in NumPy arrays. It has no keys to attach by."""
        sizes = self.sizes
        block_tables = np.full((sizes.max_seqs, sizes.width), -1, np.int32)
        for line, pages in zip(block_tables, self._rows, strict=True):
            line[: len(pages)] = pages
        free, published = np.zeros(sizes.num_pages, np.int32), np.zeros(sizes.num_pages, bool)
        free[: self.num_free] = [*reversed(self._cached), *self._empty]
        published[list(self._key_of)] = self._keep_prefixes
        lengths = np.array(self._lengths, np.int32)
        arrays: dict[str, Any] = {
            "block_tables": block_tables,
            "lengths": lengths,
            "written": lengths.copy(),
            "free": free,
            "num_free": np.array(self.num_free, np.int32),
            "keys": np.zeros((sizes.num_pages, KEY_WORDS), np.uint32),
            "published": published,
            "epoch": np.zeros((), np.int32),
            "failure": np.zeros(3, np.int32),
        }
        return PageTable(**arrays, page_size=sizes.page_size, max_seq_len=sizes.max_seq_len)

    def _list(self, row: int, pages: list[int]) -> None:
        first = row * self.sizes.width + len(self._rows[row])
        self._changes.update(enumerate(pages, first))
        self._rows[row] += pages
        for page in pages:
            self._holders[page] += 1

    def _take_page(self) -> int:
        if self._empty:
            return self._empty.pop()
        return self._unpublished(self._cached.popitem(last=False)[0])

    def _unpublished(self, page: int) -> int:
        if (key := self._key_of.pop(page, None)) is not None:
            del self._page_of[key]
        return page
