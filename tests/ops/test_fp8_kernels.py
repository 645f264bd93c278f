"""The kernels for matrices in fp8, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import KERNEL_PRIMITIVES
from pkvjax import CausalLM
from pkvjax.layers import fp8
from pkvjax.layers.weights import Weight
from pkvjax.ops.backend import Backend
from pkvjax.ops.expert_dispatch import arrange
from pkvjax.ops.matmul import Operands, matmul
from pkvjax.ops.norm import Norm, rms_norm
from tests.kernels.backends import HOPPER, as_on_a_gpu, kernel_backend, kernels_in, needs_kernels
from tests.models.driving import teacher_forced
from tests.ops.test_matmul import config_of

pytestmark = needs_kernels
BF16, NORM = jnp.bfloat16, Norm(1e-5)
INTERPRETED = pytest.param("interpret", marks=pytest.mark.slow)
# tokens, inputs, the fused weight's sections and groups, and what is fused into the matmul
CALLS = {
    "one-token": (1, 2816, (1056,), 1, {"residual"}),
    "one-token-gated": (1, 1280, (1024, 1024), 1024, {"norm", "gate"}),
    "few": (5, 2048, (1024,), 1, {"residual"}),
    "few-normed": (21, 1664, (1024, 1024), 1024, {"norm", "gate"}),
    "heads-of-64": (70, 1024, (1536, 256, 256), 4, set()),
    "two-steps-at-once": (256, 1536, (4096,), 1, {"residual"}),
    "many": (2500, 384, (7168,), 1, {"residual"}),
    "many-gated": (700, 512, (4224, 4224), 4224, {"gate"}),
}
# The interpreter is too slow for matrices of a size at which a kernel is chosen.
SMALL = {
    "one-token": (1, 768, (32,), 1, {"residual"}),
    "one-token-gated": (1, 256, (32, 32), 32, {"norm", "gate"}),
    "heads-of-64": (9, 1152, (128, 64, 64), 1, {"norm", "residual"}),
    "narrow": (3, 1024, (64,), 1, set()),
    "many-gated": (70, 256, (256, 256), 256, {"gate"}),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def quantized(inputs, sections, groups, experts=()):
    """Blocks differ in size, so that a wrong scale shows."""
    weight = Weight(tuple(map(str, range(len(sections)))), sections, inputs, groups)
    sizes = np.exp(normal(*experts, sum(sections), inputs // 128)).repeat(128, axis=-1)
    values = normal(*sizes.shape, seed=1) * sizes * inputs**-0.5
    return fp8.quantized(values.astype(BF16), weight, None)


def tokens_in_fp8(count, inputs):
    """Of different sizes, and such that rounding them changes nothing."""
    x = normal(count, inputs)
    x = (x * 448 / np.abs(x).max(axis=1, keepdims=True)).astype(jnp.float8_e4m3fn).astype("f")
    return (x * 2 ** np.round(normal(count, 1) - 7)).astype(BF16)


def exact(x, weights, is_gated):
    x = np.asarray(x, np.float64)
    y = x @ np.asarray(weights, np.float64).T
    return y[:, ::2] / (1 + np.exp(-y[:, ::2])) * y[:, 1::2] if is_gated else y


def check(ours, want):
    """bfloat16 has 8 bits."""
    error = np.abs(np.asarray(ours, np.float64) - want)
    assert ours.dtype == BF16 and error.mean() < 2**-7 * np.abs(want).mean()
    assert (error.max(axis=1) < 2**-6 * np.abs(want).max(axis=1)).all()


def make(tokens, inputs, sections, groups, fused):
    x = tokens_in_fp8(tokens, inputs)
    # A gain that keeps the normed tokens in fp8.
    gain = (2 * np.sign(normal(inputs))).astype(BF16) if "norm" in fused else None
    residual = normal(tokens, sum(sections)).astype(BF16) if "residual" in fused else None
    options = {"norm": NORM, "activation": jax.nn.silu if "gate" in fused else None}
    multiply = jax.jit(functools.partial(matmul.__wrapped__, backend=Backend("pallas"), **options))
    return Operands(x, quantized(inputs, sections, groups), gain, residual), multiply


def check_call(call):
    operands, multiply = make(*call)
    x, matrix, gain, residual, _ = operands
    assert any(name in str(multiply.trace(operands).jaxpr) for name in KERNEL_PRIMITIVES)
    x = x if gain is None else rms_norm(x, gain, NORM)
    want = exact(x, matrix.dense(np.dtype("f")), "gate" in call[-1])
    check(ours := multiply(operands), want if residual is None else want + residual.astype("f"))
    return ours, functools.partial(multiply, jax.device_put(operands))


@pytest.mark.gpu
@pytest.mark.parametrize("call", CALLS)
def test_against_float64(call):
    with kernel_backend("hopper"):
        ours, again = check_call(CALLS[call])
        assert all((again() == ours).all() for _ in range(100))


@pytest.mark.slow
@pytest.mark.parametrize("call", SMALL)
def test_in_the_interpreter(call, monkeypatch):
    monkeypatch.setattr("pallas_kernels.matmul.launch._SMALLEST_MATRIX", 0)
    monkeypatch.setattr(Backend, "allows_kernels", lambda *_: True)
    with kernel_backend("interpret"):
        check_call(SMALL[call])


def through_experts(x, matrices, experts):
    rows = arrange(experts, matrices, Backend("pallas"))
    return rows.collect(rows.multiply(rows.dispatch(x), matrices, jax.nn.silu))


@pytest.mark.parametrize("backend", [HOPPER, INTERPRETED])
@pytest.mark.parametrize("tokens", [1, 20, 150])
def test_experts(tokens, backend):
    matrices, x = quantized(256, (128, 128), 128, experts=(4,)), tokens_in_fp8(tokens, 256)
    experts = np.argsort(normal(tokens, 3), axis=1)[:, :2].astype(np.int32)  # one is never chosen
    with kernel_backend(backend), as_on_a_gpu():
        ours = jax.jit(lambda *x: through_experts(*x))(x, matrices, experts)
    each = np.stack([exact(x, one, True) for one in matrices.dense(np.dtype("f"))])
    check(ours.reshape(2 * tokens, -1), each[experts, np.arange(tokens)[:, None]].reshape(-1, 128))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama3", "qwen3-moe"])
def test_rounding_the_tokens_costs_a_model_no_more_than_rounding_its_weights(family):
    config = config_of(family) | ({"moe_intermediate_size": 256} if "moe" in family else {})
    rows = np.random.default_rng(0).integers(2048, size=(2, 12)).tolist()
    wide = CausalLM.from_config(config, dtype=BF16)
    with kernel_backend("hopper"):
        models = wide, wide.quantize("fp8"), wide.quantize("fp8").astype(BF16)
        before, ours, widened = (teacher_forced(model, rows, (9, 9), 18) for model in models)
    assert 0 < np.abs(ours - widened).mean() < 1.5 * np.abs(widened - before).mean()


@pytest.mark.slow
def test_lowers_for_hopper():
    for call in CALLS.values():
        operands, multiply = make(*call)
        assert kernels_in(multiply, operands) == 1 + (call[0] > 1)
