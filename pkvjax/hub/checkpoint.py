"""Streaming weights out of safetensors files."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from pkvjax.hub.files import weight_files

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

_DTYPES = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}
# Frequencies that older releases saved beside the weights, and the vision part of Gemma 3.
_IGNORED = re.compile(r".*\.rotary_emb\.inv_freq$|(model\.)?(vision_tower|multi_modal_projector)\.")
_CHUNK_ELEMENTS = 1 << 21


@dataclasses.dataclass(frozen=True)
class _Tensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def chunks(self) -> Iterator[np.ndarray]:
        """A few rows at a time. A mapped file stays in memory until closed, hence the reopening."""
        step = max(_CHUNK_ELEMENTS // math.prod(self.shape[1:]), 1)
        for start in range(0, self.shape[0], step):
            with safe_open(self.file, framework="numpy") as file:
                yield file.get_slice(self.name)[start : min(start + step, self.shape[0])]


class Checkpoint:
    """The tensors in a folder. Opening it reads the files' headers and nothing more."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, _Tensor] = {}
        for file in weight_files(folder):
            for tensor in _read_header(file):
                name = _text_model_name(tensor.name)
                if name in self._tensors:
                    other = self._tensors[name].file
                    raise ValueError(f"{name} is both in {other} and in {file}")
                if not _IGNORED.match(name):
                    self._tensors[name] = tensor

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the largest tensor, since norms are sometimes kept in float32."""
        largest = max(self._tensors.values(), key=lambda tensor: math.prod(tensor.shape))
        return jnp.dtype(_DTYPES[largest.dtype])

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raise unless the checkpoint holds exactly these tensors."""
        for name, tensor in self._tensors.items():
            if tensor.dtype not in _DTYPES:
                raise ValueError(
                    f"{tensor.file}: {name} has dtype {tensor.dtype}. Quantized checkpoints are "
                    "not supported; load one with float32, bfloat16 or float16 weights"
                )
        if HEAD not in shapes:
            self._drop_tied_head()
        found = self._tensors
        if HEAD in shapes and HEAD not in found:
            raise ValueError(
                f"the weights in {self._folder} have no output head; missing: {HEAD}. Save the "
                "model with AutoModelForCausalLM, or if it shares its embeddings with the head, "
                "set tie_word_embeddings to true in config.json"
            )
        problems = {
            "missing": [name for name in shapes if name not in found],
            "unused": [name for name in found if name not in shapes],
            "misshapen": [
                f"{name} is {list(found[name].shape)} instead of {list(shape)}"
                for name, shape in shapes.items()
                if name in found and found[name].shape != shape
            ],
        }
        if report := [f"{kind}: {_first_few(names)}" for kind, names in problems.items() if names]:
            raise ValueError(
                f"the weights in {self._folder} do not fit its config.json; {'; '.join(report)}. "
                "Check its head_dim, head and layer counts, sizes and tie_word_embeddings"
            )

    def chunks(self, name: str) -> Iterator[np.ndarray]:
        """The rows of a tensor, a few at a time."""
        return self._tensors[name].chunks()

    def _drop_tied_head(self) -> None:
        """Tied embeddings may be saved under either name, or both."""
        head = self._tensors.pop(HEAD, None)
        if head is None:
            return
        embedding = self._tensors.setdefault(EMBEDDING, head)
        if head.shape != embedding.shape or not all(
            map(np.array_equal, head.chunks(), embedding.chunks())
        ):
            raise ValueError(
                f"{head.file}: {HEAD} differs from {EMBEDDING}, and would go unused because "
                "config.json ties them; set tie_word_embeddings to false"
            )


def _read_header(file: Path) -> list[_Tensor]:
    # safetensors says "No such file" of any that it cannot open, even for want of permission.
    file.open("rb").close()
    try:
        with safe_open(file, framework="numpy") as opened:
            views = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            return [
                _Tensor(file, name, tuple(view.get_shape()), view.get_dtype())
                for name, view in views.items()
            ]
    except SafetensorError as error:
        raise ValueError(
            f"{file} is not a valid safetensors file ({error}). "
            "It may be cut short or be a Git LFS pointer; download it again"
        ) from error


def _text_model_name(name: str) -> str:
    """A tensor's name without the prefix that a multimodal checkpoint gives its text model."""
    return name.removeprefix("language_model.").replace("model.language_model.", "model.")


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
