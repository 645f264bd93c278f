"""What `pkvjax generate` and `pkvjax info` do, given checked arguments."""

import dataclasses
import functools
import json
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pkvjax.attention.dispatch import default_implementation
from pkvjax.cache.capacity import format_bytes
from pkvjax.cache.spec import CacheSpec
from pkvjax.cli.prompt_files import Prompt
from pkvjax.decoding.beam import beam_search
from pkvjax.decoding.sampling import Sampling
from pkvjax.engine.detokenizer import detokenize
from pkvjax.engine.encoding import Tokens, encode
from pkvjax.engine.llm import LLM
from pkvjax.engine.progress import Stats
from pkvjax.engine.requests import check_count, check_length
from pkvjax.hub.config import end_tokens, read_config
from pkvjax.hub.files import Source
from pkvjax.hub.tokenizer import Tokenizer
from pkvjax.models.causal_lm import CausalLM
from pkvjax.models.families import read_architecture
from pkvjax.models.weights import default_dtype

# On a CPU, this many prompt tokens pass through the decode step sooner than prefill compiles.
_SHORT_PROMPT = 128
_BEAMS_AT_ONCE = 32


def generate(args: Namespace) -> None:
    sampling = Sampling(args.temperature or 0.0, args.top_k, args.top_p, args.min_p)
    check_count(len(args.prompts), args.n)
    source = Source(args.model)
    folder = source.text()
    model = CausalLM.from_pretrained(source.weights(), dtype=args.dtype)
    tokenizer = Tokenizer(folder)
    prompts = [_encode(prompt, args, model, tokenizer) for prompt in args.prompts]
    if args.num_beams is None:
        stats = _sample(args, model, folder, prompts, sampling)
    else:
        stats = _search(args, model, folder, prompts, tokenizer)
    implementation, _ = _implementation(model.spec, model.dtype, args.page_size)
    sys.stdout.flush()
    print(
        f"{_device()}, {implementation} attention, {model.dtype}: {stats.generated_tokens} tokens "
        f"at {stats.generated_tokens / stats.seconds:.1f} tokens/s, "
        f"after {stats.compile_seconds:.0f} s of compilation",
        file=sys.stderr,
    )


def _encode(prompt: Prompt, args: Namespace, model: CausalLM, tokenizer: Tokenizer) -> Tokens:
    origin, content = prompt
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    is_chat = args.chat or system or (args.chat is None and tokenizer.has_chat_template)
    if is_chat and isinstance(content, str):
        content = [{"role": "user", "content": content}]
    if isinstance(content[0], dict) and content[0].get("role") != "system":
        content = system + content
    longest = model.max_context
    tokens = encode(origin, content, tokenizer, vocab_size=model.vocab_size, max_seq_len=longest)
    check_length(origin, len(tokens), args.max_new_tokens, longest)
    return tokens


