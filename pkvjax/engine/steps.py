"""The two compiled halves of a step: the model, and then the sampler.

They are compiled apart so that another kind of sampling does not compile the model again. The
tokens drawn stay on the device for the next step, which can therefore be dispatched before the
host has seen them.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pkvjax.cache.kv_cache import KVCache
from pkvjax.decoding.sampling import Sampling, sample
from pkvjax.engine.buckets import Shape
from pkvjax.engine.sequence import Sequence
from pkvjax.pages.batch import locate_tokens

# In place of a token id: the one that the last step drew for this row.
_JUST_DRAWN = -1


class Feed(NamedTuple):
    """A sequence's part in a step: `num_tokens` from `start`, and then perhaps a draw."""

    sequence: Sequence
    start: int
    num_tokens: int
    draws: bool


class Step(NamedTuple):
    shape: Shape
    feeds: list[Feed]


class Rows(NamedTuple):
    """What the device is told of each feed. Padding has an id past the cache's rows."""

    ids: Int[Array, " rows"]
    q_lens: Int[Array, " rows"]
    num_generated: Int[Array, " rows"]
    key_high: Int[Array, " rows"]
    key_low: Int[Array, " rows"]


def pack(step: Step, max_seqs: int) -> Int[np.ndarray, " packed"]:
    """The fields of `Rows` row by row, and then the tokens, so that one transfer takes all."""
    fields: list[int] = []
    tokens: list[int] = []
    for sequence, start, count, _ in step.feeds:
        fields += (sequence.row, count, start + count - len(sequence.prompt), *sequence.key)
        is_known = start < sequence.num_known
        tokens += sequence.known(start, start + count) if is_known else (_JUST_DRAWN,)
    fields += (max_seqs, 0, 0, 0, 0) * (step.shape.rows - len(step.feeds))
    return np.array(fields + tokens + [0] * (step.shape.tokens - len(tokens)), np.int32)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def forward(
    structure: Any,
    shape: Shape,
    weights: list[Array],
    cache: KVCache,
    drawn: Int[Array, " max_seqs"],
    packed: Int[Array, " packed"],
) -> tuple[KVCache, Float[Array, "rows vocab"], Rows]:
    """Runs the model, which comes flattened because flattening a module takes milliseconds."""
    rows = Rows(*packed[: -shape.tokens].reshape(shape.rows, -1).T)
    part, batch = _take_rows(cache, rows.ids).extend(
        rows.q_lens, num_tokens=shape.tokens, max_q_len=shape.max_q_len
    )
    tokens = packed[-shape.tokens :]
    row_of_token = rows.ids[locate_tokens(batch)[0]]
    tokens = jnp.where(tokens == _JUST_DRAWN, jnp.take(drawn, row_of_token, mode="clip"), tokens)
    logits, part = jax.tree.unflatten(structure, weights)(tokens, part, batch)
    return _put_rows(cache, part, rows.ids), logits, rows


@jax.jit
def draw(
    sampling: Sampling,
    logits: Float[Array, "rows vocab"],
    rows: Rows,
    generated: Int[Array, "rows length"] | None,
    drawn: Int[Array, " max_seqs"],
) -> tuple[Int[Array, " max_seqs"], Int[Array, "2 rows"]]:
    """Returns the new tokens by row of the cache, and for the host, with their log-probabilities.

    Only a sampling with `process_logits` needs `generated`.
    """
    words = jnp.stack([rows.key_high, rows.key_low], axis=1).view(jnp.uint32)
    keys = jax.random.wrap_key_data(words, impl="threefry2x32")
    if generated is None:
        generated = jnp.zeros((len(logits), 0), jnp.int32)
    tokens, logprobs = sample(logits, sampling, keys, generated, jnp.maximum(rows.num_generated, 0))
    drawn = drawn.at[rows.ids].set(tokens, mode="drop")
    return drawn, jnp.stack([tokens, logprobs.view(jnp.int32)])


def unpack(result: Int[Array, "2 rows"]) -> tuple[list[int], list[float]]:
    tokens, logprobs = np.asarray(result)
    return tokens.tolist(), logprobs.view(np.float32).tolist()


# A step runs on just the rows that it feeds, so that logits and sampling cost nothing for the
# others. Such a part of a cache can be extended and written, but must not give up pages: it cannot
# see who else lists them.
_PER_ROW = {"block_tables": -1, "lengths": 0, "written": 0}


def _take_rows(cache: KVCache, ids: Array) -> KVCache:
    taken: dict[str, Any] = {
        name: getattr(cache._table, name).at[ids].get(mode="fill", fill_value=empty)
        for name, empty in _PER_ROW.items()
    }
    return replace(cache, _table=replace(cache._table, **taken))


def _put_rows(cache: KVCache, part: KVCache, ids: Array) -> KVCache:
    merged: dict[str, Any] = {
        name: getattr(cache._table, name).at[ids].set(getattr(part._table, name), mode="drop")
        for name in _PER_ROW
    }
    return replace(part, _table=replace(part._table, **merged))
