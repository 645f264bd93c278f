"""Conversations, in the forms that chat APIs write them, through a chat template."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2

Message = Mapping[str, Any]
Messages = Sequence[Message]

# The arguments of `apply_chat_template` that concern its result rather than the template.
_RESERVED = re.compile(
    "conversation|messages|tokenize|tokenizer_kwargs|padding|truncation|max_length"
    "|return_(tensors|dict|assistant_tokens_mask)"
)
_TOOL_ROLES = ("tool", "ipython", "function")
_MEDIA = re.compile("image|audio|video")
# Neither `repr` nor JSON lets this through, so it survives only where a template reads the text.
_PROBE = "\x01"


def check_options(options: Any) -> Mapping[str, Any]:
    """Checks a `chat_template_kwargs` argument."""
    if options is None:
        return {}
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise TypeError(
            "chat_template_kwargs must be a dict such as {'enable_thinking': False}, "
            f"got {options!r:.80}."
        )
    if reserved := list(filter(_RESERVED.fullmatch, options)):
        raise ValueError(
            f"chat_template_kwargs has {reserved[0]!r}, which is no option of a template. "
            "Leave it out."
        )
    return options


def render(tokenizer: Any, messages: Messages, options: Mapping[str, Any]) -> str:
    """The text of `messages`, by the template of a tokenizer of transformers.

    Some templates read a list of parts, or a message without content, and get them as they are.
    The others get each content as one string.
    """
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options}

    def apply(messages: Messages) -> str:
        try:
            return tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"The chat template rejects these messages: {error}") from error

    given = [_checked(message, index) for index, message in enumerate(messages)]
    plain = [{**message, "content": _plain_content(message)} for message in given]
    return apply(given if given != plain and _is_understood(given, apply) else plain)


def _checked(message: Any, index: int) -> Message:
    """A message without the fields that are None, which a template would print."""
    if isinstance(message, Mapping):
        message = {name: value for name, value in message.items() if value is not None}
    if not (
        isinstance(message, Mapping)
        and "role" in message
        and ("content" in message or (message["role"] == "assistant" and len(message) > 1))
    ):
        raise ValueError(
            f"message {index} must be a dict with a role and a content, or an assistant's "
            f"tool_calls, got {message!r:.80}."
        )
    content = message.get("content", "")
    for part in content if isinstance(content, list | tuple) else [content]:
        is_media = isinstance(part, Mapping) and _MEDIA.search(str(part.get("type")))
        is_data = message["role"] in _TOOL_ROLES and not is_media
        if not (is_data or isinstance(content, str | int | float) or _is_text_part(part, content)):
            raise ValueError(
                f"the content of message {index} must be a string or a list of text parts, "
                f"[{{'type': 'text', 'text': ...}}], but it holds {part!r:.80}. Pass only text."
            )
    return message


def _is_text_part(part: Any, content: Any) -> bool:
    return (
        isinstance(content, list | tuple)
        and isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )


def _has_parts(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list | tuple) and all(_is_text_part(p, content) for p in content)


def _plain_content(message: Message) -> Any:
    content = message.get("content", "")
    return "".join(part["text"] for part in content) if _has_parts(message) else content


def _is_understood(messages: Messages, apply: Callable[[Messages], str]) -> bool:
    """Whether the template takes these messages, and writes out the text of every part."""
    probes, marks = list(messages), []
    for index, message in enumerate(messages):
        if _has_parts(message):
            if not message["content"]:
                return False
            parts = [
                {**part, "text": f"{_PROBE}{index}.{number}{_PROBE}"}
                for number, part in enumerate(message["content"])
            ]
            probes[index] = {**message, "content": parts}
            marks += [part["text"] for part in parts]
    try:
        text = apply(probes)
    except ValueError:
        return False
    return all(mark in text for mark in marks)
