"""The forms in which mixtures of experts are published and saved."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from pkvjax import CausalLM
from pkvjax.hub import checkpoint
from tests.models import tiny

MXFP4 = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}}


def assert_same_weights(folder, other):
    found, want = (jax.tree.leaves(CausalLM.from_pretrained(each)) for each in (folder, other))
    np.testing.assert_equal(jax.device_get(found), jax.device_get(want))


def four_bit_float(code):
    """A sign, two bits of exponent and one of mantissa."""
    exponent, mantissa = code >> 1 & 3, (code & 1) / 2
    size = np.where(exponent == 0, mantissa, (1 + mantissa) * 2.0 ** (exponent - 1))
    return np.where(code & 8, -size, size)


def quantized_and_expanded():
    """Two sets of gpt-oss tensors with the same values."""
    rng, quantized, expanded = np.random.default_rng(0), {}, tiny.tensors("gpt-oss")
    for name, tensor in expanded.items():
        if tensor.ndim < 3:
            quantized[name] = tensor
            continue
        experts, inputs, outputs = tensor.shape
        codes = rng.integers(16, size=(experts, outputs, inputs // 32, 32))
        scales = rng.integers(118, 130, size=codes.shape[:3])
        values = four_bit_float(codes) * 2.0 ** (scales[..., None] - 127)
        expanded[name] = values.reshape(experts, outputs, inputs).mT.astype(np.float32, order="C")
        quantized[f"{name}_blocks"] = np.uint8(codes[..., ::2] | codes[..., 1::2] << 4)
        quantized[f"{name}_scales"] = np.uint8(scales)
    return quantized, expanded


def test_mxfp4_is_expanded_exactly_and_saved_so(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_CHUNK_ELEMENTS", 25_000)
    quantized, expanded = quantized_and_expanded()
    model = CausalLM.from_pretrained(tiny.save(tmp_path / "source", "gpt-oss", quantized, **MXFP4))
    model.save_pretrained(tmp_path)
    np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), expanded)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


def test_mxfp4_as_transformers_expands_it():
    torch = pytest.importorskip("torch")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    (quantized, expanded), name = quantized_and_expanded(), "model.layers.0.mlp.experts.down_proj"
    parts = (torch.from_numpy(quantized[f"{name}_{part}"]) for part in ("blocks", "scales"))
    np.testing.assert_array_equal(convert_moe_packed_tensors(*parts).float().cpu(), expanded[name])


def test_broken_mxfp4_is_named(tmp_path):
    quantized, name = quantized_and_expanded()[0], "model.layers.1.mlp.experts.down_proj_scales"
    scales = quantized.pop(name)
    with pytest.raises(ValueError, match=f"{name} is missing"):
        CausalLM.from_pretrained(tiny.save(tmp_path, "gpt-oss", quantized, **MXFP4))
    with pytest.raises(ValueError, match=r"its scales U8\[5, 96, 2\], but MXFP4 has"):
        CausalLM.from_pretrained(tiny.save(tmp_path, "gpt-oss", quantized | {name: scales[1:]}))


def test_experts_stacked_as_transformers_holds_them_in_memory(tmp_path):
    tensors = tiny.tensors("qwen3-moe")
    for prefix in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}.{i}.{part}_proj.weight") for i in range(8)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": np.hstack([gate, up]), f"{prefix}.down_proj": down}
    stacked = tiny.save(tmp_path / "stacked", "qwen3-moe", tensors)
    assert_same_weights(stacked, tiny.save(tmp_path, "qwen3-moe"))


def test_a_missing_expert_is_named(tmp_path):
    tensors = tiny.tensors("qwen3-moe")
    del tensors["model.layers.1.mlp.experts.7.up_proj.weight"]
    with pytest.raises(ValueError, match=r"missing: model\.layers\.1\.mlp\.experts\.7\.up_proj"):
        CausalLM.from_pretrained(tiny.save(tmp_path, "qwen3-moe", tensors))


def test_kimi_and_the_layers_that_predict_further_tokens(tmp_path):
    spare = {
        f"model.layers.2.{part}.weight": np.ones(3, np.float32) for part in ("eh_proj", "enorm")
    }
    config = {"model_type": "kimi_k2", "scoring_func": "sigmoid", "auto_map": {"AutoConfig": "a.b"}}
    kimi = tiny.save(
        tmp_path / "kimi", "deepseek-v3", tiny.tensors("deepseek-v3") | spare, **config
    )
    assert_same_weights(kimi, tiny.save(tmp_path, "deepseek-v3"))
    CausalLM.from_pretrained(kimi).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "deepseek_v3"
