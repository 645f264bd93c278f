"""Traced values cannot raise, so they must be harmless: no hang, and no harm to other rows.

On a GPU, run this file under compute-sanitizer to see that nothing is read out of bounds either.
"""

import functools

import jax
import numpy as np
import pytest

from pkvjax import Batch, KVPages
from tests.cases import Shape, make_case
from tests.kernels.backends import HOPPER
from tests.marks import quick_only

BIG = 2**31 - 1
DECODE = Shape(rows=4, tokens=4, max_kv_len=320)
RAGGED = DECODE.but(tokens=160, max_q_len=64)
MODES = {
    "decode": (DECODE, [1, 1, 1, 1], None),
    "ragged": (RAGGED, [40, 50, 1, 60], None),
    "windowed": (RAGGED.but(fp8=True), [40, 50, 1, 60], 100),
}
KV_LENS = [300, 200, 77, 260]
every_mode = pytest.mark.parametrize("mode", quick_only(["decode", "ragged"], MODES))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def traced(attend, max_q_len, window, q, pages, *batch):
    batch = Batch.create(*batch, num_tokens=len(q), max_q_len=max_q_len)
    return attend(q, pages, batch, window=window, return_lse=True)


def healthy(mode, q_lens=None):
    shape, usual_q_lens, window = MODES[mode]
    return make_case(shape, KV_LENS, q_lens or usual_q_lens, window=window)


def run(attend, case, **damage):
    """Runs `case` with some entries changed, as in `kv_lens={row: value}`."""
    batch = {name: getattr(case, name).copy() for name in ("tables", "kv_lens", "q_lens")}
    for name, changes in damage.items():
        for index, value in changes.items():
            batch[name][index] = value
    static = attend, case.shape.max_q_len, case.options["window"]
    return traced(*static, case.q, case.pages, *batch.values())


@every_mode
def test_page_ids_outside_the_pool(attend, mode):
    case = healthy(mode)
    for page in (-1, -BIG - 1, len(case.pool), 2**26, 2**30, BIG):
        case.check(*run(attend, case, tables={1: page}), tokens=case.tokens_of(0, 2, 3))


@every_mode
def test_kv_lens_past_the_table(attend, mode):
    case = healthy(mode)
    for kv_len in (321, 100_000, BIG):
        result = run(attend, case, kv_lens={1: kv_len, 3: kv_len})
        case.check(*result, tokens=case.tokens_of(0, 2))


@every_mode
def test_negative_kv_lens_count_as_zero(attend, mode):
    case = healthy(mode)
    case.keys[1], case.values[1] = case.keys[1][:0], case.values[1][:0]
    for kv_len in (0, -1, -BIG - 1):
        case.check(*run(attend, case, kv_lens={1: kv_len}))


@every_mode
def test_negative_q_lens_count_as_zero(attend, mode):
    q_lens = MODES[mode][1]
    case = healthy(mode, [q_lens[0], 0, *q_lens[2:]])
    for q_len in (-1, -BIG - 1):
        case.check(*run(attend, case, q_lens={1: q_len}))


@pytest.mark.parametrize("mode", quick_only(["ragged"], ["ragged", "windowed"]))
def test_tokens_before_the_start_of_their_row_have_no_keys(attend, mode):
    shape, q_lens, window = MODES[mode]
    make = functools.partial(make_case, shape, window=window)
    for kv_len in (1, 20, 49):
        case = make([300, kv_len, 77, 260], q_lens)
        case.check(*run(attend, case))


@pytest.mark.parametrize(
    ("mode", "q_lens"), [("decode", [1, 2, 0, 1]), ("ragged", [10, 140, 1, 9])], ids=str
)
def test_q_lens_above_max_q_len(attend, mode, q_lens):
    case = healthy(mode, q_lens)
    case.check(*run(attend, case), tokens=case.tokens_of(0, 2, 3))


@every_mode
def test_q_lens_past_the_token_axis(attend, mode):
    case = healthy(mode)
    for q_len in (161, 100_000, BIG):
        case.check(*run(attend, case, q_lens={3: q_len}), tokens=case.tokens_of(0, 1, 2))
        everything = dict.fromkeys((1, 2, 3), q_len)
        result = run(attend, case, q_lens=everything, kv_lens=everything)
        case.check(*result, tokens=case.tokens_of(0))


def test_everything_wrong_at_once(attend_tiny):
    shape = Shape(rows=4, tokens=16, max_q_len=8, max_kv_len=64, kv_heads=1, page_size=32)
    case = make_case(shape, [40, 30, 50, 9], [3, 4, 2, 1], window=None)
    damage = {"tables": {1: [-7, BIG]}, "kv_lens": {1: BIG, 3: -3}, "q_lens": {3: BIG}}
    case.check(*run(attend_tiny, case, **damage), tokens=case.tokens_of(0, 2))


@pytest.mark.parametrize("mode", quick_only(["decode"], MODES))
def test_random_garbage_after_a_valid_row(attend, mode):
    case, rng = healthy(mode), np.random.default_rng(0)

    def garbage(*size):
        values = rng.integers(-BIG, BIG, (3, *size)) >> rng.integers(0, 31, (3, *size))
        return dict(enumerate(values, start=1))

    for _ in range(10):
        result = run(attend, case, tables=garbage(20), kv_lens=garbage(), q_lens=garbage())
        case.check(*result, tokens=case.tokens_of(0))


@pytest.mark.parametrize("backend", [HOPPER])
@pytest.mark.parametrize("window", [None, 100])
def test_garbage_does_not_change_the_gradients_of_a_valid_row(attending, backend, window):
    case, rng = make_case(RAGGED, KV_LENS, MODES["ragged"][1]), np.random.default_rng(0)
    own_pages, own_tokens = case.tables[0, :19], case.tokens_of(0)

    def garbage(valid):
        size = valid[1:].shape
        values = rng.integers(-BIG, BIG, size) >> rng.integers(0, 31, size)
        return np.int32([valid[0], *np.where(np.isin(values, own_pages), -1, values)])

    @jax.jit
    def gradients(*batch):
        def forward(q, pool):
            return traced(attend, RAGGED.max_q_len, window, q, KVPages(pool), *batch)[0]

        d_q, d_pool = jax.vjp(forward, case.q, case.pool)[1](case.q)
        return d_q[own_tokens].astype(float), d_pool[own_pages].astype(float)

    with attending(backend) as attend:
        batch = case.tables, case.kv_lens, case.q_lens
        expected = gradients(*batch)
        for _ in range(10):
            # Other rows change how the forward pass splits this one, and so how it rounds.
            for found, wanted in zip(gradients(*map(garbage, batch)), expected, strict=True):
                np.testing.assert_allclose(
                    found, wanted, atol=0.02 * abs(wanted).max(), equal_nan=False
                )
