"""Drawing each row's next token from its logits.

The vocabulary is cut into groups. A draw chooses a group by its total weight, and then a token
within it, both by the Gumbel-max trick. So it takes a few passes over the logits and about a
thousand random numbers a row, which can afford enough bits to reach the far tail. A rounding error
in the logits changes a draw only if two candidates nearly tie.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from pkvjax._sharding import varying_alike
from pkvjax.cache.failure import Failure, Reason
from pkvjax.decoding.nucleus import nucleus_weight
from pkvjax.decoding.sampling import PENALTIES, Logits, LogitsProcessor, Sampling, is_greedy
from pkvjax.hub.generation_config import NOTHING_SUPPRESSED, Suppressed
from pkvjax.ops.sums import GROUP_SIZE, by_group, group_sums, grouped, logsumexp, row_sums
from pkvjax.ops.top_k import top_k

RANKED_AT_ONCE = 64  # tokens; few requests have a larger `top_k`

_PerRow = Float[Array, " rows"]
_Ids = Int[Array, " rows"]
Tally = Int[Array, "rows vocab"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowOptions:
    """The fields of a `Sampling`, with a value for each row. One that no row uses is None."""

    temperature: _PerRow | None = None
    top_k: _Ids | None = None  # 0 for a row without it
    top_p: _PerRow | None = None
    min_p: _PerRow | None = None
    repetition_penalty: _PerRow | None = None
    presence_penalty: _PerRow | None = None
    frequency_penalty: _PerRow | None = None
    process_logits: LogitsProcessor | None = None
    allowed: Int[Array, "rows words"] | None = None  # a bit for each token, from the lowest on
    suppressed: Suppressed = dataclasses.field(
        default=NOTHING_SUPPRESSED, metadata={"static": True}
    )

    @classmethod
    def repeated(
        cls, sampling: Sampling, rows: int, suppressed: Suppressed = NOTHING_SUPPRESSED
    ) -> Self:
        """The same options for every row."""
        names = PENALTIES if is_greedy(sampling) else ("temperature", "top_p", "min_p", *PENALTIES)
        fields: dict[str, Any] = {
            name: jnp.full(rows, value, jnp.float32)
            for name in names
            if (value := getattr(sampling, name)) is not None
        }
        if top_k := min(sampling.top_k or 0, 2**30):
            fields["top_k"] = jnp.full(rows, top_k, jnp.int32)
        return cls(**fields, process_logits=sampling.process_logits, suppressed=suppressed)


class History(NamedTuple):
    """Each row's prompt and what it has generated, both right-padded."""

    prompts: Int[Array, "rows prompt_length"]
    prompt_lens: _Ids
    tokens: Int[Array, "rows length"]
    lengths: _Ids
    # What `count_tokens` gives, from a caller that keeps it up to date in place of the tokens.
    tally: Tally | None = None

    def count_tokens(self, vocab_size: int) -> Tally:
        """Twice the times that each token is in the output, plus 1 if it is in the prompt."""

        def real(tokens: Array, lengths: Array) -> Array:
            places = jnp.arange(tokens.shape[1], dtype=jnp.int32)
            return (places[None] < lengths[:, None]).astype(jnp.int32)

        rows = jnp.arange(len(self.lengths), dtype=jnp.int32)[:, None]
        tally = jnp.zeros((len(rows), vocab_size), jnp.int32)
        tally = tally.at[rows, self.prompts].max(real(self.prompts, self.prompt_lens), mode="drop")
        return tally.at[rows, self.tokens].add(2 * real(self.tokens, self.lengths), mode="drop")


class Draw(NamedTuple):
    token: _Ids
    logprob: _PerRow  # under the model's own logits
    sampling_logprob: _PerRow  # under the distribution that it was drawn from
    fault: _Ids  # 0, or the `Reason` why the row has no token to draw


