"""The device's side of the engine: the weights, the cache, and every operation on them."""

import contextlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from pkvjax.cache.kv_cache import KVCache, rearranged
from pkvjax.cache.table import pages_for
from pkvjax.decoding.sampling import Sampling
from pkvjax.engine import steps
from pkvjax.engine.buckets import padded_length
from pkvjax.engine.progress import Progress
from pkvjax.engine.sequence import Sequence


class Runner:
    """Serves one call at a time, from `begin` to `end`. Between calls every row is empty.

    Only `attach`, `share` and sometimes `has_pages` wait for the device.
    """

    def __init__(self, model: Any, new_cache: Callable[[], KVCache]) -> None:
        leaves = jax.tree.leaves(model)
        self._structure: Any = jax.tree.structure(model)
        self._types = [(leaf.shape, leaf.dtype) for leaf in leaves]
        self._shardings = [leaf.sharding for leaf in leaves]
        # Weak, so that weights which the user has replaced are freed.
        self._cached_with: list[weakref.ref[Array]] = []
        self._compiled: set[Hashable] = set()
        self._new_cache = new_cache
        self._has_prefixes = self._is_busy = False
        self._weights: list[Array] = []
        self.cache = _committed(new_cache())

    def leaves_of(self, model: Any) -> list[Array]:
        """The weights of `model`, which must be able to stand in for the first model's."""
        leaves, structure = jax.tree.flatten(model)
        if self._structure != structure:
            raise ValueError(
                f"The new model, {model!r}, is not of the architecture that this LLM was made "
                "for. Make a new LLM for it."
            )
        for index, (leaf, (shape, dtype)) in enumerate(zip(leaves, self._types, strict=True)):
            if (leaf.shape, leaf.dtype) != (shape, dtype):
                name = jax.tree_util.keystr(jax.tree.leaves_with_path(model)[index][0])
                raise ValueError(
                    f"The new model{name} is {leaf.dtype}{list(leaf.shape)}, but this LLM was "
                    f"made for {dtype}{list(shape)}. Cast the weights, or make a new LLM."
                )
        return leaves

    def clear_prefixes(self) -> None:
        if self._has_prefixes:
            self.cache = self.cache.clear_prefixes()
            self._has_prefixes = False

    def begin(self, model: Any, sampling: Sampling, progress: Progress) -> None:
        """Starts a call. Prefixes are dropped if the weights have changed, in place or not."""
        self.end()
        leaves = self.leaves_of(model)
        if [id(ref()) for ref in self._cached_with] != list(map(id, leaves)):
            self.clear_prefixes()
        # A NumPy array can change unseen, so it always counts as new.
        self._cached_with = [weakref.ref(leaf) for leaf in leaves if isinstance(leaf, jax.Array)]
        self._weights = jax.device_put(leaves, self._shardings, may_alias=True)
        self._sampling, self._progress = jax.device_put(sampling), progress
        self._sampling_kind = jax.tree.structure(sampling)
        zeros = np.zeros(self.cache.max_seqs, np.int32)
        self._drawn = jax.device_put(zeros, self.cache.lengths.sharding)
        # At least this many pages are free. Who else lists a released page only the device knows.
        self._free, self._free_is_exact = self.cache.num_pages, True
        self._is_busy = True

    def end(self) -> None:
        """Empties every row, in whatever state an error or an interrupt has left them."""
        if self._is_busy:
            if any(leaf.is_deleted() for leaf in jax.tree.leaves(self.cache)):
                # A step had taken the old cache, and was interrupted before it gave the new one.
                self.cache = _committed(self._new_cache())
            elif np.asarray(self.cache.lengths).any():
                self.cache = self.cache.release(np.ones(self.cache.max_seqs, bool))
        self._weights, self._is_busy = [], False

    def has_pages(self, count: int) -> bool:
        if count > self._free and not self._free_is_exact:
            self._free, self._free_is_exact = int(self.cache.num_free_pages), True
        return count <= self._free

    def pages_for(self, feeds: list[steps.Feed]) -> int:
        """The free pages that `feeds` will take."""
        size = self.cache.page_size
        return sum(pages_for(start + n, size) - pages_for(start, size) for _, start, n, _ in feeds)

    def forward(self, step: steps.Step) -> tuple[Array, steps.Rows]:
        packed = steps.pack(step, self.cache.max_seqs)
        self._free -= self.pages_for(step.feeds)
        with self._first_use(step.shape, announce=True):
            self.cache, logits, rows = steps.forward(
                self._structure, step.shape, self._weights, self.cache, self._drawn, packed
            )
        return logits, rows

    def draw(self, step: steps.Step, logits: Array, rows: steps.Rows) -> Array:
        """Samples from what `forward` returned. `steps.unpack` reads the result."""
        generated, width = None, 0
        if self._sampling.process_logits is not None:
            width = self._width(max(feed.sequence.max_new_tokens for feed in step.feeds))
            generated = np.zeros((step.shape.rows, width), np.int32)
            for line, (sequence, *_) in zip(generated, step.feeds, strict=False):
                line[: len(sequence.tokens)] = sequence.tokens
        with self._first_use((self._sampling_kind, step.shape.rows, width)):
            self._drawn, result = steps.draw(self._sampling, logits, rows, generated, self._drawn)
        result.copy_to_host_async()
        return result

    def release(self, sequences: list[Sequence]) -> None:
        mask = np.zeros(self.cache.max_seqs, bool)
        mask[[sequence.row for sequence in sequences]] = True
        with self._first_use("release"):
            self.cache = self.cache.release(mask)
        self._free_is_exact = False

    def publish(self, sequences: list[Sequence]) -> None:
        """Offers for reuse the full pages of `sequences` that have been written."""
        tokens, lengths = self._known_tokens(sequences)
        self._has_prefixes = True
        with self._first_use(("publish", tokens.shape)):
            self.cache = self.cache.publish(tokens, lengths)

    def attach(self, sequences: list[Sequence]) -> list[int]:
        """Starts the empty rows of `sequences` from cached prefixes, and returns their lengths."""
        if not self._has_prefixes or all(s.num_known <= self.cache.page_size for s in sequences):
            return [0] * len(sequences)
        tokens, lengths = self._known_tokens(sequences)
        with self._first_use(("attach", tokens.shape)):
            self.cache = self.cache.attach(tokens, lengths)
        found, free = jax.device_get((self.cache.lengths, self.cache.num_free_pages))
        self._free, self._free_is_exact = int(free), True
        return [int(found[sequence.row]) for sequence in sequences]

    def share(self, forks: list[tuple[int, int, int]]) -> None:
        """For each (row, parent, length), gives the row the parent's first whole pages."""
        parents = np.arange(self.cache.max_seqs, dtype=np.int32)
        limits = np.full_like(parents, self.cache.max_seq_len)
        for row, parent, length in forks:
            parents[row], limits[row] = parent, length
        with self._first_use("share"):
            self.cache = rearranged(self.cache, parents, limits)

    def _width(self, length: int) -> int:
        return padded_length(length, self.cache.max_seq_len)

    def _known_tokens(self, sequences: list[Sequence]) -> tuple[np.ndarray, np.ndarray]:
        lengths = np.zeros(self.cache.max_seqs, np.int32)
        width = self._width(max(sequence.num_known for sequence in sequences))
        tokens = np.zeros((lengths.size, width), np.int32)
        for sequence in sequences:
            lengths[sequence.row] = length = min(sequence.num_known, width)
            tokens[sequence.row, :length] = sequence.known(0, length)
        return tokens, lengths

    def _first_use(
        self, program: Hashable, *, announce: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """Counts the first dispatch of a program as its compilation."""
        if program in self._compiled:
            return contextlib.nullcontext()
        self._compiled.add(program)
        jax.block_until_ready(self.cache)
        return self._progress.compiling(str(program) if announce else None)


def _committed(cache: KVCache) -> KVCache:
    """`jit` compiles again if an argument becomes tied to its device, so all are from the start."""
    return jax.device_put(cache, jax.tree.map(lambda leaf: leaf.sharding, cache), may_alias=True)
