"""Reading the geometry of many kinds of config."""

import json

import jax.numpy as jnp
import pytest

from pkvjax import CacheSpec
from pkvjax.hub._transformers import import_transformers

SIZES = {"num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8}
GQA = SIZES | {"num_key_value_heads": 2}
GPT = {"n_layer": 4, "n_embd": 512, "n_head": 8}
MPT = {"n_layers": 4, "d_model": 512, "n_heads": 8}
GROUPED = {"attn_type": "grouped_query_attention", "kv_n_heads": 2}
GLM = {"num_layers": 4, "num_attention_heads": 8, "kv_channels": 32, "multi_query_group_num": 2}
WINDOW = GQA | {"sliding_window": 16}
LLAMA = GQA | {"model_type": "llama"}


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
    ("model_type", "fields", "named"),
    [
        ("deepseek_v3", {}, "MLA"),
        ("qwen3_next", {}, "linear_attention"),
        ("jamba", {}, "state-space"),
        ("mamba", {}, "state-space"),
        ("gemma4", {}, "per-layer"),
        ("t5", {}, "encoder-decoder"),
        ("remote", GQA | {"num_key_value_heads": [1, 1, 2, 2]}, "per-layer"),
        ("remote", GQA | {"v_head_dim": 32}, "v_head_dim"),
        ("remote", SIZES | {"kv_head_count": 2}, "kv_head_count"),
        ("remote", WINDOW | {"sliding_window_pattern": 2}, "sliding_window_pattern"),
    ],
)
def test_what_cannot_be_held_or_told_is_refused_by_name(model_type, fields, named):
    with pytest.raises(ValueError, match=named):
        CacheSpec.from_config({"model_type": model_type, **fields})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_objects_and_dicts_agree(encoding, tmp_path):
    text = json.dumps(LLAMA, indent=1).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    expected = CacheSpec(num_layers=4, num_q_heads=8, num_kv_heads=2, head_dim=64)
    for source in (tmp_path, str(tmp_path), LLAMA, import_transformers().LlamaConfig(**GQA)):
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
