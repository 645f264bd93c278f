"""A tiny checkpoint with a tokenizer of single bytes, and engines that share compiled shapes."""

import contextlib
import json

import jax
import numpy as np
import tokenizers
from flax import nnx
from safetensors.numpy import save_file

from pkvjax import LLM
from tests.engine.insides import page_tables
from tests.models.tiny import seeded_tensor

END = 256
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 258,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 96,
    "tie_word_embeddings": False,
    "eos_token_id": END,
    "dtype": "float32",
}
TEMPLATE = "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}<s>"
SIZES = {"num_pages": 32, "page_size": 4, "max_seqs": 4, "max_batch_tokens": 16}


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", "<s>"])
    return tokenizer


def save_checkpoint(folder):
    shapes = {"model.embed_tokens": (258, 32), "lm_head": (258, 32), "model.norm": (32,)}
    for layer in range(2):
        parts = {f"mlp.{name}_proj": (32, 32) for name in ("gate", "up", "down")}
        parts |= {f"self_attn.{x}_proj": (16 if x in "kv" else 32, 32) for x in "qkvo"}
        parts |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    weights = {f"{name}.weight": seeded_tensor(name, shape) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def engine(model, **options):
    return LLM(model, **SIZES | options)


def trained(model, rank, *, seed, size=0.1, **options):
    """The model with LoRA that has an effect."""
    model, rng = model.with_lora(rank, seed=seed, **options), np.random.default_rng(seed)
    lora = nnx.state(model, nnx.LoRAParam)
    noise = jax.tree.map(lambda x: np.float32(size * rng.normal(size=x.shape)), lora)
    nnx.update(model, jax.tree.map(lambda x, y: x + y, lora, noise))
    return model


def random_prompts(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(256, size=length).tolist() for length in lengths]


def tokens_of(results):
    return [result.tokens for result in results]


def scored(model, results):
    """Each result's log-probabilities by teacher forcing, which uses no engine and no KVCache."""
    texts = [result.prompt_tokens + result.tokens for result in results]
    padded = np.zeros((len(texts) + -len(texts) % 16, 96), np.int32)
    for row, text in zip(padded, texts, strict=False):
        row[: len(text)] = text
    scores = np.concatenate([model.score(rows, [96] * 16) for rows in padded.reshape(-1, 16, 96)])
    return [
        row[len(result.prompt_tokens) - 1 : len(text) - 1]
        for row, result, text in zip(scores, results, texts, strict=False)
    ]


def check_logprobs(model, results, atol=1e-3):
    got = np.concatenate([result.logprobs for result in results])
    np.testing.assert_allclose(got, np.concatenate(scored(model, results)), atol=atol)


def check_idle(llm):
    """Every page is free, exactly once, and no row is left."""
    for table in page_tables(llm):
        assert table.num_free == table.num_pages
        assert sorted(table.free.tolist()) == list(range(table.num_pages))
        assert not np.asarray(table.lengths).any()
        assert (np.asarray(table.block_tables) == -1).all()


@contextlib.contextmanager
def compilations(caplog):
    """Gives a list that on exit holds the log lines of what was compiled."""
    lines = []
    caplog.clear()
    with jax.log_compiles():
        yield lines
    lines += [message for message in caplog.messages if message.startswith("Compiling")]
