"""Reading the geometry of many kinds of config."""

import json

import jax.numpy as jnp
import pytest
import transformers

from pkvjax import CacheSpec
from pkvjax.pages.state import StateSpec

SIZES = {"num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8}
GQA = SIZES | {"num_key_value_heads": 2}
GPT = {"n_layer": 4, "n_embd": 512, "n_head": 8}
MPT = {"n_layers": 4, "d_model": 512, "n_heads": 8}
GROUPED = {"attn_type": "grouped_query_attention", "kv_n_heads": 2}
GLM = {"num_layers": 4, "num_attention_heads": 8, "kv_channels": 32, "multi_query_group_num": 2}
WINDOW = GQA | {"sliding_window": 16}
LLAMA = GQA | {"model_type": "llama"}
LATENT = SIZES | {"kv_lora_rank": 256, "qk_rope_head_dim": 32, "v_head_dim": 48}
GEMMA4 = WINDOW | {"layer_types": ["sliding_attention", "full_attention"] * 2}
WIDE = {"head_dim": 512, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    ("model_type", "fields", "kv_heads", "head_dim"),
    [
        ("llama", SIZES, 8, 64),
        ("llama", GQA | {"head_dim": None}, 2, 64),
        ("llama", GQA | {"head_dim": 80, "hidden_size": 500}, 2, 80),
        ("mistral", SIZES | {"num_key_value_heads": None}, 8, 64),
        ("qwen3", GQA | {"head_dim": None}, 2, 128),
        ("gemma2", GQA | {"final_logit_softcapping": 30}, 2, 256),
        ("gemma3", {"text_config": {"num_hidden_layers": 4}}, 4, 256),
        ("llava", {"text_config": GQA, "vision_config": {"num_hidden_layers": 9}}, 2, 64),
        ("remote_vlm", {"llm_config": GQA | {"model_type": "qwen3"}}, 2, 128),
        ("gpt2", GPT, 8, 64),
        ("gpt_bigcode", GPT, 1, 64),
        ("falcon", SIZES, 1, 64),
        ("falcon", SIZES | {"multi_query": False}, 8, 64),
        ("falcon", SIZES | {"new_decoder_architecture": True, "num_kv_heads": 4}, 4, 64),
        ("RefinedWeb", GPT | {"n_head_kv": 2}, 2, 64),
        ("mpt", MPT | {"attn_config": {"attn_type": "multiquery_attention"}}, 1, 64),
        ("mpt", MPT | {"attn_config": GROUPED}, 2, 64),
        ("dbrx", MPT | {"attn_config": {"kv_n_heads": 4}}, 4, 64),
        ("chatglm", GLM | {"multi_query_attention": True}, 2, 32),
        ("chatglm", GLM | {"multi_query_attention": False}, 8, 32),
    ],
)  # fmt: skip
def test_heads(model_type, fields, kv_heads, head_dim):
    spec = CacheSpec.from_config({"model_type": model_type, **fields})
    assert (spec.num_layers, spec.num_q_heads) == (4, 8)
    assert (spec.num_kv_heads, spec.head_dim) == (kv_heads, head_dim)


@pytest.mark.parametrize(
    ("model_type", "fields", "layers"),
    [
        ("mistral", WINDOW, (0, 1, 2, 3)),
        ("mistral", WINDOW | {"layer_types": ["full_attention", "sliding_attention"] * 2}, (1, 3)),
        ("llama", WINDOW, ()),
        ("qwen2", WINDOW, ()),
        ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 3}, (3,)),
        ("gemma2", WINDOW, (0, 2)),
        ("gemma3_text", WINDOW | {"sliding_window_pattern": 3}, (0, 1, 3)),
        ("remote", WINDOW | {"use_sliding_window": False}, ()),
    ],
)
def test_windows(model_type, fields, layers):
    spec = CacheSpec.from_config({"model_type": model_type, **fields})
    assert (spec.sliding_layers, spec.sliding_window) == (layers, 16 if layers else None)


