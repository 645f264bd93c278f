"""Errors that a cache carries out of `jit`, where nothing can be raised."""

import enum

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pkvjax._checks import is_concrete

Failure = Int[Array, "3"]
"""A `Reason`, and the two numbers that its message needs. All zero for no failure."""


class OutOfPagesError(RuntimeError):
    """The pool has too few free pages, or a row would pass `max_seq_len`."""


class Reason(enum.IntEnum):
    PAGES = 1
    MAX_SEQ_LEN = 2
    NUM_TOKENS = 3
    MAX_Q_LEN = 4
    ROW_IN_USE = 5
    MODEL_LOGITS = 6
    PROCESSED_LOGITS = 7
    ALL_BANNED = 8
    POSITIONS = 9
    WINDOW_PAGES = 10
    FREED_WINDOW = 11
    BAD_PROMPT = 12
    PAST_CHECKPOINT = 13
    STATE_RAN_TWICE = 14
    PAST_ORIGINAL = 15


# Why no token could be chosen from a row's logits.
BAD_LOGITS = {
    Reason.MODEL_LOGITS: (
        "the model's logits are not finite (NaN, +inf, or all -inf). A float16 model has probably "
        "overflowed, so use bfloat16; otherwise check the weights."
    ),
    Reason.PROCESSED_LOGITS: "process_logits returned NaN. To ban a token, give it -inf.",
    Reason.ALL_BANNED: "process_logits banned every token with -inf. Leave at least one finite.",
}
_ERRORS = {
    Reason.PAGES: (
        OutOfPagesError,
        "out of pages: {} needed and {} free. Release rows or create the cache with a larger "
        "num_pages.",
    ),
    Reason.WINDOW_PAGES: (
        OutOfPagesError,
        "out of pages for the layers with a window: {} needed and {} free. Extend by fewer tokens "
        "at a time, release rows, or create the cache with a larger num_window_pages.",
    ),
    Reason.FREED_WINDOW: (
        ValueError,
        "row {} cannot be cut to {} tokens, since the pages of the window that ends there have "
        "been freed. Cut less, release the row, or create the cache without free_windows.",
    ),
    Reason.PAST_CHECKPOINT: (
        ValueError,
        "row {} can be cut back only to {} tokens, since its recurrent layers cannot undo those "
        "before their checkpoint. Cut less, fork the row before you extend it, or release it.",
    ),
    Reason.STATE_RAN_TWICE: (
        ValueError,
        "the recurrent layers of row {} have already taken its tokens from position {}. Run each "
        "batch on the cache that extend returned, and store each layer's state once.",
    ),
    Reason.MAX_SEQ_LEN: (
        OutOfPagesError,
        "a row would hold {} tokens, past max_seq_len={}. Create the cache with a larger "
        "max_seq_len.",
    ),
    Reason.NUM_TOKENS: (ValueError, "q_lens sum to {}, past num_tokens={}. Raise num_tokens."),
    Reason.MAX_Q_LEN: (ValueError, "q_lens holds {}, past max_q_len={}. Raise max_q_len."),
    Reason.ROW_IN_USE: (ValueError, "row {} must be empty but holds {} tokens. Release it first."),
    Reason.POSITIONS: (
        ValueError,
        "a row has had {} tokens, counting those evicted, but the model's RoPE is supported only "
        "up to {}. Release the row and start it again.",
    ),
    Reason.PAST_ORIGINAL: (
        ValueError,
        "a row has grown to {} tokens, but its keys were made for longrope's original context of "
        "{}. Release the row and feed more than that many at once, or use LLM, which does so.",
    ),
    Reason.BAD_PROMPT: (
        ValueError,
        "row {}: its prompt has a token id outside the model's vocabulary, or a length outside the "
        "width of prompts. Use the model's own tokenizer, and pad on the right.",
    ),
    **{reason: (FloatingPointError, "row {}: " + why) for reason, why in BAD_LOGITS.items()},
}


def raise_failure(failure: Failure) -> None:
    """Raises the error that `failure` stands for, if there is one and it is not traced."""
    if not is_concrete(failure):
        return
    reason, wanted, allowed = jax.device_get(failure).tolist()
    if reason:
        error, message = _ERRORS[reason]
        raise error(message.format(wanted, allowed))


def failure_if(failed: Array, reason: Reason, wanted: Array, allowed: Array | int) -> Failure:
    return jnp.where(failed, jnp.array([int(reason), wanted, allowed], jnp.int32), 0)


def first_failure(*failures: Failure) -> Failure:
    return jnp.select([failure[0] != 0 for failure in failures], failures, 0)
