"""What a model remembers of its checkpoint, so that it can be saved."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from pkvjax.hub.atomic import stamps
from pkvjax.hub.checkpoint import Checkpoint
from pkvjax.hub.config import Config
from pkvjax.hub.files import read_json
from pkvjax.hub.generation_config import GENERATION_CONFIG, Suppressed, special_ids

_SET_BY_SAVING = ("dtype", "torch_dtype", "transformers_version")


class Place(NamedTuple):
    """Where a checkpoint was loaded from or saved to. It may hold other weights by now."""

    name: str
    revision: str | None
    folder: Path
    is_multimodal: bool
    gave_text: bool = True  # or else an adapter brought the model's text files
    sample: bytes = b""  # some values of each weight, if it was loaded from here

    @classmethod
    def of(cls, config: Path, name: str | None = None, revision: str | None = None) -> Self:
        """The checkpoint that has this `config`. Without a `name`, its folder's serves."""
        folder = config.parent.resolve()
        is_multimodal = config.is_file() and "text_config" in read_json(config)
        return cls(name or str(folder), revision, folder, is_multimodal)


class Seed(NamedTuple):
    """What random weights were drawn from, and can be drawn from again."""

    seed: int
    dtype: str


# By an origin's digest, the places and seeds that this process knows, with the latest first.
_PLACES: dict[str, list[Place | Seed]] = {}
_Kind = TypeVar("_Kind", Place, Seed)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Origin:
    """What a save needs besides the weights. It holds the files, since folders come and go.

    It is static data, which a jitted function copies from the first model that it sees to the
    results for every equal one. So origins are equal only if they would write the same files.
    `place` is left out of that, so that a run's checkpoints share compiled code. It may thus be
    another model's, and only the weights can tell.
    """

    config: Mapping[str, Any]
    text_files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    place: Place | Seed | None = None
    # A multimodal model and its text copy have the same weights, but not the same adapters.
    has_multimodal_lora: bool = False
    # The digests of the tensors for multi-token prediction. Those are too large to hold, so a save
    # copies them from a place that still has them.
    mtp: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, config: Config, class_name: str) -> Self:
        """The config as it was written, or for a multimodal model, that of its text model."""
        fields = dict(config.outer)
        if "text_config" in fields:
            tied = config.holds_throughout("tie_word_embeddings")
            ids = special_ids(fields["text_config"] or {}) | special_ids(fields)
            fields = {**config.fields, **ids, "tie_word_embeddings": tied}
        fields.pop("auto_map", None)  # it names files of remote code, which are not saved
        fields.pop("quantization_config", None)  # a save takes it from the weights
        fields["model_type"] = config.get("model_type")  # an alias needs that remote code
        return cls(copy.deepcopy(fields) | {"architectures": [class_name]})

    def loaded_from(self, place: Place | Seed, text_files: Mapping[str, bytes]) -> Self:
        origin = type(self)(self.config, text_files, place, mtp=self.mtp)
        origin.remember(place)
        return origin

    def with_mtp(self, digests: Mapping[str, str]) -> Self:
        return dataclasses.replace(self, mtp=digests)

    def with_fields(self, **fields: Any) -> Self:
        return dataclasses.replace(self, config={**self.config, **fields})

    def adapted(self, has_lora: bool) -> Self:
        is_multimodal = has_lora and isinstance(self.place, Place) and self.place.is_multimodal
        if is_multimodal == self.has_multimodal_lora:
            return self
        return dataclasses.replace(self, has_multimodal_lora=is_multimodal)

    def saved_config(self, dtype: str) -> dict[str, Any]:
        spellings = {"dtype"} | ({"torch_dtype"} & self.config.keys())
        return {**self.config, **dict.fromkeys(spellings, dtype)}

    def suppressed(self) -> Suppressed:
        content = self.text_files.get(GENERATION_CONFIG, b"{}")
        return Suppressed.read(content, "the model", self.config)

    def known(self, kind: type[_Kind]) -> list[_Kind]:
        """Where this model's weights may be from, with the likeliest first."""
        known = dict.fromkeys([self.place, *_PLACES.get(self.digest, [])])
        return [each for each in known if isinstance(each, kind)]

    def remember(self, place: Place | Seed) -> None:
        _PLACES[self.digest] = [place, *(x for x in _PLACES.get(self.digest, []) if x != place)]

    @functools.cached_property
    def digest(self) -> str:
        fields = {name: x for name, x in self.config.items() if name not in _SET_BY_SAVING}
        as_read = json.loads(json.dumps(fields, default=str))  # where every key is a string
        files = {name: digest_of(content) for name, content in self.text_files.items()}
        return digest_of(json.dumps([as_read, files | dict(self.mtp)], sort_keys=True).encode())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Origin):
            return False
        return self.digest == other.digest and self.has_multimodal_lora == other.has_multimodal_lora

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Origin(config and tokenizer {self.digest[:8]})"


class MTPSource(NamedTuple):
    checkpoint: Checkpoint
    folder: Path
    stamps: Any  # from before it was read


def find_mtp(origin: Origin, *folders: Path) -> MTPSource | None:
    """Any checkpoint that has just the model's tensors for multi-token prediction."""
    for folder in (
        [*folders, *(place.folder for place in origin.known(Place))] if origin.mtp else ()
    ):
        before = stamps(folder)
        with contextlib.suppress(OSError, ValueError):  # it is gone or damaged
            if (checkpoint := Checkpoint(folder)).mtp_digests() == origin.mtp:
                return MTPSource(checkpoint, folder, before)
    return None


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
