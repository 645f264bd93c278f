"""Writes harness.json: what the harness's class for transformers gives on the tests' own tasks.

It needs torch, accelerate and lm-eval. Run it as `python -m tests.data.make_harness`.
"""

import json
import tempfile
from pathlib import Path

from tests.engine.tiny_llm import save_checkpoint

PATH = Path(__file__).with_name("harness.json")
MAX_LENGTH = 48
DOCUMENTS = [
    {"question": "Two and two?", "choices": ["four", "five", "vier, würde ich sagen"], "answer": 0},
    {
        "question": "A question so long that its start is cut off, " * 2,
        "choices": ["a", "b"],
        "answer": 1,
    },
    {"question": "Ends in a space ", "choices": ["yes", "no"], "answer": 1},
]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    },
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_target": "question"},
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["e", "</s>"], "max_gen_toks": 12, "do_sample": False},
    },
}


def responses(model, folder):
    """For each task, the model's answers to the harness's requests, in order."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    (path := folder / "documents.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    data = {"data_files": {"test": str(path)}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    tasks = [{"task": x, "doc_to_text": "question"} | common | own for x, own in TASKS.items()]
    manager = TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0)
    samples = {name: [x["filtered_resps"] for x in results["samples"][name]] for name in TASKS}
    return json.loads(json.dumps(samples))


if __name__ == "__main__":
    from lm_eval.models.huggingface import HFLM

    with tempfile.TemporaryDirectory() as name:
        folder = save_checkpoint(Path(name))
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
        theirs = HFLM(name, max_length=MAX_LENGTH, device="cpu", dtype="float32")
        PATH.write_text(json.dumps(responses(theirs, folder), indent=1) + "\n")
