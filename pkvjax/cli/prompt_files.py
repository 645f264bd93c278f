"""Reading prompts from text and JSON Lines, as editors and other programs save them."""

import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

MAX_BYTES = 2**30

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_FIELDS = ("prompt", "messages", "text")
_ROLES = ("system", "user", "assistant", "tool")
# Separators, comments, and the fences around text that was copied from Markdown.
_BETWEEN_VALUES = re.compile(r"(?:[\s,\x1e]+|(?:#|//|```).*)*+")
_STARTS_AN_OBJECT = re.compile(r'\s*(\[\s*)?\{\s*"')


class Prompt(NamedTuple):
    origin: str  # where it was written, for error messages
    content: Any  # a string, token ids or chat messages


def read_prompts(file: BinaryIO, name: str, kind: str | None) -> list[Prompt]:
    """The prompts in `file`. `kind` is "text", "jsonl", or None to tell by name and content."""
    text = _read_text(file, name)
    if kind is None:
        is_json = Path(name).suffix.lower() in _JSON_SUFFIXES or _STARTS_AN_OBJECT.match(text)
        kind = "jsonl" if is_json else "text"
    prompts = list((_json_prompts if kind == "jsonl" else _text_prompts)(text, name))
    if not prompts:
        raise ValueError(f"{name} holds no prompts.")
    return prompts


def _read_text(file: BinaryIO, name: str) -> str:
    data = bytearray()
    while block := file.read(2**20):
        data += block
        if len(data) > MAX_BYTES:
            raise ValueError(f"{name} is past the limit of {MAX_BYTES} bytes. Split it.")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{name}, line {line}: byte {error.object[error.start]:#04x} is not "
            f"{encoding.removesuffix('-sig').upper()}. Save the file as UTF-8."
        ) from error
    if "\0" in text:
        raise ValueError(f"{name} holds NUL bytes, so it is not text. Save it as UTF-8.")
    # Joining files leaves byte order marks inside, and DOS tools end a file with Ctrl-Z.
    return re.sub(r"\r\n?", "\n", text).replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\x1a")


def _text_prompts(text: str, name: str) -> Iterator[Prompt]:
    # Not `splitlines`, which also breaks at characters that editors show within a line.
    for number, line in enumerate(text.split("\n"), start=1):
        if line := line.rstrip():
            yield Prompt(f"{name}, line {number}", line)


def _json_prompts(text: str, name: str) -> Iterator[Prompt]:
    """Reads value after value, so that indented records and one big array work too."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        origin = f"{name}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{origin}: not valid JSON: {error}. For plain text, pass --format text."
            ) from error
        if isinstance(value, list) and not _is_one_prompt(value):
            for number, item in enumerate(value, start=1):
                yield _record(item, f"{origin}, item {number}")
        else:
            yield _record(value, origin)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("an object repeats a key")
    return fields


def _is_one_prompt(items: list[Any]) -> bool:
    return all(type(item) is int or (isinstance(item, dict) and "role" in item) for item in items)


def _record(value: Any, origin: str) -> Prompt:
    if isinstance(value, dict):
        found = [field for field in _FIELDS if value.get(field) is not None]
        if len(found) != 1:
            raise ValueError(
                f"{origin}: a record needs exactly one of the fields {', '.join(_FIELDS)}, "
                f"got {json.dumps(value):.80}."
            )
        value = value[found[0]]
    if not (isinstance(value, str | list) and value):
        raise ValueError(
            f"{origin}: a prompt must be a non-empty string, list of token ids or list of "
            f"messages, got {json.dumps(value):.80}."
        )
    if isinstance(value, list):
        value = [_with_usual_role(item) for item in value]
    return Prompt(origin, value)


def _with_usual_role(message: Any) -> Any:
    """A template would take "User" for a role of its own, which the model has never seen."""
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return message
    role = unicodedata.normalize("NFKC", message["role"]).strip(" .:").lower()
    return message | {"role": role} if role in _ROLES else message
