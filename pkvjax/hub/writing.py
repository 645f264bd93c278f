"""Writing checkpoints and adapters, a few megabytes at a time and without harming an earlier one.

Every file is first written in a folder of drafts. Renames then put them in place, and the one that
switches the weights from old to new comes last.
"""

import itertools
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pkvjax.hub.adapter import PREFIX
from pkvjax.hub.checkpoint import DTYPE_CODES
from pkvjax.hub.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    WEIGHT_INDEX,
    WEIGHTS,
    text_file_names,
)

_DRAFTS = ".unfinished-save-"
_SHARD = re.compile(r"model(-v\d+)?-\d{5}-of-\d{5}\.safetensors")

Content = Iterable[bytes | memoryview]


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
    tensors: Sequence[Tensor],
    config: Mapping[str, Any],
    text_files: Mapping[str, bytes],
    max_shard_bytes: int,
) -> None:
    """Writes what transformers loads, and removes what is left of an earlier checkpoint."""
    shards = _cut(tensors, max_shard_bytes)
    small: dict[str, Content] = {name: [content] for name, content in text_files.items()}
    small["config.json"] = _json(config)
    if len(shards) == 1:
        files = small | {WEIGHTS: _safetensors(tensors)}
    else:
        named = dict(zip(_unused_shard_names(folder, len(shards)), shards, strict=True))
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors)},
            "weight_map": {tensor.name: name for name, shard in named.items() for tensor in shard},
        }
        files = {name: _safetensors(shard) for name, shard in named.items()}
        files |= small | {WEIGHT_INDEX: _json(index)}
    # Loaders prefer a single file to an index, so an old one goes first.
    old = [WEIGHTS, WEIGHT_INDEX, *(p.name for p in folder.glob("*") if _SHARD.fullmatch(p.name))]
    if "tokenizer.json" in text_files:
        old += text_file_names(folder)
    _replace(folder, files, stale=[name for name in old if name not in files])


def write_adapter(folder: Path, tensors: Sequence[Tensor], config: Mapping[str, Any]) -> None:
    named = [tensor._replace(name=PREFIX + tensor.name) for tensor in tensors]
    _replace(folder, {ADAPTER_CONFIG: _json(config), ADAPTER_WEIGHTS: _safetensors(named)})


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


def _json(fields: Mapping[str, Any]) -> Content:
    return [json.dumps(fields, indent=2).encode(), b"\n"]


def _safetensors(tensors: Sequence[Tensor]) -> Content:
    """A file, piece by piece. The library's own writer needs all the tensors in memory at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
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


def _replace(folder: Path, files: Mapping[str, Content], stale: Sequence[str] = ()) -> None:
    """Writes all `files`, then moves them into `folder` in their order, then removes `stale`."""

    def commit(names: Iterable[str]) -> None:
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            (drafts / name).replace(folder / name)
        for name in stale:
            (folder / name).unlink(missing_ok=True)

    folder.mkdir(parents=True, exist_ok=True)
    for left_over in folder.glob(f"{_DRAFTS}*"):  # by a process that was killed
        shutil.rmtree(left_over, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_DRAFTS, dir=folder, ignore_cleanup_errors=True) as tmp:
        drafts = Path(tmp)
        for name, content in files.items():
            try:
                _write(drafts / name, content)
            except OSError as error:
                problem = f"{error.strerror or error}. Nothing in the folder has changed"
                raise OSError(error.errno, problem, str(folder / name)) from error
        try:
            commit(files)
        except KeyboardInterrupt:
            # Half of the renames would leave neither save whole.
            commit([name for name in files if (drafts / name).exists()])
            raise


def _write(path: Path, content: Content) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.writelines(content)
        file.flush()
        os.fsync(file.fileno())
