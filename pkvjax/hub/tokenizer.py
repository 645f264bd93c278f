"""Text to token ids and back, exactly as a checkpoint's tokenizer.json has it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from pkvjax.hub._transformers import import_transformers
from pkvjax.hub.files import read_json

Messages = Sequence[Mapping[str, Any]]


class Tokenizer:
    """The tokenizer and chat template in a checkpoint's folder.

    It reads tokenizer.json itself, because `AutoTokenizer` rebuilds some tokenizers from its own
    idea of their class and then splits text differently.
    """

    def __init__(self, folder: Path | str) -> None:
        self._folder = Path(folder)
        path = self._folder / "tokenizer.json"
        if not path.is_file():
            raise FileNotFoundError(
                f"{self._folder} has no tokenizer.json. Write one with transformers' "
                "AutoTokenizer.from_pretrained and save_pretrained."
            )
        try:
            self._backend = tokenizers.Tokenizer.from_buffer(
                path.read_bytes().removeprefix(b"\xef\xbb\xbf")
            )
        except ValueError as error:
            raise ValueError(f"{path} is not a valid tokenizer: {error}") from error
        # Settings left over from training would silently cut or pad prompts.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._settings = self._read_settings()
        self._template = self._read_template()

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, after the start token if the model has one."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, got {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"text is not valid Unicode: {error}. Read it as UTF-8.") from error
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        return self._backend.decode([int(i) for i in ids], skip_special_tokens=skip_special_tokens)

    def render_chat(self, messages: Messages) -> str:
        """The prompt that asks the model for the next message of a conversation."""
        if self._template is None:
            raise ValueError(f"{self._folder} has no chat template. Pass plain text instead.")
        if not messages or not all(
            isinstance(message, Mapping) and {"role", "content"} <= message.keys()
            for message in messages
        ):
            raise ValueError(
                f"messages must be a list of dicts with a role and a content, got {messages!r}."
            )
        special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        templates = import_transformers("transformers.utils.chat_template_utils")
        try:
            rendered, _ = templates.render_jinja_template(
                [list(messages)],
                chat_template=self._template,
                add_generation_prompt=True,
                **special_tokens,
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"The chat template rejects these messages: {error}") from error
        return rendered[0]

    def encode_chat(self, messages: Messages) -> list[int]:
        # The template writes the start token itself.
        return self.encode(self.render_chat(messages), add_special_tokens=False)

    def _read(self, name: str) -> dict[str, Any]:
        path = self._folder / name
        return read_json(path) if path.is_file() else {}

    def _read_settings(self) -> dict[str, Any]:
        """Both files name special tokens. The one that transformers heeds wins."""
        settings, tokens = map(self._read, ("tokenizer_config.json", "special_tokens_map.json"))
        settings = tokens | settings if "added_tokens_decoder" in settings else settings | tokens
        extra = settings.get("extra_special_tokens")
        return settings | extra if isinstance(extra, dict) else settings

    def _read_template(self) -> str | None:
        if (path := self._folder / "chat_template.jinja").is_file():
            return path.read_text(encoding="utf-8-sig")
        template = (self._read("chat_template.json") | self._settings).get("chat_template")
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}.get("default")
        return template
