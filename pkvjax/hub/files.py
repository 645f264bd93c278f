"""Finding the files of a checkpoint, in a folder or on the Hugging Face hub."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

from pkvjax.hub.repository import AbsentError, Repository, not_cached

Location = str | os.PathLike[str]

_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".npz")
_MAX_CONFIG_BYTES = 2**24
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
# Without one of these, a model that has it would write other text, or end it elsewhere.
_TEXT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
_RARER_TEXT_FILES = (
    "config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
)
_OTHER_TOKENIZERS = ("tokenizer.model", "vocab.json", "tekken.json")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        content = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        near = " ".join(error.doc[max(error.pos - 40, 0) : error.pos + 20].split())
        raise ValueError(f"{path} is not valid JSON: {error}, near {near!r}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, but holds a {type(content).__name__}")
    return content


class Source:
    """The files of one load: those of a folder, or of one commit on the hub.

    `anchor` is the file that a hub name must have. A path may also name that file itself.
    """

    def __init__(
        self, location: Location, revision: str | None = None, anchor: str = "config.json"
    ) -> None:
        if not isinstance(location, str | os.PathLike):
            raise TypeError(f"expected a hub name or a folder, got {location!r:.80}")
        if not (revision is None or (isinstance(revision, str) and revision)):
            raise TypeError(f"revision must be a branch, a tag or a commit, got {revision!r}")
        self._repository: Repository | None = None
        path = Path(location).expanduser()
        if path.exists():
            refuse_revision(revision, f"{path} is on this machine")
            self.folder = path if path.is_dir() else path.parent
        elif isinstance(location, str):
            self._repository = _open_repository(location, revision, anchor)
            self._repository.remember(is_whole=False)
            path = self.folder = self._repository.folder
        else:
            raise FileNotFoundError(f"the folder {path} does not exist")
        self._anchor = path / anchor if path.is_dir() else path
        self._name = self.folder if self._repository is None else location

    def config(self) -> Path:
        """The config.json. Nothing else is fetched."""
        path = self._anchor
        if not path.exists():
            self.refuse_adapter()
            gguf = next(self.folder.glob("*.gguf"), None)
            hint = f". Its {gguf.name} is GGUF, and only safetensors are read" if gguf else ""
            raise FileNotFoundError(f"the folder {self.folder} has no config.json{hint}")
        if path.suffix.lower() in _WEIGHT_SUFFIXES or path.stat().st_size > _MAX_CONFIG_BYTES:
            raise ValueError(
                f"{path} is a weights file or the like, and no config. Pass the folder that holds "
                "config.json and the safetensors weights; GGUF and other formats are not read"
            )
        return path

    def refuse_adapter(self) -> None:
        self._fetch_if_possible(_ADAPTER_FILES[0])
        for filename in _ADAPTER_FILES:
            if (self.folder / filename).is_file():
                raise _adapter_error(self._name, filename)

    def weights(self) -> Path:
        """The folder, with the weights in it, and the tokenizer so that it is there offline."""
        if (repository := self._repository) is None:
            return self.folder
        self._fetch_text_files()
        # An index beside a single file is a leftover. Offline, either may be the only one known.
        self._fetch_if_possible(_WEIGHT_INDEX, _WEIGHTS)
        if (self.folder / _WEIGHT_INDEX).is_file() and not (self.folder / _WEIGHTS).is_file():
            for shard in _shard_names(self.folder / _WEIGHT_INDEX):
                if not repository.fetch(shard):
                    raise FileNotFoundError(f"{self._name} lacks {shard}, which its index lists")
        elif not (repository.fetch(_WEIGHTS) or repository.fetch(_WEIGHT_INDEX)):
            raise FileNotFoundError(_no_safetensors(self._name))
        repository.remember(is_whole=True)
        return self.folder

    def text(self) -> Path:
        """The folder, with the tokenizer and the configs in it. No weights are fetched."""
        if (repository := self._repository) is None:
            return self.folder
        self._fetch_text_files()
        if not (self.folder / "tokenizer.json").is_file():
            self._fetch_if_possible(*_OTHER_TOKENIZERS)
        if repository.unreachable:
            self._report_unknown_files(repository, repository.unreachable)
        repository.remember(is_whole=False)
        return self.folder

    def _fetch_text_files(self) -> None:
        self._fetch_if_possible(*_TEXT_FILES, *_RARER_TEXT_FILES)

    def _fetch_if_possible(self, *filenames: str) -> None:
        if self._repository is not None and not self._repository.unreachable:
            for filename in filenames:
                self._repository.fetch(filename)

    def _report_unknown_files(self, repository: Repository, reason: str) -> None:
        """Offline, a file that is neither cached nor recorded as absent may well exist."""
        settings = self.folder / "tokenizer_config.json"
        has_template = settings.is_file() and read_json(settings).get("chat_template")
        needed = [name for name in _TEXT_FILES if not (has_template and name.endswith(".jinja"))]
        if not (unknown := ", ".join(name for name in needed if not repository.knows(name))):
            return
        # Only our own loads ask for this file, and they leave a record of every one that is absent.
        # Other tools may leave none, even when they download the whole repository.
        if repository.knows("chat_template.json"):
            raise not_cached(repository.name, unknown, reason)
        warnings.warn(
            f"The cache of {repository.name} lacks {unknown}, and the hub {reason}. If the model "
            "has such a file, its end tokens or prompts will be wrong. Load it once online.",
            stacklevel=2,
        )


def refuse_revision(revision: str | None, reason: str) -> None:
    if revision is not None:
        raise ValueError(f"revision={revision!r} is for hub names, but {reason}. Leave it out")


def other_tokenizer(folder: Path) -> str | None:
    """The name of a tokenizer in `folder` that transformers could convert to a tokenizer.json."""
    return next((name for name in _OTHER_TOKENIZERS if (folder / name).is_file()), None)


def no_tokenizer(where: Location, other: str | None = None) -> str:
    return (
        f"{where} has no tokenizer.json{f', only {other}' if other else ''}. Write one with "
        "transformers' AutoTokenizer.from_pretrained and save_pretrained, and use that folder."
    )


def _open_repository(name: str, revision: str | None, anchor: str) -> Repository:
    try:
        return Repository(name, revision, anchor)
    except AbsentError as error:
        if anchor == "tokenizer.json":
            raise FileNotFoundError(no_tokenizer(name)) from error
        try:
            Repository(name, revision, _ADAPTER_FILES[0])
        except AbsentError:
            raise FileNotFoundError(
                f"{error}. Give a model in transformers' format; GGUF and others are not read"
            ) from error
        raise _adapter_error(name, _ADAPTER_FILES[0]) from error


def _adapter_error(where: Location, filename: str) -> ValueError:
    return ValueError(
        f"{where} holds a PEFT adapter ({filename}), which cannot be applied. Merge it into its "
        "base model with PEFT's merge_and_unload, and save that to a folder of its own"
    )


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of a checkpoint: the single one, or the shards of its index."""
    if (folder / _WEIGHTS).is_file():
        return [folder / _WEIGHTS]
    index = folder / _WEIGHT_INDEX
    if not index.is_file():
        if shard := min(folder.glob("*.safetensors"), default=None):
            raise FileNotFoundError(
                f"{folder} has {shard.name}, but no {_WEIGHT_INDEX} to list the shards. Copy the "
                f"index from the checkpoint's source, or name a single file {_WEIGHTS}"
            )
        raise FileNotFoundError(_no_safetensors(folder))
    shards = [folder / name for name in _shard_names(index)]
    for shard in shards:
        if not shard.is_file():
            raise FileNotFoundError(f"{index} lists {shard.name}, which is missing")
    return shards


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index}: weight_map must map tensor names to file names")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ValueError(f"{index}: weight_map lists {name!r}, which is no file beside it")
    return sorted(set(weight_map.values()))


def _no_safetensors(where: Location) -> str:
    return (
        f"{where} has neither {_WEIGHTS} nor {_WEIGHT_INDEX}. Only safetensors weights are read, "
        "and shards need that index: convert others with transformers' from_pretrained and "
        "save_pretrained"
    )
