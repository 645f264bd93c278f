"""Write adapters.json and adapters.npz: LoRA on the tiny models, as PEFT and transformers run it.

Each adapter is made and saved by PEFT, then loaded and saved again by pkvjax. The logits are those
of PEFT's own model, of PEFT on our `save_adapter`, and of transformers on our `save_pretrained`.

Needs torch and peft. From the repository's root: python -m tests.data.make_adapter_references
With the names of some cases as arguments, the others stay as they are.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from safetensors.numpy import load_file

from pkvjax import CausalLM
from tests.data.make_family_references import build
from tests.models import tiny

WEIGHTS = "adapter_model.safetensors"
CASES = {
    "llama2": {"target_modules": "all-linear", "r": 4, "lora_alpha": 8, "lora_dropout": 0.1},
    "qwen3": {"target_modules": ["q_proj", "v_proj"], "r": 3, "use_rslora": True},
    "gemma3": {
        "target_modules": r".*\.(k|o|up|down)_proj",
        "exclude_modules": ["1.mlp.down_proj"],
        "r": 2,
        "rank_pattern": {"up_proj": 5},
        "alpha_pattern": {"layers.0.self_attn.k_proj": 3},
    },
    "phi3": {"target_modules": ["qkv_proj", "gate_up_proj"], "layers_to_transform": [0], "r": 2},
    "smollm3": {"target_modules": ["k_proj"], "r": 2},
    "olmo3": {"target_modules": ["q_proj", "k_proj"], "r": 2},
    "gemma4": {"target_modules": ["k_proj", "v_proj"], "r": 2},
    "gemma4-e": {"target_modules": "all-linear", "r": 2},
    "youtu": {"target_modules": "all-linear", "r": 2},
    "qwen3.5": {"target_modules": "all-linear", "r": 2, "rank_pattern": {"in_proj_z": 3}},
    "qwen3.5-moe": {"target_modules": ["in_proj_z", "in_proj_a", "shared_expert_gate"], "r": 2},
    "qwen3-next": {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"], "r": 2},
    # After the family and a plus, these say what else they adapt.
    "llama2+ends": {"target_modules": ["embed_tokens", "lm_head", "v_proj"], "r": 2},
    "qwen3+ends": {"target_modules": ["embed_tokens", "lm_head"], "r": 2, "lora_alpha": 3},
    "qwen3+whole": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "norm"]},
    "llama2+whole": {"target_modules": "all-linear", "modules_to_save": ["lm_head", "1.mlp"]},
    "qwen3-moe+experts": {"target_modules": "all-linear", "r": 2},
    "qwen3-moe+whole": {"target_modules": ["q_proj"], "modules_to_save": ["gate", "experts"]},
    "mixtral+experts": {"target_modules": ["w1", "w2", "w3", "gate"], "r": 2},
    "gpt-oss+experts": {
        "target_modules": ["q_proj"],
        "target_parameters": ["mlp.experts.gate_up_proj", "1.mlp.experts.down_proj"],
        "r": 3,
    },
    "deepseek-v3+experts": {"target_modules": ["down_proj", "gate"], "r": 2},
    "gemma4-moe+experts": {
        "target_modules": ["router.proj"],
        "target_parameters": ["experts.gate_up_proj"],
        "r": 2,
    },
}


@torch.no_grad()
def logits_of(model, family):
    """After the first row of the family's references."""
    tokens = torch.tensor(tiny.references()[family]["tokens"][:1])
    return model.eval()(input_ids=tokens, use_cache=False).logits[0, -1].numpy()


def read_config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def run(name, folder):
    family, config = name.partition("+")[0], peft.LoraConfig(task_type="CAUSAL_LM", **CASES[name])
    model = peft.get_peft_model(build(family), config)
    state = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    shapes = {name: list(x.shape) for name, x in state.items()}
    tensors = {name: torch.from_numpy(x) for name, x in tiny.adapter_tensors(shapes).items()}
    peft.set_peft_model_state_dict(model, tensors)
    model.save_pretrained(folder / "theirs", save_embedding_layers=False)
    assert load_file(folder / "theirs" / WEIGHTS).keys() == shapes.keys()

    ours = CausalLM.from_pretrained(tiny.save(folder / "base", family), adapter=folder / "theirs")
    ours.save_adapter(folder / "ours")
    ours.save_pretrained(folder / "merged", max_shard_bytes=200_000)
    options = {"attn_implementation": "eager"}
    models = (
        model,
        peft.AutoPeftModelForCausalLM.from_pretrained(folder / "ours", **options),
        transformers.AutoModelForCausalLM.from_pretrained(folder / "merged", **options),
    )
    case = {
        "config": read_config(folder / "theirs"),
        "shapes": shapes,
        "our_config": read_config(folder / "ours") | {"base_model_name_or_path": None},
    }
    saved = {n: list(x.shape) for n, x in load_file(folder / "ours" / WEIGHTS).items()}
    case |= {} if saved == shapes else {"our_shapes": saved}
    return case, np.stack([logits_of(each, family) for each in models])


def main(families):
    cases, logits = {}, {}
    if families:
        cases, logits = tiny.adapters(), dict(np.load(tiny.DATA / "adapters.npz"))
    for family in families or CASES:
        with tempfile.TemporaryDirectory() as folder:
            cases[family], logits[family] = run(family, Path(folder))
    lines = [f"{json.dumps(family)}: {json.dumps(case)}" for family, case in cases.items()]
    (tiny.DATA / "adapters.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    np.savez_compressed(tiny.DATA / "adapters.npz", **logits)


if __name__ == "__main__":
    main(sys.argv[1:])
