"""Greedy and sampled generation in one compiled loop."""

import copy
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import get_abstract_mesh
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Key

from pkvjax._checks import check_instance, positive_int
from pkvjax._sharding import varying_alike
from pkvjax.cache.failure import Reason
from pkvjax.cache.internals import failed
from pkvjax.cache.kv_cache import KVCache, noting
from pkvjax.decoding.prompts import MAX_BATCH_TOKENS, Arguments
from pkvjax.decoding.sampler import History, RowOptions, first_fault, processed, sample
from pkvjax.decoding.sampling import Sampling, as_pytree, is_greedy
from pkvjax.decoding.tracing import Traced

_GREEDY = Sampling()


class Generation(NamedTuple):
    """What `generate` returns. Past a row's length, tokens and log-probabilities are 0.

    If an error under `jit` cut a row short, its log-probabilities are NaN there.
    """

    tokens: Int[Array, "rows max_new_tokens"]
    logprobs: Float[Array, "rows max_new_tokens"]
    lengths: Int[Array, " rows"]
    cache: KVCache


class _State(NamedTuple):
    step: Int[Array, ""]
    last: Int[Array, " rows"]
    active: Bool[Array, " rows"]
    faults: Int[Array, " rows"]
    out: Generation


def generate(
    model: Any,
    prompts: Int[ArrayLike, "rows length"],
    prompt_lens: Int[ArrayLike, " rows"],
    *,
    max_new_tokens: int,
    sampling: Sampling = _GREEDY,
    n: int = 1,
    eos_ids: Sequence[int] | ArrayLike = (),
    key: Array | None = None,
    cache: KVCache | None = None,
    keep_finished: bool = False,
    max_batch_tokens: int = MAX_BATCH_TOKENS,
) -> Generation:
    """Continues each right-padded prompt `n` times. Sample `j` of prompt `i` is row `i * n + j`.

    `model` is any pytree called as `logits, cache = model(tokens, cache, batch)`. A prompt is
    prefilled once, at most `max_batch_tokens` tokens at a time, and its samples share its pages. A
    row stops after a token in `eos_ids`, which counts as part of its output. `logprobs` are the
    model's own, before `sampling` changes them. `key` is one random key, or one for each prompt.

    Without `cache`, one that is large enough is made, on `model.mesh` if there is one. With it,
    prompt `i` is appended to what row `i * n` holds. In the returned cache a row holds all that and
    its output but the last token, which has not been fed yet. A row that met an end token is
    released at once, so that the others can use its pages, unless `keep_finished` is set.

    If `cache` runs out, this raises `OutOfPagesError`, and under `jit` all rows stop where they
    are. Logits that are NaN, or that ban every token, raise a `FloatingPointError`, and a bad token
    id a `ValueError`; under `jit` only that row stops. A row that was stopped has NaN for its
    remaining log-probabilities, and `out.cache.check()` raises the error.
    """
    check_instance("sampling", sampling, Sampling, "Pass Sampling(temperature=...).")
    args = Arguments.create(
        model,
        prompts,
        prompt_lens,
        eos_ids,
        cache,
        copies=positive_int("n", n),
        max_new_tokens=max_new_tokens,
        max_batch_tokens=max_batch_tokens,
    )
    key = None if is_greedy(sampling) else _checked_key(key, len(args.prompts))
    sampling, hook = _with_traced_hook(sampling, args, cache)
    sampling, keep_finished = jax.device_put(sampling), bool(keep_finished)
    return args.run(_generate, cache, sampling, key, hook=hook, keep_finished=keep_finished)


def _with_traced_hook(
    sampling: Sampling, args: Arguments, cache: KVCache | None
) -> tuple[Sampling, Hashable]:
    """`sampling` with its `process_logits` as that is now, and what its compilation depends on."""
    if sampling.process_logits is None:
        return sampling, None
    if get_abstract_mesh().manual_axes:  # where the types of its arguments change between steps
        return sampling, object()
    vocab_size = _prefill.eval_shape(args, cache)[0].shape[1]
    hook = Traced.of(
        Partial(processed, as_pytree(sampling.process_logits)),
        jax.ShapeDtypeStruct((args.rows, vocab_size), jnp.float32),
        jax.ShapeDtypeStruct((args.rows, args.max_new_tokens), jnp.int32),
        jax.ShapeDtypeStruct((args.rows,), jnp.int32),
    )
    sampling = copy.copy(sampling)
    object.__setattr__(sampling, "process_logits", hook)
    return sampling, (hook.code, hook.callbacks)


_prefill = jax.jit(Arguments.prefill)


