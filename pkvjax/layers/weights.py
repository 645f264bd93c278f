"""Descriptions of weights, and the arrays made from them.

A module is first built with a `Weight` in each parameter. That abstract module says what a
checkpoint must hold before any of it is read, and `materialise` turns it into a working one.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from pkvjax._sharding import is_tracing, made_in_shards, placed
from pkvjax.hub.checkpoint import TensorFiles
from pkvjax.ops.matrix import Matrix

Tree = TypeVar("Tree")
DTYPES = tuple(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
_ALIGNMENT = 64


class Float32Param(nnx.Param):
    """A parameter that stays in float32 whatever the model's dtype."""


class Buffer(nnx.Variable):
    """An array of a checkpoint that is not trained. As no `nnx.Param`, it escapes weight decay."""


class Float32Buffer(Buffer):
    """A buffer that stays in float32 whatever the model's dtype."""


class Quantized(Buffer):
    """A `Matrix` of fp8 values and their scales, in the place of a parameter."""


def originals(module: nnx.Module) -> Mapping[str, nnx.Variable]:
    """The base model's variables, for those of a module's own that an adapter has replaced."""
    return getattr(module, "replaced", {})


@dataclasses.dataclass(frozen=True)
class Stack:
    """The tensor that holds a weight of all the experts, where a checkpoint has it in one."""

    name: str
    experts: int
    transposed: bool = False


