"""Window, soft cap, ALiBi, sinks and scale, alone and combined."""

import jax
import numpy as np
import pytest

from tests import oracle
from tests.cases import DECODE, FP16, RAGGED, Shape, every_option, make_case, typical_case

MODES = pytest.mark.parametrize("shape", [DECODE, RAGGED], ids=["decode", "ragged"])


@pytest.mark.slow
@MODES
@pytest.mark.parametrize("name", ["window", "soft_cap", "alibi_slopes", "sinks"])
def test_one_option(attend, shape, name):
    for gain in (1, 4):
        typical_case(shape, gain=gain, **{name: every_option(shape)[name]}).verify(attend)


@pytest.mark.parametrize(
    "shape",
    [
        DECODE,
        RAGGED,
        DECODE.but(fp8=True, dtype=FP16, group=3),
        pytest.param(RAGGED.but(fp8=True, group=5), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_option(attend, shape):
    typical_case(shape, gain=2, **every_option(shape)).verify(attend)


@pytest.mark.parametrize("name", ["scale", "window", "soft_cap", "alibi_slopes", "sinks"])
def test_ignoring_an_option_would_fail(name):
    case = typical_case(DECODE, gain=2, **every_option(DECODE))
    out, _ = oracle.attention(
        case.q, case.keys, case.values, case.q_lens, **{**case.options, name: None}
    )
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        case.check(out.astype(case.q.dtype))


def test_a_sink_is_counted_once_in_a_split_row(attend):
    shape = Shape(rows=2, tokens=2, max_kv_len=12_000)
    sinks = np.array([-np.inf, -50, 0, 8, 9, 10, 12, 100], np.float32)
    make_case(shape, [11_999, 4_000], sinks=sinks, window=9_000).verify(attend)


def test_window_wider_than_any_row(attend):
    typical_case(DECODE, window=2**40).verify(attend)


def test_traced_scale(attend):
    @jax.jit
    def scaled(q, pages, batch, scale):
        return attend(q, pages, batch, scale=scale, return_lse=True)

    for scale in (0.3, 0.0, -0.2):
        case = typical_case(DECODE, scale=scale)
        case.check(*scaled(case.q, case.pages, case.batch, scale))


@MODES
def test_scores_far_from_zero(attend, shape):
    """Every logit of a head is near +300 or near -300, where a bare exp overflows or vanishes."""
    case = typical_case(shape)
    case.q[..., 0] = np.where(np.arange(shape.q_heads) % 2, 50, -50)
    keys = case.pool[:, 0, :, :, 0]
    keys[~np.isnan(keys)] = 48
    for k in case.keys:
        k[..., 0] = 48
    case.verify(attend)
