"""Tiny checkpoints of every family, whose weights come from a seed.

tests/data/make_family_references.py runs them in transformers and stores what it saw.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

DATA = Path(__file__).parents[1] / "data"
PROMPT_LENGTHS = (13, 5)
NEW_TOKENS = 12


def seeded_tensor(name, shape):
    """Values that bfloat16 holds exactly, and large enough for attention to be peaked."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) == 2:
        values *= (1.5 if "self_attn" in name else 1.0) / np.sqrt(shape[1])
    else:
        values = 0.3 * values + ("norm" in name)
    # Not by a cast: versions of ml_dtypes disagree on how float64 rounds to bfloat16.
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(fraction * 256) / 256, exponent).astype(np.float32)


def references():
    """For each family: its config.json, its tensors' shapes, and two rows of greedy tokens."""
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
