"""Beam search that reorders beams by their page tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from pkvjax._checks import number, positive_int
from pkvjax._sharding import varying_alike
from pkvjax.cache.failure import Reason
from pkvjax.cache.internals import failed, states_of, with_states
from pkvjax.cache.kv_cache import KVCache, noting, rearranged
from pkvjax.decoding.prompts import MAX_BATCH_TOKENS, Arguments
from pkvjax.decoding.sampler import check_logits, first_fault, suppress
from pkvjax.ops.top_k import top_k


class Beams(NamedTuple):
    """What `beam_search` returns, best first. Past a beam's length, tokens are 0."""

    tokens: Int[Array, "rows beams max_new_tokens"]
    lengths: Int[Array, "rows beams"]
    scores: Float[Array, "rows beams"]
    cache: KVCache


class _Hypotheses(NamedTuple):
    tokens: Int[Array, "rows beams max_new_tokens"]
    lengths: Int[Array, "rows beams"]
    scores: Float[Array, "rows beams"]

    def take(self, beams: Int[Array, "rows k"]) -> "_Hypotheses":
        return jax.tree.map(lambda x: jax.vmap(lambda row, i: row[i])(x, beams), self)

    def best(self, k: int) -> tuple["_Hypotheses", Int[Array, "rows k"]]:
        places = jax.lax.top_k(self.scores, k)[1]
        return self.take(places), places


class _State(NamedTuple):
    step: Int[Array, ""]
    running: _Hypotheses  # scored by the sum of their log-probabilities
    parents: Int[Array, "rows beams"]  # the beam that each running one continues
    finished: _Hypotheses  # scored with the length penalty
    searching: Bool[Array, " rows"]
    faults: Int[Array, "rows beams"]


def beam_search(
    model: Any,
    prompts: Int[ArrayLike, "rows length"],
    prompt_lens: Int[ArrayLike, " rows"],
    *,
    max_new_tokens: int,
    num_beams: int,
    length_penalty: float = 1.0,
    eos_ids: Sequence[int] | ArrayLike = (),
    cache: KVCache | None = None,
    max_batch_tokens: int = MAX_BATCH_TOKENS,
) -> Beams:
    """Finds `num_beams` likely continuations of each right-padded prompt.

    A beam's score is the sum of its log-probabilities over `length ** length_penalty`, where the
    length counts new tokens and the end token. A prompt's search stops when its best running beam,
    at its present length, scores no better than all of `num_beams` finished ones. Both are the
    defaults of transformers. A beam that does not exist has length 0 and score -inf. If an error
    under `jit` cut a prompt's search short, its scores are NaN.

    `model`, `cache`, `max_batch_tokens` and the errors are as in `generate`, with `num_beams` rows
    a prompt. In the returned cache, row `i * num_beams` ends with prompt `i` and the other beams
    are empty.
    """
    length_penalty = number("length_penalty", length_penalty)
    args = Arguments.create(
        model,
        prompts,
        prompt_lens,
        eos_ids,
        cache,
        copies=positive_int("num_beams", num_beams),
        max_new_tokens=max_new_tokens,
        max_batch_tokens=max_batch_tokens,
    )
    return args.run(_beam_search, cache, jax.device_put(length_penalty))


