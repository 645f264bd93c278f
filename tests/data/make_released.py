"""Stores what version 0.1.0 promised: its signatures, and the `nnx.state` of tiny models.

The files in tests/data/released came from running this with pkvjax at commit 506e176:

    PYTHONPATH=<a checkout of that commit> python tests/data/make_released.py

Never make them again from later code. They stand for the programs and files that users have.
"""

import functools
import inspect
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pkvjax
from pkvjax.plot import page_map

FOLDER = Path(__file__).with_name("released")
SIZES = {
    "vocab_size": 24,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "max_position_embeddings": 32,
}
CONFIGS = {
    # Every bias, and an output matrix of its own.
    "llama": SIZES
    | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": False,
    },
    # Norms of queries, keys and outputs, which store their gain less 1, and a tied embedding.
    "gemma3": SIZES
    | {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": 4,
        "sliding_window": 3,
        "layer_types": ["sliding_attention", "full_attention"],
        "tie_word_embeddings": True,
    },
}
LAYER = {"hidden_size": 16, "num_q_heads": 4, "num_kv_heads": 2, "use_bias": True, "qk_norm": True}
PROMPTS = [[3, 17, 8, 21, 5, 11], [9, 2, 14]]


def default_of(parameter):
    """The default as JSON, or for a class or an object the name of its class."""
    value = parameter.default
    if value is None or isinstance(value, bool | int | float | str | tuple):
        return value
    return value.__name__ if isinstance(value, type) else type(value).__name__


def parameters_of(function):
    return [
        {"name": p.name, "kind": p.kind.name}
        | ({} if p.default is p.empty else {"default": default_of(p)})
        for p in inspect.signature(function).parameters.values()
    ]


def callables():
    """Every public function, constructor and method, by its path under `pkvjax`."""
    yield "plot.page_map", page_map
    for name in pkvjax.__all__:
        thing = getattr(pkvjax, name)
        if not isinstance(thing, type):
            yield name, thing
            continue
        # These are raised, or made only by their class methods.
        if name not in ("Batch", "CausalLM", "KVCache", "OutOfPagesError"):
            yield f"{name}.__init__", thing.__init__
        for member, value in vars(thing).items():
            public = member == "__call__" or not member.startswith(("_", "tree_"))
            if public and (inspect.isfunction(value) or isinstance(value, classmethod)):
                yield f"{name}.{member}", getattr(thing, member)


def train(module):
    """Gives every weight values of its own, and returns them by path."""
    rng, arrays = np.random.default_rng(0), {}
    for path, variable in nnx.to_flat_state(nnx.state(module)):
        values = 0.4 * rng.standard_normal(variable.shape, np.float32)
        arrays["/".join(map(str, path))] = values
        variable[...] = jnp.asarray(values)
    return arrays


def logits_of(model):
    cache = pkvjax.KVCache.create(
        model.spec, num_pages=2, max_seqs=2, max_seq_len=8, page_size=8, dtype=jnp.float32
    )
    cache, batch = cache.extend([len(prompt) for prompt in PROMPTS])
    return model(np.concatenate(PROMPTS), cache, batch)[0]


def output_of(layer):
    pages = pkvjax.KVPages.create(
        num_pages=1, page_size=8, num_kv_heads=2, head_dim=4, dtype=jnp.float32
    )
    x = np.cos(np.arange(5 * 16, dtype=np.float32) ** 2 % 7).reshape(5, 16)
    return layer(x, pages, pkvjax.Batch.create([[0]], [5], [5]))[0]


def modules():
    """By name: a function that makes an untrained module, and one that gives its result."""
    options = {"dtype": jnp.float32, "implementation": "xla"}
    made = {
        name: (functools.partial(pkvjax.CausalLM.from_config, config, **options), logits_of)
        for name, config in CONFIGS.items()
    }

    def layer():
        return pkvjax.PagedAttention(**LAYER, **options, rngs=nnx.Rngs(0))

    return made | {"paged_attention": (layer, output_of)}


def main():
    FOLDER.mkdir(exist_ok=True)
    lines = [f'"{name}": {json.dumps(parameters_of(f))}' for name, f in sorted(callables())]
    (FOLDER / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name, (make, result_of) in modules().items():
        module = make()
        state = train(module)
        np.savez(FOLDER / f"{name}.npz", result=jax.device_get(result_of(module)), **state)


if __name__ == "__main__":
    main()