@dataclasses.dataclass(frozen=True)
class Weight:
    """One array of a model, which may fuse several tensors of a checkpoint.

    Matrices are [outputs, inputs], as checkpoints have them and as matmuls with few tokens
    read them fastest. The outputs are `sections` (queries, keys and values, say) dealt out into
    `groups`: each group has its share of every section, side by side. So cutting `split_axis` into
    equal parts gives each device of a tensor-parallel model whole groups. Weights without a
    `split_axis` are needed whole.

    With a `stack` the array has a first axis of experts. Its `names` are then the stack's, or
    have `{}` for an expert's number.
    """

    names: tuple[str, ...]  # a tensor for each section, except that the first may stack several
    sections: tuple[int, ...]
    inputs: int | None = None  # None for a vector
    groups: int = 1
    split_axis: int | None = None
    initial: float = 0.0  # what an untrained vector holds
    stack: Stack | None = None
    float32: bool = False  # whatever the model's dtype
    depthwise: bool = False  # a convolution's: [inputs, outputs], from [outputs, 1, inputs]
    is_linear: bool = False  # whether it is a linear layer's matrix, which can be in fp8

    @property
    def shape(self) -> tuple[int, ...]:
        if self.depthwise and self.inputs:
            return self.inputs, sum(self.sections)
        experts = () if self.stack is None else (self.stack.experts,)
        return *experts, sum(self.sections), *(() if self.inputs is None else (self.inputs,))

    @property
    def is_stacked(self) -> bool:
        return self.stack is not None and self.names == (self.stack.name,)

    def as_stored_in(self, checkpoint: TensorFiles) -> Self:
        """transformers saves experts apart or stacked, depending on how it is asked."""
        return self.stacked() if self.stack is not None and self.stack.name in checkpoint else self

    def stacked(self) -> Self:
        return self if self.stack is None else dataclasses.replace(self, names=(self.stack.name,))

    def expert(self, index: int) -> Self:
        names = tuple(name.format(index) for name in self.names)
        return dataclasses.replace(self, names=names, stack=None, split_axis=None)

    def turned(self, experts: np.ndarray) -> np.ndarray:
        """Some experts, from the order of the stack's axes to ours or back."""
        return experts.mT if self.stack is not None and self.stack.transposed else experts

    @property
    def tensor_sections(self) -> list[tuple[int, ...]]:
        """The sections that each of `names` holds."""
        first = len(self.sections) - len(self.names) + 1
        return [self.sections[:first], *((rows,) for rows in self.sections[first:])]

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each tensor that a checkpoint has for this weight."""
        if self.is_stacked:
            return {self.names[0]: self.turned(np.broadcast_to(0, self.shape)).shape}
        if self.stack is not None:
            experts = map(self.expert, range(self.stack.experts))
            return {name: shape for each in experts for name, shape in each.tensors.items()}
        rows = map(sum, self.tensor_sections)
        rest = (1, self.shape[0]) if self.depthwise else self.shape[1:]
        return {name: (n, *rest) for name, n in zip(self.names, rows, strict=True)}

    def destinations(self) -> np.ndarray:
        """The row of this weight for each row of its tensors, taken end to end."""
        rows = np.arange(sum(self.sections)).reshape(self.groups, -1)
        ends = np.cumsum(self.sections)[:-1] // self.groups
        return np.concatenate([section.ravel() for section in np.split(rows, ends, axis=1)])


WeightSource = Callable[[Weight], Any]  # gives an array, or a `Matrix` of two


def materialise(abstract: Tree, source: WeightSource, mesh: Mesh | None = None) -> Tree:
    """Replace every `Weight` of `abstract` with an array from `source`, one at a time."""

    def filled(variable: nnx.Variable) -> nnx.Variable:
        value = place(source(weight := variable.get_value()), weight, mesh)
        return (Quantized if isinstance(value, Matrix) else type(variable))(value)

    return jax.tree.map(filled, abstract, is_leaf=lambda node: isinstance(node, nnx.Variable))


def place(array: Any, weight: Weight, mesh: Mesh | None) -> Any:
    """Put the array for `weight` on its devices. Every weight of every model passes this way."""
    put = functools.partial(placed, mesh=mesh, dim=weight.split_axis)
    array = jax.tree.map(jax.device_put if mesh is None else put, array)
    # Waiting keeps a transfer from holding on to host memory while the next weight is read.
    return jax.block_until_ready(array)


def checkpoint_source(checkpoint: TensorFiles, dtype: np.dtype) -> WeightSource:
    """Assembles each weight on the host, converting and fusing a chunk at a time."""

    def fill(array: np.ndarray, weight: Weight) -> None:
        destinations, done = weight.destinations(), 0
        array = array.T if weight.depthwise else array
        for name in weight.names:
            for stored in checkpoint.chunks(name):
                chunk = weight.turned(stored).astype(array.dtype, copy=False)
                chunk = chunk[:, 0] if weight.depthwise else chunk
                part = slice(done, done + len(chunk))
                array[(part, destinations) if weight.is_stacked else destinations[part]] = chunk
                done = part.stop

    def read(weight: Weight) -> np.ndarray:
        array = _aligned_empty(weight.shape, np.dtype(np.float32) if weight.float32 else dtype)
        weight = weight.as_stored_in(checkpoint)
        if weight.stack is None or weight.is_stacked:
            fill(array, weight)
        else:
            for index, expert in enumerate(array):
                fill(expert, weight.expert(index))
        return array

    return read


def random_source(key: jax.Array, dtype: DTypeLike, mesh: Mesh | None = None) -> WeightSource:
    """Untrained weights, drawn on the device, that keep activations near unit size."""
    counter = itertools.count()

    def draw(weight: Weight) -> jax.Array:
        sizes = _sizes(weight, dtype)
        if weight.inputs is None:
            return jnp.full(fill_value=weight.initial, **sizes)
        return made_in_shards(_random_matrix, mesh, weight.split_axis, key, next(counter), **sizes)

    return draw


def compile_random_matrices(abstract: Any, dtype: DTypeLike) -> None:
    """Compiles side by side what `random_source` would compile one after another."""
    if is_tracing():
        return
    kinds = {tuple(_sizes(x, dtype).items()) for x in jax.tree.leaves(abstract) if x.inputs}
    lowered = [_random_matrix.lower(jax.random.key(0), 0, **dict(kind)) for kind in kinds]
    with ThreadPoolExecutor() as pool:
        list(pool.map(jax.stages.Lowered.compile, lowered))


def _sizes(weight: Weight, dtype: DTypeLike) -> dict[str, Any]:
    sizes = {"shape": weight.shape, "dtype": jnp.float32 if weight.float32 else dtype}
    return sizes if weight.inputs is None else sizes | {"inputs": weight.inputs}


def cast(tree: Tree, dtype: np.dtype) -> Tree:
    """`tree` with its floating-point arrays in `dtype`, and those in fp8 widened to it."""

    def is_special(x: Any) -> bool:
        return isinstance(x, Float32Param | Float32Buffer | Quantized)

    def converted(x: Any) -> Any:
        if isinstance(x, Quantized):
            return nnx.Param(widened(x.get_value(), dtype))
        if is_special(x):
            return jax.tree.map(lambda array: array.astype(jnp.float32), x)
        return x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return jax.tree.map(converted, tree, is_leaf=is_special)


def widened(array: Any, dtype: np.dtype | None = None) -> Any:
    """A stored weight as one array."""
    return _dense(array, dtype) if isinstance(array, Matrix) else array


_dense = jax.jit(Matrix.dense, static_argnums=1)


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


@functools.partial(jax.jit, static_argnames=("shape", "inputs", "dtype"))
def _random_matrix(
    key: jax.Array, index: int, shape: tuple[int, ...], inputs: int, dtype: Any
) -> jax.Array:
    bound = (3 / inputs) ** 0.5
    key = jax.random.fold_in(key, index)
    return jax.random.uniform(key, shape, jnp.float32, -bound, bound).astype(dtype)


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that JAX's CPU device can adopt without copying it."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
