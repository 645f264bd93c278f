"""Engines over the toy model, which is quick to compile and has a reference in NumPy."""

import jax.numpy as jnp

from pkvjax import LLM
from tests.decoding.toy import FlaxToy, toy

MODEL = toy()
SIZES = {"num_pages": 14, "page_size": 4, "max_seqs": 4, "max_batch_tokens": 8, "max_seq_len": 56}


def toy_llm(weights=MODEL, **options):
    return LLM(FlaxToy(weights), **SIZES | options)


def drain(llm):
    """Steps until nothing is pending, and returns the results by id."""
    results = {}
    for _ in range(2000):
        if not llm.num_pending:
            return results
        for id_, result in llm.step():
            assert id_ not in results
            results[id_] = result
    raise AssertionError(f"{llm.num_pending} samples never finish")


def add_bias(bias, logits, tokens, lengths):
    """A `process_logits` for `Partial`. It also bans the row's last token."""
    last = jnp.take_along_axis(tokens, jnp.maximum(lengths - 1, 0)[:, None], axis=1)
    is_last = jnp.arange(logits.shape[1], dtype=jnp.int32)[None] == last
    return jnp.where(is_last & (lengths > 0)[:, None], -jnp.inf, logits + bias[None])
