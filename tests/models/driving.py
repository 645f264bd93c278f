"""Driving a model and its cache by hand."""

import jax.numpy as jnp
import numpy as np

from pkvjax import KVCache


def new_cache(model, rows=2, max_seq_len=32, dtype=None):
    return KVCache.create(
        model.spec,
        num_pages=rows * max_seq_len // 8,
        max_seqs=rows,
        max_seq_len=max_seq_len,
        page_size=8,
        dtype=dtype or model.dtype,
    )


def feed(model, cache, rows, num_tokens=None):
    """Append a list of tokens to each row. With `num_tokens`, every call has the same shapes."""
    cache, batch = cache.extend([len(r) for r in rows], num_tokens=num_tokens, max_q_len=num_tokens)
    tokens = [token for row in rows for token in row]
    logits, cache = model(tokens + [-1] * (batch.num_tokens - len(tokens)), cache, batch)
    assert logits.dtype == jnp.float32
    return np.asarray(logits), cache


def teacher_forced(model, rows, prompt_lengths, num_tokens=None):
    """[rows, steps, vocab]: the logits after the prompts, then after each of the later tokens."""
    pairs = list(zip(rows, prompt_lengths, strict=True))
    logits, cache = feed(
        model, new_cache(model, len(rows)), [row[:n] for row, n in pairs], num_tokens
    )
    steps = [logits]
    for step in range(len(rows[0]) - prompt_lengths[0] - 1):
        logits, cache = feed(model, cache, [[row[n + step]] for row, n in pairs], num_tokens)
        steps.append(logits)
    return np.stack(steps, axis=1)
