"""Writing checkpoints and adapters, a few megabytes at a time and without harming other files.

A save removes the weights that it replaces, and the text files that an earlier save wrote. To know
those, each file of weights has a `_Record` in its metadata.
"""

import functools
import itertools
import json
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pkvjax.hub.adapter import BASE_FINGERPRINT
from pkvjax.hub.atomic import Content, replace_files, saving_into, stamps
from pkvjax.hub.checkpoint import (
    DTYPE_CODES,
    TensorFiles,
    is_beyond_text_model,
    text_model_name,
)
from pkvjax.hub.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    WEIGHT_INDEX,
    WEIGHTS,
    as_json,
    has_adapter,
    has_weights,
    shard_names,
)
from pkvjax.hub.generation_config import GENERATION_CONFIG, special_ids
from pkvjax.hub.origin import Origin, Place, digest_of, find_mtp
from pkvjax.hub.text_files import files_in_effect, text_file_names, unlike

_SHARD = re.compile(r"model(-v\d+)?-\d{5}-of-\d{5}\.safetensors")
_RECORD = "pkvjax.record"


class Tensor(NamedTuple):
    """A tensor whose rows are fetched only as they are written."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: Callable[[], Iterator[np.ndarray]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_checkpoint(
    folder: Path,
    config: Mapping[str, Any],
    text_files: Mapping[str, bytes],
    max_shard_bytes: int,
    origin: Origin,
    tensors: Sequence[Tensor],
) -> None:
    """Writes what transformers loads. `origin` tells whether the folder is this model's."""
    with saving_into(folder):
        if has_adapter(folder):
            raise FileExistsError(
                f"{folder} holds an adapter, which loading would apply on top of the "
                "saved weights. Save to another folder."
            )
        old, mtp = _OldCheckpoint(folder), _mtp_tensors(origin, folder)
        old.check_nothing_is_lost({tensor.name for tensor in mtp})
        text_files, stale, metadata = old.replace_text(origin, text_files)
        tensors = [*tensors, *mtp]
        shards = _cut(tensors, max_shard_bytes)
        names = [WEIGHTS] if len(shards) == 1 else _unused_shard_names(folder, len(shards))
        named = dict(zip(names, shards, strict=True))
        files: dict[str, Content] = {**text_files, CONFIG: as_json(config)}
        files |= {name: _safetensors(shard, metadata) for name, shard in named.items()}
        if len(shards) > 1:
            index = {
                "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors)},
                "weight_map": {x.name: name for name, shard in named.items() for x in shard},
            }
            files[WEIGHT_INDEX] = [as_json(index)]
        replace_files(folder, files, stale, old.weights())
    if origin.mtp and not mtp:
        # A refusal would risk the trained weights, for the sake of some that were never changed.
        warnings.warn(
            f"{folder} was saved without the mtp.* tensors, which serve only to draft tokens. The "
            "checkpoint that the model was loaded from is gone or has changed. To keep them, put "
            "it back and save again.",
            stacklevel=5,
        )


def _mtp_tensors(origin: Origin, folder: Path) -> list[Tensor]:
    if (found := find_mtp(origin, folder)) is None:
        return []
    checkpoint, source, before = found

    def chunks(name: str) -> Iterator[Any]:
        yield from checkpoint.chunks(name)
        if not before.items() <= stamps(source).items():
            raise OSError(f"{source} was written to while {name} was copied from it. Save again")

    return [Tensor(x, *checkpoint.layout(x), functools.partial(chunks, x)) for x in origin.mtp]


def write_adapter(
    folder: Path,
    config: Mapping[str, Any],
    fingerprint: Sequence[str],
    base: Path | None,
    origin: Origin,
    tensors: Sequence[Tensor],
) -> None:
    """Writes what PEFT loads, with the model's text files if the checkpoint `base` has others."""
    with saving_into(folder):
        old, own = _OldCheckpoint(folder), origin.text_files
        text_files: Mapping[str, bytes] = {}
        stale: list[str] = []
        metadata: dict[str, str] = {}
        if not has_weights(folder):
            # Another model's files would hide the base's, so this one's take their place.
            text_files = own if base is None or old.others(origin, {}) else unlike(own, base)
            text_files, stale, metadata = old.replace_text(origin, text_files)
        elif not old.is_of(origin) and (
            unlike(own, folder) or {*files_in_effect(folder, own)} - {*old.found}
        ):
            raise FileExistsError(
                f"{folder} holds a checkpoint with another tokenizer, template or generation "
                "config, which loading would take for this model's. Save to a folder of its own."
            )
        weights = _safetensors(tensors, metadata | {BASE_FINGERPRINT: " ".join(fingerprint)})
        files = {**text_files, ADAPTER_CONFIG: as_json(config), ADAPTER_WEIGHTS: weights}
        replace_files(folder, files, stale)


class _Record(NamedTuple):
    """Whose the text files beside a saved checkpoint or adapter are."""

    origin: str  # the digest of the model's
    written: dict[str, str]  # the digest of each file that a save put there
    found: list[str]  # those that were there before any checkpoint, and so are the user's


