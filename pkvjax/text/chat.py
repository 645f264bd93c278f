"""Conversations, in the forms that chat APIs write them, through a chat template."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jinja2

Message = Mapping[str, Any]
Messages = Sequence[Message]
_Apply = Callable[..., str]

# The arguments of `apply_chat_template` that concern its result rather than the template.
_RESERVED = re.compile(
    "conversation|messages|tokenize|tokenizer_kwargs|padding|truncation|max_length"
    "|return_(tensors|dict|assistant_tokens_mask)"
)
_TOOL_ROLES = ("tool", "ipython", "function")
# The options that are meant for the model to read.
_CONTENT_OPTIONS = ("tools", "documents")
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
    """The text of `messages`, by the template of a tokenizer of transformers."""
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options}

    def apply(messages: Messages, **changes: Any) -> str:
        try:
            return tokenizer.apply_chat_template(
                list(messages), tokenize=False, **options | changes
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"The chat template rejects these messages: {error}") from error

    messages = [_checked(message, index) for index, message in enumerate(messages)]
    messages = _fit_arguments(messages, lambda probes: apply(_fit_contents(probes, apply)))
    messages = _fit_contents(messages, apply)
    text = apply(messages)
    for name in filter(options.get, _CONTENT_OPTIONS):
        if _attempt(apply, messages, **{name: None}) == text:
            raise ValueError(
                f"chat_template_kwargs has {name}, but the chat template ignores them. Describe "
                "them in a message, or pass a chat_template that reads them."
            )
    for index, name, other in _tool_probes(messages):
        probes = [*messages[:index], {**messages[index], name: other}, *messages[index + 1 :]]
        if _attempt(apply, probes) == text:
            raise ValueError(
                f"message {index} has a tool's {'result' if name == 'content' else 'call'} that "
                "the chat template ignores. Write it as text of the user or the assistant, or pass "
                "a chat_template that reads it."
            )
    return text


def calls_for(messages: Messages) -> list[dict[str, Any]]:
    """A call for each tool's result among `messages`, which some templates must see first."""
    return [
        {
            "type": "function",
            "id": message.get("tool_call_id", "call"),
            "function": {"name": message.get("name", "tool"), "arguments": {}},
        }
        for message in messages
        if isinstance(message, Mapping) and message.get("role") in _TOOL_ROLES
    ]


def _tool_probes(messages: Messages) -> Iterator[tuple[int, str, Any]]:
    """A message's index, a field, and another value for it, which must change the text.

    One call and one result stand for all. Some templates read only a message's first call.
    """
    calls = {i: x for i, m in enumerate(messages) if isinstance(x := m.get("tool_calls"), Sequence)}
    if any(calls.values()):
        index = max(reversed(calls), key=lambda i: len(calls[i]))
        yield index, "tool_calls", calls[index][:-1]
    for index in [i for i, m in enumerate(messages) if m["role"] in _TOOL_ROLES][-1:]:
        content, part = messages[index]["content"], {"type": "text", "text": _PROBE}
        alike = [part] if isinstance(content, list | tuple) else _PROBE
        yield index, "content", part if isinstance(content, Mapping) else alike


def _attempt(apply: _Apply, messages: Messages, **changes: Any) -> str | None:
    """The text, or None if the template rejects the messages."""
    try:
        return apply(messages, **changes)
    except ValueError:
        return None


def _fit_contents(messages: Messages, apply: _Apply) -> Messages:
    """Some templates read a list of parts, or a message without content, and get them as they are.

    The others get each content as one string.
    """
    plain = [{**message, "content": message.get("content", "")} for message in messages]
    probes, marks, has_empty_list = list(messages), [], False
    for index, message in enumerate(messages):
        parts = message.get("content")
        if isinstance(parts, list | tuple) and all(map(_is_text_part, parts)):
            plain[index]["content"] = "".join(part["text"] for part in parts)
            marked = [{**x, "text": f"{_PROBE}{index}.{i}{_PROBE}"} for i, x in enumerate(parts)]
            probes[index] = {**message, "content": marked}
            marks += [part["text"] for part in marked]
            has_empty_list |= not parts
    if messages == plain or has_empty_list:
        return plain
    # The template must take these messages, and write out the text of every part.
    text = _attempt(apply, probes)
    return messages if text is not None and all(mark in text for mark in marks) else plain


def _fit_arguments(messages: Messages, apply: _Apply) -> Messages:
    """OpenAI's API has a tool call's arguments as JSON text, but most templates want an object.

    A template that would reject an object, or print it as Python does, gets the text.
    """
    probe = {"probe": "probe"}
    if (probes := _map_arguments(messages, lambda *_: probe)) == messages:
        return messages
    text = _attempt(apply, probes)
    if text is None and _attempt(apply, messages) is not None:
        return messages
    if text is None or str(probe) in text:
        dump = json.JSONEncoder(ensure_ascii=False).encode
        texts = _map_arguments(messages, lambda x, _: x if isinstance(x, str) else dump(x))
        return messages if _attempt(apply, texts) is None else texts

    def parse(arguments: Any, index: int) -> Any:
        if not isinstance(arguments, str):
            return arguments
        with contextlib.suppress(json.JSONDecodeError):
            if isinstance(value := json.loads(arguments.strip() or "{}"), dict):
                return value
        # Models do write broken JSON, which some templates can show as it is.
        if _PROBE in (_attempt(apply, _map_arguments(messages, lambda *_: _PROBE)) or ""):
            return arguments
        raise ValueError(
            f"the arguments of a tool call in message {index} must be a dict, or the JSON of one, "
            f"got {arguments!r:.80}."
        )

    return _map_arguments(messages, parse)


def _map_arguments(messages: Messages, function: Callable[[Any, int], Any]) -> Messages:
    """Replaces each `arguments`, text or a dict, by a function of it and its message's index."""

    def changed(call: Any, index: int) -> Any:
        if not isinstance(call, Mapping):
            return call
        if "function" in call:
            return {**call, "function": changed(call["function"], index)}
        has_any = isinstance(call.get("arguments"), str | dict)
        return {**call, "arguments": function(call["arguments"], index)} if has_any else call

    return [
        {**message, "tool_calls": type(calls)(changed(call, index) for call in calls)}
        if isinstance(calls := message.get("tool_calls"), list | tuple)
        else message
        for index, message in enumerate(messages)
    ]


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
    is_list = isinstance(content, list | tuple)
    for part in content if is_list else [content]:
        is_media = isinstance(part, Mapping) and _MEDIA.search(str(part.get("type")))
        is_data = message["role"] in _TOOL_ROLES and not is_media
        if not (
            is_data or (_is_text_part(part) if is_list else isinstance(part, str | int | float))
        ):
            raise ValueError(
                f"the content of message {index} must be a string or a list of text parts, "
                f"[{{'type': 'text', 'text': ...}}], but it holds {part!r:.80}. Pass only text."
            )
    return message


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, Mapping) and part.get("type") == "text"
    return is_text and isinstance(part.get("text"), str)
