"""`LLM.score`."""

import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import LLM, Sampling
from tests.decoding.deep_toy import HYBRID, deep_toy
from tests.decoding.toy import PROMPTS as TOY_PROMPTS
from tests.engine.tiny_llm import check_idle, check_logprobs, engine, random_prompts, tokens_of
from tests.engine.toy_llm import SIZES, drain, toy_llm

PROMPTS = random_prompts([21, 1, 9, 40, 2])


def check_as_drawn(llm, prompts, **options):
    drawn = llm.generate(prompts, sampling=Sampling(1.0), top_logprobs=3, eos_ids=(), **options)
    scored = llm.score(prompts, tokens_of(drawn), top_logprobs=3)
    for got, want in zip(scored, drawn, strict=True):
        for field in ("prompt_tokens", "tokens", "text", "top_tokens", "weight_versions"):
            assert getattr(got, field) == getattr(want, field)
        np.testing.assert_allclose(got.logprobs, want.logprobs, atol=1e-3)
        np.testing.assert_allclose(got.top_logprobs, want.top_logprobs, atol=1e-3)
    check_idle(llm)
    return scored


def test_it_gives_what_generate_gave_and_reuses_only_the_prompt(llm):
    scored = check_as_drawn(llm, PROMPTS[:3], max_new_tokens=[1, 30, 12])
    assert [result.num_cached_tokens for result in scored] == [20, 0, 8]


@pytest.mark.parametrize("spec", [None, pytest.param(HYBRID, marks=pytest.mark.slow)])
def test_a_model_of_ones_own_needs_only_the_logits_of_a_rows_last_token(spec):
    llm = LLM(deep_toy(spec), **SIZES) if spec else toy_llm()
    check_as_drawn(llm, [*TOY_PROMPTS, [3] * 19], max_new_tokens=14)


@pytest.mark.slow
def test_whole_prompts_in_a_small_pool_beside_pending_samples(model):
    llm = engine(model)
    ids = llm.submit(PROMPTS[:2], max_new_tokens=60, sampling=Sampling(1.0), eos_ids=())
    results = llm.score(PROMPTS * 2 + random_prompts([96]))
    assert [x.prompt_tokens + x.tokens for x in results[:5]] == PROMPTS
    assert [len(x.logprobs) for x in results] == [20, 0, 8, 39, 1] * 2 + [95]
    pending = drain(llm)
    check_logprobs(model, results + [pending[each] for each in ids])
    check_idle(llm)


def test_text_and_choices_that_share_a_context(llm, model):
    context, choices = "The capital of Peru is", [" Lima", " Quito.", ""]
    results = llm.score([context] * 3, choices)
    assert [result.text for result in results] == choices
    assert [result.num_cached_tokens for result in results] == [0, 20, 0]
    assert llm.score(context, " Lima")[0].tokens == llm.encode(" Lima")
    check_logprobs(model, results)


def test_mistakes_and_bad_logits_are_named(llm, model):
    with pytest.raises(ValueError, match="completions has 1 entries, but there are 2"):
        llm.score(["a", "b"], ["c"])
    with pytest.raises(ValueError, match=r"completions\[0\] has 96 tokens.*max_seq_len=96"):
        llm.score([[1]], [[2] * 96])
    with pytest.raises(ValueError, match=r"completions\[0\] holds 999"):
        llm.score([[1]], [[999]])
    embedding = model.vocabulary.embedding[...]
    llm.model = broken = model.astype(jnp.float32)
    broken.vocabulary.embedding[...] = embedding.at[7].set(jnp.nan)
    with pytest.raises(FloatingPointError, match=r"prompts\[1\].*not finite") as caught:
        llm.score([[1, 2, 3], [1, 7, 3]])
    good, missing = caught.value.results
    assert missing is None
    check_logprobs(model, [good])
