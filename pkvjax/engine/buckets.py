"""The default size of the pool, and the few shapes that steps are padded to."""

import dataclasses
from typing import NamedTuple, Self

import jax

from pkvjax.cache import capacity
from pkvjax.cache.table import pages_for


class _Defaults(NamedTuple):
    decode_rows: tuple[int, ...]
    cheap_rows: int  # a step of this many takes little longer than reading the weights
    prefill_tokens: int  # the smallest step with prompt tokens; the default budget is the next


_CPU = _Defaults((1, 4, 8, 16, 32), 16, 64)
_ACCELERATOR = _Defaults((1, 16, 64, 256), 64, 512)
_GROWTH = 4

# The rest is for activations.
_SHARE_OF_ACCELERATOR = 0.8
# A CPU's memory belongs to other programs too.
_SHARE_OF_HOST = 0.25
_USUAL_HOST_BYTES = 2**30


class Shape(NamedTuple):
    """The static sizes of one compiled step."""

    rows: int
    tokens: int
    max_q_len: int

    def __str__(self) -> str:
        if self.max_q_len == 1:
            return f"decode of {self.rows} row{'s' * (self.rows > 1)}"
        return f"prefill of {self.tokens} tokens"


@dataclasses.dataclass(frozen=True)
class Buckets:
    """The row counts of decode steps, and the token counts of steps with prompt tokens."""

    rows: tuple[int, ...]
    tokens: tuple[int, ...]
    cheap_rows: int

    @classmethod
    def create(cls, device: jax.Device, max_seqs: int | None, max_batch_tokens: int | None) -> Self:
        defaults = _CPU if device.platform == "cpu" else _ACCELERATOR
        max_seqs = max_seqs or defaults.decode_rows[-1]
        budget = max_batch_tokens or max(_GROWTH * defaults.prefill_tokens, max_seqs)
        return cls(
            _ladder(defaults.decode_rows, min(max_seqs, budget)),
            _ladder((defaults.prefill_tokens,), budget),
            defaults.cheap_rows,
        )

    @property
    def max_seqs(self) -> int:
        return self.rows[-1]

    @property
    def max_tokens(self) -> int:
        return self.tokens[-1]

    def decode(self, rows: int, num_sequences: int) -> Shape:
        """The shape for `rows` rows of a call with `num_sequences` in all.

        As a call drains, it stops at the size below which a step gains less than compiling costs.
        """
        size = _round_up(max(rows, min(num_sequences, self.cheap_rows)), self.rows)
        return Shape(size, size, 1)

    def prefill(self, tokens: int, decode_rows: int) -> Shape:
        """The shape for `tokens` pending tokens. Prompts can be cut, so it may hold fewer."""
        size = _round_up(tokens, self.tokens)
        smaller = max((other for other in self.tokens if other < size), default=0)
        if 2 * tokens <= size and smaller >= max(2 * decode_rows, 1):
            size = smaller
        return Shape(min(size, self.max_seqs), size, size)


def _ladder(start: tuple[int, ...], top: int) -> tuple[int, ...]:
    sizes = list(start)
    while sizes[-1] < top:
        sizes.append(_GROWTH * sizes[-1])
    return (*(size for size in sizes if size < top), top)


def _round_up(count: int, sizes: tuple[int, ...]) -> int:
    return next((size for size in sizes if size >= count), sizes[-1])


def padded_length(length: int, limit: int) -> int:
    """One of a few widths for arrays of token ids."""
    return _round_up(length, _ladder((1024,), limit))


def default_num_pages(
    device: jax.Device, *, page_bytes: int, page_size: int, max_seqs: int, max_seq_len: int
) -> int:
    """A share of the device's free memory, but no more than all rows together can fill."""
    longest = pages_for(max_seq_len, page_size)
    free = capacity.free_bytes(device)
    if device.platform == "cpu" or free is None:
        pages = max(_USUAL_HOST_BYTES // page_bytes, longest)
        if free is not None:
            pages = min(pages, int(_SHARE_OF_HOST * free) // page_bytes)
    else:
        pages = int(_SHARE_OF_ACCELERATOR * free) // page_bytes
    return max(min(pages, max_seqs * longest), 1)
