"""A replica on each of several devices, which are simulated."""

import jax
import numpy as np
import pytest

from pkvjax import LLM, Sampling
from tests.decoding.toy import FlaxToy, toy
from tests.engine.insides import engines_of
from tests.engine.tiny_llm import check_idle, tokens_of
from tests.engine.toy_llm import MODEL, SIZES, drain, toy_llm

PROMPTS = [[first] * 9 + [last] for last in range(3) for first in (1, 2)]


@pytest.fixture
def devices():
    return jax.devices("cpu")[1:3]


@pytest.mark.slow
def test_samples_are_those_of_one_device_and_prefixes_stay_together(devices):
    llm, options = toy_llm(devices=devices), {"max_new_tokens": 9, "sampling": Sampling(1.5)}
    ids = llm.submit(PROMPTS, **options)
    assert [list(engine.live) for engine in engines_of(llm)] == [ids[::2], ids[1::2]]
    assert [set(engine.cache.layers[0].data.devices()) for engine in engines_of(llm)] == [
        {device} for device in devices
    ]
    results = [result for _, result in sorted(drain(llm).items())]
    assert tokens_of(results) == tokens_of(toy_llm().generate(PROMPTS, **options))
    assert [result.num_cached_tokens for result in results] == [0, 0, 8, 8, 8, 8]
    # The next turn goes where the last one was, and one prompt's samples are still shared out.
    (result,) = llm.generate(PROMPTS[1] + results[1].tokens, max_new_tokens=1)
    assert result.num_cached_tokens == 16
    llm.cancel(llm.submit(PROMPTS[0], n=6, **options)[:1])
    assert [len(engine.live) for engine in engines_of(llm)] == [2, 3]
    drain(llm)
    check_idle(llm)


@pytest.mark.slow
def test_new_weights_reach_every_replica(devices):
    llm, new = toy_llm(devices=devices), toy(1)
    for model, version in ((MODEL, 0), (new, 1)):
        results = llm.generate(PROMPTS, max_new_tokens=8)
        assert tokens_of(results) == list(map(model.greedy, PROMPTS))
        assert np.all([result.weight_versions == [version] * 8 for result in results])
        llm.update(FlaxToy(new))
        llm.release_memory()


def test_mistakes_are_refused_by_name(devices):
    for given, error in (([], TypeError), (2, TypeError), (devices[:1] * 2, ValueError)):
        with pytest.raises(error, match="devices"):
            toy_llm(devices=given)
    with pytest.raises(ValueError, match="devices repeats the model, but it has a mesh"):
        LLM(FlaxToy(MODEL), **SIZES, devices=devices, mesh=jax.make_mesh((1,), ("model",)))
