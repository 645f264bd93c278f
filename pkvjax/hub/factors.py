"""Where PEFT keeps LoRA's factors in an adapter's file, and in what layout.

Here a matrix `[outputs, inputs]` has an A of `[rank, inputs]` and a B of `[outputs, rank]`, after
any axis of experts. PEFT stores those of a linear layer just so, and the others in its own ways.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from pkvjax.hub.checkpoint import EMBEDDING

Shape = tuple[int, ...]

EMBEDDING_MODULE = EMBEDDING.removesuffix(".weight")
# Before transformers stacked the experts, each had linear layers. By their names: the stack that
# one is now part of, and which of how many parts it is.
_PARTS = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate_up_proj", 0, 2)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", 1, 2)),
    **dict.fromkeys(("down_proj", "w2"), ("down_proj", 0, 1)),
}
_OF_ONE_EXPERT = re.compile(rf"((.*\.experts)\.(\d+)\.({'|'.join(_PARTS)}))\.lora_A\.weight")


class Factor(NamedTuple):
    """A or B of a projection."""

    projection: str
    is_b: bool
    shape: Shape

    @classmethod
    def pair(cls, projection: str, shape: Shape, rank: int) -> tuple["Factor", "Factor"]:
        *experts, outputs, inputs = shape
        a, b = (*experts, rank, inputs), (*experts, outputs, rank)
        return cls(projection, False, a), cls(projection, True, b)

    @property
    def name(self) -> str:
        return factor_names(self.projection)[self.is_b]

    def stored_name(self, adapted: Collection[str]) -> str:
        """`adapted` are all the projections that have LoRA."""
        module = self.projection
        if module == EMBEDDING_MODULE:
            return f"{module}.lora_embedding_{'BA'[self.is_b]}"
        if is_of_experts(module):  # the module is wrapped once for each of its parameters
            module, _, own = module.rpartition(".")
            module += ".base_layer" * (own != "down_proj" and f"{module}.down_proj" in adapted)
        return factor_names(module)[self.is_b]

    @property
    def stored_shape(self) -> Shape:
        if len(self.shape) == 3:
            experts, rows, columns = self.shape
            return (rows, columns * experts) if self.is_b else (experts * rows, columns)
        return self.shape[::-1] if self.projection == EMBEDDING_MODULE else self.shape

    def to_stored(self, array: np.ndarray) -> np.ndarray:
        if array.ndim == 3:
            return (np.moveaxis(array, 0, 2) if self.is_b else array).reshape(self.stored_shape)
        return array.T if self.projection == EMBEDDING_MODULE else array

    def from_stored(self, array: np.ndarray) -> np.ndarray:
        if len(self.shape) == 3 and self.is_b:
            return np.moveaxis(array.reshape(*self.shape[1:], -1), 2, 0)
        return array.T if self.projection == EMBEDDING_MODULE else array.reshape(self.shape)


class Piece(NamedTuple):
    """A linear layer of one expert, as a part of the stack that holds it now."""

    module: str
    expert: int
    part: int
    parts: int

    def shape_in(self, stack: Shape) -> Shape:
        return stack[1] // self.parts, stack[2]


def pieces(tensors: Collection[str], projections: Mapping[str, Shape]) -> dict[str, list[Piece]]:
    """For each stack among the `projections`, the pieces that have factors of their own."""
    found: dict[str, list[Piece]] = {}
    for match in filter(None, map(_OF_ONE_EXPERT.fullmatch, tensors)):
        module, experts, index, own = match.groups()
        stack, *place = _PARTS[own]
        if int(index) < projections.get(name := f"{experts}.{stack}", (0,))[0]:
            found.setdefault(name, []).append(Piece(module, int(index), *place))
    return found


def stacked(
    stack: Shape, factors: Mapping[Piece, tuple[np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """A and B of a stack, from those of its pieces. Each part has ranks of its own."""
    (experts, outputs, inputs), rank = stack, max(len(a) for a, _ in factors.values())
    parts = sorted({piece.part for piece in factors})
    whole_a = np.zeros((experts, len(parts) * rank, inputs), np.float32)
    whole_b = np.zeros((experts, outputs, len(parts) * rank), np.float32)
    for piece, (a, b) in factors.items():
        first, row = parts.index(piece.part) * rank, piece.part * len(b)
        whole_a[piece.expert, first : first + len(a)] = a
        whole_b[piece.expert, row : row + len(b), first : first + len(a)] = b
    return whole_a, whole_b


def factor_names(projection: str) -> tuple[str, str]:
    return f"{projection}.lora_A.weight", f"{projection}.lora_B.weight"


def is_of_experts(projection: str) -> bool:
    return projection.rpartition(".")[0].endswith(".experts")
