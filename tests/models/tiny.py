"""Tiny checkpoints of every family, whose weights come from a seed.

tests/data/make_family_references.py runs them in transformers and stores what it saw.
"""

import json
import zlib
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.shapes import QWEN3_5_9B

DATA = Path(__file__).parents[1] / "data"
PROMPT_LENGTHS = (13, 5)
NEW_TOKENS = 12
MIXTURES = ["qwen3-moe", "gpt-oss", "deepseek-v3", "gemma4-moe", "qwen3.5-moe", "qwen3-next"]
MIXTURES += ["mixtral", "glm4-moe", "glm4-moe-lite"]
HYBRIDS = ["qwen3.5", "qwen3.5-moe", "qwen3-next"]
# For `from_config`: the least that has both kinds of layer, and that two devices can share.
HYBRID_CONFIG = {
    "model_type": "qwen3_5_text",
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "max_position_embeddings": 1024,
}
MTP = {
    "mtp.fc.weight": np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).reshape(128, -1),
    "mtp.norm.weight": np.linspace(0, 1, 7, dtype=np.float32),
}
SHARED_LENGTH = 61  # of `long_rows`
# How long those two rows are after each step: prefill, decode and idle, around 64 and 128 tokens.
LONG_STEPS = [(61, 70), (62, 71), (63, 72), (64, 72), (65, 127), (66, 128), (126, 129)]
LONG_STEPS += [(127, 130), (128, 131), (129, 132), (130, 133), (140, 134)]


def seeded_tensor(name, shape):
    """Values that bfloat16 holds exactly, and large enough for attention to be peaked."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) == 3:
        values /= np.sqrt(shape[2])
    elif len(shape) == 2:
        values *= (1.5 if "self_attn" in name else 1.0) / np.sqrt(shape[1])
    elif name.endswith("A_log"):
        values = 1.5 * values - 3  # so that some heads remember past a chunk of 64 tokens
    else:
        values = 0.3 * values + ("norm" in name or "scal" in name)
    # Not by a cast: versions of ml_dtypes disagree on how float64 rounds to bfloat16.
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(fraction * 256) / 256, exponent).astype(np.float32)


def digest(folder):
    """For each tensor of a checkpoint, its product with a direction that its name seeds."""
    tensors = load_file(Path(folder, "model.safetensors"))
    return {
        name: float(np.vdot(x, seeded_tensor(name[::-1], x.shape))) for name, x in tensors.items()
    }


def references():
    """For each family: its config.json, its tensors' shapes, and two rows of greedy tokens.

    A mixture also has the `digest` of the gradient of the first row's log-probability. A
    hybrid has that of both `long_rows`, as "long_gradient".
    """
    return json.loads((DATA / "families.json").read_text())


def reference_logits(family):
    """[rows, NEW_TOKENS, vocab]: the logits from which each new token was chosen."""
    with np.load(DATA / "families.npz") as stored:
        return stored[family]


def long_rows():
    """Two rows of tokens that begin alike."""
    rows = np.random.RandomState(0).randint(96, size=(2, 140))
    rows[1, :SHARED_LENGTH] = rows[0, :SHARED_LENGTH]
    return [row[:length].tolist() for row, length in zip(rows, LONG_STEPS[-1], strict=True)]


def long_reference(family, part):
    """Of a hybrid on `long_rows`: the "logits" after `LONG_STEPS`, or the padded "logprobs"."""
    return reference_logits(f"{family} {part}")


def tensors(family):
    shapes = references()[family]["shapes"]
    return {name: seeded_tensor(name, shape) for name, shape in shapes.items()}


def save(folder, family, weights=None, **config_changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(references()[family]["config"] | config_changes))
    save_file(tensors(family) if weights is None else weights, folder / "model.safetensors")
    return folder


def stacked_experts(tensors, names=("gate_proj", "up_proj", "down_proj")):
    for prefix in {name.partition(".experts.")[0] for name in tensors if ".experts." in name}:
        count = sum(name.startswith(f"{prefix}.experts.") for name in tensors) // 3
        gate, up, down = (
            [tensors.pop(f"{prefix}.experts.{i}.{x}.weight") for i in range(count)] for x in names
        )
        tensors[f"{prefix}.experts.gate_up_proj"] = np.hstack([gate, up])
        tensors[f"{prefix}.experts.down_proj"] = np.stack(down)
    return tensors


def save_as_published(folder, family, class_name):
    """A Qwen3.5 inside a multimodal model, with stacked experts and with `MTP`."""
    weights, text = stacked_experts(tensors(family)), references()[family]["config"]
    weights = {name.replace("model.", "model.language_model.", 1): x for name, x in weights.items()}
    save(folder, family, weights | MTP | {"model.visual.merger.norm.weight": np.ones(3, "float32")})
    del text["architectures"]
    config = {
        "model_type": text["model_type"].removesuffix("_text"),
        "architectures": [f"{class_name}ForConditionalGeneration"],
        "text_config": text | {"mtp_num_hidden_layers": 1},
        "tie_word_embeddings": text["tie_word_embeddings"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def adapters():
    """For some families, an adapter: its config and shapes as PEFT saved them, and our config.

    tests/data/make_adapter_references.py stores these.
    """
    return json.loads((DATA / "adapters.json").read_text())


def adapter_tensors(shapes):
    return {name: seeded_tensor(name, shape) / 4 for name, shape in shapes.items()}


def save_adapter(folder, family, weights=None, **config_changes):
    folder.mkdir(exist_ok=True)
    case = adapters()[family]
    (folder / "adapter_config.json").write_text(json.dumps(case["config"] | config_changes))
    weights = adapter_tensors(case["shapes"]) if weights is None else weights
    save_file(weights, folder / "adapter_model.safetensors")
    return folder


KERNELS_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
# One layer of each kind at the widths of Qwen3.5-9B, which the kernels take.
WIDE_HYBRID = QWEN3_5_9B | {"num_hidden_layers": 2, "vocab_size": 9216}
WIDE_HYBRID["layer_types"] = ["linear_attention", "full_attention"]
