"""Gradients against those of dense attention, whichever implementation ran the forward pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import Batch, KVPages, paged_attention, write_kv
from tests import oracle
from tests.cases import DECODE, F32, RAGGED, Shape, every_option, make_case, typical_case

ARRAY_OPTIONS = ("scale", "alibi_slopes", "sinks")


def cotangents(case):
    rng = np.random.default_rng(1)
    d_out = rng.standard_normal(case.q.shape).astype(case.q.dtype)
    d_lse = rng.standard_normal(case.q.shape[:2]).astype(np.float32)
    d_out[case.q_lens.sum() :] = d_lse[case.q_lens.sum() :] = np.nan
    return d_out, d_lse


def paged_gradients(attend, case):
    arrays = {name: F32(case.options[name]) for name in ARRAY_OPTIONS if name in case.options}

    @jax.jit
    def gradients(q, pool, arrays, batch, cotangents):
        def forward(q, pool, arrays):
            return attend(q, KVPages(pool), batch, return_lse=True, **(case.options | arrays))

        return jax.vjp(forward, q, pool, arrays)[1](cotangents)

    d_q, d_pool, d_arrays = gradients(case.q, case.pool, arrays, case.batch, cotangents(case))
    return {"q": d_q, "pool": d_pool, **d_arrays}


def check_gradients(case, actual):
    exact, plain = (
        oracle.gradients(
            case.q, case.keys, case.values, case.q_lens, *cotangents(case), p, **case.options
        )
        for p in (np.float64, case.q.dtype)
    )
    for expected in (exact, plain):
        expected["pool"] = np.zeros(case.pool.shape)
        for table, d_kv in zip(case.tables, expected["kv"], strict=True):
            (used,) = np.nonzero(d_kv.any(axis=(1, 2, 3)))
            page, offset = np.divmod(used, case.shape.page_size)
            np.add.at(expected["pool"], (table[page], slice(None), slice(None), offset), d_kv[used])
    for name, gradient in actual.items():
        if name in ARRAY_OPTIONS:
            # Long sums that cancel, where one implementation's error says little of another's.
            error = 50 * float(jnp.finfo(case.q.dtype).eps) if case.q.dtype == F32 else 0.03
            atol = error * np.abs(exact[name]).max()
            np.testing.assert_allclose(gradient, exact[name], atol=atol, err_msg=name)
        else:
            oracle.assert_close(name, gradient, exact[name], plain[name])
    if "pool" in actual:
        assert not np.asarray(actual["pool"])[np.isnan(case.pool)].any()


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
