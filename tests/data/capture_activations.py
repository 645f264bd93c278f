"""Captures the q, k and v of a few layers of SmolLM2-135M-Instruct, after RoPE, on real text.

Needs torch and transformers:  python tests/data/capture_activations.py
The model is by Hugging Face, under the Apache 2.0 licence.
"""

from pathlib import Path

import numpy as np
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (0, 14, 29)
NUM_TOKENS = 160
TEXT = (
    "The ferry left the harbour at ten past six, with 41 passengers, two bicycles and a crate of "
    "hens. Fog lay on the water, so the pilot steered by the bell on the outer rock and counted "
    "the seconds between its strokes. Halfway across, a boy asked her how she knew where the "
    'island was. "I don\'t," she said. "I know where it was yesterday, and it seldom moves." '
    "He wrote that in his notebook, under a list of prices: tea 2.50, bun 1.75, return ticket "
    "12.00. When the fog lifted, the island stood exactly where the pilot had left it, and the "
    "hens, who had complained all the way from the harbour, fell silent. The boy counted the "
    "passengers as they walked up the slipway and found, to his alarm, that there were now 42."
)


def main():
    captured = {}

    def capture(module, q, k, v, *args, **kwargs):
        if module.layer_idx in LAYERS:
            for name, x in zip("qkv", (q, k, v), strict=True):
                captured[f"{name}{module.layer_idx}"] = x[0].transpose(0, 1).half().numpy()
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    AttentionInterface.register("capture", capture)
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="capture"
    )
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        model(tokens[:, :NUM_TOKENS])
    np.savez_compressed(Path(__file__).with_name("smollm2_activations.npz"), **captured)


if __name__ == "__main__":
    main()
