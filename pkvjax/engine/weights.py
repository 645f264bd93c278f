"""The engine's hold on a model: its arrays on their devices, and noticing when they change."""

import dataclasses
import itertools
import operator
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from pkvjax._sharding import Split
from pkvjax.cache.kv_cache import KVCache
from pkvjax.decoding.model import CacheNeeds, FlatModel, is_array
from pkvjax.decoding.tracing import digest, version_of
from pkvjax.engine.drafts.loading import check_takes_drafts
from pkvjax.hub.generation_config import Suppressed
from pkvjax.layers.linear import weight_specs
from pkvjax.models.adapters import without_lora
from pkvjax.models.causal_lm import CausalLM


class _Signature(NamedTuple):
    """All that compiled steps know of a model."""

    structure: Any
    constants: tuple[Any, ...]
    types: list[tuple[tuple[int, ...], np.dtype]]

    @classmethod
    def of(cls, flat: FlatModel) -> Self:
        return cls(flat.structure, flat.constants, [(x.shape, x.dtype) for x in flat.arrays])

    def flattened(self, model: Any) -> FlatModel:
        """`model`, which must have this signature."""
        flat = FlatModel.of(model)
        if (flat.structure, flat.constants) != (self.structure, self.constants):
            raise ValueError(
                f"The new model, {model!r:.200}, is not of the architecture that this LLM was made "
                "for. Make a new LLM for it."
            )
        for index, (array, (shape, dtype)) in enumerate(zip(flat.arrays, self.types, strict=True)):
            if (array.shape, array.dtype) != (shape, dtype):
                paths = [path for path, leaf in jax.tree.leaves_with_path(model) if is_array(leaf)]
                raise ValueError(
                    f"The new model{jax.tree_util.keystr(paths[index])} is {array.dtype}"
                    f"{list(array.shape)}, but this LLM was made for {dtype}{list(shape)}. "
                    "Cast the weights, or make a new LLM."
                )
        # Always the same structure, which `jit` then need not compare with itself part by part.
        return dataclasses.replace(flat, structure=self.structure, constants=self.constants)


class _Parts:
    """What each mutable node of a model holds. A Flax module is far slower to flatten."""

    def __init__(self, model: Any, num_arrays: int) -> None:
        self._variables: list[nnx.Variable] = []
        self._contents: list[Iterable[Any]] = []  # which follow changes to their nodes
        jax.tree.leaves(model, is_leaf=self._visit)
        self._other = None if len(jax.tree.leaves(self._variables)) == num_arrays else model
        self._seen = self._now()

    def _visit(self, node: Any) -> bool:
        if isinstance(node, nnx.Variable):
            self._variables.append(node)
            jax.tree.leaves(node.get_raw_value(), is_leaf=self._visit)
            return True
        if isinstance(node, list | dict):
            self._contents.append(node.values() if isinstance(node, dict) else node)
        elif hasattr(node, "__dict__") and not is_array(node):
            self._contents.append(vars(node).values())
        return False

    def _now(self) -> list[Any]:
        values = [variable.get_raw_value() for variable in self._variables]
        values += itertools.chain.from_iterable(self._contents)
        return values + jax.tree.leaves(self._other)

    def are_unchanged(self) -> bool:
        now = self._now()
        return len(now) == len(self._seen) and all(map(operator.is_, now, self._seen))


