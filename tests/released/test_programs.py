"""Short programs that ran on version 0.1.0, and between them use every name that it exported.

They stand for users' code, so a change to pkvjax must not need a change here.
"""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from flax import nnx

from pkvjax import (
    LLM,
    Batch,
    CacheSpec,
    CausalLM,
    KVCache,
    KVPages,
    OutOfPagesError,
    PagedAttention,
    Sampling,
    beam_search,
    copy_blocks,
    generate,
    merge_attention,
    paged_attention,
    swap_blocks,
    write_kv,
)
from tests.data.make_released import FOLDER
from tests.engine.tiny_llm import CONFIG, save_checkpoint

PROMPT = [40, 50, 60]
# The values of three tokens. With keys of zero, attention is their running mean.
V = np.float32([3, 6, 12]).reshape(3, 1, 1) * np.ones((3, 1, 16), np.float32)
ZEROS = np.zeros_like(V)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def model(folder):
    return CausalLM.from_pretrained(folder, dtype=jnp.float32, implementation="xla")


@pytest.fixture(scope="module")
def greedy(model):
    return generate(model, [PROMPT], [3], max_new_tokens=3)


def new_pages():
    return KVPages.create(num_pages=4, page_size=2, num_kv_heads=1, head_dim=16, dtype=jnp.float32)


def new_cache():
    spec = CacheSpec(1, 1, 1, 16)
    cache = KVCache.create(
        spec, num_pages=4, max_seqs=2, max_seq_len=8, page_size=2, dtype=jnp.float32
    )
    cache, batch = cache.extend([3, 0])
    return cache.write(0, ZEROS, V, batch)


def test_attention_over_pages():
    batch = Batch.create([[2, 1]], [3], [3])
    assert (batch.num_tokens, batch.max_q_len, batch.positions.tolist()) == (3, 3, [0, 1, 2])
    assert (batch.block_tables.tolist(), batch.kv_lens[0], batch.q_lens[0]) == ([[2, 1]], 3, 3)
    pages = write_kv(new_pages(), ZEROS, V, batch)
    out, lse = paged_attention(ZEROS, pages, batch, return_lse=True, implementation="xla")
    np.testing.assert_allclose(out[:, 0, 0], [3, 4.5, 7], rtol=1e-6)
    merged, total = merge_attention(out, lse, 3 * out, lse)
    np.testing.assert_allclose(merged, 2 * out, rtol=1e-6)
    np.testing.assert_allclose(total[:, 0], np.log([2, 4, 6]), rtol=1e-6)


def test_moving_pages():
    pages = KVPages(np.arange(4, dtype=np.float32).repeat(64).reshape(4, 2, 1, 2, 16))
    assert (pages.num_pages, pages.page_size, pages.num_kv_heads, pages.head_dim) == (4, 2, 1, 16)
    assert (pages.dtype, pages.k_scale, pages.v_scale) == (jnp.float32, None, None)
    assert copy_blocks(pages, [3], [0]).data[:, 0, 0, 0, 0].tolist() == [3, 1, 2, 3]
    assert swap_blocks(pages, new_pages(), [3], [1]).data[:, 0, 0, 0, 0].tolist() == [0, 3, 0, 0]


def test_the_rows_of_a_cache():
    cache = new_cache().fork([0, 0]).truncate([3, 2])
    assert (cache.num_pages, cache.page_size, cache.max_seqs, cache.max_seq_len) == (4, 2, 2, 8)
    assert (cache.lengths.tolist(), cache.num_free_pages) == ([3, 2], 2)
    assert cache.block_tables[0, 0] == cache.block_tables[1, 0]
    cache, saved = cache.release([False, True]).swap_out(0)
    cache = cache.swap_in(saved, 1)
    cache.check()
    np.testing.assert_array_equal(cache.gather(0, 1), (ZEROS, V))
    assert isinstance(cache.layers[0], KVPages)
    with pytest.raises(OutOfPagesError) as raised:
        cache.extend([8, 0])
    assert isinstance(raised.value, RuntimeError)


