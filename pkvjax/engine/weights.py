"""The engine's hold on a model: its arrays on their devices, and noticing when they change."""

import dataclasses
import weakref
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from pkvjax._sharding import Split
from pkvjax.decoding.model import FlatModel, is_array
from pkvjax.models.causal_lm import CausalLM
from pkvjax.models.layers import weight_specs


class Weights:
    """A model, which may be replaced or updated by one of the same architecture."""

    def __init__(self, model: Any, mesh: Mesh | None) -> None:
        self.model = model
        flat = FlatModel.of(model)
        # Always the same object, which `jit` then need not compare with itself part by part.
        self._template = dataclasses.replace(flat, arrays=[])
        self._types = [(array.shape, array.dtype) for array in flat.arrays]
        self._shardings = _shardings(model, flat.arrays, mesh)
        self._variables: list[nnx.Variable] = []
        # Weak, so that arrays which the user has replaced are freed.
        self._seen: list[weakref.ref] = []
        self.loaded: FlatModel | None = None

    @property
    def device(self) -> jax.Device:
        """One of this process's devices that the weights are on."""
        sharding = self._shardings[0] if self._shardings else jax.device_put(0).sharding
        return min(sharding.addressable_devices, key=lambda device: device.id)

    @property
    def shards(self) -> list[jax.ShapeDtypeStruct]:
        """What one device holds of each array."""
        return [
            jax.ShapeDtypeStruct(sharding.shard_shape(shape), dtype)
            for (shape, dtype), sharding in zip(self._types, self._shardings, strict=True)
        ]

    def checked_arrays(self, model: Any) -> list[Any]:
        """The arrays of `model`, which must be able to stand in for the first model's."""
        flat = FlatModel.of(model)
        if (flat.structure, flat.constants) != (self._template.structure, self._template.constants):
            raise ValueError(
                f"The new model, {model!r:.200}, is not of the architecture that this LLM was made "
                "for. Make a new LLM for it."
            )
        for index, (array, (shape, dtype)) in enumerate(zip(flat.arrays, self._types, strict=True)):
            if (array.shape, array.dtype) != (shape, dtype):
                paths = [path for path, leaf in jax.tree.leaves_with_path(model) if is_array(leaf)]
                raise ValueError(
                    f"The new model{jax.tree_util.keystr(paths[index])} is {array.dtype}"
                    f"{list(array.shape)}, but this LLM was made for {dtype}{list(shape)}. "
                    "Cast the weights, or make a new LLM."
                )
        return flat.arrays

    def refresh(self) -> bool:
        """Makes `loaded` current, and returns whether the weights differ from those it last had."""
        if self.loaded is not None and self._are_seen(self._watched()):
            return False
        arrays = self.checked_arrays(self.model)
        nodes = jax.tree.leaves(self.model, is_leaf=lambda node: isinstance(node, nnx.Variable))
        self._variables = [node for node in nodes if isinstance(node, nnx.Variable)]
        if len(jax.tree.leaves(self._variables)) != len(arrays):
            self._variables = []
        watched = self._watched()
        # A NumPy array can change unseen, so it always counts as new.
        is_same = self._are_seen(watched) and all(isinstance(x, jax.Array) for x in arrays)
        arrays = jax.device_put(arrays, self._shardings, may_alias=True)
        self.loaded = dataclasses.replace(self._template, arrays=arrays)
        self._seen = list(map(weakref.ref, watched))
        return not is_same

    def unload(self) -> None:
        """Lets go of the arrays until the next `refresh`."""
        self.loaded, self._variables = None, []

    def _watched(self) -> list[Any]:
        """The model's arrays now. A Flax module is slow to flatten, and its variables are not."""
        values = [variable.get_raw_value() for variable in self._variables] or self.model
        return [
            leaf for leaf in jax.tree.leaves(values) if isinstance(leaf, jax.Array | np.ndarray)
        ]

    def _are_seen(self, arrays: list[Any]) -> bool:
        return list(map(id, arrays)) == [id(reference()) for reference in self._seen]


def _shardings(model: Any, arrays: list[Any], mesh: Mesh | None) -> list[Sharding]:
    """Where each array is, or where it belongs if it is on the host or off the mesh."""
    if mesh is None:
        placed = (array.sharding for array in arrays if isinstance(array, jax.Array))
        usual = next(placed, None) or jax.device_put(0).sharding
        return [getattr(array, "sharding", usual) for array in arrays]
    specs = [PartitionSpec()] * len(arrays)
    if isinstance(model, CausalLM):
        specs = jax.tree.leaves(weight_specs(model, Split.of_mesh(mesh)))
    return [
        array.sharding
        if isinstance(getattr(array, "sharding", None), NamedSharding)
        else NamedSharding(mesh, spec)
        for array, spec in zip(arrays, specs, strict=True)
    ]
