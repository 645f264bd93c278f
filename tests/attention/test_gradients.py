"""Gradients against those of dense attention, on every implementation."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import Batch, KVPages, paged_attention, write_kv
from tests import oracle
from tests.cases import (
    DECODE,
    F32,
    FP16,
    RAGGED,
    Shape,
    every_option,
    make_case,
    random_case,
    typical_case,
)
from tests.kernels.backends import HOPPER

ARRAY_OPTIONS = ("scale", "alibi_slopes", "sinks")


def cotangents(case):
    rng = np.random.default_rng(1)
    d_out = rng.standard_normal(case.out_shape).astype(case.q.dtype)
    d_lse = rng.standard_normal(case.q.shape[:2]).astype(np.float32)
    d_out[case.q_lens.sum() :] = d_lse[case.q_lens.sum() :] = np.nan
    return d_out, d_lse


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gradients(attend, static, batch, cotangents, *primals):
    def forward(q, pages, arrays):
        return attend(q, pages, batch, return_lse=True, **dict(static), **arrays)

    return jax.vjp(forward, *primals)[1](cotangents)


def paged_gradients(attend, case):
    arrays = {name: F32(case.options[name]) for name in ARRAY_OPTIONS if name in case.options}
    static = tuple(option for option in case.options.items() if option[0] not in arrays)
    d_q, d_pages, d_arrays = _gradients(
        attend, static, case.batch, cotangents(case), case.q, case.pages, arrays
    )
    return {"q": d_q, "pool": d_pages.data, **d_arrays}


def check_gradients(case, actual):
    exact, plain = (
        oracle.gradients(
            case.q,
            case.keys,
            case.values,
            case.q_lens,
            *cotangents(case),
            p,
            **case.options,
            **case.mask,
        )
        for p in (np.float64, case.q.dtype)
    )
    for expected in (exact, plain):
        expected["pool"] = np.zeros(case.pool.shape)
        for table, d_kv in zip(case.tables, expected["kv"], strict=True):
            (used,) = np.nonzero(d_kv.any(axis=(1, 2, 3)))
            page, offset = np.divmod(used, case.shape.page_size)
            np.add.at(expected["pool"], (table[page], slice(None), slice(None), offset), d_kv[used])
        expected["pool"] = case.as_stored(expected["pool"])
    for name, gradient in actual.items():
        if name in ARRAY_OPTIONS:
            # Long sums that cancel, where one implementation's error says little of another's.
            error = 50 * float(jnp.finfo(case.q.dtype).eps) if case.q.dtype == F32 else 0.03
            atol = error * np.abs(exact[name]).max()
            if name == "scale" and case.q.dtype != F32:
                # This one number may cancel to nothing, so its terms are the measure of its error.
                terms = np.nansum(exact["q"] * np.float64(case.q), axis=2) / case.options["scale"]
                atol = 0.01 * np.linalg.norm(terms)
            np.testing.assert_allclose(gradient, exact[name], atol=atol, err_msg=name)
        else:
            oracle.assert_close(name, gradient, exact[name], plain[name])
    if "pool" in actual:
        assert not np.asarray(actual["pool"])[np.isnan(case.pages.data)].any()


def test_the_oracles_gradients_match_finite_differences():
    shape = Shape(rows=2, tokens=6, max_q_len=4, max_kv_len=16, group=2, head_dim=4, dtype=F32)
    case = make_case(shape, [9, 5], [4, 2], **every_option(shape, window=4))
    d_out, d_lse = cotangents(case)
    exact = oracle.gradients(
        case.q, case.keys, case.values, case.q_lens, d_out, d_lse, np.float64, **case.options
    )
    point = {name: np.float64(case.options[name]) for name in ARRAY_OPTIONS}
    point |= {"q": np.float64(case.q), "kv": np.stack([case.keys[0], case.values[0]], axis=1)}
    exact["kv"] = exact["kv"][0]

    def loss(q, kv, **arrays):
        keys, values = [kv[:, 0], case.keys[1]], [kv[:, 1], case.values[1]]
        out, lse = oracle.attention(q, keys, values, case.q_lens, **(case.options | arrays))
        return (out * d_out).sum() + (lse * d_lse).sum()

    for name, x in point.items():
        step = 1e-6 * np.random.default_rng(0).standard_normal(x.shape)
        change = loss(**(point | {name: x + step})) - loss(**(point | {name: x - step}))
        assert change / 2 == pytest.approx((exact[name] * step).sum(), rel=1e-5), name


@pytest.mark.slow
def test_bfloat16_decode(attend):
    case = typical_case(DECODE)
    check_gradients(case, paged_gradients(attend, case))


def test_bfloat16_with_every_option(attend):
    case = typical_case(RAGGED.but(max_q_len=141, group=3), **every_option(RAGGED.but(group=3)))
    check_gradients(case, paged_gradients(attend, case))


def test_float32_with_every_option_and_shared_pages(attending):
    shape = Shape(rows=3, tokens=30, max_q_len=12, dtype=F32)
    case = make_case(shape, [400, 390, 0], [12, 7, 1], **every_option(shape, window=400))
    case.tables[1, :16] = case.tables[0, :16]
    case.keys[1][:256], case.values[1][:256] = case.keys[0][:256], case.values[0][:256]
    with attending("xla") as attend:
        check_gradients(case, paged_gradients(attend, case))


def test_an_fp8_pool_has_gradients_for_q_only(attend):
    case = typical_case(DECODE.but(fp8=True))
    forward = functools.partial(attend, batch=case.batch, return_lse=True)
    (d_q,) = jax.vjp(lambda q: forward(q, case.pages), case.q)[1](cotangents(case))
    check_gradients(case, {"q": d_q})
    with pytest.raises(ValueError, match=r"float8_e4m3fn pool.*stop_gradient"):
        jax.vjp(forward, case.q, case.pages)


def test_gradients_flow_through_write_kv():
    shape = Shape(rows=2, tokens=16, max_q_len=9, max_kv_len=32, page_size=8, dtype=F32)
    case = make_case(shape, [9, 5], [9, 5])
    padding = np.full((2, 2, 64), np.nan)
    k, v = (np.float32(np.concatenate([*x, padding])) for x in (case.keys, case.values))
    d_out, _ = cotangents(case)

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def gradients(k, v, tables):
        batch = Batch.create(tables, case.kv_lens, case.q_lens, num_tokens=16)
        pages = write_kv(KVPages(jnp.full(case.pool.shape, jnp.nan)), k, v, batch)
        return (paged_attention(case.q, pages, batch, implementation="xla") * d_out).sum()

    exact = oracle.gradients(
        case.q, case.keys, case.values, case.q_lens, d_out, np.zeros((16, 8)), np.float64
    )
    expected = np.concatenate([*exact["kv"], np.zeros((2, 2, 2, 64))])
    np.testing.assert_allclose(np.stack(gradients(k, v, case.tables), 1), expected, atol=2e-5)


TINY = Shape(rows=3, tokens=48, max_q_len=40, max_kv_len=256, kv_heads=1, group=3, page_size=64)


@pytest.mark.parametrize("options", [{}, every_option(TINY, window=150)], ids=["plain", "options"])
def test_a_page_that_several_rows_read_gets_their_sum(attend_tiny, options):
    case = make_case(TINY, [150, 200, 0], [30, 9, 1], shared=[(1, 0, 2)], **options)
    check_gradients(case, paged_gradients(attend_tiny, case))


@pytest.fixture(params=[HOPPER])
def attend_on_hopper(request, attending):
    """For cases that only the backward kernels tell apart."""
    with attending(request.param) as attend:
        yield attend


@pytest.mark.parametrize(
    ("shape", "has_options"),
    [
        (RAGGED.but(head_dim=128), False),
        (RAGGED.but(head_dim=128, group=1, page_size=256), True),
        (RAGGED.but(head_dim=80, group=7, page_size=8, dtype=FP16), False),
        (RAGGED.but(head_dim=16, group=71, kv_heads=1, page_size=128), False),
        (RAGGED.but(head_dim=192, group=2, page_size=32), False),
        (RAGGED.but(head_dim=256, group=2), True),
    ],
    ids=str,
)
def test_the_kernels_at_every_size(attend_on_hopper, shape, has_options):
    options = every_option(shape) if has_options else {}
    for case in (typical_case(shape, **options), random_case(shape, 0, **options)):
        check_gradients(case, paged_gradients(attend_on_hopper, case))


def with_scrambled_tables(case, seed):
    """Rows read runs of a few pages in any order, at any position and some of them twice."""
    rng, size = np.random.default_rng(seed), case.shape.page_size
    pool = rng.standard_normal(case.pool.shape, np.float32).astype(case.pool.dtype)
    jumps = rng.integers(0, 60, case.tables.shape) * (rng.random(case.tables.shape) < 0.15)
    tables = np.int32(np.cumsum(1 + jumps, axis=1) % 60)
    dense = [
        np.float64(pool[table[np.arange(length) // size], :, :, np.arange(length) % size])
        for table, length in zip(tables, case.kv_lens, strict=True)
    ]
    keys, values = ([kv[:, half] for kv in dense] for half in range(2))
    return dataclasses.replace(case, pool=pool, tables=tables, keys=keys, values=values)


@pytest.mark.parametrize("options", [{}, every_option(RAGGED)], ids=["plain", "options"])
def test_any_sharing_of_pages_gives_the_sum_and_the_same_bits(attend_on_hopper, options):
    forks = [(1, 0, 20), (2, 0, 20), (3, 2, 25), (5, 0, 3)]
    lengths = [325, 400, 450, 470, 9, 60], [150, 40, 1, 70, 9, 30]
    cases = [make_case(RAGGED, *lengths, shared=forks, poison=0, **options)]
    cases += [with_scrambled_tables(random_case(RAGGED, n, **options), n) for n in range(3)]
    for case in cases:
        gradients = paged_gradients(attend_on_hopper, case)
        check_gradients(case, gradients)
        jax.tree.map(
            np.testing.assert_array_equal, gradients, paged_gradients(attend_on_hopper, case)
        )
