"""Descriptions of weights, and the arrays made from them.

A module is first built with a `Weight` in each parameter. That skeleton says what a checkpoint
must hold before any of it is read, and `materialise` turns it into a working module.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from pkvjax._sharding import made_in_shards, placed
from pkvjax.hub.checkpoint import Checkpoint

Tree = TypeVar("Tree")
DTYPES = tuple(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
_ALIGNMENT = 64


@dataclasses.dataclass(frozen=True)
class Weight:
    """One array of a model, which may fuse several tensors of a checkpoint.

    Matrices are [outputs, inputs], as checkpoints have them and as matmuls with few tokens
    read them fastest. The outputs are `sections` (queries, keys and values, say) dealt out into
    `groups`: each group has its share of every section, side by side. So cutting `split_axis` into
    equal parts gives each device of a tensor-parallel model whole groups. Weights without a
    `split_axis` are needed whole.
    """

    names: tuple[str, ...]  # a tensor for each section, or one that stacks them all
    sections: tuple[int, ...]
    inputs: int | None = None  # None for a vector
    groups: int = 1
    split_axis: int | None = None
    initial: float = 0.0  # what an untrained vector holds

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self.sections),) if self.inputs is None else (sum(self.sections), self.inputs)

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each tensor that a checkpoint has for this weight."""
        rows = self.sections if len(self.names) > 1 else self.shape[:1]
        return {name: (n, *self.shape[1:]) for name, n in zip(self.names, rows, strict=True)}

    def destinations(self) -> np.ndarray:
        """The row of this weight for each row of its tensors, taken end to end."""
        rows = np.arange(self.shape[0]).reshape(self.groups, -1)
        ends = np.cumsum(self.sections)[:-1] // self.groups
        return np.concatenate([section.ravel() for section in np.split(rows, ends, axis=1)])


WeightSource = Callable[[Weight], np.ndarray | jax.Array]


def materialise(skeleton: Tree, source: WeightSource, mesh: Mesh | None = None) -> Tree:
    """Replace every `Weight` of `skeleton` with an array from `source`, one at a time."""
    return jax.tree.map(lambda weight: place(source(weight), weight, mesh), skeleton)


def place(array: np.ndarray | jax.Array, weight: Weight, mesh: Mesh | None) -> jax.Array:
    """Put the array for `weight` on its devices. Every weight of every model passes this way."""
    array = jax.device_put(array) if mesh is None else placed(array, mesh, weight.split_axis)
    # Waiting keeps a transfer from holding on to host memory while the next weight is read.
    return jax.block_until_ready(array)


def checkpoint_source(checkpoint: Checkpoint, dtype: np.dtype) -> WeightSource:
    """Assembles each weight on the host, converting and fusing a chunk at a time."""

    def read(weight: Weight) -> np.ndarray:
        array = _aligned_empty(weight.shape, dtype)
        destinations, done = weight.destinations(), 0
        for name in weight.names:
            for chunk in checkpoint.chunks(name):
                array[destinations[done : done + len(chunk)]] = chunk.astype(dtype, copy=False)
                done += len(chunk)
        return array

    return read


def random_source(key: jax.Array, dtype: DTypeLike, mesh: Mesh | None = None) -> WeightSource:
    """Untrained weights, drawn on the device, that keep activations near unit size."""
    counter = itertools.count()

    def draw(weight: Weight) -> jax.Array:
        if weight.inputs is None:
            return jnp.full(weight.shape, weight.initial, dtype)
        sizes = {"shape": weight.shape, "dtype": dtype}
        return made_in_shards(_random_matrix, mesh, weight.split_axis, key, next(counter), **sizes)

    return draw


def default_dtype(saved: DTypeLike) -> np.dtype:
    """What `dtype=None` means: float32 on a CPU, and elsewhere the dtype that was saved."""
    device = jax.config.jax_default_device or jax.default_backend()
    return weight_dtype(jnp.float32 if getattr(device, "platform", device) == "cpu" else saved)


def weight_dtype(dtype: Any) -> np.dtype:
    """Check a `dtype` argument."""
    try:
        if jnp.dtype(dtype) in DTYPES:
            return jnp.dtype(dtype)
    except TypeError:
        pass
    raise ValueError(f"dtype must be float32, bfloat16 or float16, got {dtype!r}")


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _random_matrix(key: jax.Array, index: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    bound = (3 / shape[1]) ** 0.5
    key = jax.random.fold_in(key, index)
    return jax.random.uniform(key, shape, jnp.float32, -bound, bound).astype(dtype)


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that JAX's CPU device can adopt without copying it."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