def _generate(
    args: Arguments,
    cache: KVCache | None,
    sampling: Sampling,
    key: Array | None,
    *,
    keep_finished: bool,
) -> Generation:
    args, bad_prompts = args.without_bad_prompts()
    rows, n, can_end = args.rows, args.copies, args.eos_ids.size > 0
    keys = None if key is None else _row_keys(key, len(args.prompts), n)
    options = RowOptions.repeated(sampling, rows, args.model.suppressed)
    prompts = jnp.repeat(args.prompts, n, axis=0), jnp.repeat(args.prompt_lens, n)

    def emit(state: _State, logits: Array, cache: KVCache) -> _State:
        step, _, active, faults, out = state
        history = History(*prompts, out.tokens, out.lengths)
        drawn = sample(logits, options, keys, history, args.model.batch_invariant)
        token, logprob, _, fault = drawn
        # Any fault will do, since a cache that has failed keeps its own reason.
        fault = jnp.where(failed(cache), jnp.int32(Reason.PAGES), fault)
        faults = jnp.where(active, fault, faults)
        active &= fault == 0
        ended = active & args.is_end(token)
        if can_end and not keep_finished:
            cache = cache.release(jnp.pad(ended, (0, cache.max_seqs - rows)))
        out = Generation(
            out.tokens.at[:, step].set(jnp.where(active, token, 0)),
            out.logprobs.at[:, step].set(jnp.where(active, logprob, 0)),
            out.lengths + active.astype(jnp.int32),
            cache,
        )
        return _State(step + 1, token, active & ~ended, faults, out)

    def is_running(state: _State) -> Array:
        # A loop of known length runs on a GPU without the host waiting for its condition.
        has_room = state.step < args.max_new_tokens
        return has_room & state.active.any() if can_end else has_room

    def advance(state: _State) -> _State:
        return emit(state, *args.decode(state.out.cache, state.last, state.active))

    logits, cache = args.prefill(cache)
    active = jnp.repeat(args.prompt_lens > 0, n)
    if n > 1:
        own = jnp.arange(cache.max_seqs, dtype=jnp.int32)
        forks = jnp.pad(active, (0, cache.max_seqs - rows)) & ~failed(cache)
        cache = cache.fork(jnp.where(forks, own - own % n, own))

    shape, zeros = (rows, args.max_new_tokens), jnp.zeros(rows, jnp.int32)
    out = Generation(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32), zeros, cache)
    state = _State(jnp.int32(0), zeros, active, jnp.repeat(bad_prompts, n), out)
    state = emit(state, jnp.repeat(logits, n, axis=0), cache)
    if args.max_new_tokens > 1:
        # A literal start lets XLA count the loop's trips.
        start = varying_alike(state._replace(step=jnp.int32(1)), args)
        state = jax.lax.while_loop(is_running, advance, start)
    out, faults = state.out, state.faults
    is_past = jnp.arange(args.max_new_tokens, dtype=jnp.int32)[None] >= out.lengths[:, None]
    logprobs = jnp.where(is_past & (faults != 0)[:, None], jnp.nan, out.logprobs)
    return out._replace(logprobs=logprobs, cache=noting(out.cache, first_fault(faults)))


def _checked_key(key: Any, num_prompts: int) -> Key[Array, "..."]:
    dtype = getattr(key, "dtype", None)
    if dtype is not None and dtype == jnp.uint32 and key.ndim > 0:
        key = jax.random.wrap_key_data(key)
    elif dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise ValueError(
            f"Sampling at a temperature above 0 needs a random key, got key={key!r}. "
            "Pass key=jax.random.key(seed)."
        )
    if key.shape not in ((), (num_prompts,)):
        raise ValueError(
            f"key must be one key or one for each of the {num_prompts} prompts, "
            f"got shape {key.shape}."
        )
    return key


def _row_keys(key: Key[Array, "..."], num_prompts: int, n: int) -> Key[Array, " rows"]:
    def fold(key: Array, count: int) -> Array:
        return jax.vmap(lambda i: jax.random.fold_in(key, i))(jnp.arange(count))

    def as_threefry(words: Array) -> Array:
        """Under `vmap`, other kinds of key give numbers that depend on their neighbours."""
        return functools.reduce(jax.random.fold_in, words, jax.random.key(0, impl="threefry2x32"))

    words = jax.random.key_data(key)
    keys = jax.vmap(as_threefry)(words) if key.ndim else fold(as_threefry(words), num_prompts)
    return jax.vmap(lambda key: fold(key, n))(keys).reshape(-1)
