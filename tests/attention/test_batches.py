"""Every kind of batch is the same call."""

import functools

import jax
import numpy as np
import pytest

from pkvjax import Batch, KVPages, write_kv
from tests.cases import DECODE, F32, RAGGED, Shape, make_case, typical_case
from tests.marks import quick_only

FEW_TOKENS = Shape(tokens=48, max_q_len=8)
LONG_DECODE = Shape(rows=3, tokens=3, max_kv_len=20_000)
LONG_RAGGED = LONG_DECODE.but(tokens=48, max_q_len=40)

BATCHES = {
    "decode": (DECODE, [1, 15, 16, 17, 128, 129, 500, 768], None),
    "decode with empty rows": (DECODE, [0, 300, 0, 0, 7, 0, 1, 0], None),
    "decode with idle rows": (DECODE, [90, 300, 0, 7, 64], [0, 1, 0, 0, 1]),
    "one long row, split": (LONG_DECODE, [19_997], None),
    "skewed decode": (LONG_DECODE, [3, 20_000, 1_025], None),
    "ragged and split": (LONG_RAGGED, [9_001, 33, 17_777], [40, 7, 1]),
    "2 to 8 tokens a row": (FEW_TOKENS, [2, 130, 767, 5, 64, 258, 8], [2, 3, 4, 5, 6, 7, 8]),
    "prefill": (RAGGED, [320], [320]),
    "prefix prefill": (RAGGED, [768, 333], [128, 187]),
    "merged prompts": (RAGGED, [1, 63, 64, 65, 2, 17, 100, 8], [1, 63, 64, 65, 2, 17, 100, 8]),
    "merged with prefixes": (RAGGED, [31, 600, 129, 45], [31, 100, 128, 44]),
    "mixed": (RAGGED, [700, 12, 200, 1, 768, 350, 0, 99], [1, 1, 200, 1, 1, 114, 1, 1]),
    "only decode rows": (RAGGED, [700, 12, 200, 1, 768, 350, 64, 99], None),
    "idle rows and padding": (RAGGED, [0, 50, 400, 0, 0, 90], [0, 20, 0, 0, 0, 33]),
    "only padding": (RAGGED, [0, 50], [0, 0]),
}


@pytest.mark.parametrize("gain", [1, 4], ids=["normal", "peaked"])
@pytest.mark.parametrize("name", BATCHES)
def test_matches_the_oracle(attend, name, gain):
    make_case(*BATCHES[name], gain=gain).verify(attend)


@pytest.mark.parametrize("shape", quick_only([DECODE], [DECODE, RAGGED]), ids=str)
def test_wide_table_without_lse(attend, shape):
    case = typical_case(shape.but(spare_width=500))
    case.check(attend(case.q, case.pages, case.batch))


@pytest.mark.slow
def test_more_rows_than_multiprocessors(attend):
    shape = Shape(rows=300, tokens=300, max_kv_len=48, kv_heads=1, group=2)
    make_case(shape, np.random.default_rng(0).integers(0, 49, 300)).verify(attend)


def test_traced_lengths_compile_once_without_max_q_len(attend):
    traces = []

    @jax.jit
    def step(q, pages, *batch):
        traces.append(None)
        return attend(q, pages, Batch.create(*batch, num_tokens=len(q)), return_lse=True)

    for name in ("mixed", "prefill", "only decode rows"):
        case = make_case(*BATCHES[name])
        case.check(*step(case.q, case.pages, case.tables, case.kv_lens, case.q_lens))
    assert len(traces) == 1


def test_write_then_attend(attend):
    case = typical_case(RAGGED)
    case.tables[3, :3] = np.setdiff1d(np.arange(1, len(case.pool)), case.tables)[:3]  # idle row
    everything = Batch.create(case.tables, case.kv_lens, case.kv_lens)
    empty = KVPages(np.full_like(case.pool, np.nan))
    pages = write_kv(empty, np.concatenate(case.keys), np.concatenate(case.values), everything)
    case.check(*attend(case.q, pages, case.batch, return_lse=True))


def test_rows_may_share_pages(attend):
    case = make_case(RAGGED, [300, 290], [40, 30])
    case.tables[1, :16] = case.tables[0, :16]
    case.keys[1][:256], case.values[1][:256] = case.keys[0][:256], case.values[0][:256]
    case.verify(attend)


@pytest.mark.parametrize("shape", [DECODE, RAGGED], ids=str)
@pytest.mark.parametrize("where", ["q", "k", "v"])
def test_nan_in_one_row_reaches_no_other(attend, shape, where):
    case = typical_case(shape)
    q, pool = case.q.copy(), case.pool.copy()
    for row in (1, 4):
        if where == "q":
            q[case.tokens_of(row)] = np.nan
        else:
            pool[case.tables[row, 0], "kv".index(where)] = np.nan
    out, lse = attend(q, KVPages(pool), case.batch, return_lse=True)
    case.check(out, lse, tokens=case.tokens_of(0, 2, 5, 6))


def test_vmap(attend):
    cases = [typical_case(DECODE, seed=seed) for seed in range(2)]
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *[(c.q, c.pages, c.batch) for c in cases])
    outs, lses = jax.vmap(functools.partial(attend, return_lse=True))(*stacked)
    for case, out, lse in zip(cases, np.asarray(outs), np.asarray(lses), strict=True):
        case.check(out, lse)


def test_a_float32_row_does_not_depend_on_its_neighbours(attending):
    case = typical_case(RAGGED.but(dtype=F32))
    with attending("xla") as attend:
        crowd = np.asarray(case.run(attend)[0])
        for row in (0, 2, 4):
            tokens = case.tokens_of(row)
            q = np.zeros_like(case.q)
            q[: len(tokens)] = case.q[tokens]
            q_lens = case.q_lens * (np.arange(len(case.q_lens)) == row)
            alone = Batch.create(case.tables, case.kv_lens, q_lens, num_tokens=320, max_q_len=320)
            out = np.asarray(attend(q, case.pages, alone))
            np.testing.assert_allclose(out[: len(tokens)], crowd[tokens], rtol=0, atol=1e-6)


@pytest.mark.gpu
def test_a_scan_over_stacked_queries_of_long_prompts(attend):
    """There are more tiles than workers, so they come from a queue with a counter."""
    case = make_case(
        RAGGED.but(rows=2, tokens=1536, max_q_len=768, kv_heads=4), [768] * 2, [768] * 2
    )
    scanned = jax.jit(lambda qs, *args: jax.lax.map(lambda q: attend(q, *args), qs))
    case.check(scanned(np.stack([-case.q, case.q]), case.pages, case.batch)[1])


@pytest.mark.parametrize("max_q_len", [1, 20])
def test_padding_where_rows_are_too_short_to_split(attend_tiny, max_q_len):
    shape = DECODE.but(tokens=50, max_q_len=max_q_len, kv_heads=1, max_kv_len=32)
    make_case(shape, [30, 3], [max_q_len, 1]).verify(attend_tiny)
