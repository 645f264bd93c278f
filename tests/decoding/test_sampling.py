import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from pkvjax import Sampling
from pkvjax.cache.failure import Reason
from pkvjax.decoding.sampler import History, RowOptions, sample
from pkvjax.ops.top_k import top_k

DRAWS = 5000
LOGITS = np.log(np.array([0.05, 0.3, 0.02, 0.2, 0.13, 0.01, 0.22, 0.07], np.float32)) + 3


@functools.partial(jax.jit, static_argnames=("count", "order_free"))
def draw(logits, sampling, step=0, count=64, order_free=False):
    lengths = jnp.full(1, step)
    options, history = RowOptions.repeated(sampling, 1), History(*[lengths[:, None], lengths] * 2)
    keys = jax.random.split(jax.random.key(0), (count, 1))
    draws = jax.vmap(lambda keys: sample(logits[None], options, keys, history, order_free))(keys)
    return jax.tree.map(jnp.ravel, draws)


def scattered(logits):
    """The same tokens among banned ones, so that they lie in several of the sampler's groups."""
    wide = np.full(300, -np.inf, np.float32)
    wide[[0, 5, 127, 128, 200, 201, 256, 299]] = logits
    return wide


def slow(*case):
    """Each set of options compiles a sampler of its own."""
    return pytest.param(*case, marks=pytest.mark.slow)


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
        slow(LOGITS, {"temperature": 1, "top_k": 3}),
        slow(LOGITS, {"temperature": 1, "top_k": 100}),
        slow(LOGITS, {"temperature": 1, "top_p": 0.8}),
        slow(LOGITS, {"temperature": 0.5, "top_p": 0.8}),
        slow(LOGITS, {"temperature": 1, "top_p": 1}),
        slow(0 * LOGITS, {"temperature": 1, "top_p": 0.3}),
        slow(LOGITS, {"temperature": 1, "min_p": 0.2}),
        slow(0 * LOGITS, {"temperature": 1, "top_k": 3}),
        # top_p counts the tokens that min_p then drops.
        slow(LOGITS, {"temperature": 1, "top_p": 0.8, "min_p": 0.4}),
        # top_p counts within the top_k: of the whole, these four would all stay.
        (LOGITS, {"temperature": 1, "top_k": 4, "top_p": 0.8, "min_p": 0.1}),
        (LOGITS, {"temperature": 1, "top_k": 4, "top_p": 0.8, "min_p": 0.7}),
    ],
)
def test_draws_follow_the_expected_distribution(logits, options):
    logits = scattered(logits)
    drawn = draw(logits, Sampling(**options), count=DRAWS)
    tokens, logprobs, sampling_logprobs, faults = jax.device_get(drawn)
    assert not faults.any()
    counts, want = np.bincount(tokens, minlength=len(logits)), distribution(logits, **options)
    np.testing.assert_array_equal(counts > 0, want > 0)
    assert stats.chisquare(counts[want > 0], DRAWS * want[want > 0]).pvalue > 1e-3
    np.testing.assert_allclose(logprobs, (logits - np.logaddexp.reduce(logits))[tokens], atol=1e-5)
    np.testing.assert_allclose(sampling_logprobs, np.log(want[tokens]), atol=3e-5)


@pytest.mark.parametrize("order_free", [False, slow(True)])
def test_the_probability_of_a_draw_counts_just_the_nucleus(order_free):
    rng = np.random.default_rng(0)
    for spread in (0, 0.01, 1, 3, 10):
        smooth = (spread * rng.normal(size=40_000)).astype(np.float32)
        for logits, top_p in itertools.product(
            (smooth, smooth.round(1)), (0.01003, 0.6001, 0.9501)
        ):
            drawn = draw(logits, Sampling(0.8, top_p=top_p), count=2, order_free=order_free)
            want = distribution(logits, 0.8, top_p=top_p)[np.asarray(drawn.token)]
            np.testing.assert_allclose(drawn.sampling_logprob, np.log(want), atol=5e-5)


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
@pytest.mark.slow
def test_the_extremes_are_greedy(sampling):
    assert set(draw(LOGITS, sampling)[0].tolist()) == {1}


