"""Adapters in PEFT's format, read and written, against what PEFT and transformers computed."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from pkvjax import LLM, CacheSpec, CausalLM
from pkvjax.engine.loading import load
from pkvjax.models.fingerprint import rounded
from tests.engine.tiny_llm import byte_tokenizer
from tests.marks import quick_only
from tests.models import tiny
from tests.models.driving import feed, new_cache

TENSORS = tiny.adapter_tensors(tiny.adapters()["qwen3"]["shapes"])
Q = "base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"), "qwen3")


@pytest.fixture(scope="module")
def adapted(base, tmp_path_factory):
    adapter = tiny.save_adapter(tmp_path_factory.mktemp("adapter"), "qwen3")
    return CausalLM.from_pretrained(base, adapter=adapter)


def assert_same(a, b):
    assert jax.tree.structure(a.layers) == jax.tree.structure(b.layers)
    jax.tree.map(np.testing.assert_array_equal, nnx.state(a), nnx.state(b))


# These are like others that CI runs.
ALIKE = "gemma4", "llama2", "olmo3", "qwen3-next", "qwen3.5", "smollm3"


@pytest.mark.parametrize("name", quick_only(["gemma3", "qwen3+ends"], list(tiny.adapters()), ALIKE))
def test_adapters_cross_both_ways_and_merge(name, tmp_path):
    family = name.partition("+")[0]
    case, options = tiny.adapters()[name], {"dtype": jnp.float32, "implementation": "xla"}
    base, theirs = tiny.save(tmp_path / "base", family), tiny.save_adapter(tmp_path, name)
    model = CausalLM.from_pretrained(base, adapter=theirs, **options)

    # What PEFT loaded for the stored logits is what we save now.
    model.save_adapter(tmp_path / "ours")
    config = json.loads((tmp_path / "ours/adapter_config.json").read_text())
    assert config == case["our_config"] | {"base_model_name_or_path": str(base)}
    tensors = load_file(tmp_path / "ours/adapter_model.safetensors")
    if "our_shapes" in case:
        assert {name: list(x.shape) for name, x in tensors.items()} == case["our_shapes"]
    else:
        np.testing.assert_equal(tensors, tiny.adapter_tensors(case["shapes"]))
    assert_same(CausalLM.from_pretrained(tmp_path / "ours", **options), model)

    model.save_pretrained(tmp_path / "merged")
    merged = CausalLM.from_pretrained(tmp_path / "merged", **options)
    assert_same(merged, model.merge_lora())
    with np.load(tiny.DATA / "adapters.npz") as stored:
        for each in (model, merged):
            logits, _ = feed(each, new_cache(each, rows=1), tiny.references()[family]["tokens"][:1])
            assert np.abs(logits - stored[name]).max() < 1e-4


def test_an_adapter_beside_its_weights_or_alone(base, adapted, tmp_path):
    beside = tiny.save_adapter(tiny.save(tmp_path / "beside", "qwen3"), "qwen3")
    alone = tiny.save_adapter(tmp_path / "alone", "qwen3", base_model_name_or_path=str(base))
    byte_tokenizer().save(str(alone / "tokenizer.json"))
    for folder in (beside, alone):
        assert_same(CausalLM.from_pretrained(folder), adapted)
    model, tokenizer, _, _ = load(alone)
    assert_same(model, adapted)
    assert len(tokenizer.encode("abc")) == 3
    with pytest.raises(ValueError, match="beside, holds an adapter too"):
        CausalLM.from_pretrained(beside, adapter=alone)
    with pytest.raises(ValueError, match=r"a PEFT adapter and no config\.json"):
        CacheSpec.from_config(alone)


def test_an_adapter_on_the_hub_and_then_offline(hub, adapted):
    tiny.save(hub.commit("base", "v1"), "qwen3")
    names = {"base_model_name_or_path": "a/base", "revision": "v1"}
    tiny.save_adapter(hub.commit("lora"), "qwen3", **names)
    for _ in range(2):
        assert_same(load("a/lora").model, adapted)
        assert_same(CausalLM.from_pretrained("a/base", revision="v1", adapter="a/lora"), adapted)
        hub.go_offline()


def test_on_the_hub_the_weights_beside_an_adapter_are_not_its_base(hub, base, adapted):
    folder = hub.commit("both")
    adapted.save_pretrained(folder)
    tiny.save_adapter(folder, "qwen3", base_model_name_or_path=str(base))
    assert_same(CausalLM.from_pretrained("a/both"), adapted)
    with pytest.raises(FileNotFoundError, match=r"a/empty has no adapter_config\.json"):
        hub.commit("empty")
        CausalLM.from_pretrained(base, adapter="a/empty")


def test_a_state_dict_in_bfloat16_with_the_adapters_name(base, adapted, tmp_path):
    named = {k.replace(".weight", ".default.weight"): x for k, x in TENSORS.items()}
    tiny.save_adapter(tmp_path, "qwen3", {k: x.astype(jnp.bfloat16) for k, x in named.items()})
    model = CausalLM.from_pretrained(base, adapter=tmp_path / "adapter_model.safetensors")
    assert_same(model, adapted)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_dora": True}, r"use_dora is True \(DoRA\).*merge_and_unload"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"modules_to_save": ["lm_head"]}, r"missing: lm_head\.weight"),
        ({"modules_to_save": "lm_head"}, "modules_to_save must be a list"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"an_option_yet_to_come": 2}, "an_option_yet_to_come is 2"),
        ({"target_modules": ["q_proj", "lm_head"]}, r"missing: lm_head\.lora_A"),
        ({"target_modules": ["c_attn"]}, "c_attn.*the model has.*q_proj"),
        ({"target_modules": "*_proj"}, "no regular expression"),
        ({"r": 4}, r"misshapen.*\[3, 96\] instead of \[4, 96\]"),
        ({"weights": TENSORS | {Q: TENSORS[Q][:8]}}, "misshapen.*the adapter was made for"),
        ({"weights": TENSORS | {Q.replace("1", "2"): TENSORS[Q]}}, r"unused: model\.layers\.2"),
        ({"weights": {Q: TENSORS[Q]}}, r"missing: model\.layers\.0"),
    ],
)
def test_an_adapter_that_cannot_run_is_refused_before_the_weights(changes, named, tmp_path):
    (tiny.save(tmp_path, "qwen3") / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=named):
        LLM(tmp_path, adapter=tiny.save_adapter(tmp_path / "adapter", "qwen3", **changes))


def test_missing_files_and_bases_are_named(base, adapted, tmp_path):
    with pytest.raises(ValueError, match=r"base_model_name_or_path is .*adapter="):
        CausalLM.from_pretrained(tiny.save_adapter(tmp_path, "qwen3"))
    tiny.save_adapter(tmp_path, "qwen3", base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(FileNotFoundError, match=r"names a base model.*gone.*adapter="):
        CausalLM.from_pretrained(tmp_path)
    pickled = (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match=r"convert an adapter_model\.bin"):
        CausalLM.from_pretrained(base, adapter=tmp_path)
    with pytest.raises(ValueError, match=r"other\.safetensors is not named as PEFT"):
        CausalLM.from_pretrained(base, adapter=pickled.rename(tmp_path / "other.safetensors"))
    with pytest.raises(FileNotFoundError, match=r"no adapter_config\.json"):
        CausalLM.from_pretrained(base, adapter=base)
    with pytest.raises(ValueError, match="the model is already loaded"):
        LLM(adapted, adapter=tmp_path)


def test_no_save_makes_an_adapter_count_twice(adapted, tmp_path):
    adapted.save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match="not this adapter's base model"):
        adapted.save_adapter(tmp_path)
    adapted.save_adapter(tiny.save(tmp_path, "qwen3"))
    with pytest.raises(FileExistsError, match="holds an adapter"):
        adapted.save_pretrained(tmp_path)
    assert_same(CausalLM.from_pretrained(tmp_path), adapted)


def changed(model, change):
    """A copy of `model` in which `change` has been applied to the embedding."""
    model = nnx.clone(model)
    model.vocabulary.embedding.set_value(change(np.array(model.vocabulary.embedding[...])))
    return model


def trained(model):
    model = model.with_lora(3, targets="q_proj")
    nnx.update(model, jax.tree.map(lambda x: np.asarray(x) + 0.01, nnx.state(model, nnx.LoRAParam)))
    return model


def nudged(x):
    x[-1, -1] = x[-1, -1] * 1.01
    return x


def named_base(folder):
    return json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: changed(model, nudged),
        lambda model: changed(model, np.negative),
        lambda model: changed(model, lambda x: x[::-1]),
        lambda model: changed(model, np.abs).merge_lora().with_lora(3, targets="q_proj"),
    ],
    ids=["one-value", "signs", "order", "merged"],
)
def test_an_adapter_of_changed_weights_is_refused(adapted, change, tmp_path):
    with pytest.raises(ValueError, match="An adapter alone would lose them"):
        change(adapted).save_adapter(tmp_path)
    assert not list(tmp_path.iterdir())


def test_training_too_fine_for_bfloat16_still_counts(adapted, tmp_path):
    with pytest.raises(ValueError, match="trained or merged"):
        changed(adapted, lambda x: np.nextafter(x, 1)).save_adapter(tmp_path)


def test_an_adapter_whose_base_has_moved_loads_only_on_that(base, tmp_path):
    folder = tiny.save(tmp_path / "base", "qwen3", note=2)
    changed(CausalLM.from_pretrained(folder), np.abs).save_pretrained(folder)
    model = CausalLM.from_pretrained(folder).with_lora(2)
    folder = folder.rename(tmp_path / "moved")
    with pytest.warns(UserWarning, match="is gone, so the adapter names no base model"):
        model.save_adapter(tmp_path / "a")
    assert_same(CausalLM.from_pretrained(folder, adapter=tmp_path / "a"), model)
    with pytest.raises(ValueError, match="added to other weights"):
        CausalLM.from_pretrained(base, adapter=tmp_path / "a")


def test_a_merge_is_not_lost_when_the_base_has_moved(tmp_path):
    folder = tiny.save(tmp_path / "base", "qwen3", note=3)
    model = trained(CausalLM.from_pretrained(folder)).merge_lora()
    folder.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="An adapter alone would lose them"):
        trained(model).save_adapter(tmp_path / "a")


@pytest.mark.slow
def test_random_weights_need_no_base_until_they_are_trained(tmp_path):
    config, step = tiny.references()["qwen3"]["config"] | {"note": 4}, jax.jit(lambda model: model)
    for seed in (1, 2):
        model = CausalLM.from_config(config, seed=seed)
        step(trained(model)).save_adapter(tmp_path / "a")
        assert named_base(tmp_path / "a") is None
    for _ in range(2):
        with pytest.raises(ValueError, match="not those that from_config drew"):
            trained(changed(model, nudged)).save_adapter(tmp_path / "b")
        model.save_pretrained(tmp_path / "base")


def test_lora_merged_and_lora_again_through_one_step(base, tmp_path):
    step = jax.jit(lambda model: model)
    first = step(trained(CausalLM.from_pretrained(base)))
    second = step(trained(first.merge_lora()))
    with pytest.raises(ValueError, match="trained or merged"):
        second.save_adapter(tmp_path / "adapter")
    first.save_pretrained(tmp_path / "merged")
    for model, folder in ((second, tmp_path / "merged"), (first, base)):
        model.save_adapter(tmp_path / "adapter")
        assert named_base(tmp_path / "adapter") == str(folder)
        assert_same(CausalLM.from_pretrained(tmp_path / "adapter"), model)


def test_an_adapter_names_the_commit_of_its_base(hub, tmp_path):
    commit = tiny.save(hub.commit("base"), "qwen3").name
    model = trained(CausalLM.from_pretrained("a/base"))
    model.save_adapter(tmp_path / "a")
    assert json.loads((tmp_path / "a/adapter_config.json").read_text())["revision"] == commit
    tiny.save(hub.commit("base"), "qwen3", {n: -x for n, x in tiny.tensors("qwen3").items()})
    for _ in range(2):
        assert_same(CausalLM.from_pretrained(tmp_path / "a"), model)
        hub.go_offline()


def test_a_base_that_holds_another_adapter_is_refused(tmp_path):
    folder = tiny.save(tmp_path / "base", "qwen3", note=5)
    model = trained(CausalLM.from_pretrained(folder))
    tiny.save_adapter(folder, "qwen3")
    with pytest.raises(ValueError, match="base, holds another adapter"):
        model.save_adapter(tmp_path / "a")
    assert not (tmp_path / "a").exists()
    model.save_adapter(folder)
    assert_same(CausalLM.from_pretrained(folder), model)


@pytest.mark.slow
def test_a_router_that_was_cast_is_named(tmp_path):
    weights = {name: x * np.float32(1.1) for name, x in tiny.tensors("deepseek-v3").items()}
    model = CausalLM.from_pretrained(tiny.save(tmp_path, "deepseek-v3", weights))
    model = model.with_lora(2, targets="o_proj")
    with pytest.raises(ValueError, match=r"mlp\.gate\..* was cast to bfloat16.*model\.astype"):
        jax.tree.map(lambda x: x.astype(jnp.bfloat16), model).save_adapter(tmp_path / "a")
    model.astype(jnp.bfloat16).save_adapter(tmp_path / "a")
    (tmp_path / "model.safetensors").unlink()
    with pytest.warns(UserWarning, match="is gone"):
        model.astype(jnp.bfloat16).save_adapter(tmp_path / "a")


def test_a_base_that_is_overwritten_is_not_taken_for_the_old_one(tmp_path):
    folder, early, late = (
        tiny.save(tmp_path / "base", "qwen3", note=1),
        tmp_path / "a",
        tmp_path / "b",
    )
    model = CausalLM.from_pretrained(folder, adapter=tiny.save_adapter(tmp_path, "qwen3"))
    model.save_adapter(early)
    model.save_pretrained(folder)
    with pytest.raises(ValueError, match="that folder was overwritten"):
        model.save_adapter(late)
    for name, adapter in ((early, None), (folder, early)):
        with pytest.raises(ValueError, match=r"added to other weights than .*base now holds"):
            CausalLM.from_pretrained(name, adapter=adapter)
    assert_same(CausalLM.from_pretrained(tiny.save(folder, "qwen3"), adapter=early), model)

    model.save_pretrained(folder)
    save_file(load_file(early / "adapter_model.safetensors"), early / "adapter_model.safetensors")
    assert jax.tree.structure(CausalLM.from_pretrained(early)) == jax.tree.structure(model)


def test_one_jitted_step_leaves_each_adapter_its_base(adapted, tmp_path):
    step, names = jax.jit(lambda model: model), ("first", "second")
    for name, change in zip(names, (np.square, np.sin), strict=True):
        changed(adapted, change).save_pretrained(tmp_path / name)
    for name in names:
        model = step(CausalLM.from_pretrained(tmp_path / name).with_lora(3, targets="q_proj"))
        model.save_adapter(tmp_path / "adapter")
        assert named_base(tmp_path / "adapter") == str(tmp_path / name)
        assert_same(CausalLM.from_pretrained(tmp_path / "adapter"), model)


@pytest.mark.parametrize(("dtype", "other"), [(jnp.bfloat16, "float16"), (jnp.float16, "bfloat16")])
@pytest.mark.slow
def test_a_cast_keeps_the_base(dtype, other, tmp_path):
    # Neither 16-bit type holds these, and some are subnormal in float16.
    weights = {name: x * np.float32(0.0123) for name, x in tiny.tensors("qwen3").items()}
    folder, ours = tiny.save(tmp_path / "base", "qwen3", weights), tmp_path / "ours"
    exact = CausalLM.from_pretrained(folder, adapter=tiny.save_adapter(tmp_path, "qwen3"))
    for model in (exact.astype(dtype), exact.astype(dtype).astype(jnp.float32), exact):
        model.save_adapter(ours)
        assert named_base(ours) == str(folder)
        assert CausalLM.from_pretrained(ours, dtype=other).dtype == other
    assert jax.eval_shape(lambda: CausalLM.from_pretrained(ours)).spec == exact.spec

    CausalLM.from_pretrained(folder, dtype=dtype).save_pretrained(folder)
    with pytest.raises(ValueError, match="added to other weights"):
        CausalLM.from_pretrained(ours)
    assert_same(CausalLM.from_pretrained(folder, adapter=ours).astype(dtype), exact.astype(dtype))


def test_the_stored_fingerprint_never_changes(tmp_path):
    """Saved adapters hold it, and would no longer load."""
    weights = tiny.tensors("qwen3")
    weights["model.embed_tokens.weight"] *= np.float32(0.0123)
    base = tiny.save(tmp_path / "base", "qwen3", weights)
    CausalLM.from_pretrained(base, adapter=tiny.save_adapter(tmp_path, "qwen3")).save_adapter(
        tmp_path
    )
    with safe_open(tmp_path / "adapter_model.safetensors", "numpy") as file:
        digests = [digest[:8] for digest in file.metadata()["pkvjax.base"].split()]
    assert digests == ["b27c88b4", "20a51554", "e9f64923"]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_fingerprints_round_as_a_cast_does(dtype):
    rng = np.random.default_rng(0)
    x = np.float32(rng.standard_normal(4096) * 2.0 ** rng.integers(-30, 12, 4096))
    ties = np.float32(np.arange(4096) * 2.0**-25)
    for values in (x, ties):
        np.testing.assert_array_equal(rounded(values, dtype), np.float32(values.astype(dtype)))


INNER, OLDER = "model.language_model.", "language_model.model."
FIRST_Q = "layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    weights = {n.replace("model.", INNER, 1): x for n, x in tiny.tensors("gemma4-e").items()}
    folder = tiny.save(tmp_path_factory.mktemp("multimodal"), "gemma4-e", weights)
    config = {"model_type": "gemma4", "text_config": tiny.references()["gemma4-e"]["config"]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def peft_adapter(folder, modules, decoder=INNER, rank=2, **config):
    """For some `modules` of gemma4-e, with the shapes that its first layer has."""
    shapes = {}
    for module in modules:
        like = f"model.layers.0.{module.split('.', 2)[2]}.weight"
        outputs, inputs = tiny.references()["gemma4-e"]["shapes"][like]
        name = f"base_model.model.{decoder}{module}.lora_{{}}.weight"
        shapes |= {name.format("A"): (rank, inputs), name.format("B"): (outputs, rank)}
    config = {"target_modules": modules, "r": 2, "lora_alpha": 2} | config
    return tiny.save_adapter(folder, "gemma4-e", tiny.adapter_tensors(shapes), **config)


def test_an_adapter_has_a_multimodal_bases_own_names(multimodal, tmp_path):
    theirs = peft_adapter(tmp_path, [FIRST_Q, "layers.0.mlp.up_proj"])
    model = CausalLM.from_pretrained(multimodal, adapter=theirs)
    model.save_adapter(tmp_path / "ours")
    tensors = [load_file(x / "adapter_model.safetensors") for x in (tmp_path / "ours", theirs)]
    np.testing.assert_equal(*tensors)
    assert_same(CausalLM.from_pretrained(tmp_path / "ours"), model)

    # A short name would match the towers' projections too.
    CausalLM.from_pretrained(multimodal).with_lora(2, targets="o_proj").save_adapter(tmp_path)
    targets = json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"]
    assert targets == [f"{INNER}layers.{i}.self_attn.o_proj" for i in range(len(model.layers))]


def test_one_step_tells_a_multimodal_model_from_its_text_copy(multimodal, tmp_path):
    CausalLM.from_pretrained(multimodal).save_pretrained(text := tmp_path / "text")
    step, folders = jax.jit(lambda model: model), (multimodal, text)
    models = [CausalLM.from_pretrained(x).with_lora(2, targets=[FIRST_Q]) for x in folders]
    for model, folder in zip(models, folders, strict=True):
        step(model).save_adapter(tmp_path / "a")
        assert named_base(tmp_path / "a") == str(folder)
        names = load_file(tmp_path / "a/adapter_model.safetensors")
        assert {INNER in name for name in names} == {folder == multimodal}
    assert len({jax.tree.structure(model.merge_lora()) for model in models}) == 1


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"alpha_pattern": {INNER + FIRST_Q: 16}}, (2, 16)),
        ({"alpha_pattern": {"model." + FIRST_Q: 16}}, (2, 2)),
        ({"alpha_pattern": {OLDER + FIRST_Q: 16}, "decoder": OLDER}, (2, 16)),
        ({"alpha_pattern": {INNER + FIRST_Q: 16}, "decoder": OLDER}, (2, 16)),
        ({"alpha_pattern": {"model." + FIRST_Q: 16}, "decoder": "model."}, (2, 16)),
        ({"rank_pattern": {f"^{INNER}.*q_proj": 4}, "rank": 4}, (4, 2)),
        ({"exclude_modules": "^(?!.*language_model).*"}, (2, 2)),
        ({"target_modules": [INNER + FIRST_Q], "decoder": "model."}, (2, 2)),
        ({"init_lora_weights": "nora"}, (2, 2)),
    ],
)
def test_a_config_is_matched_as_peft_matches_it(multimodal, options, settings, tmp_path):
    adapter = peft_adapter(tmp_path, [FIRST_Q], **options)
    model = CausalLM.from_pretrained(multimodal, adapter=adapter)
    assert model.layers[0].attention.qkv.lora["q_proj"].settings == settings


def test_lora_on_borrowed_keys_is_dropped(multimodal, tmp_path):
    modules = [FIRST_Q, "layers.4.self_attn.k_proj", "layers.4.self_attn.v_proj"]
    model = CausalLM.from_pretrained(multimodal, adapter=peft_adapter(tmp_path, modules))
    assert model.spec.borrows[4] is not None
    plain = CausalLM.from_pretrained(multimodal, adapter=peft_adapter(tmp_path, [FIRST_Q]))
    assert_same(model, plain)
