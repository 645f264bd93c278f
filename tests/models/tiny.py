"""Tiny checkpoints of every family, whose weights come from a seed.

tests/data/make_family_references.py runs them in transformers and stores what it saw.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

DATA = Path(__file__).parents[1] / "data"
PROMPT_LENGTHS = (13, 5)
NEW_TOKENS = 12
MIXTURES = ["qwen3-moe", "gpt-oss", "deepseek-v3", "gemma4-moe"]


def seeded_tensor(name, shape):
    """Values that bfloat16 holds exactly, and large enough for attention to be peaked."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) == 3:
        values /= np.sqrt(shape[2])
    elif len(shape) == 2:
        values *= (1.5 if "self_attn" in name else 1.0) / np.sqrt(shape[1])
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

    A mixture also has the `digest` of the gradient of the first row's log-probability.
    """
    return json.loads((DATA / "families.json").read_text())


def reference_logits(family):
    """[rows, NEW_TOKENS, vocab]: the logits from which each new token was chosen."""
    with np.load(DATA / "families.npz") as stored:
        return stored[family]


def tensors(family):
    shapes = references()[family]["shapes"]
    return {name: seeded_tensor(name, shape) for name, shape in shapes.items()}


def save(folder, family, weights=None, **config_changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(references()[family]["config"] | config_changes))
    save_file(tensors(family) if weights is None else weights, folder / "model.safetensors")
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
