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
from pallas_kernels.common.layouts import ACCUMULATOR, PER_ROW, broadcast_rows, filled, row_numbers

LOG2_E = math.log2(math.e)
# Stands for the maximum of no scores. It is finite, so that subtracting it makes no NaN.
NO_SCORE = -1e38
# The threshold of lazy rescaling: the reference score moves when a thread's weights for one KV tile
# add up to more than this, which leaves them well inside float16's range.
_MAX_WEIGHT = 2.0**10

Scores = Float32[Array, "queries keys"]
Weights = Float[Array, "queries keys"]  # in the queries' dtype
Weighted = Float32[Array, "queries head_dim"]  # the sum of weights times values
PerQuery = Float32[Array, "queries"]


class SoftmaxState(NamedTuple):
    """The online softmax so far. A weight is `2 ** (score - reference)`, and `totals` sums them."""

    reference: PerQuery
    totals: Float32[Array, "queries 8"]  # each thread's own part, so that adding needs no shuffle


def _reduce_in_thread(
    operation: Callable[[Array, Array], Array], x: Scores
) -> Float32[Array, "queries 8"]:
    """The part of a reduction over keys that each thread can do alone."""
    return functools.reduce(operation, (x[:, i : i + 8] for i in range(0, x.shape[1], 8)))


def normaliser(reference: PerQuery, total: PerQuery) -> tuple[PerQuery, PerQuery]:
    """What to multiply the weighted sum by, and the log-sum-exp: 0 and -inf without keys."""
    return jnp.where(total == 0, 0.0, 1 / total), reference + jnp.log2(total)


class LazyWeights(NamedTuple):
    """Lazy rescaling: a KV tile's weights, computed without updating the reference score.

    Any reference gives the same softmax, so long as no weight overflows. Finding the maximum
    costs a third of a step, so it is found only if a weight comes out too large, which is rare.
    """

    scores: Scores
    weights: Weights
    sums: Float32[Array, "queries 8"]
    needs_rescale: Bool[Array, ""]  # for any query of this warp


