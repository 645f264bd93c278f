"""The few shapes that steps are padded to, so that few are compiled."""

import dataclasses
from typing import NamedTuple, Self

import jax


class _Defaults(NamedTuple):
    decode_rows: tuple[int, ...]
    cheap_rows: int  # a step of this many takes little longer than reading the weights
    tokens: tuple[int, ...]  # in steps with prompt tokens, but for the largest


_CPU = _Defaults((1, 4, 8, 16, 32), 16, (64,))
_ACCELERATOR = _Defaults((1, 16, 64, 128, 192, 256), 16, (256, 2048))
_GROWTH = 4


class Shape(NamedTuple):
    """What is static about one compiled step."""

    rows: int
    tokens: int
    max_q_len: int
    has_adapters: bool = False  # and so lets each row choose its LoRA
    # If it scores given tokens, the most `top_logprobs` that it can list for them.
    scores: int | None = None
    drafts: int = 0  # the most of a row

    @property
    def is_decode(self) -> bool:
        return self.max_q_len == self.drafts + 1 and self.scores is None

    def with_drafts(self, most: int) -> Self:
        return self._replace(tokens=self.rows * (most + 1), max_q_len=most + 1, drafts=most)

    def __str__(self) -> str:
        if self.is_decode:
            drafts = " with drafts" * bool(self.drafts)
            return f"decode of {self.rows} row{'s' * (self.rows > 1)}{drafts}"
        return f"prefill of {self.tokens} tokens"


@dataclasses.dataclass(frozen=True)
class Buckets:
    """The row counts of decode steps, and the token counts of steps with prompt tokens."""

    rows: tuple[int, ...]
    tokens: tuple[int, ...]
    cheap_rows: int

    @classmethod
    def create(
        cls,
        device: jax.Device,
        max_seqs: int | None,
        max_batch_tokens: int | None,
        usual: int,
        fewest_saved: int = 0,
    ) -> Self:
        """`usual` is the budget of tokens that suits the model and the device.

        A size between two powers of two is left out unless it saves `fewest_saved` rows.
        """
        defaults = _CPU if device.platform == "cpu" else _ACCELERATOR
        max_seqs = max_seqs or defaults.decode_rows[-1]
        most = max_batch_tokens or max(usual, max_seqs)
        tokens = *(size for size in defaults.tokens if 2 * size <= most), most
        sizes = (x for x in defaults.decode_rows if x.bit_count() == 1 or x // 3 >= fewest_saved)
        return cls(_ladder(tuple(sizes), min(max_seqs, most)), tokens, defaults.cheap_rows)

    @property
    def max_seqs(self) -> int:
        return self.rows[-1]

    def decode(self, rows: int, most_at_once: int) -> Shape:
        """The shape for `rows` rows, of the `most_at_once` that there have lately been.

        As they finish, it stops at the size below which a step gains less than compiling costs.
        """
        size = _round_up(max(rows, min(most_at_once, self.cheap_rows)), self.rows)
        return Shape(size, size, 1)

    def budget(self, tokens: int, decode_rows: int) -> int:
        """How many of `tokens` to take. Prompts are cut rather than leave much of a step empty.

        The smallest steps are bound by reading the weights, so more of them gain less.
        """
        size = _round_up(tokens, self.tokens)
        smaller = max((other for other in self.tokens if other < size), default=0)
        share = 3 / 4 if smaller > self.tokens[0] else 1 / 2
        return smaller if tokens <= share * size and smaller >= max(2 * decode_rows, 1) else size

    def prefill(self, tokens: int) -> Shape:
        size = _round_up(tokens, self.tokens)
        return Shape(min(size, self.max_seqs), size, size)


def _ladder(start: tuple[int, ...], top: int) -> tuple[int, ...]:
    sizes = list(start)
    while sizes[-1] < top:
        sizes.append(_GROWTH * sizes[-1])
    return (*(size for size in sizes if size < top), top)


def _round_up(count: int, sizes: tuple[int, ...]) -> int:
    return next((size for size in sizes if size >= count), sizes[-1])


def padded(count: int, smallest: int, limit: int) -> int:
    """`count`, rounded up to one of a few sizes from `smallest` to `limit`."""
    return _round_up(count, _ladder((smallest,), limit))
