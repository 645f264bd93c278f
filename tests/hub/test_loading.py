"""Checkpoints that are wrong, or unusual."""

import json
import re
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import LLM, CacheSpec, CausalLM, KVCache
from pkvjax.engine.loading import load
from pkvjax.hub.config import end_tokens
from tests.models import tiny
from tests.models.driving import new_cache

UP = "model.layers.1.mlp.up_proj.weight"
OPEN_WITH_NO_DESCRIPTORS = """
import pathlib, resource, sys
from pkvjax.hub.checkpoint import Checkpoint

limits = resource.getrlimit(resource.RLIMIT_NOFILE)
try:
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    Checkpoint(pathlib.Path(sys.argv[1]))
except OSError as error:
    print(error)
finally:
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
"""


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"head_dim": 32}, r"misshapen.*\[64\] instead of \[32\]"),
        ({"num_key_value_heads": 4}, "misshapen.*k_proj"),
        ({"num_hidden_layers": 1, "layer_types": None}, r"unused: model\.layers\.1"),
        ({"tie_word_embeddings": False}, r"no output head.*lm_head\.weight"),
        ({"is_causal": False}, "is_causal is false"),
        ({"model_type": "gpt2"}, "gpt2"),
        ({"architectures": ["Qwen3ForTokenClassification"]}, "Qwen3ForTokenClassification"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized.*awq"),
        ({"hidden_act": "sigmoid"}, "sigmoid"),
    ],
)
def test_a_config_that_cannot_run_these_weights(changes, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        CausalLM.from_pretrained(tiny.save(tmp_path, "qwen3", **changes))


def test_weights_that_cannot_be_opened_give_the_real_reason(tmp_path):
    """Permissions do not stop root, so this runs out of file descriptors.

    That needs a process of its own: the limit holds for every thread, CUDA's included.
    """
    command = [sys.executable, "-c", OPEN_WITH_NO_DESCRIPTORS, tiny.save(tmp_path, "qwen3")]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.search(r"Too many open files.*model\.safetensors", result.stdout)


@pytest.mark.parametrize(
    ("name", "tensor", "named"),
    [
        (UP, np.zeros((80, 96), np.int8), f"{UP}.*I8"),
        ("lm_head.weight", np.zeros((90, 96), np.float32), r"misshapen: lm_head\.weight"),
    ],
)
def test_a_tensor_that_cannot_be_used(name, tensor, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        CausalLM.from_pretrained(
            tiny.save(tmp_path, "qwen3", tiny.tensors("qwen3") | {name: tensor})
        )


@pytest.mark.parametrize("is_multimodal", [False, True])
def test_a_head_of_its_own_wins_over_a_config_that_ties_it(is_multimodal, tmp_path):
    weights, config = tiny.tensors("gemma3"), tiny.references()["gemma3"]["config"]
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    weights["lm_head.weight"][-1, -1] += 1
    outer = {"model_type": "gemma3", "text_config": config} if is_multimodal else {}
    tied = tiny.save(tmp_path / "tied", "gemma3", weights, **outer)
    want = CausalLM.from_pretrained(
        tiny.save(tmp_path, "gemma3", weights, tie_word_embeddings=False)
    )
    CausalLM.from_pretrained(tied).save_pretrained(saved := tmp_path / "saved")
    assert json.loads((saved / "config.json").read_text())["tie_word_embeddings"] is False
    for model in (CausalLM.from_pretrained(tied), load(tied).model, load(saved).model):
        jax.tree.map(np.testing.assert_array_equal, model.vocabulary, want.vocabulary)


def test_numbers_and_nulls_as_other_writers_of_json_spell_them():
    text = tiny.references()["gemma3"]["config"]
    loose = text | {"hidden_size": 96.0, "initializer_range": 1, "attention_bias": None}
    vision = {"model_type": "siglip_vision_model", "hidden_size": 24.0, "layer_norm_eps": None}
    outer = {"model_type": "gemma3", "text_config": loose, "vision_config": vision}
    assert (
        CacheSpec.from_config(loose) == CacheSpec.from_config(outer) == CacheSpec.from_config(text)
    )
    with pytest.raises(ValueError, match=r"not a valid Gemma3TextConfig.*vocab_size"):
        CacheSpec.from_config(text | {"vocab_size": 96.5})


def test_shards_in_bfloat16_with_harmless_extras_load_the_same(tmp_path):
    weights = tiny.tensors("qwen3")
    whole = CausalLM.from_pretrained(tiny.save(tmp_path, "qwen3"))
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(32)
    (tmp_path / "model.safetensors").unlink()
    shards = {name: f"{i}.safetensors" for i, name in enumerate(weights)}
    for name, shard in shards.items():
        tiny.save_file({name: weights[name].astype(jnp.bfloat16)}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    sharded = CausalLM.from_pretrained(tmp_path)
    assert sharded.dtype == (jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16)
    for a, b in zip(jax.tree.leaves(whole), jax.tree.leaves(sharded), strict=True):
        np.testing.assert_array_equal(a, np.asarray(b, np.float32))

    (tmp_path / "3.safetensors").write_text("version 1")
    with pytest.raises(ValueError, match=r"3\.safetensors is not a valid"):
        CausalLM.from_pretrained(tmp_path)
    (tmp_path / "3.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"3\.safetensors"):
        CausalLM.from_pretrained(tmp_path)


def test_a_multimodal_gemma3_is_untied_by_its_outer_config(tmp_path):
    weights = tiny.tensors("gemma3")
    weights["lm_head.weight"] = -weights["model.embed_tokens.weight"]
    outer = {"model_type": "gemma3", "text_config": tiny.references()["gemma3"]["config"]}
    tiny.save(tmp_path, "gemma3", weights, tie_word_embeddings=False, **outer)
    head = CausalLM.from_pretrained(tmp_path).vocabulary.head
    np.testing.assert_array_equal(head[...], weights["lm_head.weight"])


def test_end_tokens_prefer_the_generation_config(tmp_path):
    assert end_tokens(tiny.save(tmp_path, "qwen3")) == ()
    assert end_tokens(tiny.save(tmp_path, "qwen3", eos_token_id=0)) == (0,)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [4, 5]}')
    assert end_tokens(tmp_path) == (4, 5)


@pytest.mark.parametrize("name", ["model.safetensors", "model.GGUF", "blob"])
def test_a_weights_file_is_no_model(name, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(2**25 if name == "blob" else 8)
    for call in (CausalLM.from_pretrained, CacheSpec.from_config, LLM):
        with pytest.raises(ValueError, match=f"{name} is a weights file"):
            call(tmp_path / name)


def test_shards_without_their_index(tmp_path):
    (tiny.save(tmp_path, "qwen3") / "model.safetensors").rename(tmp_path / "1-of-2.safetensors")
    with pytest.raises(FileNotFoundError, match=r"1-of-2\.safetensors, but no .*index\.json"):
        CausalLM.from_pretrained(tmp_path)


@pytest.mark.slow
def test_dynamic_rope_is_the_default_within_the_trained_context(tmp_path):
    def model(**rope):
        rope = {"rope_theta": 100.0} | rope
        changes = {"rope_parameters": rope, "max_position_embeddings": 32}
        return CausalLM.from_pretrained(tiny.save(tmp_path, "qwen3", **changes))

    dynamic, plain = model(rope_type="dynamic", factor=4.0), model(rope_type="default")
    tokens = np.arange(33)[None]
    np.testing.assert_array_equal(*(m.score(tokens[:, :32], [32]) for m in (dynamic, plain)))
    assert dynamic.max_context == 32
    with pytest.raises(ValueError, match=r"'dynamic'.* 32 tokens.* 33"):
        dynamic.score(tokens, [33])
    cache, _ = new_cache(dynamic, rows=1).extend([32])
    with pytest.raises(ValueError, match="33"):
        dynamic([0], *cache.retain([[0]], [1]).extend([1]))


def test_an_engine_too_long_for_dynamic_rope(tmp_path):
    rope = {
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0},
        "max_position_embeddings": 64,
    }
    model = CausalLM.from_pretrained(tiny.save(tmp_path, "llama3", **rope))
    (tmp_path / "model.safetensors").unlink()  # the config is enough
    for source in (tmp_path, model):
        with pytest.raises(ValueError, match=r"dynamic.* 64 tokens, but max_seq_len is 65"):
            LLM(source, max_seq_len=65)


@pytest.mark.parametrize("model", [len, CausalLM, 7])
def test_what_is_no_model(model):
    with pytest.raises(TypeError, match="a model that can be called and has spec and vocab_size"):
        LLM(model)


def test_large_key_biases_warn_once_of_an_fp8_cache(tmp_path, recwarn):
    def trace(model, dtype):
        cache = KVCache.create(model.spec, num_pages=1, max_seqs=1, max_seq_len=4, dtype=dtype)
        jax.eval_shape(lambda model, cache: model([1], *cache.extend([1])), model, cache)

    # A GPU warns that float32 runs on XLA, unless an earlier test has heard it.
    warnings.filterwarnings("ignore", "paged_attention is using its slower")
    weights = tiny.tensors("qwen2")
    usual = CausalLM.from_pretrained(tiny.save(tmp_path / "usual", "qwen2"))
    weights["model.layers.1.self_attn.k_proj.bias"][-1] = -168
    biased = CausalLM.from_pretrained(tiny.save(tmp_path, "qwen2", weights))
    assert jax.tree.structure(usual) == jax.tree.structure(biased)
    trace(usual, jnp.float8_e4m3fn)
    load(biased, cache_dtype=jnp.bfloat16)
    assert not recwarn
    for _ in range(2):
        trace(biased, jnp.float8_e4m3fn)
    assert len(recwarn) == 1
    with pytest.warns(UserWarning, match="biases of up to 168.*fp8.*bfloat16"):
        load(tmp_path, cache_dtype=jnp.float8_e4m3fn)
