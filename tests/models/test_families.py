"""Every family against transformers, in prefill and in decode past the window."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pkvjax import LLM, CausalLM, generate
from pkvjax.hub.config import read_config
from pkvjax.models.families import read_architecture
from pkvjax.ops.backend import Backend
from tests.kernels.backends import HOPPER, kernel_backend
from tests.marks import exhaustive, quick_only
from tests.models import tiny
from tests.models.driving import teacher_forced

FAMILIES = list(tiny.references())
TOLERANCE = 1e-4


def errors(model, family, num_tokens=18):
    """One padded shape serves prefill and decode, which halves the compiling."""
    logits = teacher_forced(
        model, tiny.references()[family]["tokens"], tiny.PROMPT_LENGTHS, num_tokens
    )
    return np.abs(logits - tiny.reference_logits(family))


def load(folder, dtype=jnp.float32, implementation="xla"):
    return CausalLM.from_pretrained(folder, dtype=dtype, implementation=implementation)


@pytest.mark.parametrize(
    "family",
    quick_only(["llama-linear", "qwen2", "gemma3", "phi3-longrope", "deepseek-v3"], FAMILIES),
)
def test_logits_match_transformers(family, tmp_path):
    assert errors(load(tiny.save(tmp_path, family)), family).max() < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "mistral",
        "gemma3",
        "gemma4-e",
        "gpt-oss",
        "deepseek-v3",
        *map(exhaustive, ["smollm3", "olmo3", "gemma4", "youtu", "qwen3-moe", "gemma4-moe"]),
    ],
)
def test_llm_matches_transformers_past_the_window(family, tmp_path):
    llm = LLM(load(tiny.save(tmp_path, family)), page_size=2, max_seqs=2, max_batch_tokens=8)
    rows = list(zip(tiny.references()[family]["tokens"], tiny.PROMPT_LENGTHS, strict=True))
    best = jax.nn.log_softmax(tiny.reference_logits(family)).max(axis=-1)
    for _ in range(2):
        results = llm.generate([row[:n] for row, n in rows], max_new_tokens=tiny.NEW_TOKENS)
        assert [result.tokens for result in results] == [row[n:] for row, n in rows]
        np.testing.assert_allclose([result.logprobs for result in results], best, atol=TOLERANCE)
    assert [result.num_cached_tokens for result in results] == [12, 4]


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("gemma2", {"query_pre_attn_scalar": 64}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("mistral", {"sliding_window": 8}),
        ("llama3", {"rope_parameters": None}),
    ],
)
@pytest.mark.slow
def test_the_references_notice_a_wrong_setting(family, fault, tmp_path):
    assert errors(load(tiny.save(tmp_path, family, **fault)), family).max() > 100 * TOLERANCE


def test_rope_as_transformers_4_saved_it(tmp_path):
    old = {"rope_theta": 1e4, "rope_scaling": {"type": "linear", "factor": 4}}
    folder = tiny.save(tmp_path, "llama-linear", rope_parameters=None, **old)
    assert errors(load(folder), "llama-linear").max() < TOLERANCE


PLAIN = {"rope_type": "default", "rope_theta": 300.0}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
OLD_YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
FILLED_IN = {"full_attention": {"rope_type": "default", "rope_theta": 5e5}}


def ropes_and_context(config):
    architecture = read_architecture(read_config(config), Backend())
    return [layer.rope for layer in architecture.layers], architecture.max_context


@pytest.mark.parametrize("family", ["olmo3", "gemma3"])
@pytest.mark.parametrize(
    ("written", "scaling"),
    [
        ({"rope_theta": 300.0}, {}),
        ({"rope_theta": 300.0, "rope_scaling": YARN}, YARN),
        ({"rope_theta": 300.0, "rope_scaling": OLD_YARN}, YARN),
        ({"rope_theta": 300.0, "rope_parameters": YARN}, YARN),
        ({"rope_parameters": PLAIN}, {}),
        ({"rope_parameters": PLAIN | YARN}, YARN),
        ({"rope_parameters": PLAIN | YARN | FILLED_IN}, YARN),  # after transformers has resaved it
    ],
)
def test_rope_that_is_not_given_by_layer_type(family, written, scaling):
    """Only full layers are stretched, and only Gemma's sliding layers have a base of their own."""
    config, local = tiny.references()[family]["config"], {"rope_local_base_freq": 70.0}
    sliding = PLAIN | ({"rope_theta": 70.0} if family == "gemma3" else {})
    by_type = {"full_attention": PLAIN | scaling, "sliding_attention": sliding}
    want = ropes_and_context(config | {"rope_parameters": by_type})
    assert want[1] == (512 if scaling else 256)
    config |= {"rope_parameters": None} | written | (local if family == "gemma3" else {})
    assert ropes_and_context(config) == want
    if family == "gemma3":
        assert ropes_and_context({"model_type": "gemma3", "text_config": config}) == want


