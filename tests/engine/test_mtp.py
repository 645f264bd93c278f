"""Qwen's head for multi-token prediction, against a dense version of it in a checkpoint's terms."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from pkvjax import Batch, CausalLM, KVCache, KVPages, Sampling
from pkvjax.layers import fp8
from pkvjax.layers.weights import Weight
from pkvjax.models.mtp import load_mtp, narrow_head
from pkvjax.ops.backend import Backend
from pkvjax.ops.matmul import Operands, matmul
from tests.engine.test_drafts import check_same
from tests.engine.tiny_llm import engine
from tests.kernels.backends import kernel_backend
from tests.models import tiny
from tests.ops.test_matmul import config_of

CONFIG = tiny.references()["qwen3.5"]["config"]


def head_tensors(family="qwen3.5"):
    """One more layer like the model's own that attends, and the parts around it."""
    config, shapes = (tiny.references()[family][part] for part in ("config", "shapes"))
    own, size = (
        f"model.layers.{config['layer_types'].index('full_attention')}.",
        config["hidden_size"],
    )
    shapes = {n.replace(own, "mtp.layers.0."): x for n, x in shapes.items() if n.startswith(own)}
    shapes |= {
        f"mtp.{n}.weight": [size] for n in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    shapes["mtp.fc.weight"] = [size, 2 * size]
    return {name: tiny.seeded_tensor(name, shape) for name, shape in shapes.items()}


def save(folder, tensors, family="qwen3.5"):
    return tiny.save(folder, family, tiny.tensors(family) | jax.device_get(tensors))


@jax.numpy_rank_promotion("allow")
def dense_head(tensors, outputs, embedded, positions, mask):
    """Place `i` has the model's normed output at token `i`, and the embedding of token `i + 1`."""
    count, dim, rope = len(outputs), CONFIG["head_dim"], CONFIG["rope_parameters"]

    def norm(name, x):
        scale = jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + CONFIG["rms_norm_eps"])
        return x * scale * (1 + tensors[f"mtp.{name}.weight"])

    def linear(name, x):
        return x @ tensors[f"mtp.{name}.weight"].T

    def turned(x):
        pairs = int(dim * rope["partial_rotary_factor"]) // 2
        angles = positions[:, None, None] * rope["rope_theta"] ** -(np.arange(pairs) / pairs)
        (a, b, rest), cos, sin = jnp.split(x, [pairs, 2 * pairs], 2), np.cos(angles), np.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], 2)

    both = norm("pre_fc_norm_embedding", embedded), norm("pre_fc_norm_hidden", outputs)
    x = linear("fc", jnp.concatenate(both, 1))
    y, own = norm("layers.0.input_layernorm", x), "layers.0.self_attn."
    q, gate = jnp.split(linear(own + "q_proj", y).reshape(count, -1, 2 * dim), 2, axis=2)
    k, v = (linear(f"{own}{part}_proj", y).reshape(count, -1, dim) for part in "kv")
    q, k = turned(norm(own + "q_norm", q)), turned(norm(own + "k_norm", k))
    heads = jax.nn.dot_product_attention(q, k, v, mask=mask[None]) * jax.nn.sigmoid(gate)
    x += linear(own + "o_proj", heads.reshape(count, -1))
    y, own = norm("layers.0.post_attention_layernorm", x), "layers.0.mlp."
    gated = jax.nn.silu(linear(own + "gate_proj", y)) * linear(own + "up_proj", y)
    return norm("norm", x + linear(own + "down_proj", gated))


def test_the_head_matches_the_dense_one(tmp_path):
    model = CausalLM.from_pretrained(save(tmp_path, tensors := head_tensors()))
    outputs, embedded = np.float32(np.random.default_rng(0).normal(size=(2, 21, 96)))
    sizes = {"num_kv_heads": CONFIG["num_key_value_heads"], "head_dim": CONFIG["head_dim"]}
    pages = KVPages.create(num_pages=2, page_size=16, dtype=jnp.float32, **sizes)
    previous, batch = np.roll(outputs, 1, axis=0), Batch.create([[1, 0]], [21], [21])
    found, _ = jax.jit(lambda head: head(embedded, previous, pages, batch))(load_mtp(model))
    causal = np.arange(20), np.tri(20, dtype=bool)
    want = jax.jit(lambda: dense_head(tensors, outputs[:-1], embedded[1:], *causal))()
    np.testing.assert_allclose(found[1:], want, atol=1e-4)


