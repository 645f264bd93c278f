"""Verifying a tree and accepting a path, and evicting tokens, through a whole model."""

import jax
import numpy as np
import pytest

from pkvjax import CausalLM
from tests.models import tiny
from tests.models.driving import new_cache

SIZES = {"num_tokens": 16, "max_q_len": 8}
PROMPTS = [[5, 9, 2, 7, 11, 3, 8], [8, 1, 3]]
DRAFTS, PARENTS = [[4, 6, 10, 12, 13, 14], [2, 7, 9]], [[-1, 0, 0, 1, 2, 4], [-1, -1, 1]]
PATHS = [[0, 2, 4, 5], [1, 2]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("speculation"), "llama2")
    return CausalLM.from_pretrained(folder, dtype="float32")


def packed(rows):
    values = [value for row in rows for value in row]
    return np.pad(values, (0, SIZES["num_tokens"] - len(values)))


@jax.jit
def run(model, cache, batch, tokens):
    h, cache = model.hidden(model.embed(tokens), cache, batch)
    return model.logits(h), cache


def feed(model, cache, rows, parents=None):
    """Every token's logits, the cache and the batch. Without `parents` the rows are chains."""
    cache, batch = cache.extend([len(row) for row in rows], **SIZES)
    batch = batch.as_tree(packed(parents or [range(-1, len(row) - 1) for row in rows]))
    logits, cache = run(model, cache, batch, packed(rows))
    return np.asarray(logits)[: sum(map(len, rows))], cache, batch


@pytest.mark.slow
@pytest.mark.parametrize("evict", [False, True])
def test_a_tree_and_accept_equal_the_path_alone(model, evict):
    start = feed(model, new_cache(model), PROMPTS)[1]
    if evict:
        start = start.retain([[0, 3, 4, 6], [0, 2, 0, 0]], [4, 2])
    paths = [[row[node] for node in path] for row, path in zip(DRAFTS, PATHS, strict=True)]
    want, alone, _ = feed(model, start, paths)

    logits, cache, batch = feed(model, start, DRAFTS, PARENTS)
    tokens = [*PATHS[0], *(len(DRAFTS[0]) + node for node in PATHS[1])]
    cache = cache.accept(batch, np.isin(np.arange(batch.num_tokens), tokens))

    np.testing.assert_allclose(logits[tokens], want, atol=2e-5)
    assert cache.lengths.tolist() == alone.lengths.tolist()
    assert cache.num_free_pages == alone.num_free_pages
    got, want = (feed(model, each, [[1], [1]])[0] for each in (cache, alone))
    np.testing.assert_allclose(got, want, atol=2e-5)