def sample(
    logits: Logits,
    options: RowOptions,
    keys: Key[Array, " rows"] | None,
    history: History,
    order_free: bool = False,
) -> Draw:
    """Each row's next token. `keys` are the rows' own, and may be None without a temperature.

    A row's draw depends on its logits, options, key and history, and on nothing of other rows.
    With `order_free`, that holds to the last bit.
    """
    log_total, fault = check_logits(logits, order_free)
    scores = suppress(logits, options.suppressed, history.lengths)
    scores = processed(options.process_logits, scores, history.tokens, history.lengths)
    groups = grouped(_only(options.allowed, _penalised(scores, options, history)))
    maxima = by_group(jnp.max, groups)
    best = maxima.max(axis=1)
    if options.temperature is None or keys is None:
        group = _argmax(maxima)
        token, chance = group * GROUP_SIZE + _argmax(_pick(groups, group)), jnp.zeros_like(best)
    else:
        keys = jax.vmap(jax.random.fold_in)(keys, history.lengths)
        distribution = _Distribution(groups, best, options.temperature, keys, order_free)
        token, chance = distribution.draw_truncated(options)
    faults = [fault, jnp.int32(Reason.PROCESSED_LOGITS), jnp.int32(Reason.ALL_BANNED)]
    fault = jnp.select([fault != 0, jnp.isnan(best), best == -jnp.inf], faults, jnp.int32(0))
    return Draw(token, _pick(logits, token) - log_total, chance, fault)


def check_logits(logits: Logits, order_free: bool) -> tuple[_PerRow, _Ids]:
    """Each row's log-sum-exp, and a fault if that is not finite, which costs no further pass."""
    log_total = logsumexp(logits, order_free)
    return log_total, jnp.where(jnp.isfinite(log_total), 0, jnp.int32(Reason.MODEL_LOGITS))


def first_fault(faults: _Ids) -> Failure:
    """The first row's fault, as a cache carries it."""
    row = jnp.argmax(faults != 0).astype(jnp.int32)
    return jnp.stack([faults[row], row, 0 * row])


def suppress(logits: Logits, suppressed: Suppressed, lengths: _Ids) -> Logits:
    """Bans a checkpoint's suppressed tokens, in rows that have generated `lengths` tokens."""

    def among(ids: tuple[int, ...]) -> np.ndarray:
        return np.isin(np.arange(logits.shape[1]), ids)[None]

    if suppressed.always:
        logits = jnp.where(among(suppressed.always), -jnp.inf, logits)
    if suppressed.at_first:
        logits = jnp.where(among(suppressed.at_first) & (lengths == 0)[:, None], -jnp.inf, logits)
    return logits


def processed(
    process_logits: LogitsProcessor | None, logits: Logits, tokens: Array, lengths: Array
) -> Logits:
    if process_logits is None:
        return logits
    scores = jnp.asarray(process_logits(logits, tokens, lengths), jnp.float32)
    if scores.shape != logits.shape:
        raise ValueError(
            f"process_logits must return logits of shape {logits.shape}, got {scores.shape}."
        )
    return scores


def _only(allowed: Int[Array, "rows words"] | None, scores: Logits) -> Logits:
    if allowed is None:
        return scores
    bits = (allowed[:, :, None] >> jnp.arange(32, dtype=jnp.int32)[None, None]) & 1
    return jnp.where(bits.reshape(len(scores), -1)[:, : scores.shape[1]] > 0, scores, -jnp.inf)


def _penalised(scores: Logits, options: RowOptions, history: History) -> Logits:
    if all(getattr(options, name) is None for name in PENALTIES):
        return scores
    tally = history.count_tokens(scores.shape[1]) if history.tally is None else history.tally
    in_output = (tally >> 1).astype(jnp.float32)
    if options.repetition_penalty is not None:
        factor = options.repetition_penalty[:, None]
        scores = jnp.where(
            tally > 0, jnp.where(scores > 0, scores / factor, scores * factor), scores
        )
    if options.presence_penalty is not None:
        scores -= options.presence_penalty[:, None] * jnp.minimum(in_output, 1)
    if options.frequency_penalty is not None:
        scores -= options.frequency_penalty[:, None] * in_output
    return scores


