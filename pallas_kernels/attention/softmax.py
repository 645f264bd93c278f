"""Scores, masks and the online softmax, shared by every kernel. Logarithms are base 2."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Float32

from pallas_kernels.attention.items import Item
from pallas_kernels.attention.problem import Inputs, Problem
from pallas_kernels.common import ptx
from pallas_kernels.common.integers import Ints
from pallas_kernels.common.layouts import PER_QUERY, PRODUCT, filled, row_numbers, spread

LOG2_E = math.log2(math.e)
# Stands for the maximum of no scores. It is finite, so that subtracting it makes no NaN.
NO_SCORE = -1e38
# The reference score moves when a thread's weights for one block add up to more than this,
# which leaves them well inside float16's range.
_MAX_WEIGHT = 2.0**10

Scores = Float32[Array, "queries keys"]
Weights = Float[Array, "queries keys"]  # in the queries' dtype
Weighted = Float32[Array, "queries head_dim"]  # the sum of weights times values
PerQuery = Float32[Array, "queries"]


class Running(NamedTuple):
    """The score that weights are relative to, and their sum."""

    top: PerQuery
    totals: Float32[Array, "queries 8"]  # each thread's own part, so that adding needs no shuffle


def _fold(combine: Callable[[Array, Array], Array], x: Scores) -> Float32[Array, "queries 8"]:
    """The part of a reduction over keys that each thread can do alone."""
    return functools.reduce(combine, (x[:, i : i + 8] for i in range(0, x.shape[1], 8)))


def normaliser(top: PerQuery, total: PerQuery) -> tuple[PerQuery, PerQuery]:
    """What to multiply the weighted sum by, and the log-sum-exp: 0 and -inf without keys."""
    return jnp.where(total == 0, 0.0, 1 / total), top + jnp.log2(total)


class Guess(NamedTuple):
    """A block's weights against the old reference score.

    Any reference gives the same softmax, so long as no weight overflows. Finding the maximum
    costs a third of a step, so the old reference is tried first, and it nearly always does.
    """

    scores: Scores
    weights: Weights
    sums: Float32[Array, "queries 8"]
    failed: Bool[Array, ""]  # for any query of this warp


class Softmax:
    """The softmax of `count` queries of an item, from its `first`-th on."""

    def __init__(
        self, problem: Problem, inputs: Inputs, item: Item, first: Ints | int, count: int
    ) -> None:
        self.problem, self.item = problem, item
        query = row_numbers(count, PRODUCT) + first
        self.is_real = query < item.queries
        self.position = item.position(problem, query)
        self.first_position = item.position(problem, first)
        self.last_position = item.position(problem, first + count - 1)
        self.scale: Any = problem.scale if inputs.scale is None else inputs.scale[item.kv_head]
        # Only a positive constant can wait until after the mask and the maximum.
        factor = problem.soft_cap or problem.scale or 0
        self.factor = factor * LOG2_E if factor > 0 and inputs.alibi_slopes is None else None
        self.slopes, self.sinks = (
            None
            if ref is None
            else LOG2_E * ptx.gather(ref, item.q_head(problem, query), PER_QUERY)
            for ref in (inputs.alibi_slopes, inputs.sinks)
        )

    def start(self) -> Running:
        # Rows past the end of the tile get weights of zero, whose products draw little power.
        top = jnp.where(self.is_real, NO_SCORE, filled(self.position.shape, -NO_SCORE, PER_QUERY))
        if self.sinks is None:
            return Running(top, filled((top.size, 8), 0.0, PRODUCT))
        # The sink counts once however the keys are split, and not at all without keys.
        counts = jnp.where(self.item.part == 0, 0, jnp.iinfo(jnp.int32).max) <= self.position
        top = jnp.where(counts, jnp.maximum(top, self.sinks), top)
        return Running(top, spread(jnp.where(counts, jnp.exp2(self.sinks - top) / 8, 0.0), 8))

    def scores(self, products: Scores, first_key: Ints) -> Scores:
        """From a block of q.k to masked scores, but for `factor`, which is free in the exponent."""
        cap, keys = self.problem.soft_cap, products.shape[1]
        scores, factor = products, self.scale * LOG2_E
        if cap is not None:
            # The hardware's tanh is good to 2**-11, too coarse once it is multiplied by the cap.
            grown = jnp.exp2(products * (2 * factor / cap))
            scores, factor = 1 - 2 * ptx.reciprocal(grown + 1, PRODUCT), cap * LOG2_E
        if self.factor is None:
            scores *= factor
        if self.slopes is not None:
            distance = self._columns(scores) + spread(first_key - self.position, keys)
            scores += spread(self.slopes, keys) * distance.astype(jnp.float32)
        return self._mask(scores, first_key)

    def weigh(self, running: Running, scores: Scores) -> tuple[Running, Weights, PerQuery]:
        """Moves the reference up to the maximum. Also returns the decay of earlier weights."""
        top = _fold(jnp.maximum, scores).max(axis=1) * (self.factor or 1.0)
        top = jnp.maximum(running.top, top)
        decay = jnp.exp2(running.top - top)
        weights, sums = self._weights(scores, top)
        return Running(top, running.totals * spread(decay, 8) + sums), weights, decay

    def guess(self, running: Running, scores: Scores) -> Guess:
        weights, sums = self._weights(scores, running.top)
        failed = ptx.any_in_warp(sums > _MAX_WEIGHT, PRODUCT)
        return Guess(scores, ptx.pin(weights), sums, failed)

    def settle(
        self, running: Running, guess: Guess, weighted: Weighted
    ) -> tuple[Running, Weights, Weighted]:
        """Accepts the guess, or weighs the block again and rescales the sum over earlier ones."""

        def accept() -> tuple[Running, Weights, Weighted]:
            totals = running.totals + guess.sums
            # A product with a 1 that the assembler cannot foresee makes a true copy. Otherwise
            # the guess shares registers with the weights in flight, and products are serialised.
            one = (self.item.part >= 0).astype(jnp.float32).astype(self.problem.dtype)
            return Running(running.top, totals), guess.weights * one, weighted

        def redo() -> tuple[Running, Weights, Weighted]:
            moved, weights, decay = self.weigh(running, guess.scores)
            return moved, weights, weighted * spread(decay, weighted.shape[1])

        return lax.cond(guess.failed, redo, accept)

    def _weights(self, scores: Scores, top: PerQuery) -> tuple[Weights, Array]:
        weights = jnp.exp2(scores * (self.factor or 1.0) - spread(top, scores.shape[1]))
        return weights.astype(self.problem.dtype), _fold(jnp.add, weights)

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
