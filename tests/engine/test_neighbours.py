"""Rows that share a prompt's pages come next to each other, where attention can find them."""

import itertools

import jax
import numpy as np
import pytest

from pkvjax import LLM, Sampling, beam_search, generate
from tests.decoding.toy import PROMPTS, Toy, padded, toy, toy_cache
from tests.engine.toy_llm import SIZES, drain

STEPS = []  # the first two pages of each row that decodes


class Spy(Toy):
    def __call__(self, tokens, cache, batch):
        def note(tables, q_lens):
            STEPS.append(np.asarray(tables)[np.asarray(q_lens) == 1, :2].tolist())

        jax.debug.callback(note, batch.block_tables, batch.q_lens)
        return super().__call__(tokens, cache, batch)


@pytest.fixture
def model():
    STEPS.clear()
    return Spy(*toy())


def longest_runs():
    """Checks that every page's rows are one run, and gives the longest in each column."""
    jax.effects_barrier()
    longest = [0, 0]
    for step, column in itertools.product(STEPS, range(2)):
        runs = [list(run) for _, run in itertools.groupby(row[column] for row in step)]
        assert len(runs) == len({run[0] for run in runs}), step
        longest[column] = max([longest[column], *map(len, runs)])
    return longest


LONG = padded([PROMPTS[0], PROMPTS[0][::-1]])


@pytest.mark.slow
def test_samples_of_generate(model):
    options = {"sampling": Sampling(1.0), "key": jax.random.key(0), "cache": toy_cache(6)}
    generate(model, *LONG, max_new_tokens=3, n=3, **options)
    assert longest_runs() == [3, 3]


def test_beams(model):
    beam_search(model, *LONG, max_new_tokens=3, num_beams=3, cache=toy_cache(6))
    assert longest_runs() == [3, 3]


@pytest.mark.slow
def test_prefix_hits_that_arrive_in_turns(model):
    llm = LLM(model, **SIZES | {"max_seqs": 6, "num_pages": 60})
    for system, question in [(1, 3), (2, 3), (1, 4), (2, 3), (1, 3), (1, 4)]:
        llm.submit([[system] * 4 + [question] * 4 + [5]], max_new_tokens=40)
    drain(llm)
    assert longest_runs() == [4, 2]
