"""What a model's name stands for, and what a model remembers of it for saving."""

import copy
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pkvjax.hub.adapter import Adapter
from pkvjax.hub.config import Config, end_tokens
from pkvjax.hub.files import ADAPTER_CONFIG, Location, Source, text_files

_GENERATION_CONFIG = "generation_config.json"
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


class Pretrained:
    """A base checkpoint, and the adapter to apply to it, if any.

    `location` may hold an adapter itself. As in transformers, its base is then the weights beside
    it in a local folder, or else the model that it names. On the hub, the weights beside an adapter
    often have it merged in.
    """

    def __init__(
        self, location: Location, revision: str | None = None, adapter: Location | None = None
    ) -> None:
        self.base = self._named = named = Source(location, revision)
        self.adapter: Adapter | None = None
        if adapter is not None:
            if not isinstance(adapter, str | os.PathLike) or adapter == "":
                raise TypeError(f"adapter must be a hub name or a folder, got {adapter!r:.80}")
            source = Source(adapter, anchor=ADAPTER_CONFIG)
        elif named.has_adapter():
            source = named
        else:
            return
        self.adapter = Adapter(source)
        if adapter is None and not named.has_local_weights():
            self.base = self.adapter.base()
        if self.base.has_adapter() and not self.base.folder.samefile(source.folder):
            raise ValueError(
                f"the adapter is {source.name}, but its base model, {self.base.name}, holds an "
                "adapter too, and only one can be applied. Give a base model without one, and "
                "the adapter as adapter="
            )

    def text(self) -> Path:
        """The folder with the tokenizer. An adapter that was named as the model may bring one."""
        return self._having("tokenizer.json").text()

    def end_tokens(self) -> tuple[int, ...]:
        return end_tokens(self._having(_GENERATION_CONFIG).text())

    def text_files(self) -> dict[str, bytes]:
        """The tokenizer's files and the generation config, once the weights have been fetched."""
        files = text_files(self._having("tokenizer.json").folder)
        if (path := self._having(_GENERATION_CONFIG).folder / _GENERATION_CONFIG).is_file():
            files[path.name] = path.read_bytes()
        return files

    def _having(self, filename: str) -> Source:
        is_own = self._named is self.base or (self._named.text() / filename).is_file()
        return self._named if is_own else self.base


@dataclasses.dataclass(frozen=True, repr=False)
class Origin:
    """What a save needs besides the weights. It holds the files, since folders come and go."""

    config: Mapping[str, Any]
    name: str | None = None
    revision: str | None = None
    text_files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, config: Config, class_name: str) -> Self:
        """The config as it was written, or for a multimodal model, that of its text model."""
        fields = dict(config.outer)
        if "text_config" in fields:
            ids = {name: fields[name] for name in _TOKEN_IDS if fields.get(name) is not None}
            tied = config.holds_throughout("tie_word_embeddings")
            fields = {**config.fields, **ids, "tie_word_embeddings": tied}
        fields.pop("auto_map", None)  # it names files of remote code, which are not saved
        fields.pop("quantization_config", None)  # the weights were expanded as they loaded
        fields["model_type"] = config.get("model_type")  # an alias needs that remote code
        return cls(copy.deepcopy(fields) | {"architectures": [class_name]})
