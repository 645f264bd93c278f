"""The kernels for a few tokens times a large matrix, alone and inside models."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.common import target
from pallas_kernels.matmul import tuning
from pkvjax import CausalLM
from pkvjax.ops.backend import Backend
from pkvjax.ops.matmul import ACTIVATIONS, Operands, matmul
from pkvjax.ops.matrix import Matrix
from pkvjax.ops.norm import Norm
from tests.kernels.backends import H100, kernel_backend, kernels_in, needs_kernels, pretend
from tests.models import tiny
from tests.models.driving import teacher_forced
from tests.modes import in_each_mode

BF16 = jnp.bfloat16
# tokens, inputs, outputs, a residual, options
CALLS = {
    "plain": (2, 2048, 1536, False, {}),
    "norm": (64, 2048, 3072, False, {"norm": Norm(1e-5)}),
    "residual": (40, 2304, 1152, True, {}),
    "gated": (17, 1152, 6912, False, {"norm": Norm(1e-6, 1.0), "activation": "gelu_new"}),
    "gated-split-k": (33, 4096, 512, True, {"norm": Norm(1e-5), "activation": "silu"}),
    "exact-gelu": (8, 1024, 2048, False, {"activation": "gelu"}),
    "one-step": (2, 128, 8192, False, {"activation": "relu"}),
    "one-token": (1, 2816, 1032, True, {}),
    "one-token-norm": (1, 768, 2808, True, {"norm": Norm(1e-5)}),
    "one-token-gated": (1, 1280, 1024, False, {"norm": Norm(1e-6, 1.0), "activation": "silu"}),
    "skinny": (16, 3072, 1024, True, {}),
    "skinny-and-deep": (5, 4096, 1056, True, {}),
    "skinny-in-three-warpgroups": (11, 2688, 792, False, {}),
    "odd-steps": (9, 576, 4800, False, {"norm": Norm(1e-5)}),
    "many-in-one-tile": (65, 512, 2304, False, {"norm": Norm(1e-5), "activation": "silu"}),
    "many-in-bands": (2500, 320, 3584, False, {"norm": Norm(1e-6, 1.0), "activation": "gelu_new"}),
    "many-in-one-step": (130, 64, 16384, False, {"activation": "gelu"}),
}
# The gate and up matmuls of Llama 3 8B and Qwen3 8B, which take smaller cards several waves.
LARGE_CALLS = {
    "llama-gate-up": (8, 4096, 14336, False, {"norm": Norm(1e-5), "activation": "silu"}),
    "qwen-gate-up": (64, 4096, 12288, False, {"norm": Norm(1e-6), "activation": "silu"}),
}
SMALLER_CARDS = (78, 114)  # the multiprocessors of an H20 and of an H100 PCIe
pytestmark = needs_kernels


@functools.partial(jax.jit, static_argnames=("norm", "activation"))
def fused_matmul(operands, **options):
    return matmul(operands, Backend(), **options)


@pytest.fixture
def hopper():
    with kernel_backend("hopper"):
        yield


def make(call):
    """Random operands, and `matmul` on the kernels, with the call's options."""
    tokens, inputs, outputs, residual, options = (CALLS | LARGE_CALLS)[call]
    activation = ACTIVATIONS.get(options.get("activation"))
    rng = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return (scale * rng.standard_normal(shape, np.float32)).astype(BF16)

    operands = Operands(
        normal(tokens, inputs, scale=rng.uniform(0.2, 3, (tokens, 1))),
        Matrix(normal(outputs * (2 if activation else 1), inputs, scale=inputs**-0.5)),
        normal(inputs) if "norm" in options else None,
        normal(tokens, outputs) if residual else None,
    )
    return operands, functools.partial(fused_matmul, **options | {"activation": activation})


