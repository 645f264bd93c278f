"""Rows that list the same leading pages, which are read once for all of them."""

import functools

import jax
import numpy as np
import pytest

from tests.cases import DECODE, FP16, every_option, make_case
from tests.marks import quick_only

MANY = DECODE.but(rows=40, tokens=40)
VERIFY = DECODE.but(rows=12, tokens=36, max_q_len=3)
MIXED = DECODE.but(rows=40, tokens=400, max_q_len=400)
CALLS = {
    "decode": (MANY, {}),
    "two-consumers": (MANY.but(group=8, head_dim=128), {}),
    "two-consumers-256": (MANY.but(group=6, head_dim=256), {"window": 400}),
    "many-rows": (DECODE.but(rows=130, tokens=130, group=4), {}),
    "verify": (VERIFY, every_option(VERIFY, window=400)),
    "mixed": (MIXED, {}),
    "mixed-options": (MIXED.but(group=3), every_option(MIXED.but(group=3), window=400)),
    "fp8": (MANY.but(fp8=True, group=7, head_dim=128, page_size=64, dtype=FP16), {}),
}


def random_sharing(shape, seed, **options):
    """Nested groups of any size, with idle rows among them and rows that end in the shared run."""
    rng = np.random.default_rng(seed)
    q_lens = rng.integers(1, min(shape.max_q_len, 1 + seed % 9) + 1, shape.rows)
    q_lens *= rng.random(shape.rows) < 0.9
    row = rng.integers(shape.rows)  # a prompt among them, if the shape allows
    q_lens[row] = min(shape.max_q_len, 150, q_lens[row] + shape.tokens - q_lens.sum())
    old = rng.integers(rng.choice([0, 450]), shape.max_kv_len - q_lens.max(), shape.rows)
    in_lockstep = rng.choice([1, 5])  # rows past their window share only if they are equally long
    kv_lens = q_lens + np.repeat(old, in_lockstep)[: shape.rows]
    lengths, odds = np.array([0, 100, 128, 272, 530, 768]), rng.dirichlet([1, 1, 2, 2, 4, 2])
    shared = [
        (row, row - 1, rng.choice(lengths, p=odds) // shape.page_size)
        for row in range(1, shape.rows)
    ]
    gain = rng.choice([1.0, 4.0])
    return make_case(shape, kv_lens, q_lens, gain=gain, seed=seed, shared=shared, **options)


@pytest.mark.parametrize("call", quick_only(["decode"], CALLS, ["many-rows"]))
def test_random_sharing(attend, call):
    shape, options = CALLS[call]
    for seed in range(4 if attend.backend == "xla" else 16):
        random_sharing(shape, seed, **options).verify(attend)


def test_two_levels_with_a_sink_that_counts_once(attend_tiny):
    shape = DECODE.but(rows=6, tokens=12, max_q_len=2, kv_heads=1, max_kv_len=512)
    shared = [(1, 0, 27), (3, 0, 27), (4, 0, 9), (5, 0, 9)]
    sinks = every_option(shape)["sinks"] + 4
    case = make_case(
        shape, [500, 440, 0, 300, 150, 200], [1, 2, 0, 2, 1, 1], shared=shared, sinks=sinks
    )
    case.verify(attend_tiny)


@pytest.mark.slow
def test_a_bundle_of_two_tiles_past_its_window_beside_a_prompt(attend_tiny):
    shape = DECODE.but(rows=6, tokens=64, max_q_len=64, kv_heads=1, max_kv_len=384)
    q_lens, shared = np.array([20, 8, 7, 8, 6, 8]), [(row, 1, 20) for row in range(2, 6)]
    options = every_option(shape, window=250)
    make_case(shape, q_lens + 330, q_lens, shared=shared, **options).verify(attend_tiny)


@pytest.mark.slow
def test_a_bundle_of_decode_rows_for_two_consumers(attend_tiny):
    shape = DECODE.but(rows=7, tokens=7, kv_heads=1, group=16, max_kv_len=384)
    shared = [(row, 0, 17) for row in range(1, 6)]
    make_case(shape, [380, 300, 273, 290, 301, 333, 140], shared=shared).verify(attend_tiny)


@pytest.mark.slow
def test_freed_pages_are_no_shared_prefix(attend_tiny):
    shape = DECODE.but(rows=6, tokens=6, kv_heads=1, max_kv_len=512)
    lengths = np.array([500, 500, 500, 500, 470, 300])
    case = make_case(shape, lengths, shared=[(1, 0, 30), (2, 0, 30)], window=280)
    columns = np.arange(case.tables.shape[1])
    case.tables[columns[None] < (lengths[:, None] - 280) // shape.page_size] = -1
    attend = jax.jit(functools.partial(attend_tiny, window=280, return_lse=True))
    case.check(*attend(case.q, case.pages, case.batch))


@pytest.mark.parametrize("group", quick_only([4], [4, 8]))
def test_bad_traced_values_harm_no_row_that_shares_with_them_and_the_bits_repeat(attend, group):
    shape = MANY.but(group=group)
    case = make_case(shape, [700] * 40, shared=[(row, 0, 40) for row in range(1, 40)])
    first = jax.device_get(case.run(attend))
    for _ in range(20):
        jax.tree.map(np.testing.assert_array_equal, case.run(attend), first)
    case.q[3] = np.nan
    case.pool[case.tables[5, 41]] = np.nan
    case.tables[7, 20:] = 2**31 - 1
    out, lse = jax.jit(lambda *args: attend(*args, return_lse=True))(case.q, case.pages, case.batch)
    case.check(out, lse, tokens=case.tokens_of(*set(range(40)) - {3, 5, 7}))
