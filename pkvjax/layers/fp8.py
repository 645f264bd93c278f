"""Weights in fp8: read from a checkpoint, made from wider ones, and laid out for saving.

A checkpoint has a scale for each 128 x 128 block of a tensor. A fused weight deals out the rows of
its tensors, so here every row has its own copy of its blocks' scales.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from pkvjax._sharding import Split, placed
from pkvjax.hub.checkpoint import Checkpoint, TensorFiles
from pkvjax.hub.fp8 import BLOCK, FP8
from pkvjax.layers.weights import Weight, checkpoint_source
from pkvjax.ops.matrix import Matrix

_LARGEST = float(jnp.finfo(FP8).max)
# These have a few rows, which are gates. Publishers leave them wide too.
_NARROW = ("in_proj_a.weight", "in_proj_ba.weight", "shared_expert_gate.weight")


def is_worth_quantizing(weight: Weight) -> bool:
    return weight.is_linear and not weight.names[-1].endswith(_NARROW)


def read(
    checkpoint: Checkpoint, weight: Weight, dtype: np.dtype, mesh: Mesh | None
) -> Matrix | None:
    """The weight on the host, if it is a linear layer's and all its tensors are in fp8."""
    weight = weight.as_stored_in(checkpoint)
    if not (weight.is_linear and (stored := checkpoint.in_fp8(weight.tensors))):
        return None
    (values, scales), block, by_row = stored, _block(weight, mesh), TensorFiles([])
    columns, layout = _columns(weight.shape[-1], block), scales_of(weight, block)
    for name, shape in layout.tensors.items():
        blocks = scales.pop(name).astype(np.float32)
        blocks = weight.turned(blocks) if weight.is_stacked else blocks
        by_row.put(name, blocks[..., np.arange(shape[-2])[:, None] // BLOCK, columns])
    arrays = (
        checkpoint_source(values, FP8)(weight),
        checkpoint_source(by_row, np.dtype("f"))(layout),
    )
    return Matrix(*arrays, dtype, block, _runs(_layout(weight)))


def scales_of(weight: Weight, block: int) -> Weight:
    """Describes its scales as if a checkpoint had them for every row."""
    stack = weight.stack and dataclasses.replace(weight.stack, transposed=False)
    return dataclasses.replace(weight, inputs=-(-weight.shape[-1] // block), stack=stack)


def in_blocks(name: str, by_row: np.ndarray, block: int) -> np.ndarray:
    """The scales of one tensor, as a checkpoint has them."""
    blocks = by_row[..., ::BLOCK, :: BLOCK // block]
    rows, columns = np.arange(by_row.shape[-2]), np.arange(by_row.shape[-1]) * block
    if not np.array_equal(blocks[..., rows[:, None] // BLOCK, columns // BLOCK], by_row, True):
        raise ValueError(
            f"The scales of {name} are not those of its {BLOCK} x {BLOCK} blocks, so it cannot be "
            "saved in fp8. Call astype first, and then quantize again if you like."
        )
    return blocks


def quantized(array: Any, weight: Weight, mesh: Mesh | None) -> Matrix:
    """Each block is scaled so that its largest magnitude becomes that of fp8."""
    matrix = _quantize(array, _rows(_layout(weight)), _block(weight, mesh), weight.split_axis, mesh)
    return dataclasses.replace(matrix, runs=_runs(_layout(weight)))


def _layout(weight: Weight) -> Weight:
    """What it has in common with the same weight of other layers."""
    return dataclasses.replace(weight, names=("",) * len(weight.names), stack=None)


@functools.cache
def _runs(weight: Weight) -> tuple[int, int]:
    """As `Scaled` has them."""

    def run(halves: int) -> int:
        if len(rows := _rows(weight)) % halves:
            return 1
        changes = np.flatnonzero(np.diff(rows.reshape(-1, halves), axis=0).any(axis=1)) + 1
        return math.gcd(BLOCK, len(rows) // halves, *changes.tolist())

    return run(1), run(2)


def _block(weight: Weight, mesh: Mesh | None) -> int:
    """The inputs that share a scale. No block may straddle two devices."""
    if mesh is None or weight.split_axis != len(weight.shape) - 1:
        return BLOCK
    return math.gcd(BLOCK, weight.shape[-1] // mesh.shape[Split.of_mesh(mesh).over[0]])


def _columns(inputs: int, block: int) -> np.ndarray:
    return np.arange(0, inputs, block, dtype=np.int32) // BLOCK


@functools.cache
def _rows(weight: Weight) -> np.ndarray:
    """For each row of a fused weight, a number that it shares with the rows of its blocks."""
    sizes = list(map(sum, weight.tensor_sections))
    starts = np.cumsum([0, *sizes[:-1]])
    firsts = [start + np.arange(n) // BLOCK * BLOCK for start, n in zip(starts, sizes, strict=True)]
    return np.concatenate(firsts)[np.argsort(weight.destinations())].astype(np.int32)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _quantize(
    array: Float[Array, "*experts outputs inputs"],
    rows: Int[Array, " outputs"],
    block: int,
    split_axis: int | None,
    mesh: Mesh | None,
) -> Matrix:
    *leading, inputs = array.shape
    wide = _constant(array).astype(jnp.float32)
    padded = (
        jnp.pad(wide, [(0, 0)] * len(leading) + [(0, -inputs % block)]) if inputs % block else wide
    )
    largest = placed(jnp.abs(padded).reshape(*leading, -1, block).max(axis=-1), mesh)
    for axis, groups in ((-2, rows), (-1, _columns(inputs, block))):
        in_groups = jax.ops.segment_max(jnp.moveaxis(largest, axis, 0), groups, len(groups))
        largest = jnp.moveaxis(in_groups[groups], 0, axis)
    scales = placed(jnp.where(largest == 0, 1, largest / _LARGEST), mesh, split_axis)
    values = wide / Matrix(wide, scales, block=block).scale_of_each()
    values = placed(jnp.clip(values, -_LARGEST, _LARGEST).astype(FP8), mesh, split_axis)
    return Matrix(values, scales, array.dtype, block)


@jax.custom_jvp
def _constant(array: Array) -> Array:
    return array


@_constant.defjvp
def _(*_: Any) -> Any:
    raise TypeError(
        "quantize has no derivative. Call it outside the function that you differentiate, and "
        "train the wide model or LoRA on the quantized one."
    )
