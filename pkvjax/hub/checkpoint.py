"""Streaming weights out of safetensors files."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from pkvjax.hub.files import weight_files
from pkvjax.hub.fp8 import BLOCK, FP8, SCALES, SUPPORTED, scales_shape

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

_DTYPES = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}
DTYPE_CODES = {jnp.dtype(dtype): code for code, dtype in _DTYPES.items()} | {FP8: "F8_E4M3"}
_FREQUENCIES = ".rotary_emb.inv_freq"  # which older releases saved beside the weights
# Gemma's, Mistral's and Qwen's parts for images and sound.
_TOWERS = re.compile(
    r"(model\.)?"
    r"((vision|audio)_tower|vision_embedder|multi_modal_projector|embed_(vision|audio)|visual)\."
)
_MTP = "mtp."  # Qwen's layer for multi-token prediction, which only drafts, and is saved again
# It marks a layer of DeepSeek-V3 or GLM that only drafted tokens in training.
_PREDICTION = ".eh_proj.weight"
_CHUNK_ELEMENTS = 1 << 21
# MXFP4 has blocks of four-bit floats that share a power of two as their scale.
_MXFP4_BLOCK = 32  # numbers, in half as many bytes
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_EXPONENT_BIAS = 127


@dataclasses.dataclass(frozen=True)
class _Tensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    offset: int = dataclasses.field(default=0, kw_only=True)  # in bytes

    def transposed(self) -> "_Tensor":
        """For a stack of matrices."""
        return _Transposed(
            self.file, self.name, (self.shape[0], *self.shape[:0:-1]), self.dtype, self
        )

    def read(self, rows: slice) -> np.ndarray:
        if self.dtype == DTYPE_CODES[FP8]:  # which safetensors cannot give to NumPy
            return np.memmap(self.file, FP8, "r", self.offset, self.shape)[rows].copy()
        # A mapped file stays in memory until closed, hence the reopening.
        with safe_open(self.file, framework="numpy") as file:
            return file.get_slice(self.name)[rows]


@dataclasses.dataclass(frozen=True)
class _Expanded(_Tensor):
    """Experts in MXFP4, as the tensor [experts, inputs, outputs] that they stand for."""

    blocks: _Tensor
    scales: _Tensor

    def read(self, rows: slice) -> np.ndarray:
        return _from_mxfp4(self.blocks.read(rows), self.scales.read(rows)).mT


@dataclasses.dataclass(frozen=True)
class _Transposed(_Tensor):
    """A stack of matrices, each transposed."""

    stored: _Tensor

    def read(self, rows: slice) -> np.ndarray:
        return self.stored.read(rows).mT


@dataclasses.dataclass(frozen=True)
class _Scaled(_Tensor):
    """A matrix or a stack of them in fp8, as the float32 tensor that it stands for."""

    values: _Tensor
    scales: _Tensor

    def transposed(self) -> _Tensor:
        values, scales = self.values.transposed(), self.scales.transposed()
        return dataclasses.replace(self, shape=values.shape, values=values, scales=scales)

    def read(self, rows: slice) -> np.ndarray:
        down, across = (np.arange(size) // BLOCK for size in self.shape[-2:])
        scales = self.scales.read(slice(None))[..., down, :][rows][..., across]
        return self.values.read(rows).astype(np.float32) * scales.astype(np.float32)


@dataclasses.dataclass(frozen=True)
class _Held(_Tensor):
    """One that has been worked out from others."""

    array: np.ndarray

    def read(self, rows: slice) -> np.ndarray:
        return self.array[rows]


class TensorFiles:
    """The tensors in some files. Opening them reads their headers and nothing more.

    `rename` gives the name by which a tensor is known here.
    """

    def __init__(self, files: Iterable[Path], rename: Callable[[str], str] = str) -> None:
        self._tensors: dict[str, _Tensor] = {}
        self.metadata: dict[str, str] = {}
        self.stored_names: list[str] = []
        for file in files:
            for tensor in self._read_header(file):
                self.stored_names.append(tensor.name)
                if (name := rename(tensor.name)) in self._tensors:
                    raise ValueError(f"{name} is both in {self._tensors[name].file} and in {file}")
                if not (name.endswith(_FREQUENCIES) or _TOWERS.match(name)):
                    self._tensors[name] = tensor

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def chunks(self, name: str) -> Iterator[np.ndarray]:
        """The rows of a tensor, a few at a time."""
        tensor = self._tensors[name]
        step = max(_CHUNK_ELEMENTS // math.prod(tensor.shape[1:]), 1)
        for start in range(0, tensor.shape[0], step):
            yield tensor.read(slice(start, min(start + step, tensor.shape[0])))

    def pop(self, name: str) -> np.ndarray:
        return self._tensors.pop(name).read(slice(None))

    def put(self, name: str, array: np.ndarray) -> None:
        self._tensors[name] = _Held(Path(), name, array.shape, DTYPE_CODES[array.dtype], array)

    def rename(self, old: str, new: str) -> None:
        self._tensors = {name.replace(old, new): x for name, x in self._tensors.items()}

    def layout(self, name: str) -> tuple[tuple[int, ...], np.dtype]:
        tensor = self._tensors[name]
        return tensor.shape, jnp.dtype(_DTYPES[tensor.dtype])

    def drop_borrowed(self, borrows: Sequence[int | None]) -> None:
        """Some releases of transformers give a layer that borrows keys weights that never run."""
        for layer in (index for index, source in enumerate(borrows) if source is not None):
            unused = "k_proj", "v_proj", "k_norm"
            self._drop(*(f"model.layers.{layer}.self_attn.{part}." for part in unused))

    def check_dtypes(self) -> None:
        for name, tensor in self._tensors.items():
            if tensor.dtype not in _DTYPES:
                raise ValueError(
                    f"{tensor.file}: {name} has dtype {tensor.dtype}. The checkpoint is quantized; "
                    + SUPPORTED
                )

    def differences(self, shapes: Mapping[str, tuple[int, ...]]) -> str:
        """How the tensors differ from those of `shapes`, which is empty if they do not."""
        found = self._tensors
        problems = {
            "missing": [name for name in shapes if name not in found],
            "unused": [name for name in found if name not in shapes],
            "misshapen": [
                f"{name} is {list(found[name].shape)} instead of {list(shape)}"
                for name, shape in shapes.items()
                if name in found and found[name].shape != shape
            ],
        }
        return "; ".join(f"{kind}: {_first_few(some)}" for kind, some in problems.items() if some)

    def _drop(self, *prefixes: str) -> None:
        self._tensors = {n: x for n, x in self._tensors.items() if not n.startswith(prefixes)}

    def _read_header(self, file: Path) -> list[_Tensor]:
        # safetensors says "No such file" of any that it cannot open, even for want of permission.
        try:
            with file.open("rb") as raw, safe_open(file, framework="numpy") as opened:
                self.metadata |= opened.metadata() or {}
                header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
                entries = {name: header[name] for name in opened.keys()}  # noqa: SIM118
                return [
                    _Tensor(
                        file,
                        name,
                        tuple(x["shape"]),
                        x["dtype"],
                        offset=raw.tell() + x["data_offsets"][0],
                    )
                    for name, x in entries.items()
                ]
        except SafetensorError as error:
            raise ValueError(
                f"{file} is not a valid safetensors file ({error}). "
                "It may be cut short or be a Git LFS pointer; download it again"
            ) from error


class Checkpoint(TensorFiles):
    """The weights in a model's folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__(weight_files(folder), text_model_name)
        self._folder = folder
        for name in [name for name in self if name.endswith("_proj_blocks")]:
            self._expand(name.removesuffix("_blocks"))
        for name in [name for name, x in self._tensors.items() if x.dtype == DTYPE_CODES[FP8]]:
            self._scale(name)

    def _scale(self, name: str) -> None:
        values, scales = self._tensors[name], self._tensors.pop(name + SCALES, None)
        shape = scales_shape(values.shape)
        if scales is None or scales.shape != shape or scales.dtype not in _DTYPES:
            found = "missing" if scales is None else f"{scales.dtype}{list(scales.shape)}"
            raise ValueError(
                f"{values.file}: {name} is in fp8, and so needs {name}{SCALES} as "
                f"F32{list(shape)}, but that is {found}; {SUPPORTED}"
            )
        self._tensors[name] = _Scaled(values.file, name, values.shape, "F32", values, scales)

    def in_fp8(self, names: Iterable[str]) -> tuple[TensorFiles, TensorFiles] | None:
        """The values and the scales of some tensors, unless any is wider."""
        values, scales = TensorFiles([]), TensorFiles([])
        for name in names:
            if not isinstance(tensor := self._tensors[name], _Scaled):
                return None
            values._tensors[name], scales._tensors[name] = tensor.values, tensor.scales
        return values, scales

    def _expand(self, name: str) -> None:
        blocks = self._tensors.pop(f"{name}_blocks")
        if (scales := self._tensors.pop(f"{name}_scales", None)) is None:
            raise ValueError(f"{blocks.file} has {name}_blocks, but {name}_scales is missing")
        fits = len(scales.shape) == 3 and blocks.shape == (*scales.shape, _MXFP4_BLOCK // 2)
        if not fits or {blocks.dtype, scales.dtype} != {"U8"}:
            raise ValueError(
                f"{blocks.file}: the blocks of {name} are {blocks.dtype}{list(blocks.shape)} and "
                f"its scales {scales.dtype}{list(scales.shape)}, but MXFP4 has "
                "U8[experts, outputs, n, 16] and U8[experts, outputs, n]. Download it again"
            )
        experts, outputs, count = scales.shape
        shape = experts, count * _MXFP4_BLOCK, outputs
        self._tensors[name] = _Expanded(blocks.file, name, shape, "BF16", blocks, scales)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the largest wide tensor, since norms are sometimes kept in float32."""
        wide = (tensor for tensor in self._tensors.values() if not isinstance(tensor, _Scaled))
        largest = max(wide, key=lambda tensor: math.prod(tensor.shape))
        return jnp.dtype(_DTYPES[largest.dtype])

    @functools.cached_property
    def has_own_head(self) -> bool:
        """Whether it holds a head and an embedding that differ, whatever its config says."""
        self.check_dtypes()
        head, embedding = self._tensors.get(HEAD), self._tensors.get(EMBEDDING)
        if head is None or embedding is None:
            return False
        pairs = map(np.array_equal, self.chunks(HEAD), self.chunks(EMBEDDING))
        return head.shape != embedding.shape or not all(pairs)

    def mtp_digests(self) -> dict[str, str]:
        """For each tensor of the layer for multi-token prediction, a digest of all that it is."""
        self.check_dtypes()
        return {name: self._digest(name) for name in sorted(self) if name.startswith(_MTP)}

    def _digest(self, name: str) -> str:
        digest = hashlib.sha256(f"{self._tensors[name].dtype}{self._tensors[name].shape}".encode())
        for chunk in self.chunks(name):
            digest.update(chunk.ravel().view(np.uint8).data)
        return digest.hexdigest()

    def turn_to(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Qwen3-VL's experts are published transposed. A square stack lies as the others do."""
        turned = {
            name: tensor.transposed()
            for name, tensor in self._tensors.items()
            if ".experts." in name and len(tensor.shape) == 3 and not isinstance(tensor, _Expanded)
        }
        if any(self._tensors[x].shape != shapes.get(x) == turned[x].shape for x in turned):
            self._tensors |= turned

    def only_mtp(self) -> Self:
        self._drop("model.", HEAD)
        return self

    def drop_prediction_layers(self, first: int) -> None:
        self._drop(_MTP)
        for layer in itertools.count(first):
            if f"model.layers.{layer}{_PREDICTION}" not in self:
                break
            self._drop(f"model.layers.{layer}.")

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raise unless the checkpoint holds exactly these tensors."""
        self.check_dtypes()
        if HEAD not in shapes and not self.has_own_head:
            # Tied embeddings may be saved under either name, or both.
            if head := self._tensors.pop(HEAD, None):
                self._tensors.setdefault(EMBEDDING, head)
        elif HEAD not in self:
            raise ValueError(
                f"the weights in {self._folder} have no output head; missing: {HEAD}. Save the "
                "model with AutoModelForCausalLM, or if it shares its embeddings with the head, "
                "set tie_word_embeddings to true in config.json"
            )
        if differences := self.differences(shapes):
            raise ValueError(
                f"the weights in {self._folder} do not fit its config.json; {differences}. "
                "Check its head_dim, head and layer counts, sizes and tie_word_embeddings"
            )


def is_beyond_text_model(stored_name: str) -> bool:
    """Whether a tensor is of a part that loading skips."""
    name = text_model_name(stored_name)
    is_skipped = _TOWERS.match(name) or name.endswith(_PREDICTION) or name.startswith(_MTP)
    return bool(is_skipped) and not name.endswith(".inv_freq")


def text_model_name(name: str) -> str:
    """A tensor's name without the prefix that a multimodal checkpoint gives its text model."""
    return name.removeprefix("language_model.").replace("model.language_model.", "model.")


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _from_mxfp4(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """From bytes [..., n, 16] and [..., n] to bfloat16 [..., n * 32], which holds them exactly."""
    codes = scales[..., None].astype(np.uint16) << 8 | blocks
    return _pairs().take(codes).view(jnp.bfloat16).reshape(*scales.shape[:-1], -1)


@functools.cache
def _pairs() -> np.ndarray:
    """For each scale and byte, its two numbers as one word. The low four bits come first."""
    values, byte = np.array([*_MAGNITUDES, *(-x for x in map(float, _MAGNITUDES))]), np.arange(256)
    pairs = np.stack([values[byte & 15], values[byte >> 4]], axis=-1)
    with np.errstate(over="ignore"):
        scaled = np.ldexp(pairs[None], byte[:, None, None] - _EXPONENT_BIAS).astype(np.float32)
    return scaled.astype(jnp.bfloat16).view(np.uint32).ravel()