@pytest.mark.parametrize(
    ("model_type", "fields", "kv_heads", "head_dims"),
    [
        ("gemma4_text", GEMMA4, [2] * 4, [256, 512] * 2),
        ("gemma4_text", GEMMA4 | {"num_global_key_value_heads": 1}, [2] * 4, [256, 512] * 2),
        (
            "gemma4",
            {"text_config": GEMMA4 | {"num_global_key_value_heads": 1, "attention_k_eq_v": True}},
            [2, 1] * 2,
            [256, 512] * 2,
        ),
        ("remote", GQA | {"per_layer_config": {"03": WIDE}}, [2, 2, 2, 1], [64, 64, 64, 512]),
        ("remote", SIZES | {"num_key_value_heads": [1, 1, 2, 4]}, [1, 1, 2, 4], [64] * 4),
        ("remote", SIZES | {"num_key_value_heads_per_layer": [4, 2, 2, 1]}, [4, 2, 2, 1], [64] * 4),
    ],
)
def test_sizes_by_layer(model_type, fields, kv_heads, head_dims):
    spec = CacheSpec.from_config({"model_type": model_type, **fields})
    assert spec == CacheSpec(4, 8, kv_heads, head_dims, windows=spec.windows)


@pytest.mark.parametrize("model_type", ["gemma4_text", "gemma3n_text"])
def test_a_layer_borrows_from_the_last_of_its_type_that_has_keys(model_type):
    types = [*["sliding_attention"] * 2, "full_attention"] * 2
    fields = {"num_hidden_layers": 6, "layer_types": types, "num_kv_shared_layers": 3}
    spec = CacheSpec.from_config(WINDOW | fields | {"model_type": model_type})
    assert spec.borrows == (None, None, None, 1, 1, 2)
    assert spec.windows == (16, 16, None) * 2


@pytest.mark.parametrize("model_type", ["deepseek_v2", "deepseek_v3", "youtu", "remote"])
def test_latent_attention_stores_one_vector(model_type):
    fields = LATENT | {"num_key_value_heads": 8, "head_dim": 32}
    spec = CacheSpec.from_config({"model_type": model_type, **fields})
    assert spec == CacheSpec(4, 8, 1, 288, latent_dim=256)
    assert spec.bytes_per_token() == 4 * 288 * 2


def test_a_spec_of_uneven_layers():
    spec = CacheSpec(3, 8, [2, 1, 2], (64, 128, 64), windows=[16, None, 8], borrows=[None, None, 0])
    found = [(x.num_kv_heads, x.head_dim, x.window, x.borrows_from) for x in spec.layers]
    assert found == [(2, 64, 16, None), (1, 128, None, None), (2, 64, 8, 0)]
    assert spec.bytes_per_token() == 2 * (2 * 64 + 128) * 2
    assert "head_dim=64 or 128" in repr(spec) and "borrowed keys on 1 layers" in repr(spec)
    for name in ("num_kv_heads", "head_dim"):
        with pytest.raises(ValueError, match=rf"differ in {name}.*spec\.layers\[i\]\.{name}"):
            getattr(spec, name)


def test_a_size_given_once_or_for_each_layer_is_the_same_spec():
    once, listed = CacheSpec(2, 8, 2, 64), CacheSpec(2, 8, [2, 2], [64, 64], borrows=[None, None])
    assert once == listed and hash(once) == hash(listed)
    assert (listed.num_kv_heads, listed.head_dim, listed.latent_dim) == (2, 64, None)
    assert once != CacheSpec(2, 8, 2, 64, stacked=True)
    assert CacheSpec.from_config(LLAMA, stacked=True) == CacheSpec(4, 8, 2, 64, stacked=True)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"head_dim": [64, 64]}, "head_dim has 2 entries.*3 layers"),
        ({"num_kv_heads": [2, 0, 2]}, "num_kv_heads.*0"),
        ({"num_kv_heads": [2, 3, 2]}, r"multiple of num_kv_heads \(3\)"),
        ({"borrows": [None, 0]}, "borrows has 2 entries"),
        ({"borrows": [None, -1, None]}, "borrows.*-1"),
        ({"borrows": [None, 1, None]}, r"borrows\[1\] is 1.*earlier"),
        ({"borrows": [None, 0, 1]}, r"borrows\[2\] is 1.*keys of its own"),
        ({"borrows": [None, 0, None], "head_dim": [64, 32, 64]}, "same heads and sizes"),
        ({"latent_dim": 32}, "latent_dim=32, num_kv_heads must be 1"),
        ({"latent_dim": 128, "num_kv_heads": 1}, "latent_dim=128.*head_dim must be"),
        ({"stacked": True, "head_dim": [64, 32, 64]}, "stacked=True.*layer 1"),
        ({"stacked": True, "borrows": [None, None, 0]}, "stacked=True.*layer 2"),
    ],
)
def test_a_spec_that_cannot_be_is_refused(arguments, named):
    with pytest.raises(ValueError, match=named):
        CacheSpec(3, 8, **{"num_kv_heads": 2, "head_dim": 64} | arguments)


