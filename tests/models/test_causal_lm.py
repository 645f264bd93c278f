"""The model as a pytree: jit, scoring, gradients, and its checks. And the layer on its own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from pkvjax import CacheSpec, CausalLM, KVCache, PagedAttention
from tests.models import tiny
from tests.models.driving import feed, new_cache

FAMILY = "qwen3"
ROWS = tiny.references()[FAMILY]["tokens"]
LENGTHS = [len(row) for row in ROWS]
PADDED = np.array([row + [-1] * (max(LENGTHS) - len(row)) for row in ROWS])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp(FAMILY), FAMILY)
    return CausalLM.from_pretrained(folder, implementation="xla")


def loss(model):
    return -model.score(PADDED, LENGTHS).sum()


def test_score_matches_transformers_and_is_zero_past_the_end(model):
    scores = np.asarray(model.score(PADDED, LENGTHS))
    expected = np.asarray(jax.nn.log_softmax(tiny.reference_logits(FAMILY))).max(axis=-1)
    for row, (start, end) in enumerate(zip(tiny.PROMPT_LENGTHS, LENGTHS, strict=True)):
        np.testing.assert_allclose(scores[row, start - 1 : end - 1], expected[row], atol=1e-4)
        assert not scores[row, end - 1 :].any()
    assert model.score([[3]], [1]).shape == (1, 0)


@pytest.mark.slow
def test_a_large_step_gives_the_logits_and_the_cache_of_a_small_one(model):
    """In a large step the last layer finishes only each row's last token."""
    rows = [ROWS[0][:9], [], ROWS[1][:4]]
    (want, small), (got, large) = (
        feed(model, new_cache(model, rows=3), rows, num_tokens) for num_tokens in (16, 640)
    )
    assert got[0].any() and not got[1].any()
    np.testing.assert_allclose(got, want, atol=1e-5)
    np.testing.assert_allclose(large.layers[-1].data, small.layers[-1].data, atol=1e-5)


@pytest.mark.slow
def test_gradients_match_finite_differences_and_train(model):
    grads = jax.grad(loss)(model)
    leaves, structure = jax.tree.flatten(jax.device_get(grads))
    assert all(leaf.any() for leaf in leaves)
    # Every weight moves by as much, so that none hides behind another's larger gradient.
    norms = [float(np.linalg.norm(leaf)) for leaf in leaves]
    direction = structure.unflatten([g / n for g, n in zip(leaves, norms, strict=True)])

    def moved(step):
        return jax.tree.map(lambda w, d: np.asarray(w) + step * d, model, direction)

    slope = (loss(moved(1e-3)) - loss(moved(-1e-3))) / 2e-3
    np.testing.assert_allclose(slope, sum(norms), rtol=1e-2)

    trained = nnx.clone(model)
    optimizer = nnx.Optimizer(trained, optax.sgd(1e-4), wrt=nnx.Param)
    optimizer.update(trained, nnx.grad(loss)(trained))
    assert loss(trained) < loss(model)


def test_new_weights_do_not_recompile(model):
    config, traces = tiny.references()[FAMILY]["config"], []

    @jax.jit
    def step(model, cache):
        traces.append(1)
        return model([5, 6], *cache.extend([2, 0]))[0]

    others = [CausalLM.from_config(config, seed=s, implementation="xla") for s in (0, 0, 1)]
    logits = [np.asarray(step(m, new_cache(model))) for m in (*others, model)]
    assert len(traces) == 1
    assert np.array_equal(logits[0], logits[1])
    assert not np.allclose(logits[0], logits[2])
    assert not logits[3][1].any(), "an idle row has zeros"


@pytest.mark.parametrize(
    ("field", "size"), [("head_dim", 24), ("num_kv_heads", 4), ("num_layers", 3)]
)
def test_a_cache_of_another_geometry_is_refused(model, field, size):
    spec = dataclasses.replace(model.spec, windows=(), **{field: size})
    cache = KVCache.create(spec, num_pages=8, max_seqs=2, max_seq_len=32, page_size=8)
    with pytest.raises(ValueError, match=f"{field} {size}.* {getattr(model.spec, field)}"):
        feed(model, cache, [[1], [2]])


