"""The inputs, outputs and life cycle of `LLM`."""

import itertools
import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pkvjax import LLM, CausalLM, Sampling
from pkvjax.cache.host_table import HostTable
from pkvjax.engine import changes, feeds, sizing
from pkvjax.engine.runner import Runner
from tests.engine.insides import after_each_call, models_in_steps
from tests.engine.tiny_llm import (
    CONFIG,
    END,
    byte_tokenizer,
    check_idle,
    check_logprobs,
    compilations,
    engine,
    random_prompts,
    tokens_of,
)

PROMPTS = random_prompts([21, 3, 9, 30, 14, 6])
CHAT = [{"role": "user", "content": "Hi"}]


def test_every_kind_of_prompt(folder):
    llm, tokenizer = engine(folder), byte_tokenizer()
    ids = tokenizer.encode("<s>u:Hi</s><s>").ids
    forms = ["<s>u:Hi</s><s>", CHAT, ids, tuple(ids), np.array(ids), jnp.array(ids)]
    results = llm.generate(iter(forms), max_new_tokens=6)
    for form in (*forms, np.array([ids])):
        results += llm.generate(form, max_new_tokens=6)
    assert len(results) == 13
    for result in results:
        assert (result.prompt_tokens, result.tokens) == (ids, results[0].tokens)
        assert result.text == tokenizer.decode(result.tokens)
    assert llm.generate([], max_new_tokens=1) == []


def test_end_tokens_come_from_the_checkpoint(llm, model):
    def end_third(logits, _, lengths):
        return logits.at[:, END].set(jnp.where(lengths == 2, 1e3, -1e3))

    options = {"max_new_tokens": 5, "sampling": Sampling(process_logits=end_third)}
    (ended,) = llm.generate([[1]], **options)
    assert (ended.tokens[2:], len(ended.logprobs), ended.finish_reason) == ([END], 3, "stop")
    (endless,) = llm.generate([[1]], eos_ids=(), **options)
    assert (len(endless.tokens), endless.finish_reason) == (5, "length")
    (bare,) = engine(model).generate([[1]], **options)
    assert (bare.tokens, bare.text) == (endless.tokens, None)


def test_streams_and_stop_strings(llm):
    options = {"max_new_tokens": 30, "sampling": Sampling(1.0), "eos_ids": (), "seed": 0}
    whole = llm.generate(PROMPTS, **options)
    stop = [whole[0].text[9:12], whole[1].text[5:7]]
    cut = llm.generate(PROMPTS, stop=stop, **options)
    for full, short in zip(whole, cut, strict=True):
        ends = [full.text.index(text) for text in stop if text in full.text]
        assert short.text == full.text[: min(ends, default=None)]
        assert short.finish_reason == ("stop" if ends else "length")
        assert short.tokens == full.tokens[: len(short.tokens)]
    assert len(cut[0].tokens) < 30

    for results, strings in ((whole, ()), (cut, stop)):
        chunks = list(llm.stream(PROMPTS, stop=strings, **options))
        for index, result in enumerate(results):
            own = [chunk for chunk in chunks if chunk.index == index]
            assert "".join(chunk.text for chunk in own) == result.text
            assert [chunk.token for chunk in own] == result.tokens
            assert [chunk.finish_reason for chunk in own[-2:]] == [None, result.finish_reason]
    check_idle(llm)


def test_an_abandoned_stream_frees_its_pages(llm):
    want = tokens_of(llm.generate(PROMPTS, max_new_tokens=9))
    for _ in llm.stream(PROMPTS, max_new_tokens=9):
        break
    check_idle(llm)
    kept = llm.stream(PROMPTS, max_new_tokens=9)
    next(kept)
    assert tokens_of(llm.generate(PROMPTS, max_new_tokens=9)) == want
    assert len(list(kept)) == sum(map(len, want)) - 1
    check_idle(llm)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name"),
    [(Runner, "_run"), (Runner, "_draw"), (changes, "set_entries"), (feeds, "read")]
    + [(HostTable, name) for name in ("attach", "grow", "publish", "release")],
)
def test_an_interrupt_leaves_it_usable(llm, model, monkeypatch, owner, name):
    """After some of these the old pools are donated and the new ones are lost."""
    calls = itertools.count(1, -1)

    def interrupt_the_second(*_):
        if next(calls) == 0:
            raise KeyboardInterrupt

    after_each_call(monkeypatch, owner, name, interrupt_the_second)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS, max_new_tokens=4, n=2)
    check_idle(llm)
    monkeypatch.undo()
    check_logprobs(model, llm.generate(PROMPTS, max_new_tokens=4))
    check_idle(llm)


