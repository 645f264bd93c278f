"""Options that belong to a request, against the toy model in NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from pkvjax import LLM, Sampling
from tests.decoding.test_sampling import distribution
from tests.decoding.toy import NEW, PROMPTS, SPEC, VOCAB
from tests.engine.insides import after_each_loop
from tests.engine.tiny_llm import check_idle, compilations, tokens_of
from tests.engine.toy_llm import MODEL, add_bias, drain, toy_llm


def every_option(rng, **changes):
    numbers = {
        "temperature": rng.uniform(0.5, 2),
        "top_k": rng.integers(2, VOCAB),
        "top_p": rng.uniform(0.5, 1),
        "min_p": rng.uniform(0, 0.2),
        "repetition_penalty": rng.uniform(1, 2),
        "presence_penalty": rng.normal(),
        "frequency_penalty": rng.normal(),
        "process_logits": Partial(add_bias, jnp.float32(rng.normal(size=VOCAB))),
    }
    return Sampling(**numbers | changes)


def test_penalties_follow_their_definitions_even_under_preemption():
    penalties = [
        {"repetition_penalty": 1.7},
        {"presence_penalty": 0.9},
        {"frequency_penalty": 0.3},
        {"repetition_penalty": 0.8, "presence_penalty": -0.4, "frequency_penalty": 0.5},
        {},
    ]
    llm, prompt = toy_llm(), PROMPTS[0]
    results = llm.generate(
        [prompt] * 5, max_new_tokens=30, sampling=[Sampling(**each) for each in penalties]
    )
    assert tokens_of(results) == [MODEL.greedy(prompt, count=30, **each) for each in penalties]
    assert len({tuple(result.tokens) for result in results}) == 5
    assert llm.stats.preemptions > 0


@pytest.mark.slow
def test_penalties_count_the_tokens_of_a_loop_that_the_host_has_yet_to_read(monkeypatch):
    loops, penalties = [], {"repetition_penalty": 1.2, "frequency_penalty": 0.3}
    after_each_loop(monkeypatch, lambda: loops.append(1))
    llm = toy_llm(max_seq_len=64, num_pages=64)
    (result,) = llm.generate([PROMPTS[0]], max_new_tokens=48, sampling=Sampling(**penalties))
    assert list(result.tokens) == MODEL.greedy(PROMPTS[0], count=48, **penalties)
    assert 2 <= len(loops) <= 10


def test_top_logprobs_are_the_models_own():
    llm, rng = toy_llm(), np.random.default_rng(0)
    cut = Sampling(2.0, top_k=3, top_p=0.9)
    requests = [(0, cut), (1, cut), (5, every_option(rng)), (VOCAB, cut)]
    ids = [
        llm.submit(PROMPTS[0], max_new_tokens=NEW, sampling=sampling, top_logprobs=k, seed=0)[0]
        for k, sampling in requests
    ]
    results = drain(llm)
    assert results[ids[0]].top_tokens is results[ids[0]].top_logprobs is None
    for id_, (k, _) in zip(ids[1:], requests[1:], strict=True):
        result = results[id_]
        want = np.array([MODEL.logprobs(PROMPTS[0] + result.tokens[:i]) for i in range(NEW)])
        assert result.top_tokens == np.argsort(-want)[:, :k].tolist()
        np.testing.assert_allclose(result.top_logprobs, -np.sort(-want)[:, :k], atol=1e-4)
    chunks = list(
        llm.stream(PROMPTS[0], max_new_tokens=NEW, sampling=cut, top_logprobs=VOCAB, seed=0)
    )
    assert [chunk.top_tokens for chunk in chunks] == result.top_tokens
    np.testing.assert_allclose([c.top_logprobs for c in chunks], result.top_logprobs, atol=1e-4)


def test_each_prompt_has_its_own_sampling_and_seed():
    llm, options = toy_llm(), {"max_new_tokens": NEW, "n": 2}
    samplings, seeds = [Sampling(2.0), Sampling(), Sampling(1.5)], [5, 6, 2**40]
    together = tokens_of(llm.generate(PROMPTS, sampling=samplings, seed=seeds, **options))
    for i, (prompt, sampling, seed) in enumerate(zip(PROMPTS, samplings, seeds, strict=True)):
        alone = llm.generate([prompt], sampling=sampling, seed=seed, **options)
        assert tokens_of(alone) == together[2 * i : 2 * i + 2]
    assert together[2] == MODEL.greedy(PROMPTS[1]) and together[0] != together[1]


def test_more_end_tokens_than_the_device_looks_for():
    llm, lengths = toy_llm(), set()
    prompts = [[first, second] for first in range(VOCAB) for second in range(VOCAB)]
    for spared in ({0, 10}, {0, 5, 10}):
        ends = set(range(VOCAB)) - spared
        results = llm.generate(prompts, max_new_tokens=NEW, eos_ids=ends)
        assert tokens_of(results) == [MODEL.greedy(prompt, ends) for prompt in prompts]
        lengths |= {len(r.tokens) for r in results if r.tokens[-1] in sorted(ends)[8:]}
    assert max(lengths) > 1
    check_idle(llm)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_one_function_with_an_array_for_each_request(caplog):
    llm, rng = toy_llm(), np.random.default_rng(0)

    def run(count):
        samplings = [every_option(rng, temperature=0) for _ in range(count)]
        options = {"max_new_tokens": rng.integers(1, 9, count), "top_logprobs": 1}
        results = llm.generate([PROMPTS[1]] * count, sampling=samplings, **options)
        return zip(samplings, tokens_of(results), strict=True)

    for count in (1, 30):
        run(count)
    with compilations(caplog) as compiled:
        results = list(run(40))
    assert compiled == []
    for sampling, tokens in results:
        (bias,) = sampling.process_logits.args
        for i, token in enumerate(tokens):
            scores = MODEL.logits(PROMPTS[1] + tokens[:i]) + np.asarray(bias)
            scores[tokens[:i][-1:]] = -np.inf
            seen = list(set(PROMPTS[1] + tokens[:i]))
            scores[seen] *= sampling.repetition_penalty ** -np.sign(scores[seen])
            counts = np.bincount(tokens[:i], minlength=VOCAB)
            scores -= sampling.presence_penalty * (counts > 0) + sampling.frequency_penalty * counts
            assert token == scores.argmax()


@pytest.mark.slow
@pytest.mark.parametrize("history", [True, False])
def test_new_numbers_compile_nothing(caplog, history):
    llm, rng = toy_llm(), np.random.default_rng(0)
    names = "process_logits", "repetition_penalty", "presence_penalty", "frequency_penalty"

    def run(new):
        sampling = every_option(rng, **{} if history else dict.fromkeys(names))
        numbers = {"seed": new, "top_logprobs": new - 2, "eos_ids": range(new - 3)}
        return llm.generate(PROMPTS[2], max_new_tokens=new, sampling=sampling, **numbers)

    run(3)
    with compilations(caplog) as compiled:
        results = [run(new)[0] for new in range(4, 14)]
    assert compiled == []
    assert [len(result.top_tokens[0]) for result in results] == list(range(2, 12))


@pytest.mark.parametrize(
    "size",
    [pytest.param(3000, marks=pytest.mark.slow), pytest.param(150_000, marks=pytest.mark.gpu)],
)
def test_every_option_in_the_loop_against_numpy(size):
    """On a GPU the sampler ranks without a sort, and its loops and branches lie in a CUDA graph."""
    row = np.float32(3 * np.random.default_rng(0).normal(size=size))

    class Constant:
        spec, vocab_size, max_context = SPEC, size, 64

        def __call__(self, tokens, cache, batch):
            return jnp.tile(row[None], (cache.max_seqs, 1)), cache

    llm = LLM(Constant(), max_seqs=4, max_batch_tokens=8)
    cuts = [(None, None), (20, 0.8), (150, None), (None, 0.9)]
    samplings = [Sampling(0.9, *cut, presence_penalty=2.0) for cut in cuts]
    results = llm.generate([[1, 2]] * 4, max_new_tokens=40, sampling=samplings, top_logprobs=5)
    for cut, result in zip(cuts, results, strict=True):
        assert result.top_tokens == [np.argsort(-row)[:5].tolist()] * 40
        for count, token in enumerate(result.tokens):
            seen = np.isin(np.arange(size), result.tokens[:count])
            want = distribution(row - np.float32(2) * seen, 0.9, *cut)[token]
            assert result.sampling_logprobs[count] == pytest.approx(np.log(want), abs=1e-3)