def config_of(family):
    """Large enough for the kernels."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 2048, "head_dim": 128}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    return tiny.references()[family]["config"] | sizes | heads


def exact(operands, norm=None, activation=None):
    x, matrix, gain, residual = jax.tree.map(lambda a: np.asarray(a, np.float64), operands[:4])
    if norm:
        x = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + norm.eps) * (gain + norm.offset)
    y = x @ matrix.values.T
    if activation:
        y = np.asarray(activation(y[:, ::2].astype(np.float32))) * y[:, 1::2]
    return y if residual is None else y + residual


def check(ours, plain, want):
    """The yardstick is the error of XLA in the same precision."""
    assert ours.dtype == plain.dtype
    error, allowed = (np.abs(np.asarray(y, np.float64) - want) for y in (ours, plain))
    assert error.mean() <= 2 * allowed.mean() + 1e-5
    assert error.max() <= 2 * allowed.max() + 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("call", CALLS)
def test_against_float64(call, hopper):
    operands, multiply = make(call)
    assert "mosaic_gpu" in fused_matmul.lower(operands, **multiply.keywords).as_text()
    ours = multiply(operands)
    check(ours, matmul(operands, **multiply.keywords), exact(operands, **multiply.keywords))
    on_gpu = jax.device_put(operands)
    assert all((multiply(on_gpu) == ours).all() for _ in range(100))


@pytest.mark.gpu
@pytest.mark.parametrize("call", [*LARGE_CALLS, "gated"])
@pytest.mark.parametrize("multiprocessors", SMALLER_CARDS)
def test_as_tiled_for_a_smaller_card(multiprocessors, call, hopper):
    operands, multiply = make(call)
    # A new function, so that nothing traced for another card is reused.
    fresh = jax.jit(functools.partial(matmul.__wrapped__, backend=Backend(), **multiply.keywords))
    with pretend(dataclasses.replace(H100, multiprocessors=multiprocessors)):
        assert "mosaic_gpu" in fresh.lower(operands).as_text()
        ours = fresh(operands)
    check(ours, matmul(operands, **multiply.keywords), exact(operands, **multiply.keywords))


@pytest.mark.gpu
@in_each_mode
@pytest.mark.parametrize("call", ["gated-split-k", "one-token-gated"])
def test_the_same_bits_in_other_modes(call, mode, hopper):
    operands, multiply = make(call)
    want = np.asarray(multiply(operands))
    with mode():
        assert (np.asarray(multiply(operands)) == want).all()


@pytest.mark.gpu
def test_prefetching_the_next_matrix_changes_no_bit(hopper):
    operands, multiply = make("one-token-gated")
    following = Matrix(jnp.full((4096, 4096), jnp.nan, BF16))
    assert (multiply(operands._replace(following=following)) == multiply(operands)).all()


@pytest.mark.gpu
def test_nan_stays_with_its_token(hopper):
    operands, multiply = make("gated-split-k")
    clean = np.asarray(multiply(operands))
    operands.x[3, 100] = np.nan
    spoilt = np.asarray(multiply(operands))
    assert np.isnan(spoilt[3]).all()
    assert (np.delete(spoilt, 3, axis=0) == np.delete(clean, 3, axis=0)).all()


@pytest.mark.gpu
def test_grad_vmap_and_the_cpu_take_xla(hopper):
    operands, multiply = make("norm")
    plain = jax.jit(functools.partial(matmul, **multiply.keywords))

    def results(multiply):
        def of_x(x):
            return multiply(operands._replace(x=x))

        on_cpu = multiply(jax.device_put(operands, jax.devices("cpu")[0]))
        gradient = jax.grad(lambda x: of_x(x).astype(jnp.float32).sum())(operands.x)
        return jax.device_get((on_cpu, gradient, jax.vmap(of_x)(operands.x.reshape(2, 32, -1))))

    jax.tree.map(np.testing.assert_array_equal, results(multiply), results(plain))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama3", "qwen2", "gemma2"])
def test_models_decode_through_them(family, hopper):
    config = config_of(family)
    rows = np.random.default_rng(0).integers(2048, size=(2, 12)).tolist()
    ours, plain = (
        CausalLM.from_config(config, dtype=BF16, implementation=name) for name in (None, "xla")
    )
    wide = jax.tree.map(lambda weight: weight.astype(jnp.float32), plain)
    check(*(teacher_forced(model, rows, (9, 9), 18) for model in (ours, plain, wide)))


@pytest.mark.slow
def test_lowers_for_hopper():
    for call in ("norm", "residual", "gated-split-k"):
        *shape, _, options = CALLS[call]
        assert tuning.choose_gemm(*shape, 1 + ("activation" in options), H100).splits == 2

    def everything(operands):
        return [multiply(each) for multiply, each in zip(multiplies, operands, strict=True)]

    operands, multiplies = zip(*map(make, CALLS), strict=True)
    assert kernels_in(everything, operands) == len(CALLS)


@in_each_mode
def test_lowers_in_other_modes(mode):
    calls = (
        "gated-split-k",
        "exact-gelu",
        "gated",
        "one-token-norm",
        "one-token-gated",
        "many-in-bands",
    )

    def some(operands):
        return [multiply(each) for multiply, each in zip(multiplies, operands, strict=True)]

    operands, multiplies = zip(*map(make, calls), strict=True)
    with mode():
        assert kernels_in(some, operands) == len(calls)


@pytest.mark.parametrize("multiprocessors", SMALLER_CARDS)
def test_smaller_cards_take_the_same_matrices(multiprocessors):
    card = dataclasses.replace(H100, multiprocessors=multiprocessors)
    for shape in itertools.product((2, 64), (576, 4096), range(64, 30000, 64), (1, 2)):
        assert bool(tuning.choose_gemm(*shape, card)) == bool(tuning.choose_gemm(*shape, H100))
    for tokens, inputs, outputs, *_ in LARGE_CALLS.values():
        tiling = tuning.choose_gemm(tokens, inputs, outputs, 2, card)
        waves = outputs // tiling.columns * tiling.splits / multiprocessors
        assert waves / np.ceil(waves) > 0.8, "the last wave leaves much of the card idle"


def test_an_h100_takes_one_wave():
    for shape in itertools.product((2, 64), (576, 4096), range(64, 30000, 64), (1, 2)):
        if tiling := tuning.choose_gemm(*shape, H100):
            assert shape[2] // tiling.columns * tiling.splits <= H100.multiprocessors
    assert tuning.choose_gemm(8, 4096, 14336, 2, H100) == tuning.GemmTiling(112, 1, 128, 3)


def test_what_is_left_to_xla():
    def shaped(tokens=4, inputs=2048, outputs=2048, dtype=BF16, sharding=None):
        matrix = jax.ShapeDtypeStruct((outputs, inputs), dtype, sharding=sharding)
        return Operands(jax.ShapeDtypeStruct((tokens, inputs), dtype), Matrix(matrix))

    def matmuls(calls):
        return [fused_matmul(operands) for operands in calls]

    odd = [
        shaped(tokens=0),
        shaped(tokens=1, inputs=2112),
        shaped(tokens=65),
        shaped(inputs=2080),
        shaped(outputs=2049),
    ]
    assert kernels_in(matmuls, [*odd, shaped(outputs=512), shaped(dtype=jnp.float16)]) == 0
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "model")
    divided = shaped(sharding=jax.NamedSharding(mesh, jax.P("model")))
    assert kernels_in(matmuls, [divided]) == 0
    own_shard = jax.shard_map(
        matmuls,
        mesh=mesh,
        in_specs=([Operands(jax.P(), jax.P("model"))],),
        out_specs=jax.P("model"),
    )
    assert kernels_in(own_shard, [shaped(outputs=8 * 2048)]) == 1


def test_shapes_that_disagree_raise():
    operands, multiply = make("one-token-gated")
    for wrong in (
        {"matrix": Matrix(np.tile(operands.matrix.values, 2))},
        {"gain": operands.gain[:256]},
    ):
        with pytest.raises((TypeError, ValueError), match=r"[Ii]ncompatible"):
            kernels_in(multiply, operands._replace(**wrong))


@pytest.mark.slow
def test_a_model_lowers_for_a_mesh_and_has_gradients():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "model")
    config = config_of("llama3") | {
        "hidden_size": 2048,
        "intermediate_size": 4096,
        "num_hidden_layers": 1,
    }
    model = CausalLM.from_config(config, dtype=BF16, mesh=mesh)

    def loss(model):
        return model.score([[1, 2, 3]], [3]).sum()

    # Four matmuls, RoPE and attention. A gradient has only attention and its two backward kernels.
    assert kernels_in(loss, model) == 6
    assert kernels_in(jax.grad(loss), model) == 3


@pytest.mark.parametrize("multiprocessors", [*SMALLER_CARDS, 132])
def test_tiles_fit_shared_memory(multiprocessors):
    card = dataclasses.replace(H100, multiprocessors=multiprocessors)
    shapes = itertools.product((2, 64), (64, 576, 1152, 4096), range(64, 14000, 64), (1, 2))
    for shape in shapes:
        if tiling := tuning.choose_gemm(*shape, card):
            rows, bytes_a_row = shape[3] * tiling.columns, 2 * tiling.stages * tiling.depth
            assert (rows + target.MMA_ROWS + 1) * bytes_a_row + 2048 <= H100.shared_bytes
            # Split-K reuses the matrix's stages, for half the columns and 8 more for the squares.
            assert 4 * target.MMA_ROWS * (rows // 2 + 8) <= rows * bytes_a_row
