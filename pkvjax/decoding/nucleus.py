"""The weight of what `top_p` keeps, which the probability of a draw is divided by."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32

from pkvjax._sharding import varying_alike
from pkvjax.ops.sums import Groups, several_row_sums

_PerRow = Float32[Array, " rows"]

_THRESHOLDS = 8  # in a pass
_MOST_PASSES = 8  # after which the ends of a bracket are neighbours in float32
_TOLERANCE = 1e-5


class _End(NamedTuple):
    weight: _PerRow
    total: _PerRow  # of the tokens that weigh at least that


def nucleus_weight(
    weights: Groups,
    total: _PerRow,
    enough: _PerRow,
    lightest: _PerRow,
    is_wanted: Bool[Array, " rows"],
    order_free: bool,
) -> _PerRow:
    """The weight of the fewest tokens that reach `enough`, or `total` where that is not wanted.

    The heaviest token weighs 1, and none less than `lightest`. Each pass narrows a bracket around
    the weight of the last token that is kept, until it holds one token, or ones that are alike or
    too light to matter.
    """

    def is_open(low: _End, high: _End) -> Bool[Array, " rows"]:
        is_wide = high.weight > jnp.maximum(_TOLERANCE * enough, (1 + _TOLERANCE) * low.weight)
        return is_wanted & is_wide & (low.total - high.total >= 2 * low.weight)

    def narrow(state: tuple[Array, _End, _End]) -> tuple[Array, _End, _End]:
        passes, low, high = state
        is_moving = is_open(low, high)
        ratio = (high.weight / low.weight) ** (1 / (_THRESHOLDS + 1))
        tried = list(itertools.accumulate([low.weight] + [ratio] * _THRESHOLDS, jnp.multiply))[1:]
        heavier = [jnp.where(weights >= x[:, None, None], weights, 0) for x in tried]
        for new in map(_End, tried, several_row_sums(heavier, order_free)):
            low = _where(is_moving & (new.total >= enough), new, low)
            high = _where(is_moving & (new.total < enough), new, high)
            is_moving &= new.total >= enough
        return passes + 1, low, high

    low = _End(jnp.maximum(lightest * (1 - _TOLERANCE), enough * (_TOLERANCE / 8)), total)
    high = _End(jnp.full_like(total, 1 + _TOLERANCE / 8), jnp.zeros_like(total))
    _, low, high = jax.lax.while_loop(
        lambda state: is_open(*state[1:]).any() & (state[0] < _MOST_PASSES),
        narrow,
        varying_alike((jnp.int32(0), low, high)),
    )
    found = high.total + jnp.ceil((enough - high.total) / high.weight) * high.weight
    return jnp.where(is_wanted, jnp.minimum(found, low.total), total)


def _where(condition: Bool[Array, " rows"], new: _End, old: _End) -> _End:
    return _End(*(jnp.where(condition, *pair) for pair in zip(new, old, strict=True)))
