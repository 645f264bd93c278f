"""Write families.json and families.npz: tiny models of each family, run by transformers.

Needs torch. From the repository's root: python -m tests.data.make_family_references
With the names of some families as arguments, the others stay as they are.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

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
GEMMA4 = {
    "sliding_window": 7,
    "final_logit_softcapping": 5.0,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 128,
    "vocab_size_per_layer_input": 96,
}
YARN = {"rope_type": "yarn", "factor": 4.0} | SHORT
LATENT = {
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "head_dim": None,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 64}
LINEAR, FULL = "linear_attention", "full_attention"
HYBRID = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "layer_types": [LINEAR, FULL],
}
MROPE = {"rope_type": "default", "mrope_section": [3, 3, 2], "mrope_interleaved": True}
GATED_EXPERTS = EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 48}
CASES = {
    "llama2": ("llama", {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | SHORT, "tie_word_embeddings": True}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama-yarn": ("llama", {"rope_parameters": YARN}),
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
    "smollm3": (
        "smollm3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 7},
    ),
    "olmo3": (
        "olmo3",
        {
            "sliding_window": 7,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_scaling": YARN,
        },
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 0,
            "num_key_value_heads": 4,
            "num_global_key_value_heads": 2,
            "attention_k_eq_v": True,
        },
    ),
    "gemma4-e": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 6,
            "layer_types": GEMMA4["layer_types"] * 3,
            "num_kv_shared_layers": 4,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 16,
        },
    ),
    "youtu": ("youtu", LATENT | {"q_lora_rank": 48, "attention_bias": True}),
    "youtu-yarn": (
        "youtu",
        LATENT
        | {
            "q_lora_rank": None,
            "rope_interleave": False,
            "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        },
    ),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"num_experts": 8, "norm_topk_prob": True}),
    "qwen3-moe-mixed": (
        "qwen3_moe",
        EXPERTS
        | {"num_experts": 5, "num_hidden_layers": 4, "decoder_sparse_step": 2}
        | {"mlp_only_layers": [3], "use_sliding_window": True, "sliding_window": 7},
    ),
    "gpt-oss": (
        "gpt_oss",
        {
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "intermediate_size": 64,
            "sliding_window": 7,
            "swiglu_limit": 1.25,
            "rope_parameters": YARN | {"truncate": False, "rope_theta": 150000.0},
        },
    ),
    "deepseek-v3": (
        "deepseek_v3",
        LATENT
        | EXPERTS
        | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
        | {"first_k_dense_replace": 1, "q_lora_rank": 48},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 6}
        | {"top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "qwen3.5": (
        "qwen3_5_text",
        HYBRID
        | {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR]}
        | {"rope_parameters": MROPE, "tie_word_embeddings": True, "mtp_num_hidden_layers": 1},
    ),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID | GATED_EXPERTS | {"intermediate_size": None}),
    "qwen3-next": (
        "qwen3_next",
        HYBRID
        | GATED_EXPERTS
        | {"mlp_only_layers": [1], "norm_topk_prob": False, "attention_bias": True}
        | {"linear_conv_kernel_dim": 3},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 5, "intermediate_size": 64, "sliding_window": 7}),
    "olmo2": ("olmo2", {}),
    "granite": (
        "granite",
        {"attention_multiplier": 0.2, "residual_multiplier": 0.6, "embedding_multiplier": 3.0}
        | {"logits_scaling": 0.5, "tie_word_embeddings": True, "mlp_bias": True},
    ),
    "ministral3": (
        "ministral3",
        {
            "rope_parameters": YARN
            | {"original_max_position_embeddings": 6, "llama_4_scaling_beta": 0.4}
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e4}
        },
    ),
    "glm4-moe": (
        "glm4_moe",
        EXPERTS
        | {"n_routed_experts": 6, "routed_scaling_factor": 2.5}
        | {"use_qk_norm": True, "attention_bias": True},
    ),
    "glm4-moe-lite": (
        "glm4_moe_lite",
        LATENT
        | EXPERTS
        | {"n_routed_experts": 6, "q_lora_rank": 48, "mlp_layer_types": ["sparse", "dense"]},
    ),
}


def build(family):
    model_type, changes = CASES[family]
    fields = json.loads(json.dumps(COMMON | changes))
    for name in ("head_dim", "intermediate_size"):
        if fields[name] is None:
            del fields[name]
    config = transformers.AutoConfig.for_model(model_type, **fields)
    # Only the eager attention applies Gemma 2's soft cap.
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    # The seeds go by a checkpoint's names, and a model in memory has others for its experts.
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config, **options).save_pretrained(folder)
        path = Path(folder, "model.safetensors")
        tensors = {name: tiny.seeded_tensor(name, x.shape) for name, x in load_file(path).items()}
        save_file(tensors, path)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    model.name_or_path = model.config.name_or_path = ""
    return model.eval()


@torch.no_grad()
def greedy(model, prompt):
    tokens, logits = list(prompt), []
    for _ in range(tiny.NEW_TOKENS):
        logits.append(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].numpy())
        tokens.append(int(logits[-1].argmax()))
    return tokens, np.stack(logits)


def logits_and_logprobs(model, tokens):
    tokens = torch.tensor(tokens)
    logits = model(tokens[None], use_cache=False).logits[0]
    return logits, logits[:-1].log_softmax(dim=1).gather(1, tokens[1:, None])[:, 0]


@torch.no_grad()
def on_long_rows(model):
    logits, logprobs = zip(*(logits_and_logprobs(model, x) for x in tiny.long_rows()), strict=True)
    ends = zip(logits, np.transpose(tiny.LONG_STEPS), strict=True)
    return {
        "logits": np.stack([row[lengths - 1].numpy() for row, lengths in ends]),
        "logprobs": torch.nn.utils.rnn.pad_sequence(logprobs, batch_first=True).numpy(),
    }


def gradient_digest(model, rows, folder):
    """This leaves the gradient in the place of the model's weights, to be saved as they are."""
    sum(logits_and_logprobs(model, tokens)[1].sum() for tokens in rows).backward()
    for x in model.state_dict(keep_vars=True).values():
        x.data = torch.zeros_like(x) if x.grad is None else x.grad
    model.save_pretrained(folder)
    return {name: round(x, 5) for name, x in tiny.digest(folder).items()}


def main(families):
    described, logits = {}, {}
    if families:
        described, logits = tiny.references(), dict(np.load(tiny.DATA / "families.npz"))
    for family in families or CASES:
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
            if family in tiny.MIXTURES:
                described[family]["gradient"] = gradient_digest(model, rows[:1], folder)
            if family in tiny.HYBRIDS:
                model = build(family)
                logits |= {f"{family} {part}": x for part, x in on_long_rows(model).items()}
                gradient = gradient_digest(model, tiny.long_rows(), folder)
                described[family]["long_gradient"] = gradient
    lines = [f"{json.dumps(family)}: {json.dumps(case)}" for family, case in described.items()]
    (tiny.DATA / "families.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    np.savez_compressed(tiny.DATA / "families.npz", **logits)


if __name__ == "__main__":
    main(sys.argv[1:])
