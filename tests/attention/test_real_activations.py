"""q, k and v from SmolLM2 on real text, with the outliers and sharp peaks that N(0, 1) lacks."""

from pathlib import Path

import numpy as np
import pytest

from tests.cases import Shape, lay_out
from tests.marks import quick_only

CAPTURE = Path(__file__).parents[1] / "data" / "smollm2_activations.npz"
SMOLLM2 = Shape(rows=4, max_kv_len=160, kv_heads=3, group=3, head_dim=64)
# Each row is a prefix of the one text: (shape, kv_lens, q_lens).
CALLS = {
    "mixed": (SMOLLM2.but(tokens=256, max_q_len=160), [160, 150, 77, 31], [160, 64, 1, 31]),
    "decode": (SMOLLM2.but(tokens=4), [160, 1, 77, 129], [1, 1, 1, 1]),
    "fp8 decode": (SMOLLM2.but(tokens=4, fp8=True), [160, 1, 77, 129], [1, 1, 1, 1]),
}


@pytest.mark.parametrize("call", quick_only(["decode"], CALLS))
def test_matches_the_oracle(attend, call):
    shape, kv_lens, q_lens = CALLS[call]
    for layer in (0, 14, 29):
        with np.load(CAPTURE) as capture:
            q, k, v = (capture[f"{name}{layer}"].astype(np.float32) for name in "qkv")
        kv = np.stack([k, v], axis=1)
        scales = np.abs(kv).max(axis=(0, 3)) / 440 if shape.fp8 else np.ones((2, 3))
        q = np.concatenate([q[end - n : end] for end, n in zip(kv_lens, q_lens, strict=True)])
        lay_out(shape, q, [kv[:end] for end in kv_lens], q_lens, scales).verify(attend)
