"""Inputs that broke other systems, small enough for the kernels' interpreter."""

import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import Batch, KVPages
from tests.attention.backends import always_interpreted
from tests.cases import FP16, Shape, every_option, make_case
from tests.marks import quick_only

DECODE = Shape(rows=3, tokens=3, max_kv_len=288, kv_heads=1, group=2, page_size=32)
RAGGED = DECODE.but(tokens=80, max_q_len=80)


def test_nan_or_inf_in_the_tail_of_the_last_page(attend_tiny):
    shape = Shape(rows=1, tokens=1, max_kv_len=16, kv_heads=1, page_size=8)
    clean = make_case(shape, [13], poison=0.0)
    expected = clean.run(attend_tiny)
    clean.check(*expected)
    for poison in (np.nan, np.inf):
        result = make_case(shape, [13], poison=poison).run(attend_tiny)
        for actual, wanted in zip(result, expected, strict=True):
            np.testing.assert_array_equal(actual, wanted)


def test_nan_in_pages_left_of_the_window(attend_tiny):
    case = make_case(DECODE, [280, 41, 7], window=40)
    case.tables[0, :7] = 0  # a real page, full of NaN
    case.verify(attend_tiny)


def test_rows_with_no_keys(attend_tiny):
    make_case(DECODE, [0, 5, 0]).verify(attend_tiny)


def test_rows_with_no_keys_ignore_sinks(attend_tiny):
    make_case(DECODE, [0, 5], sinks=np.array([1.0, -1.0])).verify(attend_tiny)


@pytest.mark.parametrize(
    ("rows", "width", "tokens"), [(2, 3, 0), (0, 3, 0), (0, 3, 4), (2, 0, 4)], ids=str
)
def test_batch_with_nothing_in_it(attend_tiny, rows, width, tokens):
    pages = KVPages(np.full((2, 2, 1, 16, 64), jnp.bfloat16(np.nan)))
    nothing = np.zeros(rows, int)
    batch = Batch.create(np.zeros((rows, width), int), nothing, nothing, num_tokens=tokens)
    out, lse = attend_tiny(np.ones((tokens, 2, 64), pages.dtype), pages, batch, return_lse=True)
    np.testing.assert_array_equal(out, np.zeros((tokens, 2, 64), pages.dtype), strict=True)
    np.testing.assert_array_equal(lse, np.full((tokens, 2), -np.inf, np.float32), strict=True)


def test_lse_is_a_natural_log(attend_tiny):
    _, lse = make_case(DECODE, [100, 1, 20], gain=0).run(attend_tiny)
    np.testing.assert_allclose(np.asarray(lse)[:, 0], np.log([100, 1, 20]), atol=1e-5)


@pytest.mark.parametrize(
    "shape",
    [DECODE.but(kv_heads=2, group=5), DECODE.but(group=32, head_dim=96, dtype=FP16)],
    ids=str,
)
@pytest.mark.slow
def test_unusual_heads(attend_tiny, shape):
    make_case(shape, [45, 3]).verify(attend_tiny)


@pytest.mark.parametrize("window", quick_only([40], [1, 40]))
def test_a_window_holds_exactly_its_size_in_keys(attend_tiny, window):
    case = make_case(RAGGED, [200, 45, 90], [20, 45, 1], gain=0, window=window)
    _, lse = case.run(attend_tiny)
    positions = np.r_[180:200, 0:45, 89]
    num_keys = np.exp(np.asarray(lse)[: len(positions), 0])
    np.testing.assert_allclose(num_keys, np.minimum(positions + 1, window), rtol=1e-4)


def test_a_window_that_begins_inside_the_cached_prefix(attend_tiny):
    make_case(RAGGED, [250, 50], [70, 9], window=40).verify(attend_tiny)


def test_ragged_paged_and_split_at_once(attend_tiny):
    make_case(RAGGED, [283, 288, 70], [5, 1, 70], gain=4).verify(attend_tiny)


@always_interpreted
@pytest.mark.slow
def test_fp8_with_every_option(attend_tiny):
    shape = RAGGED.but(fp8=True)
    make_case(shape, [190, 3], [30, 1], **every_option(shape)).verify(attend_tiny)
