"""`score` and `score_samples`, against a log-softmax of each whole row's logits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import CausalLM, KVCache, Sampling, generate
from pkvjax.models import scoring
from pkvjax.ops import logprobs
from tests.marks import exhaustive
from tests.models import tiny

# Two kinds of layer, in a pattern that repeats and breaks off, with a window and both caps.
CONFIG = tiny.references()["gemma2"]["config"] | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"],
    "head_dim": 16,
    "hidden_size": 32,
    "query_pre_attn_scalar": 4,
}
PLAIN = tiny.references()["qwen3"]["config"] | {"head_dim": 16, "hidden_size": 32}
rng = np.random.default_rng(0)
# Prompts that end inside their first page, at a page's end, and just past one.
PROMPTS, PROMPT_LENS = rng.integers(96, size=(4, 35)), np.array([1, 15, 32, 35])
TOKENS, LENGTHS = rng.integers(96, size=(8, 20)), np.array([20, 1, 0, 19, 17, 2, 14, 20])
STARTS = PROMPT_LENS.repeat(2)
WHOLE = np.array(
    [
        np.pad(np.r_[PROMPTS[i // 2, :start], TOKENS[i]], (0, 35 - start))
        for i, start in enumerate(STARTS)
    ]
)
WEIGHTS = rng.standard_normal((2, *TOKENS.shape)).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    return CausalLM.from_config(PLAIN, dtype=jnp.float32, implementation="xla")


def of_samples(scores):
    """The samples' part of the scores of `WHOLE`."""
    columns = np.arange(TOKENS.shape[1])[None, :]
    taken = jnp.take_along_axis(scores, STARTS[:, None] - 1 + columns, axis=1)
    return jnp.where(columns < LENGTHS[:, None], taken, 0)


def dense(model, temperature):
    """Every row whole and at full length, through a cache."""
    cache = KVCache.create(model.spec, num_pages=32, max_seqs=8, max_seq_len=64, dtype=model.dtype)
    h, _ = model.hidden(model.embed(WHOLE.ravel()), *cache.extend([55] * 8), tokens=WHOLE.ravel())
    table = jax.nn.log_softmax(model.logits(h.reshape(8, 55, -1))[:, :-1] / temperature)
    chosen = jnp.take_along_axis(table, WHOLE[:, 1:, None], axis=2)[..., 0]
    return of_samples(chosen), of_samples(-(jnp.exp(table) * table).sum(axis=2))


def packed(model, temperature):
    scores = model.score(WHOLE, STARTS + LENGTHS, temperature=temperature, return_entropy=True)
    return tuple(map(of_samples, scores))


def forked(model, temperature):
    options = {"temperature": temperature, "return_entropy": True}
    return model.score_samples(PROMPTS, PROMPT_LENS, TOKENS, LENGTHS, **options)


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(function, model):
    scores, vjp = jax.vjp(function, model, jnp.float32(0.7))
    return scores, vjp(tuple(jnp.asarray(WEIGHTS)))


def assert_close(got, want, tolerance):
    for a, (path, b) in zip(jax.tree.leaves(got), jax.tree.leaves_with_path(want), strict=True):
        assert (np.abs(b).max() == 0) == ("gain" in jax.tree_util.keystr(path))
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


