"""`pkvjax generate`: runs the prompts and writes what comes of them."""

import functools
import sys
import time
from argparse import Namespace
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from pkvjax.cli.info import device_name
from pkvjax.cli.output import write, write_json
from pkvjax.cli.prompt_files import Prompt
from pkvjax.decoding.beam import beam_search
from pkvjax.decoding.sampling import Sampling
from pkvjax.engine.llm import LLM
from pkvjax.engine.loading import Loaded, load
from pkvjax.engine.progress import Stats
from pkvjax.engine.requests import check_count
from pkvjax.engine.results import Completion
from pkvjax.engine.sizing import implementation_by_layer
from pkvjax.text.detokenizer import detokenize
from pkvjax.text.encoding import Tokens, encode

# On a CPU, this many prompt tokens pass through the decode step sooner than prefill compiles.
_SHORT_PROMPT = 128
_BEAMS_AT_ONCE = 32
_SAMPLE_FIELDS = ("text", "tokens", "logprobs", "finish_reason", "num_cached_tokens")


def generate(args: Namespace) -> None:
    sampling = Sampling(args.temperature or 0.0, args.top_k, args.top_p, args.min_p)
    check_count(len(args.prompts), args.n)
    options = {name: getattr(args, name) for name in ("revision", "adapter", "dtype")}
    loaded = load(args.model, tokenizer=args.model, **options)
    model, contents = loaded.model, [_content(p, args, loaded) for p in args.prompts]
    if args.chat_template_kwargs and not any(isinstance(c[0], dict) for c in contents):
        raise ValueError("--chat-template-kwargs is given, but no prompt is a chat. Leave it out.")
    prompts = [
        encode(
            prompt.origin,
            content,
            loaded.tokenizer,
            vocab_size=model.vocab_size,
            max_seq_len=model.max_context,
            max_new_tokens=args.max_new_tokens,
            chat_template_kwargs=args.chat_template_kwargs,
        )
        for prompt, content in zip(args.prompts, contents, strict=True)
    ]
    if args.num_beams is None:
        stats = _sample(args, loaded, prompts, sampling)
    else:
        stats = _search(args, loaded, prompts)
    choices = implementation_by_layer(model.spec, model.dtype, model.dtype, args.page_size)
    implementation = " and ".join(sorted({name for name, _ in choices})) or "no"
    accepted = f"{stats.accepted_tokens} of {stats.drafted_tokens} drafts accepted, "
    print(
        f"{device_name()}, {implementation} attention, {model.dtype}: "
        f"{stats.generated_tokens} tokens "
        f"at {stats.generated_tokens / stats.seconds:.1f} tokens/s, "
        f"{accepted * (args.draft is not None)}"
        f"after {stats.compile_seconds:.0f} s of compilation",
        file=sys.stderr,
    )


def _content(prompt: Prompt, args: Namespace, loaded: Loaded) -> Any:
    """The prompt, as a conversation and with a system message if the flags ask for that."""
    content = prompt.content
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    has_template = loaded.tokenizer and loaded.tokenizer.has_chat_template
    is_chat = bool(system or args.chat_template_kwargs or has_template)
    if isinstance(content, str) and (is_chat if args.chat is None else args.chat):
        content = [{"role": "user", "content": content}]
    if isinstance(content[0], dict) and content[0].get("role") != "system":
        content = system + content
    return content


def _sample(args: Namespace, loaded: Loaded, prompts: list[Tokens], sampling: Sampling) -> Stats:
    count, longest = len(prompts) * args.n, max(map(len, prompts))
    is_short = count == 1 and longest <= _SHORT_PROMPT and jax.default_backend() == "cpu"
    llm = LLM(
        loaded,
        num_pages=args.num_pages,
        page_size=args.page_size,
        max_seq_len=longest + args.max_new_tokens,
        max_seqs=1 if count == 1 else None,
        max_batch_tokens=1 if is_short and args.draft is None else None,
        prefix_caching=len(prompts) > 1,
        draft=args.draft,
    )
    options = {name: getattr(args, name) for name in ("max_new_tokens", "n", "seed", "stop")}
    options["skip_special_tokens"] = not args.keep_special_tokens
    if count == 1 and not args.json:
        for chunk in llm.stream(prompts, sampling=sampling, **options):
            write(chunk.text or "")
        write("\n")
    else:
        _show_in_order(args, llm, llm.submit(prompts, sampling=sampling, **options))
    return llm.stats


def _show_in_order(args: Namespace, llm: LLM, ids: list[int]) -> None:
    """Writes each sample as soon as it and all those before it have finished."""
    finished: dict[int, Completion] = {}
    with tqdm(ids, unit=" samples", disable=None, leave=False) as bar:
        for index, id in enumerate(bar):
            while id not in finished:
                finished.update(llm.step())
            result = finished.pop(id)
            fields = {name: getattr(result, name) for name in _SAMPLE_FIELDS}
            with tqdm.external_write_mode():
                _show(args, index // args.n, index % args.n, fields)


def _search(args: Namespace, loaded: Loaded, prompts: list[Tokens]) -> Stats:
    """Beam search, a few prompts at a time, all padded to the shape of one compilation."""
    rows = min(max(_BEAMS_AT_ONCE // args.num_beams, 1), len(prompts))
    tokens = np.zeros((rows, max(map(len, prompts))), np.int32)
    lengths = np.ones(rows, np.int32)
    model, tokenizer, eos_ids, _ = loaded
    assert tokenizer is not None
    search = functools.partial(
        beam_search,
        max_new_tokens=args.max_new_tokens,
        num_beams=args.num_beams,
        length_penalty=1.0 if args.length_penalty is None else args.length_penalty,
        eos_ids=tuple(sorted(eos_ids)),
    )
    start = time.perf_counter()
    compiled = jax.jit(search).lower(model, tokens, lengths).compile()
    stats = Stats(compile_seconds=time.perf_counter() - start)
    for first in range(0, len(prompts), rows):
        group = prompts[first : first + rows]
        for row, prompt in enumerate(group):
            tokens[row, : len(prompt)], lengths[row] = prompt, len(prompt)
        *results, cache = compiled(model, tokens, lengths)
        cache.check()  # under `jit` an error waits there
        beams, sizes, scores = jax.device_get(results)
        del cache  # before the next group makes its own
        for row, rank in np.ndindex(len(group), args.n):
            if ids := beams[row, rank, : sizes[row, rank]].tolist():
                stats.generated_tokens += len(ids)
                ended, skips = ids[-1] in eos_ids, not args.keep_special_tokens
                text = detokenize(
                    tokenizer, group[row], ids, ended=ended, skip_special_tokens=skips
                )
                fields = {
                    "text": text,
                    "tokens": ids,
                    "score": float(scores[row, rank]),
                    "finish_reason": "stop" if ended else "length",
                }
                _show(args, first + row, rank, fields)
    stats.seconds = time.perf_counter() - start - stats.compile_seconds
    return stats


def _show(args: Namespace, index: int, sample: int, fields: dict[str, Any]) -> None:
    origin, content = args.prompts[index]
    if args.json:
        write_json({"index": index, "sample": sample, "prompt": content} | fields)
    elif len(args.prompts) * args.n == 1:
        write(fields["text"] + "\n")
    else:
        kind = "sample" if args.num_beams is None else "beam"
        which = f", {kind} {sample + 1}" if args.n > 1 else ""
        write(f"==> {origin}{which} <==\n{fields['text']}\n\n")