def test_order_free_sums_give_the_same_draws_and_faults():
    sampling = Sampling(temperature=1.3, top_p=0.8)
    for logits in (scattered(LOGITS), np.where(scattered(LOGITS) > 1.7, np.nan, 0)):
        ours, usual = (draw(logits, sampling, order_free=flag) for flag in (True, False))
        np.testing.assert_array_equal(ours.fault, usual.fault)
        if not usual.fault.any():
            np.testing.assert_array_equal(ours.token, usual.token)
            np.testing.assert_allclose(ours.logprob, usual.logprob, rtol=1e-6)


def test_a_traced_temperature_may_be_zero():
    tokens = jax.jit(lambda t: draw(LOGITS, Sampling(t)).token)(0.0)
    assert set(tokens.tolist()) == {1}


def add(logits, tokens, lengths, *, offsets):
    return logits + offsets[None]


def one_of(value, others=0.0):
    return np.where(np.arange(len(LOGITS)) == 2, value, others).astype(np.float32)


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 5, "top_p": 0.5}])
def test_bad_logits_are_faults(options):
    def run(own, added):
        process = jax.tree_util.Partial(add, offsets=added)
        tokens, *_, faults = draw(LOGITS + own, Sampling(**options, process_logits=process))
        return set(faults.tolist()), set(tokens.tolist())

    for own in (one_of(np.nan), one_of(np.inf), one_of(-np.inf, -np.inf)):
        assert run(own, one_of(0))[0] == {Reason.MODEL_LOGITS}
    assert run(0, one_of(np.nan))[0] == {Reason.PROCESSED_LOGITS}
    assert run(0, one_of(-np.inf, -np.inf))[0] == {Reason.ALL_BANNED}
    assert run(0, one_of(np.inf)) == run(0, one_of(0, -np.inf)) == ({0}, {2})


@pytest.mark.slow
def test_the_tail_of_a_large_vocabulary_is_reached():
    """Each of these tokens is e**-17.5 times as likely as the first."""
    vocab, tail = 262_144, 262_143 * np.exp(-17.5)
    tokens = draw(np.float32(-17.5) * (np.arange(vocab) > 0), Sampling(1.0), count=4096).token
    assert stats.binomtest(np.count_nonzero(tokens), 4096, tail / (1 + tail)).pvalue > 1e-3


@pytest.mark.slow
def test_each_step_draws_afresh():
    first, second = (draw(0 * LOGITS, Sampling(1), step, 20_000)[0] for step in (0, 1))
    assert np.mean(first == second) == pytest.approx(1 / len(LOGITS), abs=0.01)


def test_new_values_keep_the_structure():
    a, b = Sampling(1, top_p=0.9, min_p=0), Sampling(np.float32(0.5), top_p=1, min_p=0.1)
    assert jax.tree.structure(a) == jax.tree.structure(b)
    assert jax.tree.leaves(Sampling()) == []
    assert hash(a) == hash(jax.tree.map(lambda x: x, a))


@pytest.mark.parametrize(("backend", "width"), [("cpu", 3001), ("gpu", 3050)])
def test_top_k_by_groups_is_exact_even_with_ties(backend, width, monkeypatch):
    values = np.random.default_rng(0).integers(-450, 450, (4, width)).astype(np.float32)
    values[0, 3:] = -np.inf
    values[1, -5:] = 1000
    values[2] -= 450
    monkeypatch.setattr(jax, "default_backend", lambda: backend)  # each has a shape of its own
    found, places = top_k(values, 7)
    np.testing.assert_array_equal(places, np.argsort(-values, axis=1, kind="stable")[:, :7])
    np.testing.assert_array_equal(found, -np.sort(-values, axis=1)[:, :7])


def test_a_top_k_of_several_rounds_keeps_just_those_tokens():
    logits = np.random.default_rng(0).integers(-20, 20, 300).astype(np.float32)
    tokens = draw(logits, Sampling(1e3, top_k=150), count=DRAWS).token
    assert set(tokens.tolist()) == set(np.argsort(-logits, kind="stable")[:150].tolist())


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
        ("repetition_penalty", 0),
        ("presence_penalty", np.inf),
        ("frequency_penalty", "1"),
    ],
)
def test_bad_values_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        Sampling(**{name: value})
