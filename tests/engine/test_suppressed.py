"""The tokens that generation_config.json suppresses are never drawn."""

import json
import shutil

import numpy as np
import pytest
from flax import nnx
from jax.tree_util import Partial

from pkvjax import CausalLM, Sampling, beam_search, generate
from pkvjax.decoding.model import FlatModel
from pkvjax.decoding.sampler import suppress
from pkvjax.hub.generation_config import Suppressed
from tests.engine.insides import after_each_loop
from tests.engine.tiny_llm import check_logprobs, engine, tokens_of

PROMPT = [5, 6, 7]
# 999 is past the vocabulary, which transformers allows.
FIELDS = {"suppress_tokens": [*range(4, 258), 999], "begin_suppress_tokens": [0, 1, 3]}


@pytest.fixture(scope="module")
def strict(folder, tmp_path_factory):
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("strict") / "model")
    (copy / "generation_config.json").write_text(json.dumps(FIELDS))
    return copy


def best_allowed(model, count):
    """Greedy tokens, from the score of each of the four candidates."""
    tokens = [2]
    while len(tokens) < count:
        rows = np.zeros((16, 96), np.int32)
        rows[:4, : len(PROMPT + tokens) + 1] = [[*PROMPT, *tokens, each] for each in range(4)]
        scores = np.asarray(model.score(rows, [96] * 16))
        tokens.append(int(scores[:4, len(PROMPT + tokens) - 1].argmax()))
    assert set(tokens) != {2}
    return tokens


@pytest.mark.parametrize("source", ["folder", "model", "tokenizer"])
@pytest.mark.slow
def test_llm(strict, model, source, monkeypatch):
    loops = []
    after_each_loop(monkeypatch, lambda: loops.append(1))
    if source == "tokenizer":
        llm = engine(model, tokenizer=strict)
    else:
        llm = engine(strict if source == "folder" else CausalLM.from_pretrained(strict))
    results = llm.generate(PROMPT, max_new_tokens=8)
    assert tokens_of(results) == [best_allowed(model, 8)] and loops
    # A prompt of one token gets its first draw in the loop too.
    results += llm.generate([9], max_new_tokens=30, sampling=Sampling(50.0))
    assert results[1].tokens[0] == 2 and set(results[1].tokens) == {0, 1, 2, 3}
    check_logprobs(model, results)


def test_a_model_that_wraps_another_suppresses_what_that_does(strict):
    loaded = CausalLM.from_pretrained(strict)
    for wrapper in (nnx.Sequential(loaded), Partial(CausalLM.__call__, loaded)):
        assert FlatModel.of(wrapper).suppressed == tuple(map(tuple, FIELDS.values()))


def test_the_sampler_bans_some_tokens_always_and_some_at_first():
    suppressed = Suppressed.read(b'{"suppress_tokens": [0, 9], "begin_suppress_tokens": [1]}', "")
    scores = suppress(np.ones((2, 3), np.float32), suppressed, np.array([0, 1]))
    assert scores.tolist() == [[-np.inf, -np.inf, 1], [-np.inf, 1, 1]]


@pytest.mark.slow
def test_generate_and_beam_search(strict, model):
    loaded = CausalLM.from_pretrained(strict)
    out = generate(loaded, [PROMPT], [3], max_new_tokens=8)
    assert out.tokens.tolist() == [best_allowed(model, 8)]
    beams = beam_search(loaded, [PROMPT], [3], max_new_tokens=2, num_beams=4)
    assert sorted(beams.tokens[0].tolist()) == [[2, each] for each in range(4)]


@pytest.mark.parametrize(
    "content", ['{"suppress_tokens": 3}', '{"suppress_tokens": [-1]}', "[", "[]"]
)
def test_a_bad_file_is_named(content):
    with pytest.raises(ValueError, match=r"generation_config\.json of gemma"):
        Suppressed.read(content.encode(), "gemma")