def test_a_head_that_is_missing_or_misshapen_is_refused(tmp_path):
    with pytest.raises(ValueError, match="draft is 'mtp', but this Qwen3_5ForCausalLM has no head"):
        engine(save(tmp_path / "none", {}), draft="mtp")
    model = CausalLM.from_pretrained(
        folder := save(tmp_path / "odd", {"mtp.fc.weight": np.ones(11, "f4")})
    )
    with pytest.raises(ValueError, match=r"not a head of one layer .* missing: mtp\."):
        engine(model, draft="mtp")
    shutil.rmtree(folder)
    with pytest.raises(FileNotFoundError, match=r"odd no longer has the model's mtp\.\*"):
        engine(model, draft="mtp")


def test_a_mixture_has_a_head_of_experts(tmp_path):
    tensors = head_tensors("qwen3.5-moe")
    head = load_mtp(CausalLM.from_pretrained(save(tmp_path, tensors, "qwen3.5-moe")))
    want = tensors["mtp.layers.0.mlp.experts.1.down_proj.weight"]
    np.testing.assert_array_equal(head.layer.mlp.experts.down.weight[1], want)


@pytest.mark.slow
def test_a_trained_heads_drafts_are_accepted(tmp_path, monkeypatch):
    """The dense head learns the model's greedy replies, three tokens ahead."""
    model, start, length = CausalLM.from_pretrained(save(tmp_path, head_tensors())), 8, 40
    sizes = {"max_seq_len": 64}
    options = {"sampling": Sampling(), "max_new_tokens": length - start}
    prompts, plain = np.random.default_rng(0).integers(96, size=(2, start)), engine(model, **sizes)
    texts = np.array([x.prompt_tokens + x.tokens for x in plain.generate(prompts, **options)])
    cache = KVCache.create(model.spec, num_pages=6, max_seqs=2, max_seq_len=48, dtype=jnp.float32)
    embedded = model.embed(texts.ravel())
    outputs = model.vocabulary.norm(model.hidden(embedded, *cache.extend([length] * 2))[0])
    outputs, embedded = (x.reshape(2, length, -1) for x in (outputs, embedded))
    matrix = tiny.tensors("qwen3.5").get("lm_head.weight", model.vocabulary.embedding[...])

    def loss(tensors, outputs, embedded, text):
        """A draft sees the text's keys up to its own place, and those of the drafts before it."""
        count, total = length - 4, 0
        inputs, (depth, place) = outputs[:count], np.divmod(np.arange(3 * count), count)
        is_own = (place[None] == place[:, None]) & (depth[None] <= depth[:, None])
        mask = is_own | ((place[None] <= place[:, None]) & (depth[None] == 0))
        for ahead in range(1, 4):
            positions = (place + depth)[: (n := ahead * count)]
            found = dense_head(tensors, inputs, embedded[positions + 1], positions, mask[:n, :n])
            inputs, targets = jnp.concatenate([inputs, found[-count:]]), text[ahead + 1 :][:count]
            losses = optax.losses.softmax_cross_entropy_with_integer_labels(
                found[-count:] @ matrix.T, targets
            )
            total += losses[start - 1 :].mean()
        return total

    def step(_, carry):
        each = jax.vmap(loss, (None, 0, 0, 0))
        gradient = jax.grad(lambda x: each(x, outputs, embedded, texts).sum())(carry[0])
        updates, state = optimiser.update(gradient, carry[1])
        return optax.apply_updates(carry[0], updates), state

    untrained = engine(model, draft="mtp", num_draft_tokens=3, **sizes)
    assert check_same(untrained, plain, prompts, **options) < 0.2
    optimiser = optax.adam(3e-3)
    tensors, _ = jax.lax.fori_loop(0, 60, step, (head_tensors(), optimiser.init(head_tensors())))
    llm = engine(save(tmp_path, tensors), draft="mtp", num_draft_tokens=3, **sizes)
    assert check_same(llm, plain, prompts, **options | {"max_new_tokens": 29}) == 1
    assert llm.stats.accepted_tokens > 36
    narrow = fp8.quantized(matrix, Weight(("",), matrix.shape[:1], matrix.shape[1]), None)
    monkeypatch.setattr("pkvjax.engine.drafts.setup.narrow_head", lambda _: narrow)
    llm = engine(save(tmp_path, tensors), draft="mtp", num_draft_tokens=3, **sizes)
    assert check_same(llm, plain, prompts, **options | {"max_new_tokens": 29}) > 0.8


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16])
def test_the_narrow_head_gives_nearly_the_models_logits(rows):
    config = config_of("llama3") | {"vocab_size": 8192}
    model = CausalLM.from_config(config, dtype=jnp.bfloat16)
    x = jax.random.normal(jax.random.key(0), (rows, config["hidden_size"]), jnp.bfloat16)
    with kernel_backend("hopper"):
        found = matmul(Operands(x, narrow_head(model)), Backend())
    wanted = model.vocabulary.logits_of_normed(x)
    assert 0 < jnp.linalg.norm(found - wanted) < 0.05 * jnp.linalg.norm(wanted)
