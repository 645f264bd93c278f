"""Models over caches that are stacked or free their windows."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pkvjax import LLM, CacheSpec, CausalLM, KVCache, PagedAttention
from tests.models import tiny
from tests.models.driving import feed

SIZES = {"num_pages": 16, "max_seqs": 1, "max_seq_len": 32, "page_size": 4, "dtype": jnp.float32}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return CausalLM.from_pretrained(
        tiny.save(tmp_path_factory.mktemp("gemma3"), "gemma3"), dtype=jnp.float32
    )


def with_changes(spec, **changes):
    fields = {"num_kv_heads": spec.num_kv_heads, "head_dim": spec.head_dim, "windows": spec.windows}
    return CacheSpec(spec.num_layers, spec.num_q_heads, **fields | changes)


@pytest.mark.parametrize("kind", [pytest.param("stacked", marks=pytest.mark.slow), "free_windows"])
def test_a_model_gives_the_same_logits(model, kind):
    spec = dataclasses.replace(model.spec, stacked=kind == "stacked")
    cache = KVCache.create(spec, **SIZES, free_windows=kind == "free_windows")
    row = tiny.references()["gemma3"]["tokens"][0]
    for start in range(0, 24, 4):
        logits, cache = feed(model, cache, [row[start : start + 4]])
    np.testing.assert_allclose(logits[0], tiny.reference_logits("gemma3")[0, -1], atol=1e-4)


@pytest.mark.parametrize(("options", "frees"), [({}, True), ({"num_pages": 16}, False)])
def test_llm_frees_windows_if_it_sizes_the_pool(model, options, frees):
    llm = LLM(model, max_seqs=2, **options)
    assert (llm.cache._layout.windows == (None, 7)) == frees


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"head_dim": [64, 32]}, "head_dim 32.*64 in layer 1"),
        ({"num_kv_heads": [2, 1]}, "num_kv_heads 1.*2 in layer 1"),
        ({"borrows": [None, 0]}, "borrows_from 0.*layer 1"),
        ({"windows": [7, 7]}, "window 7.*None"),
    ],
)
def test_a_cache_that_disagrees_in_one_layer_is_refused(model, changes, named):
    cache = KVCache.create(with_changes(model.spec, **changes), **SIZES, free_windows=True)
    with pytest.raises(ValueError, match=named):
        feed(model, cache, [[1, 2]])


def test_the_layer_scans_over_a_stacked_cache():
    layer = PagedAttention(24, 4, 2, 16, window=3, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).standard_normal((6, 24)).astype(np.float32)

    def run(stacked, loop):
        cache = KVCache.create(CacheSpec(2, 4, 2, 16, stacked=stacked), **SIZES)
        for chunk in (x[:3], x[3:]):
            cache, batch = cache.extend([3])
            y, cache = loop(layer, jnp.asarray(chunk), cache, batch)
        return y

    @jax.jit
    def scanned(layer, x, cache, batch):
        def step(carry, index):
            return layer(*carry, batch, layer=index), None

        return jax.lax.scan(step, (x, cache), jnp.arange(2))[0]

    @jax.jit
    def unrolled(layer, x, cache, batch):
        return layer(*layer(x, cache, batch, layer=0), batch, layer=1)

    np.testing.assert_allclose(run(True, scanned), run(False, unrolled), atol=1e-5)


def test_the_layer_refuses_a_cache_that_frees_what_it_would_read():
    cache = KVCache.create(CacheSpec(1, 4, 2, 16, windows=[4]), **SIZES, free_windows=True)
    layer = PagedAttention(24, 4, 2, 16, window=8, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"window 4.*has 8"):
        layer(jnp.ones((3, 24)), *cache.extend([3]), layer=0)