class _Cutoff(NamedTuple):
    """The last token that a row keeps, when tokens are ranked by score and then by lower id."""

    score: _PerRow
    token: _Ids

    def keeps(self, scores: Float[Array, "rows *tokens"], ids: Array) -> Bool[Array, "rows ..."]:
        score, token = (_by_row(x, scores) for x in self)
        return (scores > score) | ((scores == score) & (ids <= token))


def _kth_best(scores: Logits, k: _Ids) -> _Cutoff:
    """Each row's `k`-th token, or a cutoff that keeps all where `k` is 0.

    It takes the tokens a round at a time, so that one program serves for any `k`.
    """
    rows, n = scores.shape
    ids, at_once = jnp.arange(n, dtype=jnp.int32)[None], min(RANKED_AT_ONCE, n)
    k = jnp.where(k < n, k, 0)

    def next_round(state: tuple[_Ids, _Cutoff]) -> tuple[_Ids, _Cutoff]:
        left, cutoff = state
        # `top_k` puts -0.0 behind 0.0, where the cutoff would see a tie.
        rest = jnp.where(cutoff.keeps(scores, ids), -jnp.inf, jnp.where(scores == 0, 0, scores))
        last = jnp.minimum(left, at_once) - 1
        found = (_pick(each, last) for each in top_k(rest, at_once))
        later = (jnp.where(left > 0, *pair) for pair in zip(found, cutoff, strict=True))
        return left - at_once, _Cutoff(*later)

    none = _Cutoff(jnp.where(k > 0, jnp.float32(jnp.inf), -jnp.inf), jnp.full(rows, -1, jnp.int32))
    start = varying_alike((k, none), scores)
    return jax.lax.while_loop(lambda state: (state[0] > 0).any(), next_round, start)[1]


