"""When to draft, and how much.

Drafting has a credit, in the seconds of the cost model. A step with drafts is charged what it takes
beyond a plain one, and each token that it gains is paid back. The credit also grows by a small
share of all plain steps, which pays for trying again. So drafts that are never accepted cost that
share, and little more. A sign that they would be accepted now pays for a try at once.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from pkvjax.engine.cost import MAX_LOOP_STEPS, Cost, Load

_SHARE = 0.005
_FIRST_CREDIT, _MOST_CREDIT = 3, 48  # in plain steps
_FIRST_TRIES = 2  # steps with drafts, whatever they cost
_MOST_FALSE_SIGNS = 2  # in a row, after which they are ignored
_MEMORY = 0.9  # what each dispatch leaves of the counts before it
_MOST_ROWS = 64  # with more, arithmetic is the limit, and logits take much memory
# Up to this many tokens, a step costs little more than reading the weights.
_CHEAP_TOKENS = 64
USUAL_DRAFTS, MOST_LOOKED_UP, MAX_DRAFTS = 3, 7, 15


class Terms(NamedTuple):
    """What drafting costs one `LLM`."""

    model: Cost
    drafter: Cost | None  # of a network's pass
    catches_up: bool  # on tokens for which it did not run
    asked: int | None  # `num_draft_tokens`
    step_tokens: int

    def most(self, rows: int) -> int:
        """The drafts for each row that a step of this size has room for."""
        cheap = min(max(_CHEAP_TOKENS // rows - 1, USUAL_DRAFTS), MOST_LOOKED_UP)
        wanted = self.asked or (USUAL_DRAFTS if self.drafter else cheap)
        return min(wanted, self.step_tokens // rows - 1) if rows <= _MOST_ROWS else 0


class Offer(NamedTuple):
    """Steps with drafts, for one dispatch."""

    steps: int
    drafts: int  # for each row in each
    price: float  # of each


@dataclasses.dataclass
class Ledger:
    """It goes by counts alone, so every process of a mesh decides alike."""

    terms: Terms
    num_unsettled: int = 0  # dispatches
    _credit: float | None = None
    _plain: float = 0.0  # the seconds of such a step
    _token_worth: float = 0.0
    _accepted: float = 2.0
    _rejected: float = 1.0
    _false_signs: int = 0

    def offer(
        self, size: int, load: Load, *, missed: int, remaining: int, has_sign: Callable[[], bool]
    ) -> Offer | None:
        """For a step of `size` rows, with the tokens that the drafter missed and that remain."""
        (model, drafter, catches_up, asked, _), most = self.terms, self.terms.most(size)
        plain = model.decode_seconds(size, load)
        checking = model.decode_seconds(size, load, most) - plain
        self._plain, self._token_worth = plain, plain / load.rows
        catching_up = missed * drafter.token if drafter and catches_up else 0.0
        if checking >= most * plain or catching_up > remaining * self._token_worth:
            return None
        one_pass = drafter.decode_seconds(size, load) if drafter else 0.0
        chance = self._accepted / (self._accepted + self._rejected)

        def price(drafts: int) -> float:
            return checking + (drafts + catches_up * chance**drafts) * one_pass

        def rate(drafts: int) -> float:
            return sum(chance**n for n in range(drafts + 1)) / (plain + price(drafts))

        drafts = most if asked else max(range(most, 0, -1), key=rate)
        # Whoever asks for a number knows the drafter better than the cost model does.
        own = min(price(drafts), drafts / 2 * plain) if asked else price(drafts)
        longest = min(model.loop_steps(size, load), MAX_LOOP_STEPS // (most + 1))
        fewest = min(model.fewest_steps(plain + own), longest)
        if self._credit is None:
            self._credit = max(_FIRST_CREDIT * plain, (max(_FIRST_TRIES, fewest) + 0.5) * own)
        self._credit = min(self._credit, _MOST_CREDIT * plain)
        if (paid_for := int(self._credit / own)) < fewest:
            if self.num_unsettled or self._false_signs >= _MOST_FALSE_SIGNS or not has_sign():
                return None
            self._credit, self._false_signs = fewest * own, self._false_signs + 1
        # Half is kept for the next dispatch, which is planned before this one's counts are in.
        return Offer(min(max((paid_for + 1) // 2, fewest), longest), drafts, own)

    def take(self, offer: Offer) -> None:
        assert self._credit is not None
        self._credit -= offer.steps * offer.price
        self.num_unsettled += 1

    def save(self, plain_steps: int) -> None:
        if self._credit is not None:
            self._credit += _SHARE * plain_steps * self._plain

    def settle(self, accepted: int, rejected: int) -> None:
        """With a dispatch's counts. Of a row's wrong drafts in a step, one is `rejected`."""
        if self.num_unsettled and self._credit is not None:
            self._credit += accepted * self._token_worth
            self._accepted = _MEMORY * self._accepted + accepted
            self._rejected = _MEMORY * self._rejected + rejected
            self.num_unsettled -= 1
            if self._credit > _FIRST_CREDIT * self._plain:
                self._false_signs = 0