class Softmax:
    """The softmax of `count` queries of an item, from its `first`-th on."""

    def __init__(
        self, problem: Problem, inputs: Inputs, item: Item, first: Ints | int, count: int
    ) -> None:
        self.problem, self.item = problem, item
        query = row_numbers(count, ACCUMULATOR) + first
        self.is_real = query < item.queries
        self.position = item.position(problem, query)
        self.first_position = item.position(problem, first)
        self.last_position = item.position(problem, first + count - 1)
        self.scale: Any = problem.scale if inputs.scale is None else inputs.scale[item.kv_head]
        # A positive constant factor commutes with the mask and the maximum. It is then applied in
        # the exponent, as part of a multiply-add that is needed anyway.
        factor = problem.soft_cap or problem.scale or 0
        self.factor = factor * LOG2_E if factor > 0 and inputs.alibi_slopes is None else None
        self.slopes, self.sinks = (
            None if ref is None else LOG2_E * ptx.gather(ref, item.q_head(problem, query), PER_ROW)
            for ref in (inputs.alibi_slopes, inputs.sinks)
        )

    def start(self) -> SoftmaxState:
        # Rows past the end of the tile get weights of zero, and multiplying zeros saves power.
        reference = jnp.where(
            self.is_real, NO_SCORE, filled(self.position.shape, -NO_SCORE, PER_ROW)
        )
        if self.sinks is None:
            return SoftmaxState(reference, filled((reference.size, 8), 0.0, ACCUMULATOR))
        # The sink counts once however the keys are split, and not at all without keys.
        counts = jnp.where(self.item.split == 0, 0, jnp.iinfo(jnp.int32).max) <= self.position
        reference = jnp.where(counts, jnp.maximum(reference, self.sinks), reference)
        return SoftmaxState(
            reference,
            broadcast_rows(jnp.where(counts, jnp.exp2(self.sinks - reference) / 8, 0.0), 8),
        )

    def scores(self, qk: Scores, first_key: Ints) -> Scores:
        """Turns a KV tile's q.k into masked scores, yet to be multiplied by `self.factor`."""
        cap, keys = self.problem.soft_cap, qk.shape[1]
        scores, factor = qk, self.scale * LOG2_E
        if cap is not None:
            # The hardware's tanh is good to 2**-11, too coarse once it is multiplied by the cap.
            grown = jnp.exp2(qk * (2 * factor / cap))
            scores, factor = 1 - 2 * ptx.reciprocal(grown + 1, ACCUMULATOR), cap * LOG2_E
        if self.factor is None:
            scores *= factor
        if self.slopes is not None:
            distance = self._columns(scores) + broadcast_rows(first_key - self.position, keys)
            scores += broadcast_rows(self.slopes, keys) * distance.astype(jnp.float32)
        return self._mask(scores, first_key)

    def weigh(self, state: SoftmaxState, scores: Scores) -> tuple[SoftmaxState, Weights, PerQuery]:
        """Moves the reference up to the maximum. Also returns the decay of earlier weights."""
        reference = _reduce_in_thread(jnp.maximum, scores).max(axis=1) * (self.factor or 1.0)
        reference = jnp.maximum(state.reference, reference)
        decay = jnp.exp2(state.reference - reference)
        weights, sums = self._weights(scores, reference)
        return (
            SoftmaxState(reference, state.totals * broadcast_rows(decay, 8) + sums),
            weights,
            decay,
        )

    def weigh_lazily(self, state: SoftmaxState, scores: Scores) -> LazyWeights:
        weights, sums = self._weights(scores, state.reference)
        needs_rescale = ptx.any_in_warp(sums > _MAX_WEIGHT, ACCUMULATOR)
        return LazyWeights(scores, ptx.pin(weights), sums, needs_rescale)

    def rescale_if_needed(
        self, state: SoftmaxState, lazy: LazyWeights, weighted: Weighted
    ) -> tuple[SoftmaxState, Weights, Weighted]:
        """Accepts the lazy weights, or computes them again and rescales the sum so far."""

        def accept() -> tuple[SoftmaxState, Weights, Weighted]:
            totals = state.totals + lazy.sums
            # Multiplying by a 1 that ptxas cannot see through forces a copy into new registers.
            # Otherwise these weights share registers with those that a running `wgmma` still
            # reads, and ptxas serialises the matmuls.
            one = (self.item.split >= 0).astype(jnp.float32).astype(self.problem.dtype)
            return SoftmaxState(state.reference, totals), lazy.weights * one, weighted

        def rescale() -> tuple[SoftmaxState, Weights, Weighted]:
            moved, weights, decay = self.weigh(state, lazy.scores)
            return moved, weights, weighted * broadcast_rows(decay, weighted.shape[1])

        return lax.cond(lazy.needs_rescale, rescale, accept)

    def _weights(self, scores: Scores, reference: PerQuery) -> tuple[Weights, Array]:
        weights = jnp.exp2(
            scores * (self.factor or 1.0) - broadcast_rows(reference, scores.shape[1])
        )
        return weights.astype(self.problem.dtype), _reduce_in_thread(jnp.add, weights)

    def _mask(self, scores: Scores, first_key: Ints) -> Scores:
        window, keys, last_key = self.problem.window, scores.shape[1], self.item.key_stop - 1

        def mask(scores: Scores) -> Scores:
            column = self._columns(scores)
            seen = column <= broadcast_rows(jnp.minimum(self.position, last_key) - first_key, keys)
            if window is not None:
                seen &= column > broadcast_rows(self.position - window - first_key, keys)
            return jnp.where(seen, scores, -jnp.inf)

        at_edge = first_key + keys - 1 > jnp.minimum(self.first_position, last_key)
        if window is not None:
            at_edge |= first_key <= self.last_position - window
        return lax.cond(at_edge, mask, lambda scores: scores, scores)

    @staticmethod
    def _columns(scores: Scores) -> Ints:
        return plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=ACCUMULATOR)