@pytest.mark.parametrize(
    ("model_type", "fields", "named"),
    [
        # transformers 5.17 has the second name for this kind of layer.
        ("deepseek_v32", {}, "indexed_attention|deepseek_sparse_attention"),
        ("kimi_linear", {}, "linear_attention"),
        ("longcat_flash", {}, "two attention blocks"),
        ("remote", LATENT | {"index_topk": 2048}, "indexer"),
        ("remote", LATENT | {"swa_kv_lora_rank": 64}, "swa_kv_lora_rank"),
        ("remote", GQA | {"qk_rope_head_dim": 16}, "kv_lora_rank is missing"),
        ("remote", GQA | {"layer_types": ["linear_attention"] * 4}, "linear_attention"),
        ("qwen3_next", {"linear_key_head_dim": 0}, "linear_key_head_dim.*got 0"),
        ("jamba", {}, "state-space"),
        ("mamba", {}, "state-space"),
        ("t5", {}, "encoder-decoder"),
        ("remote", GQA | {"num_attention_heads": [4, 4, 8, 8]}, "query heads.*4 or 8"),
        ("remote", GQA | {"num_key_value_heads": [1, 2]}, "num_key_value_heads lists 2 layers"),
        ("remote", GQA | {"num_key_value_heads": [1, 2, 0, 2]}, "num_key_value_heads.*got 0"),
        ("remote", GQA | {"num_key_value_heads": [1, 2, None, 2]}, "a size for each layer"),
        ("remote", GQA | {"global_head_dim": 128}, "which layers global_head_dim"),
        ("remote", GQA | {"per_layer_config": {"1": {"skip": ["attention"]}}}, "skip.*layer 1"),
        ("remote", GQA | {"per_layer_config": {"4": {"head_dim": 8}}}, "'4' is not a layer"),
        ("remote", GQA | {"num_kv_shared_layers": 2}, "num_kv_shared_layers.*layer_types"),
        ("remote", GEMMA4 | {"num_kv_shared_layers": 3}, "no full_attention layer with keys"),
        ("remote", GQA | {"use_cla": True}, "use_cla"),
        ("remote", GQA | {"v_head_dim": 32}, "v_head_dim"),
        ("remote", SIZES | {"kv_head_count": 2}, "kv_head_count"),
        ("remote", WINDOW | {"sliding_window_pattern": 2}, "sliding_window_pattern"),
    ],
)
def test_what_cannot_be_held_or_told_is_refused_by_name(model_type, fields, named):
    with pytest.raises(ValueError, match=named):
        CacheSpec.from_config({"model_type": model_type, **fields})


@pytest.mark.parametrize("model_type", ["qwen3_next", "qwen3_5", "qwen3_5_moe_text", "olmo_hybrid"])
def test_every_fourth_layer_of_a_hybrid_attends_and_the_others_have_a_state(model_type):
    fields = {"num_hidden_layers": 8, "linear_conv_kernel_dim": 3}
    fields |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    fields |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
    fields = {"text_config": fields} if model_type == "qwen3_5" else fields
    spec = CacheSpec.from_config({"model_type": model_type, **fields})
    state = StateSpec.conv(channels=2 * 2 * 16 + 6 * 24, width=3)
    state |= StateSpec.delta_rule(num_k_heads=2, num_v_heads=6, k_dim=16, v_dim=24)
    assert [layer.state for layer in spec.layers] == [state, state, state, None] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_objects_and_dicts_agree(encoding, tmp_path):
    text = json.dumps(LLAMA, indent=1).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    expected = CacheSpec(num_layers=4, num_q_heads=8, num_kv_heads=2, head_dim=64)
    for source in (tmp_path, str(tmp_path), LLAMA, transformers.LlamaConfig(**GQA)):
        assert CacheSpec.from_config(source) == expected
    assert (expected.bytes_per_token(), expected.bytes_per_token(jnp.float32)) == (2048, 4096)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('{"hidden_size": 5,}', "hidden_size"),
        ("[]", "object"),
        ("{}", "num_hidden_layers"),
        (json.dumps(LLAMA | {"num_attention_heads": 0}), "num_attention_heads"),
        (json.dumps(LLAMA | {"head_dim": "64"}), "head_dim"),
        (json.dumps(LLAMA | {"num_key_value_heads": 3}), "num_key_value_heads"),
        (json.dumps(LLAMA | {"vocab_size": "many"}), "vocab_size"),
    ],
)
def test_a_broken_file_is_named_with_its_field(text, named, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=rf"config\.json.*{named}"):
        CacheSpec.from_config(tmp_path)