def test_calls_from_threads_take_turns(llm):
    want = tokens_of(llm.generate(PROMPTS, max_new_tokens=5))
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda prompt: llm.generate([prompt], max_new_tokens=5)[0], PROMPTS)
        assert tokens_of(results) == want


@pytest.mark.slow
@pytest.mark.parametrize("how", ["assigned", "in place", "committed", "NumPy"])
def test_the_same_tokens_after_the_weights_changed(model, caplog, how):
    llm = engine(jax.tree.map(jnp.copy, model))
    for _ in range(2):
        before = llm.generate(PROMPTS[:2], max_new_tokens=6)
    assert before[0].num_cached_tokens == 20
    old = weakref.ref(jax.tree.leaves(llm.model)[0])
    new = jax.tree.map(lambda weight: jnp.roll(weight, 1), model)
    if how == "in place":
        nnx.update(llm.model, nnx.state(new))
    elif how == "committed":
        llm.model = jax.device_put(new, jax.devices()[0])
    else:
        llm.model = jax.device_get(new) if how == "NumPy" else new
    assert old() is None
    with compilations(caplog) as compiled:
        after = llm.generate(PROMPTS[:2], max_new_tokens=6)
    assert compiled == []
    assert [result.num_cached_tokens for result in after] == [0, 0]
    assert tokens_of(after) != tokens_of(before)
    check_logprobs(new, after)


def test_neither_the_weights_nor_the_pool_are_copied(llm, model, monkeypatch):
    def addresses(tree):
        return [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(tree)]

    pools, used = addresses(llm.cache.layers), models_in_steps(monkeypatch)
    llm.submit(PROMPTS, max_new_tokens=50)
    for _ in range(8):
        llm.step()
    assert used and all(addresses(each) == addresses(model) for each in used)
    assert addresses(llm.cache.layers) == pools


def test_other_weights_are_refused(llm, model):
    with pytest.raises(ValueError, match=r"is bfloat16\[.*made for float32"):
        llm.model = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), model)
    with pytest.raises(ValueError, match="architecture"):
        llm.model = CausalLM.from_config(CONFIG | {"num_hidden_layers": 1})
    assert llm.model is model


def test_new_requests_compile_nothing(llm, caplog):
    for prompts in (PROMPTS, PROMPTS[:1]):
        llm.generate(prompts, max_new_tokens=3, n=len(prompts), sampling=Sampling(1.0))
    with compilations(caplog) as compiled:
        for seed in range(1, 6):
            prompts = random_prompts(range(seed, 9 * seed, 9), seed)
            llm.generate(prompts, max_new_tokens=7 * seed, n=seed, sampling=Sampling(seed / 2))
    assert compiled == []
    assert llm.stats.compile_seconds == 0
    with compilations(caplog) as compiled:
        sampling = Sampling(process_logits=lambda logits, *_: -logits)
        llm.generate(PROMPTS, max_new_tokens=1, sampling=sampling)
    assert compiled and all("draw" in line for line in compiled)


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ([[1], [2] * 90], {"max_new_tokens": 7}, ValueError, r"\[1\] has 90.* 97.*max_seq_len=96"),
        ([[2] * 30], {"max_new_tokens": 4}, ValueError, "need 9 pages of 4.*has 8 pages"),
        (["x" * 10**6], {}, ValueError, "1000000 characters"),
        ([[1]], {"n": 10**9}, ValueError, "past the limit of 4194304"),
        ([[1]], {"n": 0}, ValueError, "n must be at least 1"),
        ([[1]], {"max_new_tokens": 0}, ValueError, "max_new_tokens"),
        ([[1]], {"max_new_tokens": [1, 2]}, ValueError, "2 entries.* 1 prompts"),
        (["a", ""], {}, ValueError, r"prompts\[1\] is empty"),
        ([[1, 258]], {}, ValueError, "holds 258.*0 to 257"),
        ([[1, -1]], {}, ValueError, "holds -1"),
        ([[1.5]], {}, TypeError, r"prompts\[0\] must be a string"),
        (["a", None], {}, TypeError, r"prompts\[1\].*None"),
        ({"prompt": "a"}, {}, TypeError, "got dict"),
        ([[{"role": "user"}]], {}, ValueError, r"prompts\[0\].*role and a content"),
        (["a"], {"stop": [""]}, ValueError, "stop must be"),
        (["a"], {"stop": 2}, ValueError, "use eos_ids"),
        (["a"], {"eos_ids": "."}, TypeError, "eos_ids"),
        (["a"], {"seed": 0.5}, TypeError, "seed"),
        (["a"], {"seed": [1, 2]}, ValueError, "seed has 2 entries"),
        (["a", "b"], {"sampling": [Sampling(), 1]}, TypeError, r"sampling\[1\] must be"),
        (["a"], {"sampling": Sampling(process_logits=lambda x, *_: x[0])}, ValueError, "shape"),
        (["a"], {"top_logprobs": 259}, ValueError, "top_logprobs is 259.*258"),
        (["a"], {"sampling": 0.7}, TypeError, "Sampling"),
    ],
)
def test_bad_calls_are_refused_before_any_work(model, folder, prompts, options, error, message):
    llm = engine(model, tokenizer=folder, num_pages=8)
    for call in (llm.generate, llm.stream, llm.submit):
        with pytest.raises(error, match=message):
            call(prompts, **{"max_new_tokens": 1} | options)
    assert (llm.stats.steps, llm.num_pending, llm.step()) == (0, 0, [])