class Weights:
    """A model, which may be replaced or updated by one of the same architecture.

    It is repeated on each of any `devices`. `suppressed` serves for a model that suppresses no
    tokens itself.
    """

    def __init__(
        self,
        model: Any,
        needs: CacheNeeds,
        suppressed: Suppressed,
        devices: list[jax.Device] | None = None,
        has_drafts: bool = False,
    ) -> None:
        self.model, self._needs, self._suppressed = model, needs, suppressed
        self._has_drafts, flat = has_drafts, FlatModel.of(model)
        self._signature, self._base_signature = (
            _Signature.of(flat),
            _Signature.of(FlatModel.of(_base(model))),
        )
        self._shardings = [_shardings(model, flat.arrays, needs.mesh)]  # of each replica
        if devices is not None:
            self._shardings = [[jax.device_put(0, x).sharding] * len(flat.arrays) for x in devices]
        # One of this process's devices for each replica.
        self.devices = devices or [_device_of(self._shardings[0])]
        self._parts: _Parts | None = None
        # Weak, so that arrays which the user has replaced are freed.
        self._seen: list[weakref.ref] = []
        self._hidden: tuple[Any, ...] = ()  # what stands for the parts that can change in place
        self._placed: dict[tuple[int, Sharding], tuple[weakref.ref, jax.Array]] = {}
        self._flat: FlatModel | None = None
        self._loaded: dict[int, FlatModel] = {}
        self.refresh()

    @property
    def shards(self) -> list[jax.ShapeDtypeStruct]:
        """What one device holds of each array."""
        pairs = zip(self._signature.types, self._shardings[0], strict=True)
        return [jax.ShapeDtypeStruct(x.shard_shape(shape), dtype) for (shape, dtype), x in pairs]

    def on(self, replica: int) -> FlatModel:
        """The weights as of the last `refresh`, on their devices."""
        assert self._flat is not None
        check_not_donated(self._flat.arrays)
        if replica not in self._loaded:
            with jax.transfer_guard("allow"):
                arrays = list(map(self._place, self._flat.arrays, self._shardings[replica]))
            self._loaded[replica] = dataclasses.replace(self._flat, arrays=arrays)
        return self._loaded[replica]

    def replace(self, model: Any) -> None:
        check_not_donated(jax.tree.leaves(model))
        self._follow_signature(model)
        self.unload()
        self.model = model
        self.refresh()

    def _follow_signature(self, model: Any) -> bool:
        """Returns whether the model's LoRA or its attention differs from before."""
        flat = FlatModel.of(model)
        if (signature := _Signature.of(flat)) == self._signature:
            return False
        if isinstance(model, CausalLM) and model.spec._beside != self._needs.spec._beside:
            raise ValueError(
                "The new model keeps other arrays beside its pages than this LLM's pool has, "
                "or summarizes them by other function objects. Make a new LLM for it."
            )
        self._base_signature.flattened(_base(model))
        if isinstance(model, CausalLM) and model.vocab_size != self.model.vocab_size:
            raise ValueError(
                f"The new model's vocab_size is {model.vocab_size}, but this LLM's is "
                f"{self.model.vocab_size}. Make a new LLM for it."
            )
        if self._has_drafts:
            check_takes_drafts(model)
        self._signature = signature
        if len(self._shardings[0][0].device_set) == 1:  # where the pool is
            self._shardings = [each[:1] * len(flat.arrays) for each in self._shardings]
        else:
            self._shardings = [_shardings(model, flat.arrays, self._needs.mesh)]
        return True

    def refresh(self) -> bool:
        """Looks at the model, and returns whether its weights differ from those it last had."""
        if self._parts is not None and self._parts.are_unchanged():
            return False
        # Attention of the user's own may have changed its settings or its closure in place.
        is_custom = isinstance(self.model, CausalLM) and self.model._attention is not None
        has_new_code = is_custom and self._follow_signature(self.model)
        flat = self._signature.flattened(self.model)
        immutable = list(filter(_is_immutable, flat.arrays))
        version = flat.version if flat.kind else version_of(self._one_step, flat)
        digests = [digest(array) for array in flat.arrays if not _is_immutable(array)]
        seen = [id(reference()) for reference in self._seen]
        is_same = list(map(id, immutable)) == seen and (version, digests) == self._hidden
        is_same &= not has_new_code
        if not is_same or self._flat is None:
            suppressed = flat.suppressed if any(flat.suppressed) else self._suppressed
            self._flat = dataclasses.replace(flat, suppressed=suppressed, version=version)
            self._loaded, ids = {}, set(map(id, immutable))
            for key in [key for key in list(self._placed) if key[0] not in ids]:
                self._placed.pop(key, None)
        self._seen, self._hidden = list(map(weakref.ref, immutable)), (version, digests)
        self._parts = _Parts(self.model, len(flat.arrays))
        return not is_same

    def doubt(self) -> None:
        """Makes the next `refresh` look into NumPy arrays, and into a model that is no pytree."""
        if any(self._hidden):
            self._parts = None

    def unload(self, *, copies_too: bool = False) -> None:
        """Lets go of the arrays until the next `refresh`."""
        self._flat, self._parts, self._loaded = None, None, {}
        if copies_too:
            self._placed.clear()

    def _one_step(self, model: FlatModel) -> Any:
        spec, dtype, mesh = self._needs
        cache = KVCache.create(spec, num_pages=1, max_seqs=1, max_seq_len=1, dtype=dtype, mesh=mesh)
        return model(jnp.zeros(1, jnp.int32), *cache.extend(np.ones(1, np.int32)))

    def _place(self, array: Any, sharding: Sharding) -> jax.Array:
        """The array, committed to its devices: `jit` would compile again for one that is not."""
        if not isinstance(array, jax.Array):
            return jax.device_put(array, sharding, may_alias=True)
        if array.committed and array.sharding == sharding:
            return array
        # Even to commit a model's arrays, which gives other names for the same memory, takes as
        # long as ten decode steps. So each result is kept for as long as its array lives.
        placed, key = self._placed, (id(array), sharding)
        if key not in placed:
            reference = weakref.ref(array, lambda _: placed.pop(key, None))
            placed[key] = reference, jax.device_put(array, sharding, may_alias=True)
        return placed[key][1]


def check_not_donated(arrays: list[Any]) -> None:
    if any(isinstance(array, jax.Array) and array.is_deleted() for array in arrays):
        raise RuntimeError(
            "Some of the model's arrays have been donated or deleted, as by a jitted training step "
            "with donate_argnums. Give the LLM the new ones with update, and pending samples go "
            "on. To train while it runs, do not donate them, or give it LoRA with add_adapter."
        )


def _device_of(shardings: list[Sharding]) -> jax.Device:
    sharding = shardings[0] if shardings else jax.device_put(0).sharding
    return min(sharding.addressable_devices, key=lambda device: device.id)


def _is_immutable(array: Any) -> bool:
    if isinstance(array, np.ndarray):  # `jax.device_get` gives read-only ones
        return not (array.flags.writeable or isinstance(array.base, np.ndarray))
    return isinstance(array, jax.Array)


def _base(model: Any) -> Any:
    """The model without what may change under one `LLM`."""
    if isinstance(model, CausalLM):
        model = without_lora(model)
        model._attention = None
    return model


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