def _sample(
    args: Namespace, model: CausalLM, folder: Path, prompts: list[Tokens], sampling: Sampling
) -> Stats:
    count, longest = len(prompts) * args.n, max(map(len, prompts))
    is_short = count == 1 and longest <= _SHORT_PROMPT and jax.default_backend() == "cpu"
    llm = LLM(
        model,
        tokenizer=folder,
        num_pages=args.num_pages,
        page_size=args.page_size,
        max_seq_len=longest + args.max_new_tokens,
        max_seqs=1 if count == 1 else None,
        max_batch_tokens=1 if is_short else None,
        prefix_caching=len(prompts) > 1,
    )
    options = {name: getattr(args, name) for name in ("max_new_tokens", "n", "seed", "stop")}
    if count == 1 and not args.json:
        for chunk in llm.stream(prompts, sampling=sampling, **options):
            print(chunk.text, end="", flush=True)
        print()
    else:
        for index, result in enumerate(llm.generate(prompts, sampling=sampling, **options)):
            fields = {
                name: value for name, value in vars(result).items() if name != "prompt_tokens"
            }
            _show(args, index // args.n, index % args.n, fields)
    return llm.stats


def _search(
    args: Namespace, model: CausalLM, folder: Path, prompts: list[Tokens], tokenizer: Tokenizer
) -> Stats:
    """Beam search, a few prompts at a time, all padded to the shape of one compilation."""
    rows = min(max(_BEAMS_AT_ONCE // args.num_beams, 1), len(prompts))
    tokens = np.zeros((rows, max(map(len, prompts))), np.int32)
    lengths = np.ones(rows, np.int32)
    eos_ids = (*end_tokens(folder), *([] if tokenizer.eos_id is None else [tokenizer.eos_id]))
    search = functools.partial(
        beam_search,
        max_new_tokens=args.max_new_tokens,
        num_beams=args.num_beams,
        length_penalty=1.0 if args.length_penalty is None else args.length_penalty,
        eos_ids=eos_ids,
    )
    start = time.perf_counter()
    compiled = jax.jit(lambda *xs: search(*xs)[:3]).lower(model, tokens, lengths).compile()
    stats = Stats(compile_seconds=time.perf_counter() - start)
    for first in range(0, len(prompts), rows):
        group = prompts[first : first + rows]
        for row, prompt in enumerate(group):
            tokens[row, : len(prompt)], lengths[row] = prompt, len(prompt)
        beams, sizes, scores = jax.device_get(compiled(model, tokens, lengths))
        for row, rank in np.ndindex(len(group), args.n):
            if ids := beams[row, rank, : sizes[row, rank]].tolist():
                stats.generated_tokens += len(ids)
                fields = {
                    "text": detokenize(tokenizer, group[row], ids, ended=ids[-1] in eos_ids),
                    "tokens": ids,
                    "score": float(scores[row, rank]),
                    "finish_reason": "stop" if ids[-1] in eos_ids else "length",
                }
                _show(args, first + row, rank, fields)
    stats.seconds = time.perf_counter() - start - stats.compile_seconds
    return stats


def _show(args: Namespace, index: int, sample: int, fields: dict[str, Any]) -> None:
    origin, content = args.prompts[index]
    if args.json:
        print(json.dumps({"index": index, "sample": sample, "prompt": content} | fields))
    elif len(args.prompts) * args.n == 1:
        print(fields["text"])
    else:
        kind = "sample" if args.num_beams is None else "beam"
        which = f", {kind} {sample + 1}" if args.n > 1 else ""
        print(f"==> {origin}{which} <==\n{fields['text']}\n")


def info(args: Namespace) -> None:
    config = read_config(args.model)
    spec = CacheSpec.from_config(args.model)
    saved = config.get("dtype", "torch_dtype") or "float32"
    dtype = jax.numpy.dtype(args.dtype or default_dtype(saved))
    implementation, reason = _implementation(spec, dtype, args.page_size)
    try:
        read_architecture(config, None)
        refusal = None
    except ValueError as error:
        refusal = str(error)
    token_bytes = spec.bytes_per_token(dtype)
    if args.json:
        facts = {"model": args.model} | dataclasses.asdict(spec)
        facts |= {"dtype": dtype.name, "bytes_per_token": token_bytes, "device": _device()}
        facts |= {"implementation": implementation, "reason": reason, "cannot_generate": refusal}
        print(json.dumps(facts))
        return
    window = f"{spec.sliding_window} tokens on {len(spec.sliding_layers)} layers"
    lines = {
        "model": args.model,
        "layers": spec.num_layers,
        "query heads": spec.num_q_heads,
        "KV heads": spec.num_kv_heads,
        "head_dim": spec.head_dim,
        "window": window if spec.sliding_layers else "none",
        "dtype": dtype.name,
        "bytes a token": f"{token_bytes} ({format_bytes(token_bytes)})",
        "page": f"{args.page_size} tokens ({format_bytes(args.page_size * token_bytes)})",
        "device": _device(),
        "implementation": f"{implementation}, because {reason}",
        "generation": "supported" if refusal is None else f"not supported: {refusal}",
    }
    for name, value in lines.items():
        print(f"{name:<16}{value}")


def _implementation(spec: CacheSpec, dtype: np.dtype, page_size: int) -> tuple[str, str]:
    return default_implementation(
        q_dtype=dtype, pool_dtype=dtype, head_dim=spec.head_dim, page_size=page_size
    )


def _device() -> str:
    device = jax.local_devices()[0]
    return "cpu" if device.platform == "cpu" else f"{device.device_kind} ({device.platform})"
