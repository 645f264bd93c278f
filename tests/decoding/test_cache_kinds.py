"""A stacked cache, or one that frees windows, gives what a plain one gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import KVCache, Sampling, beam_search, generate
from pkvjax.cache.internals import usage
from tests.decoding.deep_toy import HYBRID, SLIDING, STACKED, deep_toy, unstacked
from tests.decoding.toy import PROMPTS, padded

SIZES = {"num_pages": 80, "max_seqs": 6, "max_seq_len": 40, "page_size": 4, "dtype": jnp.float32}
SEARCHES = {
    "generate": functools.partial(generate, n=2, sampling=Sampling(1.0), key=jax.random.key(0)),
    "beam_search": functools.partial(beam_search, num_beams=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("spec", [STACKED, HYBRID, SLIDING], ids=["stacked", "hybrid", "sliding"])
def test_the_same_tokens(spec, search):
    def run(model, **options):
        cache = KVCache.create(model.spec, **SIZES, **options)
        return SEARCHES[search](model, *padded(PROMPTS), max_new_tokens=24, cache=cache)

    got, want = run(deep_toy(spec), free_windows=True), run(deep_toy(unstacked(spec)))
    np.testing.assert_array_equal(got.tokens, want.tokens)
    np.testing.assert_allclose(got[2], want[2], atol=1e-4)
    if search == "generate" and spec is not STACKED:
        assert usage(got.cache, -1).used.sum() < usage(want.cache).used.sum() * 0.6


@pytest.mark.slow
@pytest.mark.parametrize("search", SEARCHES)
def test_a_scanned_model_has_no_temporary_the_size_of_a_layers_pool(search):
    num_pages, model = 2**16, deep_toy(STACKED)
    sizes = SIZES | {"num_pages": num_pages, "page_size": 32}
    cache = jax.eval_shape(functools.partial(KVCache.create, STACKED, **sizes))

    @functools.partial(jax.jit, donate_argnums=1)
    def run(model, cache, tokens, lengths):
        return SEARCHES[search](model, tokens, lengths, max_new_tokens=8, cache=cache)

    memory = run.lower(model, cache, *padded(PROMPTS)).compile().memory_analysis()
    layer_bytes = num_pages * 32 * STACKED.bytes_per_token(jnp.float32) // STACKED.num_layers
    assert memory.temp_size_in_bytes < layer_bytes / 4
