"""`embed`, `hidden` with its hook, and `logits`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import CausalLM
from pkvjax.models.layer_loop import _patterns
from tests.models import tiny
from tests.models.driving import new_cache

FAMILY = "gemma2"  # it scales its embedding and caps its logits
ROW = tiny.references()[FAMILY]["tokens"][0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp(FAMILY), FAMILY)
    return CausalLM.from_pretrained(folder, implementation="xla")


def step(model):
    return new_cache(model, rows=1).extend([len(ROW)])


def test_the_parts_give_the_logits_of_every_token_and_the_cache_of_a_call(model):
    h, cache = model.hidden(model.embed(ROW), *step(model))
    logits = model.logits(h)
    first = tiny.PROMPT_LENGTHS[0] - 1
    np.testing.assert_allclose(logits[first:-1], tiny.reference_logits(FAMILY)[0], atol=1e-4)
    np.testing.assert_allclose(model.logits(h[3]), logits[3], atol=1e-5)
    np.testing.assert_allclose(model.logits(h.reshape(5, 5, -1))[2], logits[10:15], atol=1e-5)
    _, called = model(ROW, *step(model))
    jax.tree.map(np.testing.assert_array_equal, cache, called)


def test_a_hook_sees_each_layer_and_its_change_reaches_only_later_tokens(model):
    seen = {}
    h, _ = model.hidden(model.embed(ROW), *step(model), hook=seen.setdefault)
    assert list(seen) == [0, 1]
    np.testing.assert_array_equal(seen[1], h)

    def patch(layer, x):
        return x.at[7].set(seen[0][2]) if layer == 0 else x

    patched, _ = model.hidden(model.embed(ROW), *step(model), patch)
    np.testing.assert_array_equal(patched[:7], h[:7])
    assert (np.abs(patched - h)[7:].max(axis=1) > 1e-3).all()


@pytest.mark.slow
def test_gradients_reach_embeddings_and_hooks_under_jit(model):
    @jax.jit
    def logit(shift, steer):
        def hook(layer, x):
            return x + steer if layer == 0 else x

        h, _ = model.hidden(model.embed(ROW) + shift, *step(model), hook=hook)
        return model.logits(h[-1])[5]

    slopes = [(logit(*d) - logit(*-d)) / 0.02 for d in 0.01 * np.eye(2, dtype=np.float32)]
    np.testing.assert_allclose(jax.grad(logit, (0, 1))(0.0, 0.0), slopes, rtol=1e-2)


@pytest.mark.slow
def test_float32_embeddings_and_hooks_leave_the_stream_in_the_models_dtype(model):
    narrow = model.astype(jnp.bfloat16)
    want, _ = narrow.hidden(narrow.embed(ROW), *step(narrow))
    x = np.asarray(narrow.embed(ROW), np.float32)
    got, _ = narrow.hidden(x, *step(narrow), hook=lambda _, x: np.asarray(x, np.float32))
    assert (got.dtype, narrow.logits(got).dtype) == (jnp.bfloat16, jnp.float32)
    np.testing.assert_array_equal(got, want)


def test_mistakes_are_named(model):
    x = model.embed(ROW)
    with pytest.raises(ValueError, match="tokens holds 96"):
        model.embed([1, 96])
    with pytest.raises(ValueError, match=r"x has length 3, but batch\.num_tokens is 25"):
        model.hidden(x[:3], *step(model))
    with pytest.raises(ValueError, match="x must hold floating-point numbers"):
        model.hidden(ROW, *step(model))
    with pytest.raises(ValueError, match=r"h has shape \(96, 25\).* hidden size is 96"):
        model.logits(x.T)
    with pytest.raises(ValueError, match="After layer 0, hook returned NoneType"):
        model.hidden(x, *step(model), hook=lambda layer, x: None)
    with pytest.raises(TypeError, match="hook must be a function"):
        model.hidden(x, *step(model), hook=[])
    with pytest.raises(ValueError, match=r"dtype must be .* got 'int8'"):
        model.astype("int8")


def test_per_layer_inputs_need_the_tokens():
    config = tiny.references()["gemma4-e"]["config"]
    model = jax.eval_shape(lambda: CausalLM.from_config(config))
    x = np.zeros((len(ROW), config["hidden_size"]), np.float32)
    with pytest.raises(ValueError, match=r"tokens is None, but .* Pass tokens="):
        model.hidden(x, *step(model))
    with pytest.raises(ValueError, match="tokens has length 3"):
        model.hidden(x, *step(model), tokens=ROW[:3])


@pytest.mark.parametrize(
    ("kinds", "patterns"),
    [
        ("a", [(0, 1, 1)]),
        ("aaaaaa", [(0, 1, 6)]),
        ("ababa", [(0, 2, 2), (4, 1, 1)]),
        ("aaabbbb", [(0, 1, 3), (3, 1, 4)]),
        ("aaaaab" * 4 + "aa", [(0, 6, 4), (24, 1, 2)]),
    ],
)
def test_repeating_layers_are_found(kinds, patterns):
    assert list(_patterns(list(kinds))) == patterns
