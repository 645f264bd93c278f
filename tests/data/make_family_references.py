"""Write families.json and families.npz: tiny models of each family, run by transformers.

Needs torch. From the repository's root: python -m tests.data.make_family_references
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file

from tests.models import tiny

# head_dim is not hidden_size / heads, wherever a family has the field.
COMMON = {
    "vocab_size": 96,
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
SHORT = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + i / 8 for i in range(24)],
    "long_factor": [4.0] * 24,
}
GEMMA = {"sliding_window": 7, "query_pre_attn_scalar": 40}
CASES = {
    "llama2": ("llama", {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | SHORT, "tie_word_embeddings": True}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama-yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SHORT}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "nemo": ("mistral", {"sliding_window": None, "head_dim": 128, "rope_theta": 1e6}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "gemma": ("gemma", {"num_key_value_heads": 1, "head_dim": 256}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 5.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi3": ("phi3", {"sliding_window": 7, "hidden_size": 384, "head_dim": None}),
    "phi3-longrope": (
        "phi3",
        {"rope_parameters": LONGROPE, "hidden_size": 256, "head_dim": None} | SHORT,
    ),
}


def build(family):
    model_type, changes = CASES[family]
    fields = json.loads(json.dumps(COMMON | changes))
    if fields["head_dim"] is None:
        del fields["head_dim"]
    config = transformers.AutoConfig.for_model(model_type, **fields)
    # Only the eager attention applies Gemma 2's soft cap.
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        parameter.data = torch.from_numpy(tiny.seeded_tensor(name, parameter.shape))
    return model.eval()


@torch.no_grad()
def greedy(model, prompt):
    tokens, logits = list(prompt), []
    for _ in range(tiny.NEW_TOKENS):
        logits.append(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].numpy())
        tokens.append(int(logits[-1].argmax()))
    return tokens, np.stack(logits)


def main():
    described, logits = {}, {}
    for family in CASES:
        model = build(family)
        rng = np.random.RandomState(0)
        prompts = [rng.randint(COMMON["vocab_size"], size=n).tolist() for n in tiny.PROMPT_LENGTHS]
        rows, logits[family] = zip(*(greedy(model, prompt) for prompt in prompts), strict=True)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            saved = load_file(Path(folder, "model.safetensors"))
            described[family] = {
                "config": json.loads(Path(folder, "config.json").read_text()),
                "shapes": {name: tensor.shape for name, tensor in saved.items()},
                "tokens": rows,
            }
    lines = [f"{json.dumps(family)}: {json.dumps(case)}" for family, case in described.items()]
    (tiny.DATA / "families.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    np.savez_compressed(tiny.DATA / "families.npz", **logits)


if __name__ == "__main__":
    main()
