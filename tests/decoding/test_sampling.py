import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from pkvjax import Sampling
from pkvjax.decoding.sampling import sample, top_k

DRAWS = 20_000
LOGITS = np.log(np.array([0.05, 0.3, 0.02, 0.2, 0.13, 0.01, 0.22, 0.07], np.float32)) + 3


@jax.jit
def draw(logits, sampling, step=0):
    keys = jax.random.split(jax.random.key(0), DRAWS)
    lengths = jnp.full(DRAWS, step)
    return sample(jnp.tile(logits, (DRAWS, 1)), sampling, keys, lengths[:, None], lengths)


def distribution(logits, temperature, top_k=None, top_p=None, min_p=None):
    order = np.argsort(-logits, kind="stable")[:top_k]
    probs = np.exp(logits[order].astype(float) / temperature)
    probs /= probs.sum()
    kept = (np.cumsum(probs) - probs < (top_p or 2)) & (probs >= (min_p or 0) * probs[0])
    return np.bincount(order[kept], probs[kept] / probs[kept].sum(), len(logits))


@pytest.mark.parametrize(
    ("logits", "options"),
    [
        (LOGITS, {"temperature": 1}),
        (LOGITS, {"temperature": 2.5}),
        (np.where(LOGITS > 1.5, -np.inf, LOGITS), {"temperature": 1}),
        (LOGITS, {"temperature": 1, "top_k": 3}),
        (LOGITS, {"temperature": 1, "top_k": 100}),
        (LOGITS, {"temperature": 1, "top_p": 0.8}),
        (LOGITS, {"temperature": 0.5, "top_p": 0.8}),
        (LOGITS, {"temperature": 1, "top_p": 1}),
        (0 * LOGITS, {"temperature": 1, "top_p": 0.3}),
        (LOGITS, {"temperature": 1, "min_p": 0.2}),
        # top_p counts within the top_k: of the whole, these four would all stay.
        (LOGITS, {"temperature": 1, "top_k": 4, "top_p": 0.8, "min_p": 0.1}),
        (LOGITS, {"temperature": 1, "top_k": 4, "top_p": 0.8, "min_p": 0.7}),
    ],
)
def test_draws_follow_the_expected_distribution(logits, options):
    tokens, logprobs = jax.device_get(draw(logits, Sampling(**options)))
    counts, want = np.bincount(tokens, minlength=len(logits)), distribution(logits, **options)
    np.testing.assert_array_equal(counts > 0, want > 0)
    assert stats.chisquare(counts[want > 0], DRAWS * want[want > 0]).pvalue > 1e-3
    np.testing.assert_allclose(logprobs, (logits - np.logaddexp.reduce(logits))[tokens], atol=1e-5)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(1e-38),
        Sampling(5, top_k=1),
        Sampling(5, top_p=1e-9),
        Sampling(5, min_p=1),
    ],
)
def test_the_extremes_are_greedy(sampling):
    assert set(draw(LOGITS, sampling)[0].tolist()) == {1}


def test_a_traced_temperature_may_be_zero():
    tokens, _ = jax.jit(lambda t: draw(LOGITS, Sampling(t)))(0.0)
    assert set(tokens.tolist()) == {1}


def test_nan_logits_do_not_hang():
    tokens, logprobs = draw(LOGITS * np.nan, Sampling(1, top_p=0.5))
    assert set(tokens.tolist()) <= set(range(len(LOGITS)))
    assert np.isnan(logprobs).all()


def test_each_step_draws_afresh():
    first, second = (draw(0 * LOGITS, Sampling(1), step)[0] for step in (0, 1))
    assert np.mean(first == second) == pytest.approx(1 / len(LOGITS), abs=0.01)


def test_new_values_keep_the_structure():
    a, b = Sampling(1, top_p=0.9, min_p=0), Sampling(np.float32(0.5), top_p=1, min_p=0.1)
    assert jax.tree.structure(a) == jax.tree.structure(b)
    assert jax.tree.leaves(Sampling()) == []
    assert hash(a) == hash(jax.tree.map(lambda x: x, a))


def test_top_k_by_blocks_is_exact_even_with_ties():
    values = np.random.default_rng(0).integers(0, 900, (4, 3001)).astype(np.float32)
    values[0, 3:] = -np.inf
    values[1, -5:] = 1000
    found, places = jax.jit(top_k, static_argnums=1)(values, 7)
    np.testing.assert_array_equal(places, np.argsort(-values, axis=1, kind="stable")[:, :7])
    np.testing.assert_array_equal(found, -np.sort(-values, axis=1)[:, :7])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", np.nan),
        ("temperature", None),
        ("top_k", 0),
        ("top_k", 2.5),
        ("top_p", 0),
        ("top_p", 1.5),
        ("top_p", [0.5]),
        ("min_p", -0.1),
        ("process_logits", 3),
    ],
)
def test_bad_values_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        Sampling(**{name: value})
