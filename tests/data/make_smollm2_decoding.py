"""Writes smollm2_decoding.json: what transformers decodes from SmolLM2 in float32. Needs torch.

Run it as `python tests/data/make_smollm2_decoding.py`.
"""

import json
from pathlib import Path

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n",
    "Once upon a time",
    "The three primary colours are red, yellow and blue. Mixing red with yellow gives",
]
GREEDY_TOKENS, BEAM_TOKENS, NUM_BEAMS = 20, 12, 3


def greedy(model, ids):
    out = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        max_new_tokens=GREEDY_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = out.sequences[0, len(ids) :].tolist()
    logprobs = [x[0].log_softmax(0)[t].item() for x, t in zip(out.logits, tokens, strict=True)]
    return {"tokens": tokens, "logprobs": [round(x, 6) for x in logprobs]}


def beams(model, ids, eos_ids, length_penalty):
    out = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        max_new_tokens=BEAM_TOKENS,
        num_beams=NUM_BEAMS,
        num_return_sequences=NUM_BEAMS,
        length_penalty=length_penalty,
        eos_token_id=eos_ids or None,
        output_scores=True,
        return_dict_in_generate=True,
    )
    lengths = (out.beam_indices >= 0).sum(1).tolist()
    rows = out.sequences[:, len(ids) :].tolist()
    return {
        "tokens": [row[:length] for row, length in zip(rows, lengths, strict=True)],
        "scores": [round(x, 6) for x in out.sequences_scores.tolist()],
    }


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    prompts = [tokenizer.encode(text) for text in PROMPTS]
    # The full stop is an end token too, so that beams end at many different lengths.
    ends = [tokenizer.eos_token_id, *tokenizer.encode(".")]
    data = {
        "model": MODEL,
        "transformers": transformers.__version__,
        "prompts": prompts,
        "greedy": [greedy(model, ids) for ids in prompts],
        "beam_search": [
            {
                "max_new_tokens": BEAM_TOKENS,
                "num_beams": NUM_BEAMS,
                "eos_ids": eos_ids,
                "length_penalty": penalty,
                "rows": [beams(model, ids, eos_ids, penalty) for ids in prompts],
            }
            for eos_ids, penalty in [([], 1.0), (ends, 1.0), (ends, 0.0), (ends, 2.0)]
        ],
    }
    Path(__file__).with_name("smollm2_decoding.json").write_text(json.dumps(data) + "\n")


if __name__ == "__main__":
    main()
