"""Models with layers of the gated delta rule, against transformers on rows of several chunks."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from pkvjax import CausalLM
from tests.kernels.backends import kernel_backend
from tests.marks import exhaustive
from tests.models import tiny
from tests.models.driving import feed, new_cache
from tests.models.test_families import TOLERANCE, load
from tests.ops.test_matmul import check

ROWS, LENGTHS, SHARED = tiny.long_rows(), np.array(tiny.LONG_STEPS[-1]), tiny.SHARED_LENGTH
PADDED = np.array([row + [0] * (LENGTHS.max() - len(row)) for row in ROWS])


def score_rows(model):
    return model.score(PADDED, LENGTHS)


def score_samples(model):
    """The same, with the rows as two samples of one prompt."""
    prompt = PADDED[:1, :SHARED], [SHARED]
    samples = model.score_samples(*prompt, PADDED[:, SHARED:], LENGTHS - SHARED)
    return jnp.concatenate([model.score(*prompt).repeat(2, axis=0), samples], axis=1)


def check_through_the_cache(model, family, cache, num_tokens=None):
    want, before = tiny.long_reference(family, "logits"), (0, 0)
    for step, after in enumerate(tiny.LONG_STEPS):
        new = [row[start:end] for row, start, end in zip(ROWS, before, after, strict=True)]
        logits, cache = feed(model, cache, new, num_tokens)
        is_busy, before = np.less(before, after), after
        assert np.abs(logits - want[:, step])[is_busy].max() < TOLERANCE


def check_scores_and_gradient(model, family, score, folder):
    def total(model):
        return (logprobs := score(model)).sum(), logprobs

    gradient, logprobs = jax.jit(jax.grad(total, has_aux=True))(model)
    assert np.abs(logprobs - tiny.long_reference(family, "logprobs")).max() < TOLERANCE
    gradient.save_pretrained(folder)
    want = tiny.references()[family]["long_gradient"]
    assert tiny.digest(folder) == pytest.approx(want, rel=1e-3, abs=1e-3)
    return gradient


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_prefill_and_decode_past_two_chunks(family, tmp_path):
    model = load(tiny.save(tmp_path, family))
    check_through_the_cache(model, family, new_cache(model, max_seq_len=144), num_tokens=132)


@pytest.mark.slow
@pytest.mark.parametrize("num_tokens", [exhaustive(None), 520])
def test_steps_of_their_own_size_and_steps_that_skip_outputs(num_tokens, tmp_path):
    model = load(tiny.save(tmp_path, "qwen3.5"))
    check_through_the_cache(model, "qwen3.5", new_cache(model, max_seq_len=144), num_tokens)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "score"),
    [
        *(exhaustive(x, score_rows) for x in tiny.HYBRIDS[:2]),
        ("qwen3-next", score_rows),
        ("qwen3.5", score_samples),
    ],
)
def test_scores_and_their_gradient(family, score, tmp_path):
    check_scores_and_gradient(load(tiny.save(tmp_path / "source", family)), family, score, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("what", ["steps", "gradient"])
def test_bfloat16_on_the_kernels_at_a_real_models_widths(what):
    def steps(model):
        cache, logits, before = new_cache(model, max_seq_len=144), [], (0, 0)
        for after in tiny.LONG_STEPS:
            new = [row[start:end] for row, start, end in zip(ROWS, before, after, strict=True)]
            found, cache = feed(model, cache, new, 2 if max(map(len, new)) == 1 else 132)
            logits.append(found[np.less(before, after)])
            before = after
        return [np.concatenate(logits)]

    def gradient(model):
        found = jax.jit(jax.grad(lambda model: score_samples(model).sum()))(model)
        return [np.asarray(x, np.float32) for x in jax.tree.leaves(found.layers[0].attention)]

    def results(implementation, dtype):
        model = CausalLM.from_config(
            tiny.WIDE_HYBRID, dtype=jnp.bfloat16, implementation=implementation
        )
        return {"steps": steps, "gradient": gradient}[what](model.astype(dtype))

    with kernel_backend("hopper"):
        ours = results("pallas", jnp.bfloat16)
    for each in zip(ours, results("xla", jnp.bfloat16), results("xla", jnp.float32), strict=True):
        check(*each)
        assert np.abs(each[0] - each[2]).mean() < 0.05 * np.abs(each[2]).mean()


def test_the_layout_that_users_store(tmp_path):
    """Rows and channels come in a group for each key head, unlike in the checkpoint."""
    tensors, layer = tiny.tensors("qwen3.5"), load(tiny.save(tmp_path, "qwen3.5")).layers[0]

    def second_group(name, *ends):
        sections = np.split(tensors[f"model.layers.0.linear_attn.{name}.weight"], ends)
        return [x[len(x) // 2 :].squeeze() for x in sections]

    want = {
        "qkvz": second_group("in_proj_qkv", 32, 64) + second_group("in_proj_z"),
        "ba": second_group("in_proj_b") + second_group("in_proj_a"),
        "conv": second_group("conv1d", 32, 64),
    }
    state = nnx.to_pure_dict(nnx.state(layer.attention))
    for name, sections in want.items():
        weight = state.pop(name)["weight"]
        found = np.split(weight.T if name == "conv" else weight, 2)[1]
        np.testing.assert_array_equal(found, np.concatenate(sections))
    assert jax.tree.map(np.shape, state) == {
        "decay": {"a_log": (6,), "dt_bias": (6,)},
        "norm": {"weight": (24,)},
        "out": {"weight": (96, 144)},
    }


def test_the_decay_stays_in_float32(tmp_path):
    tensors, name = tiny.tensors("qwen3.5"), "model.layers.0.linear_attn.A_log"
    tensors[name] += 1e-5
    source = tiny.save(tmp_path / "source", "qwen3.5", tensors)
    for model in (load(source, jnp.bfloat16), load(source).astype(jnp.bfloat16)):
        model.save_pretrained(tmp_path)
        saved = load_file(tmp_path / "model.safetensors")
        np.testing.assert_array_equal(saved[name], tensors[name])
        wide = {name.rpartition(".")[2] for name, x in saved.items() if x.dtype == np.float32}
        assert wide == {"A_log", "dt_bias"}


@pytest.mark.parametrize(
    ("family", "class_name"), [("qwen3.5", "Qwen3_5"), ("qwen3.5-moe", "Qwen3_5Moe")]
)
def test_the_text_model_of_a_multimodal_checkpoint(family, class_name, tmp_path):
    source = tiny.save_as_published(tmp_path / "source", family, class_name)
    model, want = load(source), load(tiny.save(tmp_path / "plain", family))
    model.save_pretrained(tmp_path)
    for each in (model, load(tmp_path)):
        jax.tree.map(np.testing.assert_array_equal, nnx.state(each), nnx.state(want))
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["architectures"] == [f"{class_name}ForCausalLM"]
    assert config["mtp_num_hidden_layers"] == 1
    assert load_file(tmp_path / "model.safetensors").keys() == {*tiny.tensors(family), *tiny.MTP}
    with pytest.raises(FileExistsError, match=r"model\.visual\..* would be lost"):
        model.save_pretrained(source)


@pytest.mark.slow
def test_a_score_fn_reaches_the_layers_that_attend():
    model = CausalLM.from_config(tiny.HYBRID_CONFIG)
    cache, batch = new_cache(model).extend([5, 3])

    def streams(score_fn):
        seen = []
        x = model.embed(np.arange(8))
        model.hidden(x, cache, batch, lambda _, x: seen.append(x) or x, score_fn=score_fn)
        return np.stack(seen)

    recurrent, attention = np.abs(streams(lambda score, *_: 0 * score) - streams(None))
    assert recurrent.max() == 0 and attention.max() > 0.01


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attn_output_gate": False}, "attn_output_gate is False"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ({"linear_num_value_heads": 3}, r"linear_num_value_heads \(3\) must be a multiple"),
    ],
)
def test_what_cannot_run_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        CausalLM.from_config(tiny.HYBRID_CONFIG | change)
