"""SmolLM2's perplexity with a float32, a bfloat16 and an fp8 cache, and with fp8 weights.

It computes in float32, so storage is all that differs. The text is cut into rows that are scored
apart, and every key and value is read back from the cache. The default text is the language
reference that ships with Python, which differs a little between versions.

With `--kernels` it compares just the weights, in bfloat16. On Hopper the fp8 kernels then round the
tokens too, if the model's matrices are as large as those of SmolLM2-1.7B.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from pkvjax import CausalLM, KVCache
from pkvjax.hub.source import Source
from pkvjax.text.tokenizer import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FP8 = jnp.float8_e4m3fn


def run(model: CausalLM, row: np.ndarray, **options: object) -> tuple[float, KVCache]:
    """A row's mean loss, and its cache."""
    length = len(row) - 1
    cache = KVCache.create(
        model.spec, num_pages=-(-length // 16), max_seqs=1, max_seq_len=length, **options
    )
    cache, batch = cache.extend([length])
    h, cache = model.hidden(model.embed(row[:-1]), cache, batch)
    logprobs = jax.nn.log_softmax(model.logits(h))
    return -float(logprobs[np.arange(length), row[1:]].mean()), cache


def calibrated_scales(model: CausalLM, row: np.ndarray) -> dict[str, np.ndarray]:
    """Scales that put each head's largest key and value on `row` at half of fp8's range."""
    _, cache = run(model, row, dtype=jnp.float32)
    largest = np.stack([np.abs(pages.data).max(axis=(0, 3, 4)) for pages in cache.layers])
    scales = 2 * largest / float(jnp.finfo(FP8).max)
    return {"k_scale": scales[:, 0], "v_scale": scales[:, 1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="results")
    parser.add_argument("--small", action="store_true", help="one short row")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to score")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--kernels", action="store_true")
    args = parser.parse_args()
    num_rows, length = (1, 64) if args.small else (4, 512)

    folder = Source(args.model).weights()
    dtype, implementation = (jnp.bfloat16, None) if args.kernels else (jnp.float32, "xla")
    model = CausalLM.from_pretrained(folder, dtype=dtype, implementation=implementation)
    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    ids, needed = Tokenizer(folder).encode(text), (num_rows + 1) * (length + 1)
    if len(ids) < needed:
        parser.error(f"the text has {len(ids)} tokens, and {needed} are needed")
    *rows, held_out = np.array(ids[:needed], np.int32).reshape(num_rows + 1, -1)

    plain = np.dtype(dtype).name
    caches: dict[str, dict[str, object]] = {plain: {"dtype": dtype}}
    if not args.kernels:
        caches["bfloat16"], caches["fp8, scales of 1"] = {"dtype": jnp.bfloat16}, {"dtype": FP8}
        caches["fp8, calibrated"] = {"dtype": FP8, **calibrated_scales(model, held_out)}
    cases = {name: (model, options) for name, options in caches.items()}
    cases["fp8 weights"], results = (model.quantize("fp8"), caches[plain]), {}
    for name, (each, options) in cases.items():
        results[name] = math.exp(np.mean([run(each, row, **options)[0] for row in rows]))
        change = results[name] / results[plain] - 1
        print(f"{name:<18}{results[name]:>9.3f}{change:>+9.2%}", flush=True)
    timing.save(args.out, "perplexity", {"tokens": num_rows * length, "perplexity": results})


if __name__ == "__main__":
    main()
