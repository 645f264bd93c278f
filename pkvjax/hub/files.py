"""Finding the files of a checkpoint, in a folder or on the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm

Location = str | os.PathLike[str]

_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


class _Progress(tqdm):
    """The hub's progress bar, which would otherwise hide where there is no terminal."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": False, "leave": False})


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


def locate_config(name_or_folder: Location, revision: str | None = None) -> Path:
    """The config.json of a folder or a hub model, or the file itself. Nothing else is fetched."""
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(f"expected a hub name or a folder, got {name_or_folder!r}")
    path = Path(name_or_folder).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise FileNotFoundError(f"the folder {path} has no config.json")
        return path / "config.json"
    if not isinstance(name_or_folder, str):
        raise FileNotFoundError(f"the folder {path} does not exist")
    return _download(name_or_folder, "config.json", revision)


def locate_checkpoint(name_or_folder: Location, revision: str | None = None) -> Path:
    """The folder with a model's config, weights and tokenizer, downloaded first if need be."""
    folder = locate_config(name_or_folder, revision).parent
    if Path(name_or_folder).expanduser().exists():
        return folder
    # The hub's cache names the folder after its commit. Asking for that commit keeps the files
    # consistent with each other, and needs no network once they are cached.
    name, commit = str(name_or_folder), folder.name
    for filename in (*_SMALL_FILES, _WEIGHT_INDEX):
        _download_if_present(name, filename, commit)
    if (folder / _WEIGHT_INDEX).is_file():
        _download_if_present(name, _WEIGHTS, commit)  # an index beside it is a leftover
    if (folder / _WEIGHT_INDEX).is_file() and not (folder / _WEIGHTS).is_file():
        for shard in _shard_names(folder / _WEIGHT_INDEX):
            _download(name, shard, commit)
    else:
        _download(name, _WEIGHTS, commit)
    return folder


def locate_tokenizer(name_or_folder: Location, revision: str | None = None) -> Path:
    """The folder with a tokenizer and any configs beside it. No weights are fetched."""
    path = Path(name_or_folder).expanduser()
    if path.exists():
        return path if path.is_dir() else path.parent
    if not isinstance(name_or_folder, str):
        raise FileNotFoundError(f"the folder {path} does not exist")
    folder = _download(name_or_folder, "tokenizer.json", revision).parent
    for filename in _SMALL_FILES:
        _download_if_present(name_or_folder, filename, folder.name)
    return folder


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of a checkpoint: the single one, or the shards of its index."""
    if (folder / _WEIGHTS).is_file():
        return [folder / _WEIGHTS]
    index = folder / _WEIGHT_INDEX
    if not index.is_file():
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
        f"{where} has neither {_WEIGHTS} nor {_WEIGHT_INDEX}. Only safetensors weights are read: "
        "convert others with transformers' from_pretrained and save_pretrained"
    )


def _download_if_present(name: str, filename: str, commit: str) -> None:
    # The cache also records which files a commit lacks, which hf_hub_download does not consult.
    if try_to_load_from_cache(name, filename, revision=commit) is not None:
        return
    try:
        _download(name, filename, commit)
    except (FileNotFoundError, ConnectionError) as error:
        # Offline, a file that was never asked for cannot be told from one that does not exist.
        # A hub that is busy or failing raises the same error, but may have the file next time.
        cause = error.__cause__
        if not isinstance(cause, errors.EntryNotFoundError):
            raise
        status = _status(cause)
        if status is not None and (status in (408, 429) or status >= 500):
            raise


def _status(error: Exception) -> int | None:
    """The HTTP status that led to `error`, or None if the hub gave no answer."""
    answer = getattr(error.__cause__, "response", None)
    return None if answer is None else answer.status_code


def _download(name: str, filename: str, commit: str | None = None) -> Path:
    """Fetch one file, with a progress bar, or take it from the hub's cache."""
    try:
        return Path(hf_hub_download(name, filename, revision=commit, tqdm_class=_Progress))
    except errors.HFValidationError as error:
        raise FileNotFoundError(
            f"{name!r} is neither an existing folder nor a hub name such as 'owner/model'"
        ) from error
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{name} is gated: accept its terms at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{name!r} is neither a folder nor a model on the hub. Check the spelling; "
            "for a private model, run `hf auth login` or set HF_TOKEN"
        ) from error
    except errors.LocalEntryNotFoundError as error:
        status = _status(error)
        reason = "is offline or out of reach" if status is None else f"said {status}"
        raise ConnectionError(
            f"{name!r} is not a folder, its {filename} is not cached, and the hub {reason}. "
            "Check the name, the connection and HF_HUB_OFFLINE, or pass a local folder"
        ) from error
    except errors.EntryNotFoundError as error:
        message = _no_safetensors(name) if filename == _WEIGHTS else f"{name} has no {filename}"
        raise FileNotFoundError(message) from error
    except errors.HfHubHTTPError as error:
        raise ConnectionError(
            f"the hub answered {error.response.status_code} for {filename} of {name}. "
            "Check the name and HF_TOKEN, or try again later"
        ) from error
    except errors.HTTPError as error:  # the base of its HTTP client's errors, and no OSError
        raise ConnectionError(
            f"the download of {filename} of {name} failed: {error}. "
            "Check the connection and any proxy, and try again"
        ) from error
