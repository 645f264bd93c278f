"""Mixtures of experts as whole models: routing, training, and bfloat16."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from pkvjax import CausalLM
from pkvjax.layers.context import Context
from pkvjax.layers.moe.router import Router
from pkvjax.layers.weights import materialise, random_source
from pkvjax.ops.backend import Backend
from tests.kernels.backends import kernels_in, needs_kernels
from tests.marks import exhaustive, quick_only
from tests.models import tiny
from tests.models.driving import teacher_forced
from tests.models.test_families import REAL_SIZES, errors, load
from tests.modes import in_each_mode
from tests.ops.test_expert_dispatch import kernels
from tests.ops.test_matmul import check

BF16 = jnp.bfloat16


def config_of(family):
    return tiny.references()[family]["config"]


def first_row(family):
    tokens = np.array(tiny.references()[family]["tokens"][:1], np.int32)
    return tokens, [tokens.shape[1]]


@pytest.mark.parametrize(
    "family",
    quick_only(
        ["gpt-oss"], tiny.MIXTURES, ["qwen3-moe", "qwen3-next", "glm4-moe", "glm4-moe-lite"]
    ),
)
def test_the_gradient_matches_transformers(family, tmp_path):
    model = load(tiny.save(tmp_path / "source", family))
    jax.jit(jax.grad(lambda m: m.score(*first_row(family)).sum()))(model).save_pretrained(tmp_path)
    want = tiny.references()[family]["gradient"]
    assert tiny.digest(tmp_path) == pytest.approx(want, rel=1e-3, abs=1e-3)
    assert np.median(np.abs(list(want.values()))) > 0.1


@pytest.fixture(scope="module")
def mixture():
    return CausalLM.from_config(config_of("deepseek-v3"), dtype=jnp.float32).layers[1]


@jax.jit
def mix(layer, x):
    return layer.mlp(x, Context(None, Backend()), norm=layer.mlp_norm, residual=x)


@pytest.mark.slow
def test_no_token_is_dropped_when_all_choose_the_same_experts(mixture):
    x = np.random.default_rng(0).standard_normal((1, 96), np.float32)
    alone, together = mix(mixture, x), mix(mixture, x.repeat(300, axis=0))
    np.testing.assert_allclose(together, np.repeat(alone, 300, axis=0), atol=1e-5)
    assert mix(mixture, x[:0]).shape == (0, 96)


def test_nan_and_infinity_stay_with_their_token(mixture):
    x = np.random.default_rng(0).standard_normal((300, 96), np.float32)
    clean, bad = mix(mixture, x), np.array([0, 7, 299])
    x[bad, 5] = np.nan, np.inf, -np.inf
    spoilt = np.asarray(mix(mixture, x))
    assert np.isnan(spoilt[bad]).all()
    np.testing.assert_allclose(np.delete(spoilt, bad, 0), np.delete(clean, bad, 0), atol=1e-5)


@needs_kernels
@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40, 600])
@pytest.mark.parametrize("weights", ["bf16", "fp8"])
def test_bad_traced_values_in_the_kernels(tokens, weights):
    config = config_of("qwen3-moe") | {"hidden_size": 256, "moe_intermediate_size": 256}
    model = CausalLM.from_config(config, dtype=BF16, implementation="pallas")
    layer = (model.quantize("fp8") if weights == "fp8" else model).layers[0]
    x, is_bad = jnp.ones((tokens, 256), BF16), np.arange(tokens) % 3 == 0
    with kernels("hopper"):
        x = jnp.where(is_bad[:, None], jnp.nan, x)
        for y in (mix(layer, x), jax.vjp(mix, layer, x)[1](jnp.ones_like(x))[1]):
            np.testing.assert_array_equal(jnp.isnan(y).any(axis=1), is_bad)


@pytest.mark.parametrize("family", ["qwen3-moe", "deepseek-v3"])
def test_a_choice_is_valid_whatever_the_scores(family):
    settings = jax.eval_shape(lambda: CausalLM.from_config(config_of(family)))._architecture.router
    router = materialise(Router("gate", 4, settings), random_source(jax.random.key(0), jnp.float32))
    x = np.float32([[0] * 4, [np.nan] * 4, [np.inf] * 4, [-np.inf, 0, 0, 0], [1e30, 0, 0, 0]])
    experts = np.asarray(jax.jit(Router.__call__)(router, x).experts)
    assert experts[0].tolist() == [0, 1, 2]
    assert all(len(set(row) & set(range(settings.num_experts))) == 3 for row in experts)


@in_each_mode
def test_other_modes(mixture, mode):
    x = np.random.default_rng(0).standard_normal((1, 96), np.float32)
    want = np.asarray(mix(mixture, x))
    with mode():
        np.testing.assert_array_equal(mix(mixture, x), want, strict=True)


def test_deepseeks_router_stays_in_float32(tmp_path):
    tensors, gate = tiny.tensors("deepseek-v3"), "model.layers.1.mlp.gate"
    bias = tensors[f"{gate}.e_score_correction_bias"] = np.float32(3 + np.arange(12) / 1000)
    weight = tensors[f"{gate}.weight"] = tensors[f"{gate}.weight"] * np.float32(1.001)
    model = load(tiny.save(tmp_path / "source", "deepseek-v3", tensors), BF16).astype(jnp.float16)
    model.save_pretrained(tmp_path / "saved")
    for each in (model, load(tmp_path / "saved", BF16)):
        router = each.layers[1].mlp.router
        np.testing.assert_array_equal(router.choice_bias[...], bias, strict=True)
        np.testing.assert_array_equal(router.weight[...], weight, strict=True)
    untrained = jax.eval_shape(lambda: CausalLM.from_config(config_of("deepseek-v3"), dtype=BF16))
    assert untrained.layers[1].mlp.router.weight.dtype == jnp.float32


@pytest.mark.parametrize(
    ("family", "buffers"),
    [
        ("deepseek-v3", {("layers", 1, "mlp", "router", "choice_bias")}),
        ("gemma4-moe", {("layers", 0, "gain"), ("layers", 1, "gain")}),
    ],
)
def test_weight_decay_spares_the_buffers_alone(family, buffers, tmp_path):
    def arrays(model):
        return {path: x.get_value() for path, x in nnx.to_flat_state(nnx.state(model))}

    model = jax.device_get(load(tiny.save(tmp_path, family)))
    before, params = arrays(model), nnx.state(model, nnx.Param)
    decay = optax.add_decayed_weights(-0.5)  # the part of adamw that needs no gradient
    updates, _ = decay.update(jax.tree.map(np.zeros_like, params), decay.init(params), params)
    nnx.update(model, jax.tree.map(np.add, params, updates))
    assert {path for path, x in arrays(model).items() if (x == before[path]).all()} == buffers

    # States that were stored before have every array as a parameter.
    nnx.update(model, nnx.from_flat_state({path: nnx.Param(x) for path, x in before.items()}))
    np.testing.assert_equal(arrays(model), before)
    assert len(jax.tree.leaves(nnx.state(model, nnx.Param))) == len(before) - len(buffers)


def test_lora_leaves_the_routed_experts_alone_unless_they_are_named(tmp_path):
    model = load(tiny.save(tmp_path / "base", "deepseek-v3"))
    with pytest.raises(ValueError, match=r"'experts\.0\.up_proj'.*experts\.gate_up_proj"):
        model.with_lora(2, targets=["experts.0.up_proj"])
    adapted = model.with_lora(2, targets=["up_proj"])
    adapted.save_adapter(tmp_path / "adapter")
    # To PEFT the short name would mean the routed experts too.
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert config["target_modules"] == [
        "model.layers.0.mlp.up_proj",
        "model.layers.1.mlp.shared_experts.up_proj",
    ]
    again = CausalLM.from_pretrained(tmp_path / "base", adapter=tmp_path / "adapter")
    factors = (jax.tree.leaves(nnx.state(each, nnx.LoRAParam)) for each in (again, adapted))
    np.testing.assert_equal(*map(jax.device_get, factors))


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.MIXTURES)
@pytest.mark.exhaustive
def test_bfloat16(family, tmp_path):
    """Rounding may give a token another expert, so single logits can be far off."""
    found = errors(load(tiny.save(tmp_path, family), BF16), family)
    assert np.median(found) < 0.05 * tiny.reference_logits(family).std()


def with_every_expert_chosen(family):
    """Such a model's choices cannot differ through rounding, so every error is rounding's own."""
    counts = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4)
    choices = {"num_experts_per_tok": 4, "top_k_experts": 4, "n_group": 1, "topk_group": 1}
    sizes = REAL_SIZES["youtu"] if family in ("deepseek-v3", "glm4-moe-lite") else {}
    sizes = tiny.KERNELS_HEADS if family in tiny.HYBRIDS else sizes
    return config_of(family) | counts | choices | sizes


@needs_kernels
@pytest.mark.parametrize(
    ("backend", "family"),
    [
        *(pytest.param("hopper", family, marks=pytest.mark.gpu) for family in tiny.MIXTURES),
        exhaustive("interpret", "gpt-oss"),
    ],
)
def test_bfloat16_and_its_gradient_through_the_kernels(backend, family):
    config = with_every_expert_chosen(family)
    if backend == "interpret":
        config |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}

    def results(dtype, implementation):
        model = CausalLM.from_config(config, dtype=BF16, implementation=implementation)

        def loss(model):
            scores = model.score(*first_row(family))
            return scores.sum(), scores

        gradient, scores = jax.jit(jax.grad(loss, has_aux=True))(model.astype(dtype))
        stacks = [x for x in jax.tree.leaves(gradient) if x.ndim == 3]
        return jax.device_get([scores, gradient.vocabulary.embedding[...], *stacks])

    exact, plain = results(jnp.float32, "xla"), results(BF16, "xla")
    with kernels(backend):
        ours = results(BF16, "pallas")
    for each in zip(ours, plain, exact, strict=True):
        check(*each)


@needs_kernels
@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("family", tiny.MIXTURES)
def test_bfloat16_decodes_through_the_kernels(family, rows):
    config = with_every_expert_chosen(family) | {"hidden_size": 768}
    config |= dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 256)
    tokens = np.random.default_rng(0).integers(96, size=(rows, 14)).tolist()

    def logits(dtype, implementation):
        model = CausalLM.from_config(config, dtype=BF16, implementation=implementation)
        return teacher_forced(model.astype(dtype), tokens, [9] * rows)

    with kernels("hopper"):
        check(logits(BF16, "pallas"), logits(BF16, "xla"), logits(jnp.float32, "xla"))


@needs_kernels
@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_kernels_lower_on_a_mesh():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "model")

    def counts(width):
        config = config_of("qwen3-moe") | {"moe_intermediate_size": width, "num_hidden_layers": 1}
        model = CausalLM.from_config(config, dtype=BF16, mesh=mesh)

        def loss(model):
            return model.score([[1, 2, 3]], [3]).sum()

        return np.array([kernels_in(loss, model), kernels_in(jax.grad(loss), model)])

    # The narrow experts are left to XLA. A gradient dispatches in XLA too. It runs both matmuls
    # twice, and two more for each.
    assert (counts(128) - counts(32)).tolist() == [3, 8]
