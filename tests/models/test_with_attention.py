"""`model.with_attention`: a user's function, in every way that a model is run."""

import functools
import gc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.tree_util import Partial

from pkvjax import LLM, CausalLM, KVCache, Sampling, generate, paged_attention
from pkvjax.models import scoring
from tests.engine import insides
from tests.engine.tiny_llm import CONFIG, SIZES, check_idle
from tests.marks import exhaustive
from tests.models import tiny
from tests.models.driving import feed, new_cache
from tests.sharding.meshes import AUTO, EXPLICIT, cpu_mesh

TOKENS = np.random.default_rng(0).integers(40, size=(2, 27), dtype=np.int32)
LENGTHS = np.array([27, 27])


@pytest.fixture(scope="module")
def model():
    return CausalLM.from_config(CONFIG)


def plain(layer, q, pages, batch, **options):
    return paged_attention(q, pages, batch, **options)


def windowed(layer, q, pages, batch, **options):
    return paged_attention(q, pages, batch, **options | {"window": 3 if layer else None})


def key_sum(k, v, is_held):
    return k.sum(axis=0)


def first_features(layer, x):
    return (layer + 1) * x[:, :2]


def remembering(layer, q, pages, batch, *, sums, features, **options):
    """Adds what was kept of the pages before a token's own, and of the token before it."""
    row = jnp.searchsorted(
        jnp.cumsum(batch.q_lens), jnp.arange(len(q)), "right", method="compare_all"
    )
    tables, size = batch.block_tables.at[row].get(mode="clip"), pages.page_size
    is_before = jnp.arange(tables.shape[1])[None] < (batch.positions // size)[:, None]
    total = jnp.where(is_before[..., None, None], sums[tables], 0).sum(axis=1)
    before = jnp.maximum(batch.positions - 1, 0)
    last = features[tables[jnp.arange(len(q)), before // size], before % size].sum(axis=1)
    out = paged_attention(q, pages, batch, **options) + last[:, None, None]
    return out + jnp.repeat(total, q.shape[1] // total.shape[1], axis=1)[..., : out.shape[2]] / 4


def with_memory(model):
    arrays = {"summaries": {"sums": key_sum}, "token_arrays": {"features": first_features}}
    return model.with_attention(remembering, **arrays)


def last_logprobs(model):
    """Those of each row's last token, through the cache."""
    _, cache = feed(model, new_cache(model), TOKENS[:, :19].tolist())
    logits, _ = feed(model, cache, TOKENS[:, 19:-1].tolist())
    return np.asarray(jax.nn.log_softmax(logits))[[0, 1], TOKENS[:, -1]]


@pytest.mark.slow
def test_the_function_gets_each_layers_options_and_real_queries():
    config, seen = CONFIG | {"model_type": "gemma2", "architectures": None, "sliding_window": 5}, []
    model = CausalLM.from_config(config)

    def note(layer, q, pages, batch, **options):
        seen.append((layer, np.asarray(q).shape, options["window"], options["soft_cap"]))
        return plain(layer, q, pages, batch, **options)

    results = [
        feed(m, new_cache(m), [[1] * 9, [2]])[0] for m in (model, model.with_attention(note))
    ]
    np.testing.assert_allclose(*results, atol=1e-5)
    assert seen == [(0, (10, 2, 16), 5, 50.0), (1, (10, 2, 16), None, 50.0)]


@pytest.mark.slow
def test_it_is_the_model_that_has_that_attention_built_in():
    config = CONFIG | {"model_type": "qwen2", "architectures": None}
    layers = {"layer_types": ["full_attention", "sliding_attention"], "use_sliding_window": True}
    built_in = CausalLM.from_config(config | layers | {"sliding_window": 3})
    changed = CausalLM.from_config(config).with_attention(windowed)
    gradient = jax.jit(jax.value_and_grad(lambda model: model.score(TOKENS, LENGTHS).sum()))
    for found, wanted in zip(
        *(jax.tree.leaves(gradient(m)) for m in (changed, built_in)), strict=True
    ):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(last_logprobs(changed), last_logprobs(built_in), atol=1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_kept_arrays_agree_in_the_engine_in_generate_and_in_scoring(model):
    changed, prompts, draw = with_memory(model), TOKENS[:, :21], {"sampling": Sampling(1.0), "n": 2}
    llm = LLM(changed, **SIZES | {"page_size": 16})
    results = llm.generate(prompts.tolist(), max_new_tokens=14, eos_ids=(), **draw)
    assert [result.num_cached_tokens for result in results] == [0, 16, 0, 16]
    check_idle(llm)
    out = generate(changed, prompts, [21, 21], max_new_tokens=14, key=jax.random.key(0), **draw)
    by_engine = [np.array([getattr(x, name) for x in results]) for name in ("tokens", "logprobs")]
    for tokens, logprobs in (by_engine, out[:2]):
        scores = changed.score_samples(prompts, [21, 21], tokens, [14] * 4)
        np.testing.assert_allclose(scores, logprobs, atol=1e-4)
    assert np.abs(model.score_samples(prompts, [21, 21], tokens, [14] * 4) - scores).max() > 0.1


@pytest.mark.parametrize(
    ("family", "mesh"),
    [
        exhaustive("qwen3.5", None),
        exhaustive("youtu", None),
        exhaustive("gemma4-e", None),
        pytest.param("qwen3", EXPLICIT, marks=pytest.mark.slow),
        exhaustive("qwen3", AUTO),
    ],
    ids=str,
)
def test_other_kinds_of_layer_and_meshes(family, mesh, tmp_path):
    folder = tiny.save(tmp_path, family)
    wanted = with_memory(CausalLM.from_pretrained(folder)).score(TOKENS, LENGTHS)[:, -1]
    model = CausalLM.from_pretrained(folder, mesh=mesh and cpu_mesh(mesh, model=2))
    sizes = {"num_pages": 8, "max_seqs": 2, "max_seq_len": 32, "dtype": model.dtype}
    changed = with_memory(model)
    cache, batch = KVCache.create(changed.spec, **sizes, mesh=model.mesh).extend([26, 26])
    logits, _ = jax.jit(lambda m, *x: m(*x))(changed, TOKENS[:, :-1].ravel(), cache, batch)
    found = np.asarray(jax.nn.log_softmax(logits))[[0, 1], TOKENS[:, -1]]
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def gained(gain, layer, q, pages, batch, **options):
    return paged_attention(q * gain[layer], pages, batch, **options)


@pytest.mark.slow
def test_the_functions_arrays_are_trained_and_never_saved(model, tmp_path):
    def loss(gain):
        return (
            model.with_attention(lambda *x, **y: gained(gain, *x, **y)).score(TOKENS, LENGTHS).sum()
        )

    gain, changed = (
        jnp.array([1.0, 2.0]),
        model.with_attention(Partial(gained, jnp.array([1.0, 2.0]))),
    )
    grads = jax.grad(lambda model: model.score(TOKENS, LENGTHS).sum())(changed)
    (of_leaf,) = (x for x in jax.tree.leaves(grads) if x.shape == (2,))
    np.testing.assert_allclose(of_leaf, jax.jit(jax.grad(loss))(gain), rtol=1e-4)
    assert np.abs(of_leaf).min() > 0.01
    changed.with_lora(2).save_pretrained(tmp_path)
    saved = CausalLM.from_pretrained(tmp_path)
    jax.tree.map(np.testing.assert_array_equal, nnx.state(saved), nnx.state(model))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_engine_takes_new_attention_and_drops_its_prefixes(model):
    def scaled(layer, q, pages, batch, **options):
        return plain(layer, q * gain, pages, batch, **options)

    llm, found = LLM(model, **SIZES | {"max_batch_tokens": 32}), []
    for gain in (None, 1.0, 4.0):
        if gain == 1:
            llm.model = model.with_attention(scaled)
        (result,) = llm.generate(TOKENS[:1].tolist(), max_new_tokens=1)
        assert result.num_cached_tokens == 0
        found += result.logprobs
    assert abs(found[0] - found[1]) < 1e-5 and abs(found[0] - found[2]) > 1e-2
    with pytest.raises(ValueError, match="Make a new LLM"):
        llm.model = with_memory(model)


GAIN = 1.0


def by_global(q):
    return q * GAIN


class Settings:
    gain = 1.0


def test_any_jit_follows_what_the_function_reads(model, monkeypatch):
    calls, settings, table, array = [], Settings(), {"gain": 1.0}, np.ones(2, np.float32)
    linear = nnx.Linear(16, 16, rngs=nnx.Rngs(0))

    def fn(layer, q, pages, batch, **options):
        calls.append(layer)
        q = linear(by_global(q)) * settings.gain * table["gain"] * array[layer] * local
        return plain(layer, q, pages, batch, **options)

    local, changed = 1.0, model.with_attention(fn)
    run = jax.jit(lambda model: model.score(TOKENS, LENGTHS))

    def is_traced():
        count = len(calls)
        run.trace(changed)
        return len(calls) > count

    assert is_traced() and not is_traced()
    monkeypatch.setitem(globals(), "gain", 3.0)  # which only an attribute is named like
    assert not is_traced()
    local = 2.0
    assert is_traced()
    for change in [
        lambda: monkeypatch.setitem(globals(), "GAIN", 2.0),
        lambda: setattr(settings, "gain", 2.0),
        lambda: table.update(gain=2.0),
        lambda: array.fill(2),
        lambda: nnx.update(linear, jax.tree.map(jnp.negative, nnx.state(linear))),
    ]:
        change()
        assert is_traced() and not is_traced()


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it counts Linux's mappings")
def test_a_sweep_keeps_only_the_latest_programs(model, monkeypatch):
    monkeypatch.setattr(scoring, "_jitted_for", functools.lru_cache(1)(scoring._new_jit))
    counts = []
    for _ in range(2):
        model.with_attention(plain).score(TOKENS, LENGTHS)
        gc.collect()
        counts.append(Path("/proc/self/maps").read_text().count("\n"))
    assert counts[1] - counts[0] < 80  # of some 300 for each


def test_arrays_beside_numbers_are_leaves(model):
    changed = model.with_attention(Partial(gained, jnp.ones(2), window=3))
    assert len(jax.tree.leaves(changed)) == len(jax.tree.leaves(model)) + 1


@pytest.mark.slow
def test_its_keys_are_published_only_under_a_salt(model):
    changed, query = model.with_attention(windowed), (TOKENS, [27, 27])
    _, cache = feed(changed, new_cache(changed), TOKENS.tolist())
    for salt, hit in [(0, 0), ("windowed", 24)]:
        emptied = cache.publish(*query, salt=salt).release([True, True])
        assert emptied.attach(*query, salt=salt).lengths.tolist() == [hit, hit]


def test_only_a_loop_of_its_own_keeps_the_steps_out_of_the_cuda_graph(model, monkeypatch):
    def looping(layer, q, *rest, **options):
        _, q = jax.lax.while_loop(lambda x: x[0], lambda x: (False, x[1]), (True, q))
        return plain(layer, q, *rest, **options)

    monkeypatch.delenv("XLA_FLAGS", raising=False)
    for fn, is_inside in [(plain, True), (looping, False)]:
        llm = LLM(model.with_attention(fn), **SIZES)
        _, options = insides.first_step(functools.partial(llm.generate, [[1]], max_new_tokens=2))
        assert ("WHILE" in options.get("xla_gpu_enable_command_buffer", "")) == is_inside


def test_mistakes_are_refused_by_name(model):
    def run(changed, cache_for=None):
        feed(changed, new_cache(cache_for or changed), [[1], []])

    for call, message in [
        (lambda: model.with_attention(None), "fn must be a function of"),
        (lambda: model.with_attention(plain, token_arrays={"a": 4}), r"\['a'\] must be a function"),
        (
            lambda: model.with_attention(plain, token_arrays={"a": lambda _, x: x[0]}),
            "tokens, size",
        ),
        (lambda: model.with_attention(plain, summaries={"window": key_sum}), "another name"),
        (
            lambda: run(model.with_attention(lambda *x, **_: (x[1], 0))),
            "layer 0, fn returned a tuple",
        ),
        (
            lambda: model.with_attention(
                plain, summaries={"a": Partial(min, TOKENS + jnp.int32(0))}
            ),
            "holds arrays",
        ),
        (lambda: run(with_memory(model)), "page_size is 8.*Use page_size=16"),
        (lambda: run(with_memory(model), cache_for=model), r"KVCache.create\(model.spec"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
