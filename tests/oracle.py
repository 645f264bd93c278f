"""Dense attention in NumPy. It shares no code with the product, and knows nothing of pages."""

import numpy as np


def attention(
    q,
    keys,
    values,
    q_lens,
    *,
    scale=None,
    window=None,
    soft_cap=None,
    alibi_slopes=None,
    sinks=None,
    precision=np.float64,
):
    """Returns (out, lse) for packed queries, given each row's [length, kv_heads, head_dim] K and V.

    With the default `precision` this is the oracle. With a lower one it is the plain
    implementation that sets the tolerance: it rounds the result of each step to that precision.
    """
    wide = np.float64 if precision == np.float64 else np.float32

    def rounded(x):
        return np.asarray(x).astype(precision).astype(wide)

    q = np.asarray(q)
    _, q_heads, head_dim = q.shape
    out, lse = np.zeros(q.shape), np.full(q.shape[:2], -np.inf)
    end = 0
    for k, v, q_len in zip(keys, values, q_lens, strict=True):
        end += q_len
        count = min(q_len, len(k))  # of the tokens that have keys
        if count == 0:
            continue
        tokens = slice(end - count, end)
        k, v, queries = rounded(k), rounded(v), rounded(q[tokens])
        behind = np.arange(len(k) - count, len(k))[:, None] - np.arange(len(k))
        hidden = (behind < 0) | (behind >= (window or len(k)))
        for head in range(q_heads):
            kv_head = head // (q_heads // k.shape[1])
            scores = queries[:, head] @ k[:, kv_head].T
            scores = rounded(scores * wide(head_dim**-0.5 if scale is None else scale))
            if soft_cap is not None:
                scores = rounded(soft_cap * np.tanh(scores / soft_cap))
            if alibi_slopes is not None:
                scores = scores - wide(alibi_slopes[head]) * behind.astype(wide)
            scores[hidden] = -np.inf
            sink = wide(-np.inf if sinks is None else sinks[head])
            peak = np.maximum(scores.max(axis=1, keepdims=True), sink)
            weights = np.exp(scores - peak)
            total = weights.sum(axis=1, keepdims=True) + np.exp(sink - peak)
            out[tokens, head] = rounded(rounded(weights / total) @ v[:, kv_head])
            lse[tokens, head] = (peak + np.log(total))[:, 0]
    return out, lse


def assert_close(name, actual, exact, plain):
    """Allows twice the plain implementation's error, plus 1e-5. Infinities must match exactly."""
    actual = np.asarray(actual).astype(np.float64)
    finite = np.isfinite(exact)
    tolerance = 2 * np.abs(plain[finite] - exact[finite]).max(initial=0) + 1e-5
    np.testing.assert_allclose(actual, exact, rtol=0, atol=tolerance, equal_nan=False, err_msg=name)
