"""Weights in fp8, against the published format as this file spells it out."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors import deserialize

from pkvjax import LLM, CausalLM
from tests.engine.tiny_llm import check_logprobs, compilations, trained
from tests.marks import exhaustive, quick_only
from tests.models import tiny
from tests.sharding import meshes

FP8 = jnp.float8_e4m3fn
TOKENS = np.random.default_rng(0).integers(61, size=(1, 12))
OPTIONS = {"dtype": jnp.float32, "implementation": "xla"}
PUBLISHED = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# Several blocks each way, of which the last is not whole.
SIZES = {"hidden_size": 160, "intermediate_size": 272, "moe_intermediate_size": 144}
FAMILIES = ["qwen3", "phi3", "qwen3-moe", "gpt-oss", "deepseek-v3", "qwen3.5-moe", "gemma4-moe"]


def read(folder):
    dtypes = {"F32": np.float32, "F8_E4M3": FP8}
    entries = deserialize((folder / "model.safetensors").read_bytes())
    return {n: np.frombuffer(x["data"], dtypes[x["dtype"]]).reshape(x["shape"]) for n, x in entries}


def by_blocks(tensor):
    """Its values, its scales, and what they stand for."""
    values, wide = np.empty(tensor.shape, FP8), np.empty_like(tensor)
    scales = np.empty((*tensor.shape[:-2], *(-(-n // 128) for n in tensor.shape[-2:])), np.float32)
    for *expert, i, j in np.ndindex(scales.shape):
        block = (*expert, slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128))
        scale = scales[*expert, i, j] = np.abs(tensor[block]).max() / np.float32(448)
        values[block] = tensor[block] / scale
        wide[block] = values[block].astype(np.float32) * scale
    return values, scales, wide


def random_model(family, **options):
    config = tiny.references()[family]["config"]
    model = CausalLM.from_config(
        config | {x: SIZES[x] for x in SIZES if x in config}, **OPTIONS | options
    )
    rng = np.random.default_rng(0)  # so that blocks differ in size
    return jax.tree.map(
        lambda x: x * rng.uniform(0.2, 1.3, x.shape).astype("f") ** 3 if x.ndim > 1 else x, model
    )


def assert_same(a, b, **tolerance):
    check = np.testing.assert_allclose if tolerance else np.testing.assert_array_equal
    for x, y in zip(*(jax.tree.leaves(nnx.state(each)) for each in (a, b)), strict=True):
        assert x.dtype == y.dtype
        check(np.asarray(x, np.float32), np.asarray(y, np.float32), **tolerance)


@pytest.fixture(scope="module")
def wide():
    return random_model("qwen3")


@pytest.mark.parametrize("family", quick_only(FAMILIES[:1], FAMILIES))
def test_it_saves_and_loads_the_published_format(family, tmp_path):
    model = random_model(family)
    model.save_pretrained(tmp_path / "wide")
    (quantized := model.quantize("fp8")).save_pretrained(tmp_path / "fp8")
    before, after = read(tmp_path / "wide"), read(tmp_path / "fp8")
    config = json.loads((tmp_path / "fp8/config.json").read_text())["quantization_config"]
    assert config.items() >= PUBLISHED.items() and "lm_head" in config["modules_to_not_convert"]
    widened = {}
    for name, tensor in before.items():
        if (
            tensor.ndim < 2
            or name.endswith("bias")
            or name.rpartition(".")[0] in config["modules_to_not_convert"]
        ):
            np.testing.assert_array_equal(after.pop(name), tensor)
            widened[name] = tensor
            continue
        values, scales, want = by_blocks(tensor)
        ours, saved = after.pop(name), after.pop(f"{name}_scale_inv")
        np.testing.assert_allclose(saved, scales, rtol=2e-7)
        assert (ours != values).mean() < 1e-3  # a few lie on a tie
        each = saved.repeat(128, -2).repeat(128, -1)[..., : want.shape[-2], : want.shape[-1]]
        widened[name] = ours.astype(np.float32) * each
    assert not after and sum(x is not before[name] for name, x in widened.items()) >= 8

    loaded = CausalLM.from_pretrained(tmp_path / "fp8", **OPTIONS)
    assert_same(loaded, quantized)
    loaded.astype(jnp.float32).save_pretrained(tmp_path / "again")
    np.testing.assert_equal(read(tmp_path / "again"), widened)
    assert "quantization_config" not in json.loads((tmp_path / "again/config.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "devices"), [("qwen3-moe", 2), ("deepseek-v3", None), exhaustive("deepseek-v3", 2)]
)
def test_scores_and_loras_gradients_are_those_of_the_widened_model(family, devices, tmp_path):
    @jax.jit
    def gradient(model):
        only = nnx.DiffState(0, nnx.LoRAParam)
        return nnx.value_and_grad(lambda m: m.score(TOKENS, [12]).sum(), argnums=only)(model)

    random_model(family).quantize("fp8").save_pretrained(tmp_path / "base")
    whole = trained(CausalLM.from_pretrained(tmp_path / "base", **OPTIONS), 2, seed=0)
    whole.save_adapter(tmp_path / "adapter")
    mesh = devices and meshes.cpu_mesh(meshes.EXPLICIT, model=devices)
    model = CausalLM.from_pretrained(tmp_path / "adapter", mesh=mesh, **OPTIONS)
    got, want = gradient(model), gradient(whole.astype(jnp.float32))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-4 * np.abs(b).max())


@pytest.mark.slow
@pytest.mark.parametrize("kind", [meshes.AUTO, meshes.EXPLICIT], ids=str)
def test_a_mesh_quantizes_as_one_device_does(wide, kind, tmp_path):
    wide.save_pretrained(tmp_path / "wide")
    wide.quantize("fp8").save_pretrained(tmp_path / "one")
    mesh = meshes.cpu_mesh(kind, model=2)
    model = CausalLM.from_pretrained(tmp_path / "wide", mesh=mesh, **OPTIONS).quantize("fp8")
    down = model.layers[0].mlp.down.weight.get_value()
    assert not (down.values.is_fully_replicated or down.scales.is_fully_replicated)
    model.save_pretrained(tmp_path / "two")
    np.testing.assert_equal(read(tmp_path / "two"), read(tmp_path / "one"))
    assert_same(model.astype(jnp.float32), wide.quantize("fp8").astype(jnp.float32))


@pytest.mark.slow
def test_an_engine_takes_each_steps_quantized_weights_and_the_trainers_lora(wide, caplog):
    llm = LLM(wide.quantize("fp8"), num_pages=8, max_seqs=2, max_batch_tokens=16)
    options = {"max_new_tokens": 3, "eos_ids": ()}
    llm.generate(TOKENS.tolist(), **options)
    changed = jax.tree.map(lambda x: x * 1.1, wide)
    with compilations(caplog) as compiled:
        llm.update(changed.quantize("fp8"))
        results = llm.generate(TOKENS.tolist(), **options)
    assert not compiled
    check_logprobs(llm.model.astype(jnp.float32), results)
    llm.add_adapter("a", adapted := trained(changed, 2, seed=0))
    results = llm.generate(TOKENS.tolist(), adapter="a", **options)
    check_logprobs(adapted.quantize("fp8"), results)


def test_what_is_in_fp8_is_no_parameter_and_is_stored_with_the_state(wide):
    model = wide.quantize("fp8")
    assert all(x.dtype == jnp.float32 for x in jax.tree.leaves(nnx.state(model, nnx.Param)))
    assert sum(x.dtype == FP8 for x in jax.tree.leaves(model)) == 4 * len(model.layers)
    assert_same(model.quantize("fp8"), model)
    other = jax.tree.map(jnp.zeros_like, wide).quantize("fp8")
    assert not any(x.any() for x in jax.tree.leaves(other.astype(jnp.float32)))
    nnx.update(other, nnx.state(model))
    assert_same(other, model)


def test_a_checkpoint_may_leave_any_tensor_wide_or_not(tmp_path):
    tensors, widened = dict(tiny.tensors("qwen3")), dict(tiny.tensors("qwen3"))
    for part in ("embed_tokens", "layers.0.self_attn.q_proj", "layers.1.mlp.down_proj"):
        name = f"model.{part}.weight"
        tensors[name], scales, _ = by_blocks(tensors[name])
        tensors[f"{name}_scale_inv"] = scales = scales.astype(jnp.bfloat16)
        each = scales.astype("f").repeat(128, 0).repeat(128, 1)
        widened[name] = tensors[name].astype("f") * each[tuple(map(slice, tensors[name].shape))]
    folder = tiny.save(tmp_path / "fp8", "qwen3", tensors, quantization_config=PUBLISHED)
    model = CausalLM.from_pretrained(folder, **OPTIONS)
    assert sum(x.dtype == FP8 for x in jax.tree.leaves(model)) == 1
    want = CausalLM.from_pretrained(tiny.save(tmp_path / "wide", "qwen3", widened), **OPTIONS)
    assert_same(model.astype(jnp.float32), want)
    del tensors[f"{name}_scale_inv"]
    with pytest.raises(ValueError, match=r"down_proj\.weight_scale_inv as F32.* missing"):
        CausalLM.from_pretrained(tiny.save(tmp_path / "cut", "qwen3", tensors))


@pytest.mark.parametrize(
    "other", [{"weight_block_size": None}, {"activation_scheme": "static"}, {"fmt": "e5m2"}]
)
def test_other_kinds_of_fp8_are_refused_by_name(other):
    config = tiny.references()["qwen3"]["config"] | {"quantization_config": PUBLISHED | other}
    [(name, value)] = other.items()
    with pytest.raises(ValueError, match=f"'fp8' and {name} {value!r}"):
        CausalLM.from_config(config)


def test_what_would_be_lost_is_refused(wide, tmp_path):
    with pytest.raises(ValueError, match="format is 'int4', but the only one is 'fp8'"):
        wide.quantize("int4")
    with pytest.raises(TypeError, match="quantize has no derivative"):
        jax.grad(lambda model: model.quantize("fp8").score(TOKENS, [12]).sum())(wide)
    adapted = (
        CausalLM.from_config(tiny.references()["qwen3"]["config"]).quantize("fp8").with_lora(2)
    )
    for merge in (adapted.merge_lora, lambda: adapted.save_pretrained(tmp_path)):
        with pytest.raises(ValueError, match=r"cannot be merged into fp8 weights.*astype"):
            merge()
    with pytest.raises(ValueError, match=r"or quantized.*save those before with_lora"):
        adapted.save_adapter(tmp_path)