def test_bad_tokens_and_lengths_are_refused(model):
    cache, batch = new_cache(model).extend([1, 1])
    with pytest.raises(ValueError, match="holds 96"):
        model([1, 96], cache, batch)
    with pytest.raises(ValueError, match=r"length 3.*num_tokens is 2"):
        model([1, 2, 3], cache, batch)
    with pytest.raises(ValueError, match=r"lengths\[0\] is 3"):
        model.score([[1, 2]], [3])
    with pytest.raises(ValueError, match="holds -1"):
        model.score([[1, -1]], [2])


@pytest.mark.parametrize("bad", [-100, 96])
def test_a_traced_id_outside_the_vocabulary_spoils_its_row_and_no_other(model, bad):
    cache, tokens = new_cache(model, rows=3), np.array([1, 2, 3, 4, 5, 6, 0, 0])
    want, want_cache = two_tokens_each(model, tokens, cache)
    got, cache = two_tokens_each(model, np.r_[1, 2, bad, 4, 5, 6, bad, bad], cache)
    for _ in range(2):  # its later steps too
        assert np.isnan(got[1]).all()
        np.testing.assert_allclose(got[::2], want[::2], atol=1e-5, equal_nan=False)
        want, got = (two_tokens_each(model, tokens, each)[0] for each in (want_cache, cache))


@jax.jit
def two_tokens_each(model, tokens, cache):
    return model(tokens, *cache.extend([2, 2, 2], num_tokens=8))


@pytest.mark.slow
def test_ids_in_padding_do_not_reach_the_gradient(model):
    cache = new_cache(model, rows=3)
    gradient = jax.jit(jax.grad(lambda m, tokens: two_tokens_each(m, tokens, cache)[0].sum()))
    want, got = (gradient(model, np.r_[1:7, padding]) for padding in ([0, 0], [-100, 96]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(got))
    jax.tree.map(np.testing.assert_array_equal, got, want)


def test_dynamic_rope_stops_at_the_trained_context():
    dynamic = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}
    config = tiny.references()["llama3"]["config"] | dynamic | {"max_position_embeddings": 64}
    model = CausalLM.from_config(config)
    assert model.max_context == 64
    with pytest.raises(ValueError, match=r"dynamic.*64.*72"):
        feed(model, new_cache(model, max_seq_len=72), [[1], [2]])


def test_the_layer_is_dense_attention_and_decodes_as_it_prefills():
    options = {"rope_theta": None, "window": 3, "implementation": "xla"}
    layer = PagedAttention(24, 4, 2, 16, **options, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).standard_normal((6, 24)).astype(np.float32)
    fused = (x @ np.asarray(layer.qkv.weight[...], np.float64).T).reshape(6, 2, 4, 16)
    scores = np.einsum("thgd,shd->hgts", fused[:, :, :2], fused[:, :, 2]) / 4
    weights = np.exp(scores) * (np.tri(6) - np.tri(6, k=-3))
    heads = np.einsum("hgts,shd->thgd", weights / weights.sum(-1, keepdims=True), fused[:, :, 3])
    expected = heads.reshape(6, 64) @ np.asarray(layer.out.weight[...]).T

    spec = CacheSpec(num_layers=1, num_q_heads=4, num_kv_heads=2, head_dim=16)
    cache = KVCache.create(spec, num_pages=1, max_seqs=1, max_seq_len=16, dtype=jnp.float32)
    first, cache = layer(x[:3], *cache.extend([3]), layer=0)
    cache, batch = cache.extend([3])
    second, _ = layer(x[3:], cache.layers[0], batch)
    np.testing.assert_allclose(np.concatenate([first, second]), expected, atol=1e-5)
    with pytest.raises(TypeError, match="layer="):
        layer(x[3:], cache, batch)
    with pytest.raises(ValueError, match=r"head_dim 6.*head_dim 16"):
        PagedAttention(24, 4, 2, rngs=nnx.Rngs(0))(x[3:], cache, batch, layer=0)
