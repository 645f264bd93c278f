"""Every family against transformers, in prefill and in decode past the window."""

import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import CausalLM, generate
from tests.marks import quick_only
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
    "family", quick_only(["llama-linear", "qwen2", "gemma3", "phi3-longrope"], FAMILIES)
)
def test_logits_match_transformers(family, tmp_path):
    assert errors(load(tiny.save(tmp_path, family)), family).max() < TOLERANCE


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


def test_the_text_model_of_a_multimodal_gemma3(tmp_path):
    weights = {f"language_model.{name}": value for name, value in tiny.tensors("gemma3").items()}
    weights["vision_tower.weight"] = np.ones(3, np.float32)
    config = tiny.references()["gemma3"]["config"]
    folder = tiny.save(tmp_path, "gemma3", weights, model_type="gemma3", text_config=config)
    assert errors(load(folder), "gemma3").max() < TOLERANCE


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
def test_bfloat16(tmp_path):
    model, error = check_in_bfloat16("qwen3", tiny.save(tmp_path, "qwen3"), "xla")
    check_greedy_tokens(model, "qwen3", error)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_through_the_kernels(family, tmp_path):
    model, error = check_in_bfloat16(family, tiny.save(tmp_path, family), "pallas")
    if family in ("llama3", "qwen3", "gemma2"):
        check_greedy_tokens(model, family, error)
