"""Logits from which no token can be chosen are an error of their own sample, and of no other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import LLM, Sampling
from tests.decoding.toy import NEW
from tests.engine.tiny_llm import check_idle, check_logprobs, engine, tokens_of
from tests.engine.toy_llm import MODEL, drain, toy_llm
from tests.models import tiny

# Only the second prompt reaches the position that is NaN, and it does after four tokens.
PROMPTS = [[2, 7], [3, 1, 4, 1, 5, 9, 2, 6, 5], [3, 1, 4, 1, 5]]
BROKEN = MODEL._replace(
    by_position=np.where(np.arange(64)[:, None, None] == 12, np.nan, MODEL.by_position)
)
MESSAGE = r"prompts\[1\].*after 4 new tokens: the model's logits are not finite"


@pytest.fixture(params=[Sampling(), Sampling(1.5)], ids=["greedy", "sampled"])
def options(request):
    return {"prompts": PROMPTS, "max_new_tokens": NEW, "sampling": request.param, "seed": 0}


@pytest.fixture
def want(options):
    return tokens_of(toy_llm().generate(**options))


def test_generate_finishes_the_others_and_then_raises(options, want):
    llm = toy_llm(BROKEN)
    with pytest.raises(FloatingPointError, match=MESSAGE) as caught:
        llm.generate(**options)
    assert [result and result.tokens for result in caught.value.results] == [want[0], None, want[2]]
    check_idle(llm)


def test_a_stream_yields_every_good_token_and_then_raises(options, want):
    llm, tokens = toy_llm(BROKEN), [[], [], []]
    with pytest.raises(FloatingPointError, match=MESSAGE):
        for chunk in llm.stream(**options):
            tokens[chunk.index].append(chunk.token)
    assert tokens == [want[0], want[1][:4], want[2]]
    check_idle(llm)


def test_step_raises_once_for_each_failed_sample(options):
    llm, failed, results = toy_llm(BROKEN), [], {}
    ids, want = llm.submit(**options, n=2), tokens_of(toy_llm().generate(**options, n=2))
    for _ in range(100):
        try:
            results.update(llm.step())
        except FloatingPointError as error:
            failed.append(error.id)
    assert sorted(failed) == ids[2:4] and llm.num_pending == 0
    assert [results[id_].tokens for id_ in sorted(results)] == want[:2] + want[4:]
    check_idle(llm)


def spoil(value, logits, tokens, lengths):
    return jnp.where(lengths[:, None] == 2, value, logits)


@pytest.mark.slow
@pytest.mark.parametrize(("value", "cause"), [(np.nan, "returned NaN"), (-np.inf, "banned every")])
def test_process_logits_is_named(options, want, value, cause):
    spoiled = Sampling(process_logits=jax.tree_util.Partial(spoil, value))
    options["sampling"] = [options["sampling"], spoiled, options["sampling"]]
    with pytest.raises(FloatingPointError, match=f"2 new tokens: process_logits {cause}") as caught:
        toy_llm().generate(**options)
    assert tokens_of(caught.value.results[::2]) == want[::2]


@pytest.mark.parametrize("when", ["beside it", "after it", "after it was cancelled"])
@pytest.mark.slow
def test_a_prefix_shared_with_a_failing_prompt(model, when):
    """From the second layer on, a NaN can reach the pages of the earlier tokens in its step."""
    broken = jax.tree.map_with_path(
        lambda path, x: x.at[99].set(jnp.nan) if "embed" in jax.tree_util.keystr(path) else x, model
    )
    start = [1, 2, 3, 4, 5, 6, 7, 8]
    llm = engine(broken)
    (bad,) = llm.submit([*start, 99, *[5] * 10 * (when != "beside it")], max_new_tokens=3)
    if when == "after it":
        with pytest.raises(FloatingPointError):
            drain(llm)
    elif when == "after it was cancelled":
        llm.step()
        llm.cancel(bad)
    results = llm.generate([[*start, 9], [*start, 10], [11]], max_new_tokens=3)
    check_logprobs(model, results)
    if when == "beside it":
        with pytest.raises(FloatingPointError):
            llm.step()
    check_idle(llm)


@pytest.mark.slow
def test_gemma3_that_overflows_float16_suggests_bfloat16(tmp_path):
    weights = tiny.tensors("gemma3")
    weights["model.layers.0.post_feedforward_layernorm.weight"][:] = 40_000
    folder, sizes = tiny.save(tmp_path, "gemma3", weights), {"num_pages": 4, "max_batch_tokens": 1}
    llm = LLM(folder, dtype=jnp.float16, **sizes)
    for sampling in (Sampling(), Sampling(0.8)):
        with pytest.raises(FloatingPointError, match=r"float16.*overflowed, so use bfloat16"):
            llm.generate([5, 6, 7], max_new_tokens=1, sampling=sampling)
    (result,) = LLM(folder, dtype=jnp.bfloat16, **sizes).generate([5, 6, 7], max_new_tokens=1)
    assert np.isfinite(result.logprobs).all()
