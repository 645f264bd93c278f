"""Adapters in PEFT's format, read and written, against what PEFT and transformers computed."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from pkvjax import LLM, CacheSpec, CausalLM
from pkvjax.engine.loading import load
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
    jax.tree.map(np.testing.assert_array_equal, a, b)


@pytest.mark.parametrize("family", quick_only(["gemma3"], list(tiny.adapters())))
def test_adapters_cross_both_ways_and_merge(family, tmp_path):
    case, options = tiny.adapters()[family], {"dtype": jnp.float32, "implementation": "xla"}
    base, theirs = tiny.save(tmp_path / "base", family), tiny.save_adapter(tmp_path, family)
    model = CausalLM.from_pretrained(base, adapter=theirs, **options)

    # What PEFT loaded for the stored logits is what we save now.
    model.save_adapter(tmp_path / "ours")
    config = json.loads((tmp_path / "ours/adapter_config.json").read_text())
    assert config == case["our_config"] | {"base_model_name_or_path": str(base)}
    tensors = load_file(tmp_path / "ours/adapter_model.safetensors")
    np.testing.assert_equal(tensors, tiny.adapter_tensors(case["shapes"]))
    assert_same(CausalLM.from_pretrained(tmp_path / "ours", **options), model)

    model.save_pretrained(tmp_path / "merged")
    merged = CausalLM.from_pretrained(tmp_path / "merged", **options)
    assert_same(merged, model.merge_lora())
    with np.load(tiny.DATA / "adapters.npz") as stored:
        for each in (model, merged):
            logits, _ = feed(each, new_cache(each, rows=1), tiny.references()[family]["tokens"][:1])
            assert np.abs(logits - stored[family]).max() < 1e-4


def test_an_adapter_beside_its_weights_or_alone(base, adapted, tmp_path):
    beside = tiny.save_adapter(tiny.save(tmp_path / "beside", "qwen3"), "qwen3")
    alone = tiny.save_adapter(tmp_path / "alone", "qwen3", base_model_name_or_path=str(base))
    byte_tokenizer().save(str(alone / "tokenizer.json"))
    for folder in (beside, alone):
        assert_same(CausalLM.from_pretrained(folder), adapted)
    model, tokenizer, _ = load(alone)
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
        ({"modules_to_save": ["lm_head"]}, "modules_to_save is"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"an_option_yet_to_come": 2}, "an_option_yet_to_come is 2"),
        ({"target_modules": ["q_proj", "lm_head"]}, "target_modules has lm_head"),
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


def test_an_adapter_for_merged_weights_names_no_base(adapted, tmp_path):
    second = adapted.merge_lora().with_lora(3, targets="q_proj")
    second.save_adapter(tmp_path)
    assert len(jax.tree.leaves(nnx.state(second, nnx.LoRAParam))) == 4
    with pytest.raises(ValueError, match="base_model_name_or_path is None"):
        CausalLM.from_pretrained(tmp_path)
