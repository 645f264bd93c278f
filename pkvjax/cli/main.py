"""The `pkvjax` command: its arguments and its errors. Each subcommand has a file."""

import argparse
import contextlib
import io
import json
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NoReturn

from pkvjax.cli.output import write
from pkvjax.cli.prompt_files import FORMATS, Prompt, read_prompts

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_INTERRUPTED = "\npkvjax: interrupted\n"
_DTYPES = ("float32", "bfloat16", "float16")
_SAMPLING_FLAGS = ("temperature", "top_k", "top_p", "min_p")


def main(argv: list[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    parser = _parser()
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model can write characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if args.command == "generate":
            _check_flags(parser, args)
            args.prompts = _prompts(parser, args)
        _run(args)
    except KeyboardInterrupt:
        write(_INTERRUPTED, sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has what it wanted. Python would complain as it flushes on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, TypeError, ArithmeticError, MemoryError, RuntimeError) as error:
        message = " ".join(str(error).split()) or type(error).__name__
        write(f"pkvjax: error: {message}\n", sys.stderr)
        return 1
    return 0


def _run(args: argparse.Namespace) -> None:
    """Works in another thread, so that Ctrl-C is heard while XLA compiles or computes."""
    pool = ThreadPoolExecutor(1)
    job = pool.submit(_work, args)
    pool.shutdown(wait=False)
    try:
        # A signal that goes to another thread does not wake this one, which has to handle it.
        while not job.done():
            wait([job], timeout=0.1)
        job.result()
    except KeyboardInterrupt:
        if job.done():
            raise
        # Nothing stops a computation, and an orderly exit would wait for it.
        with contextlib.suppress(OSError, KeyboardInterrupt):
            sys.stdout.flush()
            write(_INTERRUPTED, sys.stderr)
        os._exit(130)


def _work(args: argparse.Namespace) -> None:
    # JAX and Flax take seconds to import, which help and mistakes should not wait for.
    from pkvjax.cli.generate import generate
    from pkvjax.cli.info import info

    {"generate": generate, "info": info}[args.command](args)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"pkvjax: error: {message}. See '{self.prog} --help'.\n")


def _at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, got {text}")
        return int(text)

    return integer


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(
        f"""must be a JSON object such as '{{"enable_thinking": false}}', got {text!r:.80}"""
    )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="pkvjax", description="Paged attention for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    generate = commands.add_parser("generate", help="continue or answer prompts")
    info = commands.add_parser("info", help="show a model's cache geometry and how it would run")
    positive = _at_least(1)

    add = generate.add_argument_group("prompts").add_argument
    add("prompts", nargs="*", metavar="PROMPT", help="with none, standard input is read")
    add("-f", "--file", help="prompts as lines of text, JSON or CSV; - is standard input")
    add("--format", choices=FORMATS, help="default: by the file's name and content")
    add(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="send text as a user's message (default: if the model has a chat template)",
    )
    add("--system", metavar="TEXT", help="a system message to put before it")
    add(
        "--chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help="options of the chat template, such as tools or enable_thinking",
    )

    add = generate.add_argument_group("decoding").add_argument
    add("--max-new-tokens", type=positive, default=128, metavar="N", help="default: %(default)s")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--keep-special-tokens", action="store_true", help="such as the markers of reasoning")
    add("--temperature", type=float, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=positive, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="keep the likeliest tokens that reach P")
    add("--min-p", type=float, metavar="P", help="drop tokens under P times the likeliest")
    add("--seed", type=_at_least(0), default=0, help="default: %(default)s")
    add("-n", type=positive, default=1, help="samples, or best beams, for each prompt")
    add("--num-beams", type=positive, metavar="N", help="use beam search")
    add("--length-penalty", type=float, metavar="X", help="for beam search (default: 1)")

    generate.add_argument(
        "-m", "--model", default=DEFAULT_MODEL, help="hub name or folder (default: %(default)s)"
    )
    generate.add_argument("--adapter", help="hub name or folder of a LoRA adapter from PEFT")
    generate.add_argument(
        "--draft",
        help="guess ahead, for speed: ngram, mtp, or a smaller model's hub name or folder",
    )
    generate.add_argument(
        "--num-pages", type=positive, metavar="N", help="default: from free memory"
    )
    info.add_argument("model", metavar="MODEL", help="hub name, folder or config.json")
    for command in (generate, info):
        add = command.add_argument
        add("--revision", help="a hub name's branch, tag or commit (default: main)")
        add("--dtype", choices=_DTYPES, help="default: the checkpoint's, or float32 on a CPU")
        add("--page-size", type=positive, default=16, metavar="N", help="default: %(default)s")
        add("--json", action="store_true", help="print one JSON object a line")
    return parser


def _check_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Refuses flags that the others would leave without effect."""

    def refuse(names: tuple[str, ...], reason: str) -> None:
        for name in names:
            if getattr(args, name) is not None:
                parser.error(f"--{name.replace('_', '-')} {reason}")

    if args.num_beams is None:
        refuse(("length_penalty",), "needs --num-beams")
        if not args.temperature:
            refuse(_SAMPLING_FLAGS[1:], "needs a --temperature above 0")
    else:
        refuse((*_SAMPLING_FLAGS, "stop", "num_pages", "draft"), "does not apply to beam search")
        if args.n > args.num_beams:
            parser.error(f"-n is {args.n}, but there are only {args.num_beams} beams")
    if args.chat is False:
        refuse(("system",), "cannot go with --no-chat")


def _prompts(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[Prompt]:
    if args.prompts and args.file is not None:
        parser.error("give prompts as arguments or with --file, not both")
    if args.prompts and args.prompts != ["-"]:
        if "" in args.prompts:
            parser.error(f"prompt {args.prompts.index('') + 1} is empty")
        return [Prompt(f"prompt {i}", text) for i, text in enumerate(args.prompts, start=1)]
    if args.file not in (None, "-"):
        with open(args.file, "rb") as file:
            return read_prompts(file, args.file, args.format)
    if not (args.prompts or args.file) and (sys.stdin is None or sys.stdin.isatty()):
        parser.error('give a prompt, as in pkvjax generate "Why is the sky blue?"')
    return read_prompts(sys.stdin.buffer, "standard input", args.format)
