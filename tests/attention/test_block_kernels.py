"""Chosen blocks on Hopper's kernels, against the oracle. Keys that no token sees are poisoned."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest

from pkvjax import Batch
from tests.attention.test_blocks import (
    KINDS,
    MIXED,
    gradients_of,
    not_causal,
    options_of,
    plain,
    with_blocks,
)
from tests.attention.test_gradients import check_gradients
from tests.attention.test_masks import BIG, with_ranges, with_tree
from tests.cases import DECODE, FP16, Shape, every_option, make_case, random_case
from tests.kernels.backends import HOPPER
from tests.marks import exhaustive

on_hopper = pytest.mark.parametrize("attend", [HOPPER], indirect=True)
interpreted = pytest.mark.parametrize("attend", ["interpret"], indirect=True)
each_kind = functools.partial(
    pytest.mark.parametrize, KINDS, ids=lambda x: getattr(x, "__name__", str(x))
)
PREFILL = MIXED.but(head_dim=128)
LONG = DECODE.but(head_dim=128, max_kv_len=3000)
TINY = Shape(rows=3, tokens=44, max_q_len=40, max_kv_len=400, kv_heads=1, head_dim=16)
FEW = TINY.but(tokens=3, max_q_len=1)


@on_hopper
@each_kind(
    [
        (plain, LONG, False, 64, 32, None),
        (plain, LONG.but(group=2, page_size=256), True, 4, 300, 1),
        (plain, LONG.but(fp8=True), False, 16, 60, None),
        (plain, DECODE.but(rows=70, tokens=70, kv_heads=4, max_kv_len=300), False, 8, 20, None),
        (plain, PREFILL, False, 128, 3, None),
        (plain, PREFILL.but(page_size=8), True, 4, 90, None),
        (plain, PREFILL.but(tokens=700, max_q_len=600, kv_heads=8), False, 16, 6, 1),
        (plain, PREFILL.but(fp8=True, group=7), True, 32, 9, None),
        (plain, MIXED.but(group=1, head_dim=80, dtype=FP16), False, 1, 150, None),
        (plain, MIXED.but(kv_heads=1, group=48, head_dim=256), False, 2**40, 2, None),
        (plain, MIXED.but(group=3, head_dim=144, fp8=True), False, 8, 40, None),
        (with_tree, PREFILL, True, 4, 100, None),
        (with_tree, MIXED.but(tokens=40, max_q_len=8), False, 64, 5, 1),
        (with_ranges, MIXED.but(head_dim=64), True, 32, 12, 1),
        (not_causal, MIXED, False, 16, 20, None),
    ]
)
def test_random_lists(attend, kind, shape, has_options, block_size, k, heads):
    for seed in range(4):
        case = kind(random_case(shape, seed, **(options_of(shape) if has_options else {})), seed)
        with_blocks(case, seed, block_size, k, heads).verify(attend)


@on_hopper
def test_whole_tiles_of_a_row_with_more_blocks_than_one_pass_takes(attend):
    shape = TINY.but(rows=2, tokens=65, max_q_len=64, max_kv_len=70_000, group=1)
    blocks = np.random.default_rng(0).permutation(16_000)[:320]
    options = {"blocks": np.tile(blocks, (65, 1, 1)), "block_size": 4}
    make_case(shape, [70_000, 64_000], [64, 1], **options).verify(attend)


@interpreted
@each_kind(
    [
        (plain, TINY, False, 4, 6, None),
        exhaustive(plain, FEW.but(kv_heads=2, fp8=True), True, 64, 5, 1),
        exhaustive(plain, TINY.but(kv_heads=2, group=3), True, 32, 4, None),
        exhaustive(with_tree, TINY, True, 8, 30, None),
        exhaustive(with_ranges, TINY.but(group=1), True, 16, 9, None),
    ]
)
def test_in_the_interpreter(attend, kind, shape, has_options, block_size, k, heads):
    options = options_of(shape, 150) if has_options else {}
    case = make_case(shape, [390, 0, 9], np.minimum([40, 0, 2], shape.max_q_len), **options)
    with_blocks(kind(case, 0), 0, block_size, k, heads).verify(attend)


@pytest.mark.slow
@pytest.mark.exhaustive
@interpreted
def test_splits_and_passes_in_the_interpreter(attend):
    from pallas_kernels.attention import unions

    case = make_case(FEW.but(max_kv_len=2400), [2390])
    with mock.patch.object(unions, "_MAX_WORDS", 512):
        with_blocks(case, 0, 4, 150).verify(attend)


@on_hopper
@pytest.mark.filterwarnings("ignore:paged_attention is using its slower")
def test_gradients_follow_in_xla(attend):
    case = make_case(MIXED, [590, 70, 13, 0, 256], [60, 70, 1, 0, 9], **every_option(MIXED, 300))
    case = with_blocks(case, 1, 4, 90)
    check_gradients(case, gradients_of(case, attend))


@functools.partial(jax.jit, static_argnums=(0, 1))
def traced(attend, max_q_len, q, pages, blocks, *batch):
    batch = Batch.create(*batch, num_tokens=len(q), max_q_len=max_q_len)
    return attend(q, pages, batch, blocks=blocks, block_size=4, return_lse=True)


@on_hopper
@pytest.mark.parametrize("q_lens", [[1, 1, 1, 1], [40, 50, 1, 60]], ids=["decode", "ragged"])
def test_bad_traced_values_are_ignored_or_stay_in_their_rows(attend, q_lens):
    shape = Shape(rows=4, tokens=sum(q_lens), max_q_len=max(q_lens), max_kv_len=640)
    case = with_blocks(make_case(shape, [600, 200, 77, 260], q_lens), 0, 4, 100)
    rng, blocks = np.random.default_rng(0), case.options["blocks"]
    run = functools.partial(traced, attend, shape.max_q_len, case.q, case.pages)
    batch = case.tables, case.kv_lens, case.q_lens

    outside = rng.choice([-BIG - 1, -2, 150, 160, 2**29, 2**30, BIG], blocks.shape)
    outside[case.tokens_of(1), 0] = 50
    blocks = np.int32(np.where(blocks == -1, outside, blocks))
    case.check(*run(blocks, *batch))

    def garbage(valid, keep=1):
        size = valid[keep:].shape
        values = rng.integers(-BIG, BIG, size) >> rng.integers(0, 31, size)
        return np.int32([*valid[:keep], *values])

    for _ in range(10):
        case.check(*run(garbage(blocks, q_lens[0]), *map(garbage, batch)), tokens=case.tokens_of(0))
