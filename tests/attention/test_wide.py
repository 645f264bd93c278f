"""The Hopper kernel for latent pools and for heads wider than 256, against the oracle."""

import jax
import pytest

from pkvjax import Batch
from tests.attention.test_bad_traced_values import BIG
from tests.attention.test_gradients import check_gradients, paged_gradients
from tests.attention.test_latent import masked
from tests.attention.test_masks import with_ranges, with_tree
from tests.attention.test_score_fn import logarithmic
from tests.attention.test_shared_prefixes import random_sharing
from tests.cases import FP16, LatentCase, Shape, every_option, make_case, random_case
from tests.kernels.backends import HOPPER

SCALE = {"scale": 192**-0.5}
DECODE = Shape(kv_heads=1, group=16, head_dim=576, page_size=64)
VERIFY = DECODE.but(rows=12, tokens=36, max_q_len=3, group=20, page_size=16)
PREFILL = DECODE.but(rows=4, tokens=150, max_q_len=150, group=20, page_size=256)
PLAIN = Shape(group=8, head_dim=512)
PLAIN_PREFILL = PLAIN.but(rows=4, tokens=150, max_q_len=150, page_size=8)

# How cases are drawn, their shape, latent_dim and the options.
CALLS = {
    "decode": (random_sharing, DECODE, 512, SCALE),
    "decode-128-heads": (random_sharing, DECODE.but(group=128), 512, SCALE),
    "long-row": (random_case, DECODE.but(rows=1, tokens=1, max_kv_len=20_000), 512, SCALE),
    "verify-trees": (masked(with_tree), VERIFY, 512, every_option(VERIFY, window=400)),
    "prefill-options": (random_case, PREFILL, 512, every_option(PREFILL)),
    "ranges-score_fn": (masked(with_ranges), PREFILL, 512, SCALE | {"score_fn": logarithmic}),
    "latent-256": (random_sharing, VERIFY.but(head_dim=288, dtype=FP16), 256, SCALE),
    "no-rope": (random_case, PREFILL.but(head_dim=256, page_size=32), 256, SCALE),
    "plain-decode": (random_sharing, PLAIN, None, {}),
    "plain-prefill": (random_case, PLAIN_PREFILL, None, every_option(PLAIN)),
    "plain-384": (random_case, PLAIN_PREFILL.but(head_dim=384, page_size=128), None, {}),
}


def with_latent(case, latent_dim):
    return case if latent_dim is None else LatentCase.of(case, latent_dim)


def draw(call, seed):
    make, shape, latent_dim, options = CALLS[call]
    return with_latent(make(shape, seed, **options), latent_dim)


@pytest.mark.parametrize("attend", [HOPPER], indirect=True)
@pytest.mark.parametrize("call", CALLS)
def test_matches_the_oracle(attend, call):
    for seed in range(6):
        draw(call, seed).verify(attend)


@pytest.mark.parametrize("attend", [HOPPER], indirect=True)
@pytest.mark.parametrize("call", ["prefill-options", "plain-prefill"])
def test_gradients_match_the_oracle(attend, call):
    case = draw(call, seed=1)
    check_gradients(case, paged_gradients(attend, case))


TINY = Shape(rows=3, tokens=3, kv_heads=1, group=20, head_dim=144, max_kv_len=320)
TINY_PREFILL = TINY.but(tokens=12, max_q_len=8)
# The shape, latent_dim, kv_lens and q_lens, and the options.
TINY_CALLS = {
    "split": (TINY.but(rows=2, head_dim=272), 256, [[300, 1]], SCALE),
    "shared": (TINY, 128, [[300, 280, 290]], SCALE | {"shared": [(1, 0, 17), (2, 0, 17)]}),
    "queue": (TINY_PREFILL, 128, [[300, 2, 77], [8, 2, 1]], every_option(TINY)),
    "plain": (TINY.but(kv_heads=2, group=2, head_dim=512), None, [[100, 0, 33], [1, 0, 1]], {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("attend", [HOPPER, "interpret"], indirect=True)
@pytest.mark.parametrize("call", TINY_CALLS)
def test_tiny_calls(attend, call):
    shape, latent_dim, lengths, options = TINY_CALLS[call]
    with_latent(make_case(shape, *lengths, gain=4.0, **options), latent_dim).verify(attend)


@pytest.mark.slow
@pytest.mark.parametrize("attend", [HOPPER, "interpret"], indirect=True)
def test_bad_traced_values_harm_no_other_row(attend):
    shape = TINY_PREFILL.but(rows=4, max_kv_len=64, group=5)
    case = LatentCase.of(make_case(shape, [40, 30, 50, 9], [3, 4, 2, 1], **SCALE), 128)
    tables, kv_lens, q_lens = case.tables.copy(), case.kv_lens.copy(), case.q_lens.copy()
    tables[1, :2], kv_lens[[1, 3]], q_lens[3] = (-7, BIG), (BIG, -3), BIG

    @jax.jit
    def traced(q, pages, *batch):
        batch = Batch.create(*batch, num_tokens=len(q), max_q_len=shape.max_q_len)
        return attend(q, pages, batch, return_lse=True, **SCALE)

    result = traced(case.q, case.pages, tables, kv_lens, q_lens)
    case.check(*result, tokens=case.tokens_of(0, 2))
