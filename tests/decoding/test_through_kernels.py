"""A small bfloat16 model decoding on the GPU, checked by scoring its output teacher-forced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import CausalLM, KVCache, Sampling, beam_search, generate

pytestmark = pytest.mark.gpu

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
PROMPTS = np.random.default_rng(0).integers(64, size=(3, 70), dtype=np.int32)
PROMPT_LENS = np.array([70, 3, 32], np.int32)
NEW, COPIES = 20, 4


def through_kernels(decode):
    """The model and what `decode` makes of it, once its program is seen to work in place."""
    model = CausalLM.from_config(CONFIG, dtype=jnp.bfloat16, seed=0)
    cache = KVCache.create(model.spec, num_pages=2**15, max_seqs=3 * COPIES, max_seq_len=128)
    options = {"max_new_tokens": NEW, "eos_ids": [1, 2], "max_batch_tokens": 64}
    lowered = jax.jit(
        lambda model, lengths, cache: decode(model, PROMPTS, lengths, cache=cache, **options),
        donate_argnums=2,
    ).lower(model, PROMPT_LENS, cache)
    assert "mosaic_gpu" in lowered.as_text()
    compiled = lowered.compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.layers[0].data.nbytes
    out = compiled(model, PROMPT_LENS, cache)
    out.cache.check()
    return model, out


def teacher_forced(model, tokens, lengths):
    """The log-probabilities of each row's new tokens, from one pass without a decode loop."""
    starts = np.repeat(PROMPT_LENS, COPIES)
    places = starts[:, None] + np.arange(NEW)
    texts = np.pad(np.repeat(PROMPTS, COPIES, axis=0), ((0, 0), (0, NEW)))
    np.put_along_axis(texts, places, np.reshape(tokens, (-1, NEW)), axis=1)
    logprobs = model.score(texts, starts + np.ravel(lengths))
    return np.take_along_axis(np.asarray(logprobs), places - 1, axis=1)


def test_generate():
    def decode(*args, **options):
        sampling = Sampling(1.0, top_k=40, top_p=0.95)
        return generate(*args, n=COPIES, sampling=sampling, key=jax.random.key(0), **options)

    model, out = through_kernels(decode)
    assert out.lengths.min() < out.lengths.max() == NEW
    want = teacher_forced(model, out.tokens, out.lengths)
    np.testing.assert_allclose(out.logprobs, want, atol=0.2)


def test_beam_search():
    model, out = through_kernels(lambda *args, **kw: beam_search(*args, num_beams=COPIES, **kw))
    assert (np.diff(out.scores) <= 0).all()
    want = teacher_forced(model, out.tokens, out.lengths).sum(axis=1) / np.ravel(out.lengths)
    np.testing.assert_allclose(np.ravel(out.scores), want, atol=0.1)