def _beam_search(args: Arguments, cache: KVCache | None, length_penalty: Array) -> Beams:
    args, bad_prompts = args.without_bad_prompts()
    num_prompts, num_beams = len(args.prompts), args.copies
    logits, cache = args.prefill(cache)
    beam = jnp.arange(num_beams, dtype=jnp.int32)[None]
    first_rows = num_beams * jnp.arange(num_prompts, dtype=jnp.int32)[:, None]
    prompt_only = jnp.where(beam == 0, cache.lengths[first_rows], 0)
    # A recurrent state cannot be cut back to the prompt, so it is put back at the end.
    prompt_states = states_of(cache, first_rows[:, 0])

    def reorder(cache: KVCache, parents: Array, searching: Array) -> KVCache:
        """Forks the beams, and cuts a prompt whose search is over back to the prompt itself."""
        parents = first_rows + jnp.where(searching[:, None], parents, 0)
        limits = jnp.where(searching[:, None], cache.max_seq_len, prompt_only)
        return rearranged(
            cache,
            jnp.arange(cache.max_seqs, dtype=jnp.int32).at[: args.rows].set(parents.ravel()),
            jnp.full_like(cache.lengths, cache.max_seq_len).at[: args.rows].set(limits.ravel()),
            keeps_states=False,
        )

    def advance(carry: tuple[_State, KVCache]) -> tuple[_State, KVCache]:
        state, cache = carry
        cache = reorder(cache, state.parents, state.searching)
        last = state.running.tokens[:, :, state.step - 1].ravel()
        active = jnp.repeat(state.searching, num_beams) & ~failed(cache)
        logits, cache = args.decode(cache, last, active, frees=False)
        logits = logits.reshape(num_prompts, num_beams, -1)
        return _select(state, logits, failed(cache), args, length_penalty), cache

    zeros = jnp.zeros((num_prompts, num_beams), jnp.int32)
    tokens = jnp.zeros((*zeros.shape, args.max_new_tokens), jnp.int32)
    none = _Hypotheses(tokens, zeros, jnp.full(zeros.shape, -jnp.inf, jnp.float32))
    only_prompt = none._replace(scores=none.scores.at[:, 0].set(0))
    faults = zeros + bad_prompts[:, None]
    state = _State(jnp.int32(0), only_prompt, zeros, none, args.prompt_lens > 0, faults)
    logits = jnp.repeat(logits[:, None], num_beams, axis=1)
    state = _select(state, logits, failed(cache), args, length_penalty)

    def is_running(carry: tuple[_State, KVCache]) -> Array:
        # A loop of known length runs on a GPU without the host waiting for its condition.
        has_room = carry[0].step < args.max_new_tokens
        return has_room & carry[0].searching.any() if args.eos_ids.size else has_room

    start = varying_alike((state._replace(step=jnp.int32(1)), cache), args)
    state, cache = jax.lax.while_loop(is_running, advance, start)
    cache = reorder(cache, zeros, jnp.zeros(num_prompts, bool))
    cache = with_states(cache, first_rows[:, 0], prompt_states)
    tokens, lengths, scores = state.finished
    scores = jnp.where(state.faults.any(axis=1, keepdims=True), jnp.nan, scores)
    return Beams(tokens, lengths, scores, noting(cache, first_fault(state.faults.ravel())))


def _select(
    state: _State,
    logits: Float[Array, "rows beams vocab"],
    has_failed: Bool[Array, ""],
    args: Arguments,
    length_penalty: Array,
) -> _State:
    """Extends the running beams by one token, and moves those that end to the finished ones."""
    num_prompts, num_beams, vocab = logits.shape
    length, searching = state.step + 1, state.searching
    checked = check_logits(logits.reshape(-1, vocab), args.model.batch_invariant)
    log_total, faults = (x.reshape(num_prompts, num_beams) for x in checked)
    # Any fault will do, since a cache that has failed keeps its own reason.
    faults = jnp.where(has_failed, jnp.int32(Reason.PAGES), faults)
    allowed = suppress(logits.reshape(-1, vocab), args.model.suppressed, state.step[None])
    exists = state.running.scores > -jnp.inf
    faults = jnp.where(searching[:, None] & exists, faults, state.faults)
    searching &= (faults == 0).all(axis=1)
    totals = state.running.scores[:, :, None] + (
        allowed.reshape(logits.shape) - log_total[..., None]
    )
    totals = jnp.where(exists[:, :, None], totals, -jnp.inf)
    # Enough candidates that num_beams go on even if every beam offers every end token.
    count = num_beams * min(1 + args.eos_ids.size, vocab)
    totals, places = top_k(totals.reshape(num_prompts, -1), count)
    parents, token = places // vocab, places % vocab
    tokens = state.running.take(parents).tokens.at[:, :, state.step].set(token)
    candidates = _Hypotheses(tokens, jnp.full_like(token, length), totals)
    ends = args.is_end(token) | (length == args.max_new_tokens)

    divisor = length.astype(jnp.float32) ** length_penalty.astype(jnp.float32)
    finishes = ends & (jnp.arange(count) < num_beams)[None] & searching[:, None]
    ended = candidates._replace(scores=jnp.where(finishes, totals / divisor, -jnp.inf))
    # Ties go to the lower place, so a candidate at -inf never displaces an empty slot.
    both = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), state.finished, ended)
    finished, _ = both.best(num_beams)

    running, places = candidates._replace(scores=jnp.where(ends, -jnp.inf, totals)).best(num_beams)
    searching &= running.scores[:, 0] / divisor > finished.scores[:, -1]
    parents = jnp.take_along_axis(parents, places, 1)
    return _State(length, running, parents, finished, searching, faults)