class _OldCheckpoint:
    """What a save finds in its folder, which may be damaged, an adapter, or no model at all."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._shards = folder, _listed_shards(folder / WEIGHT_INDEX)
        self._files = [WEIGHTS] if (folder / WEIGHTS).is_file() else self._shards
        stored = _opened(folder / [*self._files, ADAPTER_WEIGHTS][0]).metadata.get(_RECORD)
        self.record = record = None if stored is None else _Record(**json.loads(stored))
        has_model = has_weights(folder) or has_adapter(folder)
        self.found = record.found if record else [] if has_model else text_file_names(folder)
        # Taken from the folder, since a record from elsewhere could name any path.
        names = {*text_file_names(folder), *(path.name for path in folder.iterdir())}
        written = record.written.items() if record else ()
        self.written = [x for x, digest in written if x in names and self._digest(x) == digest]

    def is_of(self, origin: Origin) -> bool:
        """Whether it is a checkpoint of this model, so that any files added to it are meant."""
        if self.record is not None and self.record.origin == origin.digest:
            return True
        if not any(x.gave_text and x.folder == self._folder.resolve() for x in origin.known(Place)):
            return False
        # It was loaded from here, but another model may have been saved here since.
        own = {name: digest_of(content) for name, content in origin.text_files.items()}
        return self.record is None or self.record.written.items() <= own.items()

    def others(self, origin: Origin, new: Mapping[str, bytes]) -> list[str]:
        """Another model's text files that no save may remove, and that `new` ones would leave."""
        left = [] if self.is_of(origin) else files_in_effect(self._folder, new)
        return [name for name in left if name not in (*self.written, *self.found)]

    def replace_text(
        self, origin: Origin, files: Mapping[str, bytes]
    ) -> tuple[Mapping[str, bytes], list[str], dict[str, str]]:
        """The text files to write, those to remove, and the metadata that records it."""
        if self.record is None and GENERATION_CONFIG in self.others(origin, files):
            # It goes with its checkpoint.
            files = {**files, GENERATION_CONFIG: as_json(special_ids(origin.config))}
        if others := ", ".join(self.others(origin, files)):
            raise FileExistsError(
                f"{self._folder} holds another model's {others}, which loading would take for "
                "this one's. Save to another folder, or move those files away."
            )
        stale = [name for name in self.written if name not in files]
        return files, stale, {_RECORD: json.dumps(self._next_record(origin, files)._asdict())}

    def _next_record(self, origin: Origin, files: Mapping[str, bytes]) -> _Record:
        """A file of the user's does not become a save's by being replaced with a copy of itself."""
        digests = {name: digest_of(content) for name, content in files.items()}
        written = {n: x for n, x in digests.items() if n in self.written or self._digest(n) != x}
        return _Record(origin.digest, written, [name for name in self.found if name not in written])

    def _digest(self, name: str) -> str | None:
        path = self._folder / name
        return digest_of(path.read_bytes()) if path.is_file() else None

    def weights(self) -> list[str]:
        """Its files, and any shards that a killed save left. The one that loaders prefer leads."""
        shards = (path for path in self._folder.glob("*") if _SHARD.fullmatch(path.name))
        ours = [path.name for path in shards if _RECORD in _opened(path).metadata]
        has_index = {*self._shards} <= {*self._files, *ours}
        return [*self._files, *([WEIGHT_INDEX] if has_index else []), *ours]

    def check_nothing_is_lost(self, kept: Collection[str]) -> None:
        for path in (self._folder / name for name in self._files):
            names = (x for x in _opened(path).stored_names if text_model_name(x) not in kept)
            if name := next(filter(is_beyond_text_model, names), None):
                raise FileExistsError(
                    f"{path} has {name}, which is no part of the text model that would "
                    "replace it, and would be lost. Save to another folder."
                )


def _listed_shards(index: Path) -> list[str]:
    """The files beside `index` that it lists. A damaged one lists none."""
    try:
        names = shard_names(index)
    except (FileNotFoundError, ValueError):
        return []
    return [x for x in names if x.endswith(".safetensors") and index.with_name(x).is_file()]


def _opened(path: Path) -> TensorFiles:
    """A file that is damaged, or that we may not read, has no tensors and no metadata."""
    try:
        return TensorFiles([path])
    except (ValueError, FileNotFoundError, PermissionError):
        return TensorFiles([])


def _cut(tensors: Sequence[Tensor], max_bytes: int) -> list[list[Tensor]]:
    shards: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        if tensor.nbytes > room:
            shards.append([])
            room = max_bytes
        shards[-1].append(tensor)
        room -= tensor.nbytes
    return shards


def _unused_shard_names(folder: Path, count: int) -> list[str]:
    """The usual names, or others if the folder has those, so that two saves are never mixed."""
    stems = itertools.chain(["model"], (f"model-v{n}" for n in itertools.count(2)))
    choices = (
        [f"{stem}-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)] for stem in stems
    )
    return next(names for names in choices if not any((folder / n).exists() for n in names))


def _safetensors(tensors: Sequence[Tensor], metadata: Mapping[str, str]) -> Iterator[Any]:
    """A file, piece by piece. The library's own writer needs all the tensors in memory at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    offsets = itertools.accumulate((tensor.nbytes for tensor in tensors), initial=0)
    for tensor, span in zip(tensors, itertools.pairwise(offsets), strict=True):
        code = DTYPE_CODES[tensor.dtype]
        header[tensor.name] = {"dtype": code, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for tensor in tensors:
        for chunk in tensor.chunks():
            yield chunk.ravel().view(np.uint8).data