def test_prefix_reuse_and_its_picture():
    matplotlib.use("Agg")
    from matplotlib import pyplot

    from pkvjax.plot import page_map

    tokens = [PROMPT, PROMPT]
    cache = new_cache().publish(tokens, [3, 0])
    assert cache.attach(tokens, [0, 3]).lengths.tolist() == [3, 2]
    assert cache.clear_prefixes().attach(tokens, [0, 3]).lengths.tolist() == [3, 0]
    figure = page_map(cache, labels=["a", "b"], title="Pages")
    assert figure.axes
    pyplot.close(figure)


def test_a_geometry():
    spec = CacheSpec.from_config(CONFIG)
    assert (spec.num_layers, spec.num_q_heads, spec.num_kv_heads, spec.head_dim) == (2, 2, 1, 16)
    assert spec.bytes_per_token(jnp.float32) == 2 * 2 * 16 * 4
    windowed = CacheSpec(2, 2, 1, 16, windows=(4, None))
    assert (windowed.windows, windowed.sliding_window) == ((4, None), 4)
    assert list(windowed.sliding_layers) == [0]


def test_a_layer_of_ones_own():
    attention = PagedAttention(16, 1, implementation="xla", rngs=nnx.Rngs(0))
    y, pages = attention(V[:, 0], new_pages(), Batch.create([[2, 1]], [3], [3]))
    assert y.shape == (3, 16) and np.asarray(pages.data).any(axis=(1, 2, 3, 4)).tolist() == [
        0,
        1,
        1,
        0,
    ]


@pytest.mark.slow
def test_a_model_by_hand(model, greedy):
    assert (model.dtype, model.vocab_size, model.max_context, model.mesh) == (
        jnp.float32,
        258,
        96,
        None,
    )
    untrained = jax.eval_shape(lambda: CausalLM.from_config(CONFIG, seed=1))
    assert untrained.spec == model.spec
    cache = KVCache.create(model.spec, num_pages=1, max_seqs=1, max_seq_len=16, dtype=model.dtype)
    logits, cache = model(PROMPT, *cache.extend([3]))
    assert logits.argmax() == greedy.tokens[0, 0]
    scores = model.score([PROMPT + greedy.tokens[0].tolist()], [6])
    np.testing.assert_allclose(scores[:, 2:], greedy.logprobs, atol=1e-4)


@pytest.mark.slow
def test_decoding(model, greedy):
    assert greedy.lengths.tolist() == [3] and isinstance(greedy.cache, KVCache)
    beams = beam_search(model, [PROMPT], [3], max_new_tokens=3, num_beams=1, length_penalty=0.0)
    assert beams.tokens.ravel().tolist() == greedy.tokens.ravel().tolist()
    assert beams.lengths.ravel().tolist() == [3] and isinstance(beams.cache, KVCache)
    np.testing.assert_allclose(beams.scores.ravel(), greedy.logprobs.sum(), atol=1e-4)


@pytest.mark.slow
def test_text_in_and_out(folder, greedy):
    llm = LLM(folder, dtype=jnp.float32, num_pages=4, max_seqs=1, max_batch_tokens=16)
    assert isinstance(llm.model, CausalLM) and llm.cache.num_pages == 4
    sampling = Sampling(0.0, None, None, None, process_logits=None)
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0, None, None)
    assert (sampling.min_p, sampling.process_logits) == (None, None)

    [result] = llm.generate([PROMPT], max_new_tokens=3, sampling=sampling)
    assert (result.prompt_tokens, result.tokens) == (PROMPT, greedy.tokens[0].tolist())
    assert (result.finish_reason, result.num_cached_tokens) == ("length", 0)
    stats = llm.stats
    assert (stats.generated_tokens, stats.preemptions) == (3, 0)
    assert (
        min(stats.computed_tokens, stats.steps) >= 3 and stats.seconds + stats.compile_seconds > 0
    )

    chunks = list(llm.stream([PROMPT], max_new_tokens=3))
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert [(chunk.index, chunk.token) for chunk in chunks] == [(0, t) for t in result.tokens]
    assert [chunk.finish_reason for chunk in chunks] == [None, None, "length"]
    np.testing.assert_allclose([chunk.logprob for chunk in chunks], result.logprobs, atol=1e-4)


def test_these_programs_call_every_released_name():
    source = Path(__file__).read_text()
    names = json.loads((FOLDER / "signatures.json").read_text())
    called = {name.removesuffix(".__init__").rpartition(".")[2] for name in names} - {"__call__"}
    assert [name for name in called if not re.search(rf"\b{name}\(", source)] == []