@pytest.mark.slow
def test_a_request_may_fill_the_pool(model):
    llm = engine(model, num_pages=3, max_batch_tokens=2, prefix_caching=False)
    results = llm.generate([[1] * 9, [2] * 9], max_new_tokens=4, n=2)
    assert [len(result.tokens) for result in results] == [4] * 4
    check_idle(llm)


def test_bad_engines_are_refused(model):
    with pytest.raises(ValueError, match="no tokenizer"):
        engine(model).generate(["a"], max_new_tokens=1)
    with pytest.raises(ValueError, match="already loaded in float32"):
        LLM(model, dtype=jnp.bfloat16)
    with pytest.raises(ValueError, match="max_batch_tokens"):
        LLM(model, max_batch_tokens=0)
    with pytest.raises(TypeError, match="got dict"):
        LLM(CONFIG)


def test_the_pool_follows_free_memory(monkeypatch):
    def pages(free, max_seqs, step_bytes=0):
        monkeypatch.setattr(sizing.capacity, "free_bytes", lambda _: free)
        sizes = {"page_bytes": 1000, "step_bytes": step_bytes, "row_pages": 100}
        return sizing.default_num_pages(
            SimpleNamespace(platform="gpu"), most=100 * max_seqs, **sizes
        )

    assert [pages(10**6, 256), pages(10**7, 256), pages(10**7, 2)] == [800, 8000, 200]
    assert pages(10**6, 256, step_bytes=400_000) == 600
    with pytest.raises(MemoryError, match="Lower max_seqs or max_batch_tokens"):
        pages(10**6, 256, step_bytes=10**6)


def test_progress(model, capsys):
    engine(model, progress=True).generate(PROMPTS, max_new_tokens=3)
    shown = capsys.readouterr()
    for text in ("compiling prefill of 16 tokens", "6/6 done", "18/18"):
        assert text in shown.err
    engine(model, progress=False).generate(PROMPTS, max_new_tokens=3)
    assert (shown.out, *capsys.readouterr()) == ("", "", "")


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_equals_transformers(smollm2):
    data = json.loads((Path(__file__).parents[1] / "data" / "smollm2_decoding.json").read_text())
    # With as many tokens as rows, one prefill and one decode shape serve.
    llm = LLM(smollm2, dtype=jnp.float32, num_pages=16, page_size=8, max_batch_tokens=4)
    results = llm.generate([*data["prompts"], "Once upon a time"], max_new_tokens=20, eos_ids=())
    assert tokens_of(results) == [row["tokens"] for row in (*data["greedy"], data["greedy"][1])]
    assert results[0].text.startswith("The capital of France is Paris.")
