"""Any model, as `generate`, `beam_search` and `LLM` pass it to `jit` and call it."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from pallas_kernels import ragged_indices
from pkvjax.cache import arguments
from pkvjax.cache.kv_cache import KVCache
from pkvjax.cache.spec import CacheSpec
from pkvjax.decoding.sampling import Logits
from pkvjax.hub.generation_config import Suppressed
from pkvjax.pages.batch import Batch


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FlatModel:
    """A model as a list of its arrays. Its other leaves, such as an Equinox module's, are static.

    A Flax module takes milliseconds to flatten, which this pays only once.
    """

    arrays: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    # Every leaf that is no array, with None in the place of each array.
    constants: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    # The sampler then keeps that promise too.
    batch_invariant: bool = dataclasses.field(metadata={"static": True})
    suppressed: Suppressed = dataclasses.field(metadata={"static": True})
    # Set where a user's code can change without `jit` noticing: for a `CausalLM` with attention of
    # the user's own, and by `version_of` for a model that is no pytree.
    version: Hashable = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def of(cls, model: Any) -> Self:
        if not callable(model):
            raise TypeError(
                f"model must be callable with (tokens, cache, batch), got {type(model).__name__}."
            )
        found: list[Suppressed] = []

        def visit(node: Any) -> bool:
            if isinstance(own := getattr(node, "_suppressed", None), Suppressed):
                found.append(own)
            return False

        version = None
        if hasattr(model, "_without_origin"):
            visit(model)
            version = model._attention and model._attention.version
            # A CausalLM's tokenizer and config are for saving, and no reason to compile again.
            leaves, structure = jax.tree.flatten(model._without_origin())
        else:  # it may hold a CausalLM, as for steering
            leaves, structure = jax.tree.flatten(model, is_leaf=visit)
        constants = tuple(None if is_array(leaf) else leaf for leaf in leaves)
        arrays = list(filter(is_array, leaves))
        suppressed = Suppressed(*(sum(ids, ()) for ids in zip(*found, strict=True)))
        is_invariant = bool(getattr(model, "batch_invariant", False))
        return cls(arrays, structure, constants, is_invariant, suppressed, version)

    @property
    def kind(self) -> type | None:
        """The model's class, or None if it is no pytree."""
        root = self.structure.node_data()
        return root and root[0]

    def whole(self) -> Any:
        arrays = iter(self.arrays)
        leaves = [next(arrays) if leaf is None else leaf for leaf in self.constants]
        return jax.tree.unflatten(self.structure, leaves)

    def __call__(self, tokens: Array, cache: KVCache, batch: Batch) -> tuple[Logits, KVCache]:
        logits, cache = self.whole()(tokens, cache, batch)
        if logits.ndim != 2 or len(logits) != cache.max_seqs:
            raise ValueError(
                f"The model must return logits of shape [{cache.max_seqs}, vocab], for the last "
                f"token of each row of the cache, got {logits.shape}."
            )
        return logits.astype(jnp.float32), cache


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


class CacheNeeds(NamedTuple):
    """What a model says of the cache to make for it."""

    spec: CacheSpec
    dtype: np.dtype
    mesh: Mesh | None

    @classmethod
    def of(
        cls, model: Any, dtype: DTypeLike | None = None, mesh: Mesh | None = None
    ) -> "CacheNeeds":
        """`dtype` and `mesh` serve for a model that has no such attribute."""
        if not hasattr(model, "spec"):
            raise TypeError(
                f"The model, a {type(model).__name__}, has no .spec to size a cache from. "
                "Pass cache=."
            )
        dtype = jnp.dtype(getattr(model, "dtype", "float32" if dtype is None else dtype))
        return cls(arguments.spec(model.spec), dtype, getattr(model, "mesh", mesh))


def pack_active(tokens: Int[Array, " rows"], active: Bool[Array, " rows"]) -> Int[Array, " rows"]:
    """The token axis of a decode step: a token for each active row, and then padding."""
    row, _, is_real = ragged_indices(active.astype(jnp.int32), len(tokens))
    return jnp.where(is_real, tokens[row], 0)
