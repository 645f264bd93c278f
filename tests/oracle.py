"""Dense attention in NumPy. It shares no code with the product, and knows nothing of pages.

Queries are packed, and `keys` and `values` list each row's [length, kv_heads, head_dim]. In float64
these functions are the oracle. In a lower `precision` they are the plain implementation that sets
the tolerance: the result of each step is rounded to that precision.
"""

import types

import numpy as np


def attention(q, keys, values, q_lens, precision=np.float64, **options):
    """Returns (out, lse)."""
    out, lse = np.zeros(q.shape), np.full(q.shape[:2], -np.inf)
    for x in _each_row_and_head(q, keys, values, q_lens, precision, **options):
        out[x.tokens, x.head], lse[x.tokens, x.head] = x.out, x.lse
    return out, lse


def gradients(q, keys, values, q_lens, d_out, d_lse, precision=np.float64, **options):
    """Returns the gradients by name. "kv" lists each row's [length, 2, kv_heads, head_dim]."""
    d_q, d_kv = np.zeros(q.shape), [np.zeros((len(k), 2, *k.shape[1:])) for k in keys]
    d_scale, d_slopes, d_sinks = 0.0, np.zeros(q.shape[1]), np.zeros(q.shape[1])
    for x in _each_row_and_head(q, keys, values, q_lens, precision, **options):
        d_x = _round(d_out[x.tokens, x.head], precision)
        d_probs = _round(d_x @ x.v.T, precision)
        mean = (d_probs * x.probs).sum(axis=1) - d_lse[x.tokens, x.head]
        d_logits = _round(x.probs * (d_probs - mean[:, None]), precision)
        d_scores = d_logits
        if cap := options.get("soft_cap"):
            d_scores = _round(d_logits * (1 - (x.capped / cap) ** 2), precision)
        d_q[x.tokens, x.head] = x.scale * d_scores @ x.k
        d_kv[x.row][:, 0, x.kv_head] += x.scale * d_scores.T @ x.q
        d_kv[x.row][:, 1, x.kv_head] += x.probs.T @ d_x
        d_scale += (d_scores * (x.q @ x.k.T)).sum()
        d_slopes[x.head] -= (d_logits * x.behind).sum()
        d_sinks[x.head] -= (np.exp(x.sink - x.lse) * mean).sum()
    d_q, d_kv = _round(d_q, precision), [_round(row, precision) for row in d_kv]
    return {"q": d_q, "kv": d_kv, "scale": d_scale, "alibi_slopes": d_slopes, "sinks": d_sinks}


def assert_close(name, actual, exact, plain):
    """Allows twice the plain implementation's error, plus 1e-5. Infinities must match exactly."""
    actual = np.asarray(actual).astype(np.float64)
    finite = np.isfinite(exact)
    tolerance = 2 * np.abs(plain[finite] - exact[finite]).max(initial=0) + 1e-5
    np.testing.assert_allclose(actual, exact, rtol=0, atol=tolerance, equal_nan=False, err_msg=name)


def _round(x, precision):
    return np.asarray(x).astype(precision).astype(np.promote_types(precision, np.float32))


def _each_row_and_head(
    q,
    keys,
    values,
    q_lens,
    precision,
    *,
    scale=None,
    window=None,
    soft_cap=None,
    alibi_slopes=None,
    sinks=None,
):
    _, q_heads, head_dim = q.shape
    scale = head_dim**-0.5 if scale is None else float(scale)
    for row, end in enumerate(np.cumsum(q_lens)):
        length = len(keys[row])
        count = min(q_lens[row], length)  # of the tokens that have keys
        if count == 0:
            continue
        tokens = slice(end - count, end)
        row_q, row_k, row_v = (_round(x, precision) for x in (q[tokens], keys[row], values[row]))
        behind = np.arange(length - count, length)[:, None] - np.arange(length)
        hidden = (behind < 0) | (behind >= (window or length))
        behind = behind.astype(row_q.dtype)
        for head in range(q_heads):
            kv_head = head // (q_heads // row_k.shape[1])
            x = types.SimpleNamespace(row=row, tokens=tokens, head=head, kv_head=kv_head)
            x.q, x.k, x.v = row_q[:, head], row_k[:, kv_head], row_v[:, kv_head]
            x.scale, x.behind = scale, behind
            x.capped = _round(scale * (x.q @ x.k.T), precision)
            if soft_cap is not None:
                x.capped = _round(soft_cap * np.tanh(x.capped / soft_cap), precision)
            slope = 0.0 if alibi_slopes is None else float(alibi_slopes[head])
            logits = np.where(hidden, -np.inf, x.capped - slope * behind)
            x.sink = -np.inf if sinks is None else float(sinks[head])
            peak = np.maximum(logits.max(axis=1, keepdims=True), x.sink)
            weights = np.exp(logits - peak)
            total = weights.sum(axis=1, keepdims=True) + np.exp(x.sink - peak)
            x.probs = _round(weights / total, precision)
            x.out, x.lse = _round(x.probs @ x.v, precision), (peak + np.log(total))[:, 0]
            yield x
