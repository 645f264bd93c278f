"""Meshes of simulated CPU devices, and a small model to run on them."""

import json
import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import save_file

from pkvjax import Sampling, generate
from tests.models.tiny import seeded_tensor

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 61,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "attention_bias": True,
    "dtype": "float32",
}
PROMPTS = np.random.default_rng(0).integers(61, size=(4, 19), dtype=np.int32)
PROMPT_LENS = np.array([19, 3, 16, 7], np.int32)
KEYS = np.random.default_rng(0).integers(2**32, size=(4, 2), dtype=np.uint32)
# Chunked prefill, and rows that end early.
OPTIONS = {"max_new_tokens": 9, "eos_ids": list(range(6)), "max_batch_tokens": 16}


@jax.jit
def rollouts(model, prompts, lengths, keys, temperature=1.0):
    sampling = Sampling(temperature, top_p=0.9)
    return generate(model, prompts, lengths, n=2, sampling=sampling, key=keys, **OPTIONS)


def cpu_mesh(kind, **sizes):
    """`kind` is the type of every axis, or a tuple with the type of each."""
    shape = tuple(sizes.values())
    devices = np.reshape(jax.devices("cpu")[: np.prod(shape)], shape)
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(shape)
    return Mesh(devices, tuple(sizes), axis_types=kinds)


def put(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def split_pool(pages, mesh, axis):
    return jax.tree.map(lambda x: put(x, mesh, *[None] * (x.ndim // 2), axis), pages)


def heads_per_device(pages):
    return pages.data.addressable_shards[0].data.shape[2]


def collectives(compiled):
    """The result type and the name of each collective in a compiled program."""
    names = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-[a-z]+"
    return re.findall(rf"= (\S+|\(.*?\)) ({names})(?:-start)?\(", compiled.as_text())


def save_checkpoint(folder):
    """CONFIG with seeded weights, whose biases and norms are not trivial."""
    matrices = {"q": (128, 24), "k": (64, 24), "v": (64, 24), "o": (24, 128)}
    parts = {f"self_attn.{x}_proj.weight": shape for x, shape in matrices.items()}
    parts |= {f"self_attn.{x}_proj.bias": shape[:1] for x, shape in matrices.items()}
    parts |= {f"mlp.{x}_proj.weight": (40, 24) for x in ("gate", "up")}
    parts |= {"mlp.down_proj.weight": (24, 40)}
    parts |= {f"{x}_layernorm.weight": (24,) for x in ("input", "post_attention")}
    shapes = {f"model.layers.0.{name}": shape for name, shape in parts.items()}
    shapes |= {f"{name}.weight": (61, 24) for name in ("model.embed_tokens", "lm_head")}
    shapes |= {"model.norm.weight": (24,)}
    save_file({n: seeded_tensor(n, s) for n, s in shapes.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder
