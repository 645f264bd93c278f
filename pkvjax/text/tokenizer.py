"""Text to token ids and back, and a checkpoint's chat template."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from pkvjax.hub._transformers import quiet_transformers
from pkvjax.hub.files import read_json
from pkvjax.hub.text_files import no_tokenizer, other_tokenizer
from pkvjax.text import chat

_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    """The tokenizer and chat template in a checkpoint's folder.

    tokenizer.json goes to transformers' generic class as it is, because `AutoTokenizer` rebuilds
    some tokenizers from its own idea of their class and then splits text differently.
    """

    def __init__(self, folder: Path | str) -> None:
        self.folder = folder = Path(folder)
        backend = _read_backend(folder)
        with quiet_transformers() as transformers:
            self.wrapper = transformers.TokenizersBackend(
                tokenizer_object=backend, **_read_settings(folder, backend)
            )
        self._backend: tokenizers.Tokenizer = self.wrapper.backend_tokenizer
        self._response_template = _read(folder, "tokenizer_config.json").get("response_template")
        added = self._backend.get_added_tokens_decoder()
        self._special_ids = {token.content: i for i, token in added.items() if token.special}
        self.eos_id: int | None = self.wrapper.eos_token_id
        self.absorbs_spaces = any(token.lstrip for token in added.values())
        self.decode_one = functools.cache(lambda token: self.decode([token]))
        self.fragment = functools.cache(self._fragment)

    @property
    def has_chat_template(self) -> bool:
        return self.wrapper.chat_template is not None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, after one start token if the model has one."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"text is not valid Unicode: {error}. Read it as UTF-8.") from error
        # Unlike `encode`, this works out no offsets, and lets other threads run.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids = encoding.ids
        has_own_start = len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[0]
        return ids[1:] if has_own_start else ids

    def decode(self, ids: list[int]) -> str:
        """The decoder's own text, with special tokens. Results get theirs from the detokenizer."""
        return self._backend.decode(ids, skip_special_tokens=False)

    def render_chat(self, messages: chat.Messages, options: Mapping[str, Any]) -> str:
        """The prompt that asks for the next message. `options` go to `apply_chat_template`."""
        if not (self.has_chat_template or options.get("chat_template")):
            raise ValueError(f"{self.folder} has no chat template. Pass plain text instead.")
        return chat.render(self.wrapper, messages, options)

    def parse_reply(
        self, prompt: list[int], reply: list[int], template: Any, tools: Any
    ) -> dict[str, Any]:
        """The message that `reply` is, by a response template of transformers."""
        if (template := template or self._response_template) is None:
            raise ValueError(
                f"template is None, and the tokenizer_config.json of {self.folder} has no "
                "response_template. Pass one, in the format of transformers' parse_response."
            )
        options = {} if tools is None else {"tools": tools}
        return self.wrapper.parse_response(reply or "", template, prefix=prompt, **options)

    def serialized_with(self, special_token: str) -> tuple[str, int]:
        """tokenizer.json with one more token, and its id."""
        copy = tokenizers.Tokenizer.from_str(self._backend.to_str())
        copy.add_special_tokens([special_token])
        return copy.to_str(), copy.get_vocab()[special_token]

    def replace_special_tokens(self, text: str, replacement: Callable[[int], str]) -> str:
        """`text` with each special token that it names replaced, by a function of its id."""
        return self._special_names.sub(lambda name: replacement(self._special_ids[name[0]]), text)

    @functools.cached_property
    def _special_names(self) -> re.Pattern[str]:
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def shown_fragment(self, token: int) -> bytes | None:
        """`fragment`, for text in which special tokens are whole characters like any other."""
        fragment = self.fragment(token)
        return None if fragment == b"" and self._backend.id_to_token(token) else fragment

    def _fragment(self, token: int) -> bytes | None:
        """The bytes of a token that is not whole characters, and None for one that is.

        A special token has no bytes, and nor has an id that only pads the model's vocabulary.
        """
        piece = self._backend.id_to_token(token)
        if piece is None or piece in self._special_ids:
            return b""
        if "\ufffd" in piece or "\ufffd" not in self.decode_one(token):
            return None
        if piece.isascii():
            return bytes.fromhex(piece[3:5])  # SentencePiece's <0xE2>
        return bytes(map(_byte_level_alphabet().__getitem__, piece))


@functools.cache
def _byte_level_alphabet() -> dict[str, int]:
    with quiet_transformers("transformers.convert_slow_tokenizer") as converter:
        return {letter: byte for byte, letter in converter.bytes_to_unicode().items()}


def _read_backend(folder: Path) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise FileNotFoundError(no_tokenizer(folder, other_tokenizer(folder)))
    try:
        backend = tokenizers.Tokenizer.from_buffer(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise ValueError(f"{path} is not a valid tokenizer: {error}") from error
    # Settings left over from training would silently cut or pad prompts.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _read_settings(folder: Path, backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """The added tokens, special tokens and templates in the files beside tokenizer.json."""
    settings = _read(folder, "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # older releases kept them in two other files
        settings |= _read(folder, "special_tokens_map.json")
        settings["added_tokens_decoder"] = {
            index: content
            for content, index in _read(folder, "added_tokens.json").items()
            if backend.token_to_id(content) is None
        }
    named = _class_defaults(folder, settings, backend) | settings
    others: list[Any] = []
    for field in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(extra := settings.get(field) or [], dict):
            named |= extra
        else:
            others += extra
    return {
        name: _token(token)
        for name, token in named.items()
        if name.endswith("_token") and token and isinstance(token, str | dict)
    } | {
        "extra_special_tokens": [_token(token) for token in others],
        "added_tokens_decoder": {
            int(index): _token(token if isinstance(token, dict) else {"content": token})
            for index, token in settings["added_tokens_decoder"].items()
        },
        "split_special_tokens": bool(settings.get("split_special_tokens")),
        "chat_template": _read_templates(folder, settings),
    }


def _class_defaults(
    folder: Path, settings: dict[str, Any], backend: tokenizers.Tokenizer
) -> dict[str, str]:
    """The special tokens that the tokenizer's class would assume, if the vocabulary has them."""
    config = _read(folder, "config.json")
    with quiet_transformers("transformers.models.auto.tokenization_auto") as auto:
        name = (
            settings.get("tokenizer_class")
            or config.get("tokenizer_class")
            or auto.TOKENIZER_MAPPING_NAMES.get(config.get("model_type"))
        )
        if not name or (cls := auto.tokenizer_class_from_name(name)) is None:
            return {}
    return {
        field: parameter.default
        for field, parameter in inspect.signature(cls.__init__).parameters.items()
        if isinstance(parameter.default, str) and backend.token_to_id(parameter.default) is not None
    }


def _read_templates(folder: Path, settings: dict[str, Any]) -> Any:
    """One template, or several by name. Files of their own come before the settings."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (path := folder / "chat_template.jinja").is_file():
        paths["default"] = path
    templates = {name: path.read_text(encoding="utf-8-sig") for name, path in paths.items()}
    return templates or (_read(folder, "chat_template.json") | settings).get("chat_template")


def _token(token: str | dict[str, Any]) -> str | tokenizers.AddedToken:
    if isinstance(token, str):
        return token
    return tokenizers.AddedToken(**{name: token[name] for name in _TOKEN_FIELDS if name in token})


def _read(folder: Path, name: str) -> dict[str, Any]:
    return read_json(folder / name) if (folder / name).is_file() else {}
