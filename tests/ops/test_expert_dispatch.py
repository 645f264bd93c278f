"""Tokens through their experts' matrices and back, in XLA and in the kernels, against float64."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.common import target
from pallas_kernels.matmul import tuning
from pkvjax.ops.backend import XLA, Backend
from pkvjax.ops.expert_dispatch import ByExpert, ByToken, arrange
from pkvjax.ops.matrix import Matrix
from tests.kernels.backends import H100, as_on_a_gpu, kernel_backend, kernels_in, needs_kernels
from tests.modes import in_each_mode
from tests.ops.test_matmul import check

BF16 = jnp.bfloat16
# tokens, top_k, experts, hidden, width, how unevenly the experts are liked
SMALL = {
    "even": (20, 2, 4, 64, 64, 0),
    "idle-experts": (9, 2, 6, 96, 80, 100),
    "several-tiles": (150, 1, 2, 128, 64, 2),
    "one-token": (1, 2, 3, 256, 256, 0),
    "two-tokens": (2, 1, 8, 256, 64, 0),
}
LARGE = {
    "qwen-one-token": (1, 8, 32, 2048, 768, 0),
    "qwen-few-tokens": (4, 2, 32, 2048, 768, 0),
    "qwen-decode": (64, 8, 32, 2048, 768, 1),
    "qwen-prefill": (1500, 8, 32, 2048, 768, 1),
    "all-to-the-same": (1000, 2, 32, 512, 256, 100),
    "gpt-oss-halved": (700, 4, 8, 2880, 1440, 1),
    "deepseek": (100, 2, 4, 7168, 256, 1),
    "gemma": (300, 4, 16, 2816, 704, 1),
}


def make(case, dtype=BF16):
    tokens, top_k, count, hidden, width, skew = (SMALL | LARGE)[case]
    rng = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return (scale * rng.standard_normal(shape, np.float32)).astype(dtype)

    merits = rng.gumbel(size=(tokens, count)) + skew * rng.standard_normal(count)
    arrays = (
        normal(tokens, hidden),
        normal(count, 2 * width, hidden, scale=hidden**-0.5),
        normal(count, hidden, width, scale=width**-0.5),
    )
    experts = np.argsort(-merits, axis=1)[:, :top_k].astype(np.int32)
    return arrays, experts, normal(tokens, top_k, hidden)


def through_experts(arrays, experts, use_kernels):
    x, gate_up, down = arrays[0], *map(Matrix, arrays[1:])
    rows = arrange(experts, down, Backend() if use_kernels else XLA)
    return rows.collect(rows.multiply(rows.multiply(rows.dispatch(x), gate_up, jax.nn.silu), down))


def with_gradients(arrays, experts, d_y, use_kernels):
    run = functools.partial(through_experts, experts=experts, use_kernels=use_kernels)
    return run(arrays), *jax.vjp(run, arrays)[1](d_y)[0]


def computed(*operands, use_kernels):
    return jax.jit(functools.partial(with_gradients, use_kernels=use_kernels))(*operands)


def exact(arrays, experts, d_y):
    x, gate_up, down, d_y = (np.asarray(each, np.float64) for each in (*arrays, d_y))
    y, d_x, d_gate_up, d_down = map(np.zeros_like, (d_y, x, gate_up, down))
    for expert in np.unique(experts):
        own = np.nonzero(experts == expert)
        inputs = x[own[0]]
        gate, value = (inputs @ gate_up[expert, half::2].T for half in (0, 1))
        sigmoid = 1 / (1 + np.exp(-gate))
        gated, d_gated = gate * sigmoid * value, d_y[own] @ down[expert]
        slopes = value * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid
        d_pairs = np.stack([d_gated * slope for slope in slopes], axis=2).reshape(len(inputs), -1)
        y[own], d_down[expert] = gated @ down[expert].T, d_y[own].T @ gated
        d_gate_up[expert] = d_pairs.T @ inputs
        d_x[own[0]] += d_pairs @ gate_up[expert]
    return y, d_x, d_gate_up, d_down


@contextlib.contextmanager
def kernels(backend):
    with kernel_backend(backend), contextlib.ExitStack() as stack:
        if backend == "interpret":
            stack.enter_context(as_on_a_gpu())
            choose = mock.patch.object(
                jax.lax, "platform_dependent", lambda *x, cuda, **_: cuda(*x)
            )
            stack.enter_context(choose)
        yield


@pytest.mark.parametrize("case", SMALL)
def test_xla_against_float64(case):
    operands = make(case, np.float32)
    with as_on_a_gpu() if "token" in case else contextlib.nullcontext():
        order = arrange(operands[1], Matrix(operands[0][2]), XLA)
        assert isinstance(order, ByToken) == ("token" in case)
        found = computed(*operands, use_kernels=False)
    for ours, want in zip(found, exact(*operands), strict=True):
        np.testing.assert_allclose(ours, want, atol=1e-5 * np.abs(want).max())


@needs_kernels
@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *(pytest.param("hopper", case, marks=pytest.mark.gpu) for case in SMALL | LARGE),
        *(pytest.param("interpret", case, marks=pytest.mark.slow) for case in SMALL),
    ],
)
def test_kernels_against_float64(backend, case):
    operands = make(case)
    plain = computed(*operands, use_kernels=False)
    with kernels(backend):
        ours = computed(*operands, use_kernels=True)
    for each in zip(ours, plain, exact(*operands), strict=True):
        check(*each)


@needs_kernels
@pytest.mark.parametrize(
    ("backend", "case"),
    [
        pytest.param("hopper", "deepseek", marks=pytest.mark.gpu),
        pytest.param("hopper", "all-to-the-same", marks=pytest.mark.gpu),
        pytest.param("interpret", "idle-experts", marks=pytest.mark.slow),
    ],
)
def test_the_kernel_fills_the_padding_with_zeros(backend, case):
    """The gradient of the matrices sums over it, even where the tokens need no gradient."""
    (x, _, down), experts, _ = make(case)

    def dispatch(x, experts):
        order = arrange(experts, Matrix(down), Backend())
        return order.dispatch(x), order

    with kernels(backend):
        # Another order is left in freed memory, where rows that are not written would show it.
        jax.block_until_ready(jax.jit(dispatch)(x, (experts + 1) % len(down)))
        found, order = jax.jit(dispatch)(x, experts)
    want = np.zeros((order.groups.ends[-1], x.shape[1]), x.dtype)
    want[np.asarray(order.rows)] = x[:, None]
    assert order.groups.alignment > 1 and len(want) > experts.size
    np.testing.assert_array_equal(np.asarray(found)[: len(want)], want)


@needs_kernels
@pytest.mark.gpu
@pytest.mark.parametrize("case", ["qwen-decode", "qwen-prefill"])
def test_the_bits_repeat_and_nan_stays_with_its_token(case):
    arrays, experts, d_y = make(case)
    with kernels("hopper"):
        run = jax.jit(functools.partial(with_gradients, use_kernels=True))
        on_gpu = jax.device_put((arrays, experts, d_y))
        clean = run(*on_gpu)
        assert all(all(map(jnp.array_equal, run(*on_gpu), clean)) for _ in range(30))
        arrays[0][3, 100] = np.nan
        spoilt = run(arrays, experts, d_y)
    for ours, want, touched in zip(spoilt, clean, (3, 3, experts[3], experts[3]), strict=True):
        assert np.isnan(np.asarray(ours, np.float32)[touched]).any()
        assert (np.delete(ours, touched, axis=0) == np.delete(want, touched, axis=0)).all()


@pytest.mark.slow
@pytest.mark.parametrize("alignment", [1, 16, 64])
@pytest.mark.parametrize("case", ["even", "idle-experts", "several-tiles", "two-tokens"])
def test_every_choice_has_a_row_and_every_row_one_tile(case, alignment):
    (_, _, down), experts, _ = make(case)
    groups, rows, choices, _ = jax.jit(ByExpert.sort, static_argnums=(1, 2))(
        experts, len(down), alignment, XLA
    )
    assert not (groups.ends % alignment).any()
    np.testing.assert_array_equal(np.asarray(choices)[rows].ravel(), np.arange(experts.size))
    owners = np.searchsorted(groups.ends, np.arange(groups.ends[-1]), side="right")
    np.testing.assert_array_equal(owners[rows], experts)
    tiles = jax.jit(lambda groups: groups.tiles(64, len(choices)))(groups)
    used, columns = int(tiles.used), jax.device_get(tiles[1:])
    covered = [
        (row, group)
        for group, start, end in list(zip(*columns, strict=True))[:used]
        for row in range(start, min(start + 64, end))
    ]
    assert covered == list(enumerate(owners))
    # So an expert that nobody chose is not read.
    assert set(columns[0][:used]) == set(experts.ravel())


@needs_kernels
@pytest.mark.parametrize(("case", "count"), [("idle-experts", 8), ("one-token", 2)])
def test_lowers_for_hopper(case, count):
    """Three kernels give the value. A gradient adds the ungated GEMM and four of its own."""
    assert kernels_in(functools.partial(with_gradients, use_kernels=True), *make(case)) == count


@needs_kernels
@pytest.mark.slow
@in_each_mode
@pytest.mark.parametrize(("case", "count"), [("several-tiles", 8), ("one-token", 2)])
def test_lowers_in_other_modes(case, count, mode):
    with mode():
        assert kernels_in(functools.partial(with_gradients, use_kernels=True), *make(case)) == count


def test_tiles_fit_shared_memory():
    for rows in (16, 4096, 2**17):
        for size in range(64, 8192, 16):
            for halves, tiling in (
                (2, tuning.choose_grouped(rows, 128, 2880, size, 2, H100)),
                (1, tuning.choose_outer(128, tuning.group_alignment(rows, 128), 64, size, H100)),
            ):
                stage = 2 * tiling.depth * (tiling.rows + halves * tiling.columns)
                assert size % tiling.columns == tiling.columns % tiling.depth == 0
                assert (
                    3 * stage <= tiling.stages * stage <= H100.shared_bytes - target.BARRIER_BYTES
                )
