"""Scores, masks and the online softmax, shared by every kernel. Logarithms are base 2."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels import lanes
from pallas_kernels.items import Ints, Item
from pallas_kernels.layouts import PER_QUERY, PRODUCT, filled, row_numbers, spread
from pallas_kernels.problem import Inputs, Problem

LOG2_E = math.log2(math.e)
# Stands for the maximum of no scores. It is finite, so that subtracting it makes no NaN.
NO_SCORE = -1e38

Scores = Float32[Array, "queries keys"]
PerQuery = Float32[Array, "queries"]


class Running(NamedTuple):
    """The largest score so far, and the sum of the weights relative to it."""

    top: PerQuery
    total: PerQuery

    def finish(self) -> tuple[PerQuery, PerQuery]:
        """What to multiply the weighted sum by, and the log-sum-exp: 0 and -inf without keys."""
        inverse = jnp.where(self.total == 0, 0.0, 1 / self.total)
        return inverse, self.top + jnp.log2(self.total)


class Softmax:
    """The softmax of `count` queries of an item, from its `first`-th on."""

    def __init__(
        self, problem: Problem, inputs: Inputs, item: Item, first: Ints | int, count: int
    ) -> None:
        self.problem, self.item = problem, item
        query = row_numbers(count, PRODUCT) + first
        self.position = item.position(problem, query)
        self.first_position = item.position(problem, first)
        self.last_position = item.position(problem, first + count - 1)
        self.scale = problem.scale if inputs.scale is None else inputs.scale[item.kv_head]
        self.slopes, self.sinks = (
            None
            if ref is None
            else LOG2_E * lanes.gather(ref, item.q_head(problem, query), PER_QUERY)
            for ref in (inputs.alibi_slopes, inputs.sinks)
        )

    def start(self) -> Running:
        top = filled(self.position.shape, NO_SCORE, PER_QUERY)
        total = filled(self.position.shape, 0.0, PER_QUERY)
        if self.sinks is None:
            return Running(top, total)
        # The sink counts once however the keys are split, and not at all without keys.
        counts = jnp.where(self.item.part == 0, 0, jnp.iinfo(jnp.int32).max) <= self.position
        top = jnp.where(counts, jnp.maximum(top, self.sinks), top)
        return Running(top, jnp.where(counts, jnp.exp2(self.sinks - top), total))

    def update(
        self, running: Running, products: Scores, first_key: Ints
    ) -> tuple[Running, Scores, PerQuery]:
        """Takes in a block of q.k. Returns its weights, and the decay of all earlier ones."""
        keys = products.shape[1]
        scores, factor = self._score(products, first_key)
        scores = self._mask(scores, first_key)
        top = jnp.maximum(running.top, scores.max(axis=1) * factor)
        weights = jnp.exp2(scores * factor - spread(top, keys))
        decay = jnp.exp2(running.top - top)
        return Running(top, running.total * decay + weights.sum(axis=1)), weights, decay

    def _score(self, scores: Scores, first_key: Ints) -> tuple[Scores, float]:
        """The scores, but for a positive factor that is free to apply in the exponent."""
        cap = self.problem.soft_cap
        if cap is not None:
            # The hardware's tanh is good to 2**-11, too coarse once it is multiplied by the cap.
            grown = jnp.exp2(scores * (2 * LOG2_E * self.scale / cap))
            scores, factor = 1 - 2 * lanes.reciprocal(grown + 1, PRODUCT), cap * LOG2_E
        elif isinstance(self.scale, float) and self.scale > 0:
            factor = self.scale * LOG2_E
        else:
            scores, factor = scores * (self.scale * LOG2_E), 1.0
        if self.slopes is None:
            return scores, factor
        keys = scores.shape[1]
        distance = self._columns(scores) + spread(first_key - self.position, keys)
        return scores * factor + spread(self.slopes, keys) * distance.astype(jnp.float32), 1.0

    def _mask(self, scores: Scores, first_key: Ints) -> Scores:
        window, keys, last_key = self.problem.window, scores.shape[1], self.item.key_stop - 1

        def mask(scores: Scores) -> Scores:
            column = self._columns(scores)
            seen = column <= spread(jnp.minimum(self.position, last_key) - first_key, keys)
            if window is not None:
                seen &= column > spread(self.position - window - first_key, keys)
            return jnp.where(seen, scores, -jnp.inf)

        at_edge = first_key + keys - 1 > jnp.minimum(self.first_position, last_key)
        if window is not None:
            at_edge |= first_key <= self.last_position - window
        return lax.cond(at_edge, mask, lambda scores: scores, scores)

    @staticmethod
    def _columns(scores: Scores) -> Ints:
        return plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=PRODUCT)
