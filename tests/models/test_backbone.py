"""`embed`, `hidden` with its hook, and `logits`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pkvjax import CacheSpec, CausalLM, KVCache, PagedAttention
from pkvjax.models.backbone import _patterns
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


def halved(score, *_):
    return score / 2


WAYS_TO_RUN = {
    "plain": lambda model, ids, *step: model(ids, *step),
    "embed": lambda model, ids, *step: model.hidden(model.embed(ids), *step, lambda _, x: x),
    "score_fn": lambda model, ids, *step: model(ids, *step, score_fn=halved),
    "hook": lambda model, ids, *step: model.hidden(model.embed(ids), *step, lambda _, x: 2 * x),
    "embeddings": lambda model, ids, *step: model.hidden(2 * model.embed(ids), *step),
}


def after(model, cache, way, start):
    ids = ROW[start : start + 8]
    return WAYS_TO_RUN[way](model, ids, *cache.extend([len(ids)]))[1]


def republished(cache, **salt):
    """An empty row's hit, after the row has published what it held."""
    cache = cache.publish([ROW], cache.lengths, **salt).release([True])
    return cache.attach([ROW], [len(ROW)], **salt)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS_TO_RUN)
def test_keys_that_depend_on_more_than_the_tokens_are_shared_only_under_a_salt(model, way):
    cache = after(model, new_cache(model, rows=1), "plain", 0)
    cache = after(model, after(model, cache, way, 8), "plain", 16)
    assert republished(cache).lengths[0] == (24 if way in ("plain", "embed") else 8)
    salted = republished(cache, salt="mine")
    assert salted.lengths[0] == 24
    assert republished(salted).lengths[0] == (24 if way in ("plain", "embed") else 0)
    assert republished(after(model, cache.truncate([8]), "plain", 8)).lengths[0] == 16


@pytest.mark.slow
def test_a_score_fn_is_remembered_under_jit_and_through_a_tree_and_a_swap(model):
    @functools.partial(jax.jit, static_argnums=1)
    def run(cache, way):
        cache, batch = cache.extend([9])
        batch = batch.as_tree([-1, -1, *range(1, 8)])
        _, cache = WAYS_TO_RUN[way](model, [0, *ROW[:8]], cache, batch)
        return cache.accept(batch, [False] + [True] * 8)

    for way, hit in (("embed", 8), ("score_fn", 0)):
        cache, saved = run(new_cache(model, rows=1), way).swap_out(0)
        assert republished(cache.swap_in(saved, 0)).lengths[0] == hit


def test_the_flax_layer_remembers_a_score_fn_in_any_layer():
    attention = PagedAttention(16, 1, implementation="xla", rngs=nnx.Rngs(0))
    sizes = {"num_pages": 4, "max_seqs": 1, "max_seq_len": 32, "page_size": 8}
    for score_fn, hit in ((None, 8), (halved, 0)):
        cache, batch = KVCache.create(CacheSpec(2, 1, 1, 16), **sizes).extend([8])
        x, cache = attention(jnp.ones((8, 16)), cache, batch, layer=0, score_fn=score_fn)
        assert republished(attention(x, cache, batch, layer=1)[1]).lengths[0] == hit
