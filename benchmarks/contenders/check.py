"""Compares a sample of a contender's results with the float64 oracle.

The sample is the last tokens of the first, middle and last row, for the last KV head.
"""

from typing import Any

import numpy as np

from benchmarks.workloads import Case, logarithmic_bias
from tests import oracle

TOLERANCE = 1e-2  # of the error's norm over the result's; bfloat16 alone gives 3e-3
_TOKENS = 3


def take_sample(case: Case, arrays: dict[str, Any]) -> dict[str, Any]:
    """The sampled part of arrays of JAX or torch, each in the shape of `q` or of the pool.

    The inputs are "q" and "pool", and the result is "out". For a gradient, "d_out" is an input too,
    and the results are "d_q" and "d_pool".
    """
    rows, counts = _sampled_rows(case)
    ends = np.cumsum(case.q_lens)[rows]
    tokens = np.concatenate([np.arange(e - n, e) for e, n in zip(ends, counts, strict=True)])
    pages = case.table[rows, : case.page_counts.max()].astype(np.int64)
    # Taken twice, a latent page has the shape of a plain head's K and V.
    of_pool = (np.stack([pages, pages], axis=-1),) if case.latent_dim else (pages, slice(None), -1)
    return {
        name: x[of_pool] if name.endswith("pool") else x[tokens, -case.group :]
        for name, x in arrays.items()
    }


def checked_error(case: Case, sample: dict[str, np.ndarray]) -> float:
    """The largest relative error of the sampled results. Raises if it is beyond rounding."""
    rows, counts = _sampled_rows(case)
    sample = {name: x.astype(np.float32) for name, x in sample.items()}

    def by_row(pages: np.ndarray) -> list[np.ndarray]:
        """Each row's `[length, 2, 1, head_dim]`."""
        slots = pages.swapaxes(2, 3).reshape(len(rows), -1, 2, 1, case.head_dim)
        return [slots[i, : case.kv_lens[row]] for i, row in enumerate(rows)]

    def last_keys(of_rows: list[np.ndarray]) -> np.ndarray:
        """Only the sampled tokens see these keys, so they alone make the gradient there."""
        return np.concatenate([x[-count:] for x, count in zip(of_rows, counts, strict=True)])

    kv = by_row(sample["pool"])
    inputs = sample["q"], [x[:, 0] for x in kv], [x[:, 1, :, : case.value_dim] for x in kv], counts
    slopes = case.alibi_slopes[-case.group :] if case.alibi else None
    options = {"window": case.window, "soft_cap": case.soft_cap, "alibi_slopes": slopes}
    options |= case.mask(rows, counts)
    if case.log_bias:
        first = case.q_heads - case.group
        options["score_fn"] = lambda x, head, *rest: logarithmic_bias(np, x, first + head, *rest)
    if case.backward:
        d_lse = np.zeros(sample["q"].shape[:2])
        exact = oracle.gradients(*inputs, sample["d_out"], d_lse, **options)
        pairs = {
            "d_q": (sample["d_q"], exact["q"]),
            "d_pool": (last_keys(by_row(sample["d_pool"])), last_keys(exact["kv"])),
        }
    else:
        pairs = {"out": (sample["out"], oracle.attention(*inputs, **options)[0])}

    errors = {name: np.linalg.norm(x - y) / np.linalg.norm(y) for name, (x, y) in pairs.items()}
    for name, error in errors.items():
        if not error < TOLERANCE:
            raise ArithmeticError(f"{name} is wrong: its relative error is {error:.3g}")
    return float(max(errors.values()))


def _sampled_rows(case: Case) -> tuple[list[int], list[int]]:
    """The rows, and how many tokens are taken from the end of each. A tree is taken whole."""
    rows = sorted({0, len(case.q_lens) // 2, len(case.q_lens) - 1})
    return rows, [case.q_lens[row] if case.tree else min(case.q_lens[row], _TOKENS) for row in rows]
