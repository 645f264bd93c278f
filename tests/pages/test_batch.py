"""Batch."""

import jax
import numpy as np
import pytest

from pkvjax import Batch

TABLES = np.arange(12).reshape(3, 4)


def test_decode_is_one_token_a_row():
    batch = Batch.create(TABLES.tolist(), [5, 1, 0])
    assert (batch.num_tokens, batch.max_q_len) == (3, 1)
    assert batch.q_lens.tolist() == [1, 1, 1]
    assert batch.positions.tolist() == [4, 0, 0]
    assert {leaf.dtype for leaf in jax.tree.leaves(batch)} == {np.dtype(np.int32)}


def test_positions_skip_idle_rows_and_are_zero_for_padding():
    batch = Batch.create(TABLES, [7, 9, 2], [3, 0, 2], num_tokens=7)
    assert batch.positions.tolist() == [4, 5, 6, 0, 1, 0, 0]


def test_positions_of_a_large_batch():
    rng = np.random.default_rng(0)
    q_lens, prefixes = rng.integers(0, 20, (2, 1000))
    batch = Batch.create(np.zeros((1000, 1), int), prefixes + q_lens, q_lens)
    expected = np.concatenate([p + np.arange(n) for p, n in zip(prefixes, q_lens, strict=True)])
    np.testing.assert_array_equal(batch.positions, expected)


def test_a_batch_may_have_no_tokens_or_no_rows():
    assert Batch.create(TABLES, [1, 2, 3], [0, 0, 0]).positions.shape == (0,)
    assert Batch.create(TABLES[:0], [], num_tokens=2).positions.tolist() == [0, 0]


def test_similar_lengths_give_the_same_static_sizes():
    batches = [Batch.create(TABLES, [30] * 3, [n, 1, 0], num_tokens=32) for n in range(9, 17)]
    assert len({jax.tree.structure(batch) for batch in batches}) == 1
    assert batches[0].max_q_len == 16


def test_traced_lengths():
    decode = jax.eval_shape(Batch.create, TABLES, np.ones(3, int))
    assert (decode.num_tokens, decode.max_q_len) == (3, 1)
    batch = jax.jit(lambda n: Batch.create(TABLES, n, n, num_tokens=4))([1, 0, 2])
    assert (batch.num_tokens, batch.max_q_len) == (4, 4)
    with pytest.raises(ValueError, match=r"q_lens is traced.*Pass num_tokens"):
        jax.jit(Batch.create)(TABLES, [1, 1, 1], [1, 1, 1])
    with pytest.raises(TypeError, match="num_tokens is traced"):
        jax.jit(Batch.create)(TABLES, [1, 1, 1], num_tokens=3)


def test_wide_traced_integers_saturate():
    with jax.enable_x64():
        batch = jax.jit(Batch.create)(np.array([[2**32, -(2**32)]]), np.array([1]))
    assert batch.block_tables.tolist() == [[2**31 - 1, 1 - 2**31]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_tables": [0, 1, 2]}, r"block_tables must have shape \[rows, width\]"),
        ({"block_tables": [[0], [1, 2], [3]]}, "block_tables is not a rectangular"),
        ({"block_tables": TABLES * 1.0}, "block_tables must hold integers.*float64"),
        ({"block_tables": TABLES + 2**32}, "block_tables holds 4294967296.*int32"),
        ({"kv_lens": [1, 2]}, "kv_lens has 2 rows, but block_tables has 3"),
        ({"kv_lens": [5, -1, 5]}, r"kv_lens\[1\] is -1"),
        ({"q_lens": [True, False, True]}, "q_lens must hold integers"),
        ({"q_lens": [1, 1, -2]}, r"q_lens\[2\] is -2"),
        ({"q_lens": [1, 6, 1]}, r"q_lens\[1\] is 6, but kv_lens\[1\] is only 5"),
        ({"num_tokens": 5}, "sum to 6, but num_tokens is 5"),
        ({"max_q_len": 2}, "holds 3, but max_q_len is 2"),
    ],
)
def test_bad_arguments(changes, message):
    arguments = {"block_tables": TABLES, "kv_lens": [5, 5, 5], "q_lens": [1, 2, 3]}
    with pytest.raises(ValueError, match=message):
        Batch.create(**(arguments | changes))
