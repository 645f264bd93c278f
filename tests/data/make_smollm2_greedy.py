"""Write smollm2_greedy.json: SmolLM2's greedy tokens in float32, by transformers.

Needs torch. From the repository's root: python -m tests.data.make_smollm2_greedy
"""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 12
TEXTS = [
    "The capital of France is",
    "def fibonacci(n):\n    if n <  2:",
    "<|im_start|>user\nWhy does an operating system split memory into pages?<|im_end|>\n"
    "<|im_start|>assistant\n",
]


def main():
    tokenizer = tokenizers.Tokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    cases = []
    for text in TEXTS:
        prompt = tokenizer.encode(text).ids
        ids = torch.tensor([prompt])
        out = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False
        )
        cases.append({"text": text, "prompt": prompt, "tokens": out[0, len(prompt) :].tolist()})
    lines = ",\n".join(map(json.dumps, cases))
    Path(__file__).with_name("smollm2_greedy.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
