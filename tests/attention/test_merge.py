"""merge_attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import Batch, merge_attention
from tests.cases import DECODE, make_case

OUT = np.random.default_rng(0).standard_normal((3, 2, 4), np.float32)
LSE = np.array([[0.5, -3], [200, -200], [1e4, 0]], np.float32)
NO_KEYS = np.full_like(LSE, -np.inf)


def test_two_halves_of_the_keys_merge_into_the_whole(attend):
    case = make_case(DECODE, [700, 161, 160, 20, 0, 768])
    pages = 10
    first = np.minimum(case.kv_lens, pages * DECODE.page_size)
    batches = (
        Batch.create(case.tables, first),
        Batch.create(np.roll(case.tables, -pages, axis=1), case.kv_lens - first),
    )
    a, b = (attend(case.q, case.pages, batch, return_lse=True) for batch in batches)
    case.check(*merge_attention(*a, *b))


def test_weights_are_in_base_e():
    out, lse = merge_attention([[[1.0]]], [[np.log(3)]], [[[5.0]]], [[0.0]])
    assert (out.item(), lse.item()) == pytest.approx((2, np.log(4)), rel=1e-6)


def test_large_logits_do_not_overflow():
    out, lse = merge_attention(OUT, LSE, 3 * OUT, LSE)
    np.testing.assert_allclose(out, 2 * OUT, rtol=1e-6)
    np.testing.assert_allclose(lse, LSE + np.log(2), rtol=1e-6)


def test_an_empty_side_is_ignored_whatever_it_holds():
    empty = np.full_like(OUT, np.nan), NO_KEYS
    for out, lse in (merge_attention(OUT, LSE, *empty), merge_attention(*empty, OUT, LSE)):
        np.testing.assert_array_equal(out, OUT)
        np.testing.assert_array_equal(lse, LSE)


def test_two_empty_sides_give_an_empty_result_and_finite_gradients():
    args = 0 * OUT, NO_KEYS, 0 * OUT, NO_KEYS
    (out, lse), vjp = jax.vjp(merge_attention, *args)
    np.testing.assert_array_equal(out, 0)
    np.testing.assert_array_equal(lse, NO_KEYS)
    for gradient in vjp((jnp.ones_like(out), jnp.ones_like(lse))):
        np.testing.assert_array_equal(gradient, 0)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((OUT, LSE, OUT[:1], LSE), r"out_b has shape \(1, 2, 4\).*\(3, 2, 4\)"),
        ((OUT, LSE.T, OUT, LSE), r"lse_a has shape \(2, 3\).*\(3, 2\)"),
        ((OUT, OUT, LSE, LSE), r"out_b must have shape \[tokens, q_heads, head_dim\]"),
        ((OUT, LSE, OUT, LSE.astype(int)), "lse_b must hold floating-point"),
    ],
)
def test_bad_arguments(args, message):
    with pytest.raises(ValueError, match=message):
        merge_attention(*args)