@dataclasses.dataclass(frozen=True)
class _Distribution:
    """Each row's tokens, weighted by `exp((score - best) / temperature)`, down to a cutoff."""

    groups: Float[Array, "rows groups group_size"]
    best: _PerRow
    temperature: _PerRow
    keys: Key[Array, " rows"]
    order_free: bool
    cutoff: _Cutoff | None = None
    min_p: _PerRow | None = None

    def log_weights(self, scores: Float[Array, "rows *tokens"]) -> Float[Array, "rows *tokens"]:
        sharpness = 1 / jnp.maximum(self.temperature, jnp.finfo(jnp.float32).tiny)
        best, sharpness = (_by_row(x, scores) for x in (self.best, sharpness))
        # The comparison also lets process_logits force a token with +inf.
        return jnp.where(scores < best, (scores - best) * sharpness, 0)

    def weights(self, group: _Ids | None = None) -> Float[Array, "rows groups group_size"]:
        """The weights in every group, or in one group for each row."""
        if group is None:
            scores, numbers = self.groups, jnp.arange(self.groups.shape[1], dtype=jnp.int32)[None]
        else:
            scores, numbers = _pick(self.groups, group)[:, None], group[:, None]
        weights = jnp.exp(self.log_weights(scores))
        if self.cutoff is not None:
            ids = (
                numbers[:, :, None] * GROUP_SIZE
                + jnp.arange(GROUP_SIZE, dtype=jnp.int32)[None, None]
            )
            weights = jnp.where(self.cutoff.keeps(scores, ids), weights, 0)
        if self.min_p is not None:
            weights = jnp.where(weights >= jnp.minimum(self.min_p, 1)[:, None, None], weights, 0)
        return weights

    def draw(self, attempt: Array | int) -> _Ids:
        """A token in proportion to its weight, or at a temperature of 0 the first of the best."""
        totals = group_sums(self.weights(), self.order_free)

        def gumbel(key: Array) -> Array:
            # The default mode ends near 16, so a token that much behind would never win.
            shape = (totals.shape[1] + GROUP_SIZE,)
            return jax.random.gumbel(jax.random.fold_in(key, attempt), shape, jnp.float32, "high")

        def winner(weights: Array, noise: Array) -> _Ids:
            is_best = (weights > 0).astype(jnp.float32)
            return _argmax(
                jnp.where(self.temperature[:, None] > 0, jnp.log(weights) + noise, is_best)
            )

        noise = jax.vmap(gumbel)(self.keys)
        group = winner(totals, noise[:, GROUP_SIZE:])
        return group * GROUP_SIZE + winner(self.weights(group)[:, 0], noise[:, :GROUP_SIZE])

    def draw_truncated(self, options: RowOptions) -> tuple[_Ids, _PerRow]:
        """A draw from what `top_k`, `top_p` and `min_p` leave, and its log-probability there.

        The nucleus is never sorted. If the tokens ranked ahead of a draw already reach `top_p`, it
        lies among them, and the draw is made again from those alone. On average each attempt
        halves the weight that is left.
        """
        scores = self.groups.reshape(len(self.groups), -1)
        in_top_k = self
        if options.top_k is not None:
            in_top_k = dataclasses.replace(self, cutoff=_kth_best(scores, options.top_k))
        kept = dataclasses.replace(in_top_k, min_p=options.min_p)
        total = row_sums(weights := kept.weights(), self.order_free)

        def with_logprob(token: _Ids, total: _PerRow) -> tuple[_Ids, _PerRow]:
            logprob = self.log_weights(_pick(scores, token)) - jnp.log(total)
            return token, jnp.where(self.temperature > 0, logprob, 0)

        if (top_p := options.top_p) is None:
            return with_logprob(kept.draw(0), total)
        enough = top_p * row_sums(in_top_k.weights(), self.order_free)
        # NaN scores have no ranking, so such a row might never run out of tokens ahead.
        is_cut = (top_p < 1) & ~jnp.isnan(self.best)
        lightest = jnp.zeros_like(total)
        if kept.cutoff is not None:
            lightest = jnp.exp(self.log_weights(kept.cutoff.score))
        is_wanted = is_cut & (self.temperature > 0) & (enough < total)
        total = nucleus_weight(weights, total, enough, lightest, is_wanted, self.order_free)

        def retry(state: tuple[Array, _Ids, Bool[Array, " rows"]]) -> tuple[Array, Array, Array]:
            attempt, token, in_doubt = state
            ahead = dataclasses.replace(kept, cutoff=_Cutoff(_pick(scores, token), token - 1))
            weight = row_sums(ahead.weights(), self.order_free)
            outside = in_doubt & (weight >= enough) & (weight > 0)
            return attempt + 1, jnp.where(outside, ahead.draw(attempt), token), outside

        def goes_on(state: tuple[Array, _Ids, Bool[Array, " rows"]]) -> Array:
            # Each attempt rules out a token, so the bound is never met. Without it one row's
            # condition would need no kernel, and XLA breaks such a loop in a CUDA graph.
            attempt, _, in_doubt = state
            return in_doubt.any() & (attempt <= scores.shape[1])

        start = varying_alike((jnp.int32(1), kept.draw(0), is_cut))
        return with_logprob(jax.lax.while_loop(goes_on, retry, start)[1], total)


def _argmax(values: Float[Array, "rows n"]) -> _Ids:
    return jax.lax.argmax(values, 1, jnp.int32)


def _pick(values: Array, index: _Ids) -> Array:
    """`values[i, index[i]]` for each row `i`."""
    return jnp.take_along_axis(values, _by_row(index, values), axis=1, mode="clip")[:, 0]


def _by_row(x: Array, like: Array) -> Array:
    return x.reshape(-1, *[1] * (like.ndim - 1))