def test_a_flat_rope_is_saved_as_transformers_reads_it(tmp_path):
    by_type = tiny.references()["olmo3"]["config"]["rope_parameters"]
    flat = tiny.save(tmp_path / "flat", "olmo3", rope_parameters=by_type["full_attention"])
    load(flat).save_pretrained(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/config.json").read_text())["rope_parameters"] == by_type


def test_the_text_model_of_a_unified_gemma4(tmp_path):
    tensors, text = tiny.tensors("gemma4"), tiny.references()["gemma4"]["config"]
    want = load(tiny.save(tmp_path / "plain", "gemma4"))
    weights = {name.replace("model.", "model.language_model.", 1): x for name, x in tensors.items()}
    for part in ("vision_embedder.patch_dense", "embed_vision", "embed_audio"):
        weights[f"model.{part}.weight"] = np.ones(3, np.float32)
    folder = tiny.save(tmp_path / "unified", "gemma4", weights)
    for name in ("architectures", "hidden_size_per_layer_input", "enable_moe_block"):
        del text[name]
    config = {
        "model_type": "gemma4_unified",
        "architectures": ["Gemma4UnifiedForConditionalGeneration"],
        "text_config": text | {"model_type": "gemma4_unified_text"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    check_same_model(folder, want)


def test_the_text_model_of_a_multimodal_gemma3(tmp_path):
    weights = {f"language_model.{name}": value for name, value in tiny.tensors("gemma3").items()}
    weights["vision_tower.weight"] = np.ones(3, np.float32)
    config = tiny.references()["gemma3"]["config"]
    folder = tiny.save(tmp_path, "gemma3", weights, model_type="gemma3", text_config=config)
    assert errors(load(folder), "gemma3").max() < TOLERANCE


def check_same_model(folder, want):
    """Also once it has been saved."""
    load(folder).save_pretrained(saved := folder.parent / "saved")
    for model in (load(folder), load(saved)):
        parts = ((each.vocabulary, each.layers) for each in (model, want))
        jax.tree.map(np.testing.assert_array_equal, *parts)


@pytest.mark.parametrize(
    ("outer", "inner", "family"),
    [
        ("mistral3", "ministral3", "ministral3"),
        ("qwen3_vl", "qwen3_vl_text", "qwen3"),
        ("qwen3_vl_moe", "qwen3_vl_moe_text", "qwen3-moe"),
    ],
)
def test_the_text_models_of_mistral_3_and_qwen3_vl(outer, inner, family, tmp_path):
    """Only the outer config says whether the head is tied. Qwen3-VL's experts are transposed."""
    text, tensors = tiny.references()[family]["config"], tiny.stacked_experts(tiny.tensors(family))
    config = {"model_type": outer, "tie_word_embeddings": text.pop("tie_word_embeddings")}
    weights = {name: x.mT.copy() if x.ndim == 3 else x for name, x in tensors.items()}
    if outer == "mistral3":
        weights = {f"language_model.{name}": x for name, x in weights.items()}
        weights["multi_modal_projector.norm.weight"] = np.ones(3, np.float32)
    else:
        weights = {n.replace("model.", "model.language_model.", 1): x for n, x in weights.items()}
        text["rope_parameters"] |= {"mrope_section": [12, 10, 10], "mrope_interleaved": True}
        for name in ("norm_topk_prob", "layer_types", "use_sliding_window", "sliding_window"):
            text.pop(name, None)
    del text["architectures"]
    folder = tiny.save(tmp_path / "multimodal", family, weights)
    config["text_config"] = text | {"model_type": inner}
    (folder / "config.json").write_text(json.dumps(config))
    check_same_model(folder, load(tiny.save(tmp_path / "plain", family)))


def test_a_square_stack_of_experts_is_transposed_with_the_others(tmp_path):
    config = tiny.references()["qwen3-moe"]["config"]
    model = CausalLM.from_config(config | {"moe_intermediate_size": config["hidden_size"] // 2})
    model.save_pretrained(tmp_path)
    tensors = tiny.stacked_experts(load_file(tmp_path / "model.safetensors"))
    turned = {name: x.mT.copy() if x.ndim == 3 else x for name, x in tensors.items()}
    save_file(turned, tmp_path / "model.safetensors")
    found, wanted = map(jax.tree.leaves, (CausalLM.from_pretrained(tmp_path), model))
    assert all((a == b).all() for a, b in zip(found, wanted, strict=True))


def test_mixtral_by_the_names_that_it_has_in_memory(tmp_path):
    tensors = tiny.stacked_experts(tiny.tensors("mixtral"), ("w1", "w3", "w2"))
    weights = {name.replace("block_sparse_moe", "mlp"): x for name, x in tensors.items()}
    folder = tiny.save(tmp_path / "stacked", "mixtral", weights)
    check_same_model(folder, load(tiny.save(tmp_path / "plain", "mixtral")))
    assert load_file(tmp_path / "saved/model.safetensors").keys() == tiny.tensors("mixtral").keys()


@pytest.mark.slow
def test_the_text_model_of_a_multimodal_gemma4_with_weights_for_borrowed_keys(tmp_path):
    tensors = tiny.tensors("gemma4-e")
    spare = ("k_proj", "v_proj", "k_norm")
    tensors |= {
        f"model.layers.2.self_attn.{part}.weight": tensors[
            f"model.layers.0.self_attn.{part}.weight"
        ]
        for part in spare
    }
    weights = {name.replace("model.", "model.language_model.", 1): x for name, x in tensors.items()}
    for part in ("vision_tower", "audio_tower", "embed_vision", "embed_audio"):
        weights[f"model.{part}.weight"] = np.ones(3, np.float32)
    folder = tiny.save(tmp_path, "gemma4-e", weights)
    # As transformers 5.17 wrote it, with no per_layer_config.
    text = tiny.references()["gemma4-e"]["config"] | {"global_head_dim": 128}
    del text["per_layer_config"], text["architectures"]
    outer = {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"]}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    model = load(folder)
    assert errors(model, "gemma4-e").max() < TOLERANCE
    model.save_pretrained(tmp_path / "saved")
    jax.tree.map(np.testing.assert_array_equal, load(tmp_path / "saved"), model)


@pytest.mark.slow
def test_per_layer_inputs_follow_the_tokens_that_a_long_step_keeps(tmp_path):
    model = load(tiny.save(tmp_path, "gemma4-e"))
    assert errors(model, "gemma4-e", num_tokens=520).max() < TOLERANCE


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("gemma4", {"enable_moe_block": True}, "num_experts is missing"),
        ("qwen3-moe", {"num_experts_per_tok": 9}, "num_experts_per_tok is 9, .* only 8 experts"),
        ("deepseek-v3", {"num_experts_per_tok": 7}, "only 6 experts"),
        ("deepseek-v3", {"n_group": 5}, r"n_group is 5, but must divide n_routed_experts \(12"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("deepseek-v3", {"quantization_config": {"quant_method": "gptq"}}, "quantized .*'gptq'"),
        ("qwen3-moe", {"quantization_config": {"quant_method": "mxfp4"}}, "quantized .*'mxfp4'"),
        ("gemma4-e", {"vocab_size_per_layer_input": 90}, "vocab_size_per_layer_input is 90"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
    ],
)
def test_a_variant_that_cannot_run_is_refused(family, change, message):
    with pytest.raises(ValueError, match=message):
        CausalLM.from_config(tiny.references()[family]["config"] | change)


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_shards_from_save_pretrained(family, tmp_path):
    pytest.importorskip("torch")
    from tests.data.make_family_references import build

    build(family).save_pretrained(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert errors(load(tmp_path), family).max() < TOLERANCE


def check_in_bfloat16(family, folder, implementation):
    """The yardstick is the error of the XLA implementation in the same precision."""
    plain = errors(load(folder, jnp.bfloat16), family)
    model = load(folder, jnp.bfloat16, implementation)
    ours = errors(model, family, num_tokens=None)
    assert ours.mean() <= 2 * plain.mean() + 1e-5
    assert ours.max() <= 2 * plain.max() + 1e-5
    assert plain.mean() < 0.05 * tiny.reference_logits(family).std()
    return model, 2 * plain.max()


def check_greedy_tokens(model, family, error):
    """Greedy tokens may part from transformers' only where two logits lie within rounding."""
    rows, lengths = tiny.references()[family]["tokens"], tiny.PROMPT_LENGTHS
    prompts = [row[: max(lengths)] for row in rows]
    out = generate(model, prompts, lengths, max_new_tokens=tiny.NEW_TOKENS)
    for tokens, logits in zip(np.asarray(out.tokens), tiny.reference_logits(family), strict=True):
        for step in np.flatnonzero(tokens != logits.argmax(axis=1))[:1]:
            assert logits[step].max() - logits[step, tokens[step]] < error


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["qwen3", *map(exhaustive, ["smollm3", "olmo3", "gemma4", "gemma4-e", "youtu"])]
)
def test_bfloat16(family, tmp_path):
    model, error = check_in_bfloat16(family, tiny.save(tmp_path, family), "xla")
    if family == "qwen3":
        check_greedy_tokens(model, family, error)


REAL_SIZES = {
    "youtu": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64},
    "gemma4": {"per_layer_config": {"1": {"head_dim": 512, "num_key_value_heads": 2}}},
}


@pytest.mark.parametrize("family", REAL_SIZES)
@pytest.mark.parametrize(
    "backend",
    [
        HOPPER,
        exhaustive("interpret"),
    ],
)
def test_bfloat16_through_the_wide_kernel(family, backend):
    reference = tiny.references()[family]

    def logits(dtype, implementation):
        config = reference["config"] | REAL_SIZES[family]
        model = CausalLM.from_config(config, dtype=jnp.bfloat16, implementation=implementation)
        rows = [
            row[: n + 2] for row, n in zip(reference["tokens"], tiny.PROMPT_LENGTHS, strict=True)
        ]
        return teacher_forced(model.astype(dtype), rows, tiny.PROMPT_LENGTHS, 18)

    exact = logits(jnp.float32, "xla")
    plain = np.abs(logits(jnp.bfloat16, "xla") - exact)
    with kernel_backend(backend):
        ours = np.abs(logits(jnp.bfloat16, "pallas") - exact)
    assert ours.mean() <= 2 * plain.mean() < 0.1 * exact.std()
    assert ours.max() <= 2 * plain.max()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "family", [x for x in FAMILIES if not x.startswith(("youtu", *tiny.MIXTURES, *tiny.HYBRIDS))]
)
def test_bfloat16_through_the_kernels(family, tmp_path):
    """The tiny latents and states are too small for them. Mixtures are in test_experts.py."""
    model, error = check_in_bfloat16(family, tiny.save(tmp_path, family), "pallas")
    if family in ("llama3", "qwen3", "gemma2"):
        check_greedy_tokens(model, family, error)