@pytest.mark.slow
def test_samples_have_the_scores_and_gradients_of_whole_rows(model, monkeypatch):
    monkeypatch.setattr(logprobs, "_CHUNK_TOKENS", 60)
    assert_close(with_gradients(forked, model), with_gradients(dense, model), 2e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_layers_of_several_kinds_with_windows_and_caps():
    model = CausalLM.from_config(CONFIG, dtype=jnp.float32, implementation="xla")
    want = with_gradients(dense, model)
    assert_close(with_gradients(packed, model), want, 1e-4)
    assert_close(with_gradients(forked, model), want, 1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "family", ["gemma4-e", "youtu", *map(exhaustive, ["olmo3", "gemma4", "gpt-oss"])]
)
def test_other_kinds_of_attention(family):
    config = tiny.references()[family]["config"]
    model = CausalLM.from_config(config, dtype=jnp.float32, implementation="xla")
    assert_close(with_gradients(forked, model), with_gradients(dense, model), 1e-4)


@pytest.mark.parametrize(
    "implementation",
    [pytest.param("xla", marks=pytest.mark.slow), pytest.param("pallas", marks=pytest.mark.gpu)],
)
def test_float32_master_weights_get_float32_gradients_from_bfloat16(implementation):
    config = tiny.references()["qwen3"]["config"]
    exact, master = (
        CausalLM.from_config(config, dtype=jnp.float32, implementation=each)
        for each in ("xla", implementation)
    )
    got = with_gradients(lambda model, t: forked(model.astype(jnp.bfloat16), t), master)
    assert {leaf.dtype for leaf in jax.tree.leaves(got)} == {jnp.dtype(jnp.float32)}
    assert_close(got, with_gradients(dense, exact), 0.05)


@pytest.mark.slow
def test_samples_score_as_generate_drew_them(model):
    options = {"n": 3, "eos_ids": range(12), "sampling": Sampling(1.0), "key": jax.random.key(0)}
    out = generate(model, PROMPTS, PROMPT_LENS, max_new_tokens=9, **options)
    assert out.lengths.min() < out.lengths.max()
    scores = model.score_samples(PROMPTS, PROMPT_LENS, out.tokens, out.lengths)
    np.testing.assert_allclose(scores, out.logprobs, atol=2e-5)


def test_traced_mistakes_harm_no_other_row(model):
    budget = int(PROMPT_LENS.sum() + LENGTHS.sum())
    score = jax.jit(functools.partial(CausalLM.score_samples, num_tokens=budget))
    want = np.array(score(model, PROMPTS, PROMPT_LENS, TOKENS, LENGTHS))
    is_real = np.arange(20)[None, :] < LENGTHS[:, None]
    assert ((want < 0) == is_real).all()

    garbage = np.where(is_real, TOKENS, -(10**6))
    np.testing.assert_array_equal(score(model, PROMPTS, PROMPT_LENS, garbage, LENGTHS), want)

    no_prompt = score(model, PROMPTS, np.array([1, -3, 32, 35]), TOKENS, LENGTHS)
    np.testing.assert_allclose(np.delete(no_prompt, 3, 0), np.delete(want, 3, 0), atol=1e-5)
    assert np.isnan(no_prompt[3, :19]).all()

    too_many = score(model, PROMPTS, PROMPT_LENS, TOKENS, np.r_[20, 99, LENGTHS[2:]])
    np.testing.assert_allclose(too_many[2:7], want[2:7], atol=1e-5)
    assert np.isnan(too_many[7]).all()


@pytest.mark.slow
@pytest.mark.parametrize("bad", [-100, 96])
def test_a_traced_id_outside_the_vocabulary_gives_nan_from_there_on(model, bad):
    prompts, tokens, columns = PROMPTS.copy(), TOKENS.copy(), np.arange(20)[None, :]
    prompts[1, 14] = tokens[0, 19] = tokens[4, 3] = tokens[6, 0] = bad
    prompts[0, 1:] = tokens[1, 1:] = bad  # padding
    first_nan = np.array([19, 20, 0, 0, 3, 20, 0, 20])[:, None]
    is_nan = (first_nan <= columns) & (columns < LENGTHS[:, None])
    want, want_gradient = scores_and_gradient(model, PROMPTS, TOKENS, ~is_nan)
    got, gradient = scores_and_gradient(model, prompts, tokens, ~is_nan)
    np.testing.assert_allclose(got, np.where(is_nan, np.nan, want), atol=1e-5)
    assert_close(gradient, want_gradient, 1e-5)


@jax.jit
def scores_and_gradient(model, prompts, tokens, is_counted):
    scores, vjp = jax.vjp(lambda m: m.score_samples(prompts, PROMPT_LENS, tokens, LENGTHS), model)
    return scores, vjp(WEIGHTS[0] * is_counted)


def test_traced_ids_outside_the_vocabulary_in_whole_rows(model):
    score, lengths = jax.jit(CausalLM.score), np.array([4, 4, 4, 2])
    want = np.array(score(model, np.tile([1, 2, 3, 4], (4, 1)), lengths))
    want[0, 2:] = want[1, 1:] = want[2] = np.nan
    tokens = np.array([[1, 2, 3, -100], [1, 2, 96, 4], [-1, 2, 3, 4], [1, 2, -100, 96]])
    np.testing.assert_allclose(score(model, tokens, lengths), want, atol=1e-5)


def test_nearby_shapes_share_a_program(model, caplog):
    first = np.asarray(model.score(TOKENS, LENGTHS))
    with jax.log_compiles():
        for rows, width in [(8, 19), (7, 20), (7, 3)]:
            scores = model.score(TOKENS[:rows, :width], LENGTHS[:rows].clip(max=width))
            np.testing.assert_allclose(scores, first[:rows, : width - 1], atol=1e-5)
    assert "Compiling" not in caplog.text


@pytest.mark.slow
def test_nearby_shapes_of_samples_share_a_program(model, caplog):
    def score(prompts, n, width):
        tokens = TOKENS.reshape(2, 4, 20)[:prompts, :n, :width].reshape(-1, width)
        lengths = LENGTHS.reshape(2, 4)[:prompts, :n].ravel().clip(max=width)
        starts = PROMPTS[:prompts, :width], [2] * prompts
        return np.asarray(model.score_samples(*starts, tokens, lengths)).reshape(prompts, n, width)

    first = score(2, 4, 20)
    with jax.log_compiles():
        for prompts, n, width in [(2, 4, 19), (2, 3, 20), (1, 1, 2)]:
            want = first[:prompts, :n, :width]
            np.testing.assert_allclose(score(prompts, n, width), want, atol=1e-5)
    assert "Compiling" not in caplog.text


def test_shapes_are_rounded_under_a_bare_grad_and_not_under_jit(model, monkeypatch):
    def record(model, rows, temperature, with_entropy, num_tokens):
        shapes.append(rows.tokens.shape)
        return logprobs.Scores(jnp.zeros(rows.tokens.shape)[:, 1:], None)

    shapes = []
    monkeypatch.setattr(scoring, "_score_rows", record)
    for transform in (jax.vjp, jax.eval_shape):
        transform(lambda model: model.score(TOKENS[:5], LENGTHS[:5]), model)
    assert shapes == [(6, 128), (5, 20)]


def test_new_lengths_seldom_give_a_new_size():
    def size(length):
        return scoring.token_budget(
            None, scoring.PaddedTokens(np.empty((1, 5000)), np.array([length]))
        )

    sizes = {length: size(length) for length in range(0, 5001, 8)}
    assert all(n <= size <= max(1.5 * n, 128) for n, size in sizes.items())
    assert len(set(sizes.values())) == 12


def test_memory_follows_the_real_tokens_and_holds_no_copy_of_the_weights():
    config = PLAIN | {"num_hidden_layers": 12, "layer_types": None, "intermediate_size": 8192}
    model = jax.eval_shape(lambda: CausalLM.from_config(config, implementation="xla"))
    score = jax.jit(functools.partial(CausalLM.score, num_tokens=32))
    compiled = score.lower(model, np.zeros((16, 64), np.int32), np.zeros(16, np.int32)).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 3


def test_nothing_to_score(model):
    none = np.zeros((0, 4), int), np.zeros(0, int)
    assert model.score(*none).shape == (0, 3)
    assert model.score_samples(*none, *none).shape == (0, 4)
    both = model.score_samples([[1]], [1], np.zeros((2, 0), int), [0, 0], return_entropy=True)
    assert [each.shape for each in both] == [(2, 0), (2, 0)]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"temperature": 0}, ValueError, "temperature must be above 0 and finite.* got 0"),
        ({"temperature": np.nan}, ValueError, "temperature must be above 0"),
        ({"temperature": [1.0, 2.0]}, TypeError, "temperature must be one number"),
        ({"temperature": None}, TypeError, "temperature must be one number"),
        ({"num_tokens": 5}, ValueError, "6 tokens in all, but num_tokens is 5"),
        ({"num_tokens": 8.0}, TypeError, "num_tokens must be an int"),
        ({"prompt_lens": [0, 2]}, ValueError, r"prompt_lens\[0\] is 0, .* from 1 to .* 2"),
        ({"prompts": [[1, 2], [3, 96]]}, ValueError, "prompts holds 96"),
        ({"tokens": [[1]] * 3, "lengths": [1] * 3}, ValueError, r"3 rows, .* shape \(2, 2\)"),
        ({"lengths": [1]}, ValueError, "lengths has 1 rows, but tokens has 2"),
    ],
)
def test_mistakes_are_named(model, changes, error, message):
    arguments = {"prompts": [[1, 2], [3, 4]], "prompt_lens": [2, 2], "tokens": [[5], [6]]}
    with pytest.raises(error, match=message):
        model.score_samples(**arguments | {"lengths": [1, 1]} | changes)
