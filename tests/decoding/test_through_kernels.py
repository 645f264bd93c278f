"""Small bfloat16 models decoding on the GPU, checked by scoring their output teacher-forced."""

import dataclasses
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pkvjax import CacheSpec, CausalLM, KVCache, PagedAttention, Sampling, beam_search, generate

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


class Scanned(nnx.Module):
    """A user's model, which scans over a stacked cache. It scores unrolled, on a plain one."""

    dtype, vocab_size, max_context = jnp.bfloat16, 64, 128

    def __init__(self, window):
        # Wide enough for the matmul kernels, which then get slices of the stacked weights.
        layers = [
            PagedAttention(2048, 16, 2, window=window, dtype=self.dtype, rngs=nnx.Rngs(seed))
            for seed in range(2)
        ]
        self.layers = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
        self.embedding = nnx.Param(jax.random.normal(jax.random.key(0), (64, 2048), self.dtype))
        self.head = nnx.Param(jax.random.normal(jax.random.key(1), (2048, 64)) / 64)
        self.spec = CacheSpec(2, 16, 2, 128, windows=[window] * 2, stacked=True)

    def logits(self, tokens, cache, batch):
        def block(carry, scanned):
            (x, cache), (index, layer) = carry, scanned
            y, cache = layer(x, cache, batch, layer=index)
            return (x + y, cache), None

        carry = self.embedding[...][tokens], cache
        if len(cache.layers) == 1:
            carry, _ = jax.lax.scan(block, carry, (jnp.arange(2), self.layers))
        else:
            for index in range(2):
                carry, _ = block(carry, (index, jax.tree.map(itemgetter(index), self.layers)))
        return carry[0] @ self.head[...], carry[1]

    def __call__(self, tokens, cache, batch):
        logits, cache = self.logits(tokens, cache, batch)
        return logits[jnp.cumsum(batch.q_lens) - 1], cache

    def score(self, texts, lengths):
        rows, width = texts.shape
        spec = dataclasses.replace(self.spec, stacked=False)
        cache = KVCache.create(spec, num_pages=8 * rows, max_seqs=rows, max_seq_len=128)
        logits, _ = jax.jit(Scanned.logits)(self, texts.ravel(), *cache.extend([width] * rows))
        logprobs = jax.nn.log_softmax(logits).reshape(rows, width, -1)
        chosen = np.take_along_axis(np.asarray(logprobs[:, :-1]), texts[:, 1:, None], 2)[..., 0]
        return np.where(np.arange(1, width) < lengths[:, None], chosen, 0)


MODELS = {
    "ours": lambda: CausalLM.from_config(CONFIG, dtype=jnp.bfloat16, seed=0),
    "scanned": lambda: Scanned(window=None),
    "scanned-with-freed-windows": lambda: Scanned(window=20),
}


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]()


def through_kernels(model, decode):
    """What `decode` makes of the model, once its program is seen to work in place."""
    sizes = {"num_pages": 2**15, "max_seqs": 3 * COPIES, "max_seq_len": 128}
    cache = KVCache.create(model.spec, **sizes, free_windows=any(model.spec.windows))
    options = {"max_new_tokens": NEW, "eos_ids": [1, 2], "max_batch_tokens": 64}
    lowered = jax.jit(
        lambda model, lengths, cache: decode(model, PROMPTS, lengths, cache=cache, **options),
        donate_argnums=2,
    ).lower(model, PROMPT_LENS, cache)
    assert "mosaic_gpu" in lowered.as_text()
    compiled = lowered.compile()
    layer_bytes = sum(pool.data.nbytes for pool in cache.layers) // model.spec.num_layers
    assert compiled.memory_analysis().temp_size_in_bytes < layer_bytes
    out = compiled(model, PROMPT_LENS, cache)
    out.cache.check()
    return out


def teacher_forced(model, tokens, lengths):
    """The log-probabilities of each row's new tokens, from one pass without a decode loop."""
    starts = np.repeat(PROMPT_LENS, COPIES)
    places = starts[:, None] + np.arange(NEW)
    texts = np.pad(np.repeat(PROMPTS, COPIES, axis=0), ((0, 0), (0, NEW)))
    np.put_along_axis(texts, places, np.reshape(tokens, (-1, NEW)), axis=1)
    logprobs = model.score(texts, starts + np.ravel(lengths))
    return np.take_along_axis(np.asarray(logprobs), places - 1, axis=1)


def test_generate(model):
    def decode(*args, **options):
        sampling = Sampling(1.0, top_k=40, top_p=0.95)
        return generate(*args, n=COPIES, sampling=sampling, key=jax.random.key(0), **options)

    out = through_kernels(model, decode)
    assert out.lengths.min() < out.lengths.max() == NEW
    want = teacher_forced(model, out.tokens, out.lengths)
    np.testing.assert_allclose(out.logprobs, want, atol=0.2)


def test_beam_search(model):
    out = through_kernels(model, lambda *args, **kw: beam_search(*args, num_beams=COPIES, **kw))
    assert (np.diff(out.scores) <= 0).all()
    want = teacher_forced(model, out.tokens, out.lengths).sum(axis=1) / np.ravel(out.lengths)
    np.testing.assert_allclose(np.ravel(out.scores), want, atol=0.1)
