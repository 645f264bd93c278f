"""The pool of pages that holds one layer's keys and values."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pkvjax._checks import is_concrete, positive_int
from pkvjax._sharding import made_in_shards, num_shards, placed

FP8 = jnp.dtype(jnp.float8_e4m3fn)
_DTYPES = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16), jnp.dtype(jnp.float32), FP8)
_FIELDS = ("data", "k_scale", "v_scale")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)
class KVPages:
    """One layer's keys and values, in pages. An immutable pytree.

    `KVPages(data)` wraps an array without copying it. K is at index 0 of the second axis and V
    at 1, which is the layout of the XQA kernel and FlashInfer's `HND`.

    A `float8_e4m3fn` pool stores `value / scale`. `k_scale` and `v_scale` are one number or one
    for each KV head, and default to 1. Other pools have no scales.
    """

    data: Float[Array, "pages 2 kv_heads page_size head_dim"]
    k_scale: Float[Array, " kv_heads"] | None
    v_scale: Float[Array, " kv_heads"] | None

    def __init__(self, data: Any, *, k_scale: Any = None, v_scale: Any = None) -> None:
        if not isinstance(data, jax.Array | jax.ShapeDtypeStruct):
            data = jnp.asarray(data)
        if data.ndim != 5 or data.shape[1] != 2 or 0 in data.shape:
            raise ValueError(
                "data must have shape [num_pages, 2, num_kv_heads, page_size, head_dim] with no "
                f"empty axis, got {data.shape}."
            )
        _check_dtype(data.dtype)
        self._fill([data, _scale("k_scale", k_scale, data), _scale("v_scale", v_scale, data)])

    @classmethod
    def create(
        cls,
        *,
        num_pages: int,
        page_size: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: DTypeLike = jnp.bfloat16,
        k_scale: Any = None,
        v_scale: Any = None,
        mesh: Mesh | None = None,
    ) -> Self:
        """Allocates a pool of zeros.

        With a `mesh`, the KV heads are divided over its axis `"model"`, or over its only axis.
        """
        shape = (
            positive_int("num_pages", num_pages),
            2,
            positive_int("num_kv_heads", num_kv_heads),
            positive_int("page_size", page_size),
            positive_int("head_dim", head_dim),
        )
        _check_dtype(dtype)
        num_shards(mesh, num_kv_heads=shape[2])
        data = made_in_shards(jnp.zeros, mesh, 2, shape=shape, dtype=jnp.dtype(dtype))
        pages = cls(data, k_scale=k_scale, v_scale=v_scale)
        # Whole, so that every process can read them.
        scales = jax.tree.map(lambda scale: placed(scale, mesh), (pages.k_scale, pages.v_scale))
        return cls.tree_unflatten(None, (data, *scales))

    @property
    def num_pages(self) -> int:
        return self.data.shape[0]

    @property
    def num_kv_heads(self) -> int:
        return self.data.shape[2]

    @property
    def page_size(self) -> int:
        return self.data.shape[3]

    @property
    def head_dim(self) -> int:
        return self.data.shape[4]

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    def __repr__(self) -> str:
        if getattr(self.data, "ndim", None) != 5:
            return f"KVPages({self.data!r})"
        return (
            f"KVPages(num_pages={self.num_pages}, page_size={self.page_size}, "
            f"num_kv_heads={self.num_kv_heads}, head_dim={self.head_dim}, dtype={self.dtype})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return deep_copy(self, memo)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _FIELDS], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Iterable[Any]) -> Self:
        # JAX rebuilds pytrees around shardings, axis numbers and placeholders, so no checks here.
        pages = object.__new__(cls)
        pages._fill(leaves)
        return pages

    def _fill(self, leaves: Iterable[Any]) -> None:
        for name, leaf in zip(_FIELDS, leaves, strict=True):
            object.__setattr__(self, name, leaf)


def with_data(pages: KVPages, data: Array) -> KVPages:
    """The same pool around new data, keeping its scales as they are."""
    return KVPages.tree_unflatten(None, (data, pages.k_scale, pages.v_scale))


def deep_copy(tree: Any, memo: dict[int, Any]) -> Any:
    """`copy.deepcopy` for a pytree that may have arrays in pinned host memory.

    JAX's own copy of such an array is a computation, whose result cannot be moved to a device.
    """

    def copied(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        if is_array and leaf.sharding.memory_kind == "pinned_host":
            return jax.device_put(leaf, may_alias=False)
        return copy.deepcopy(leaf, memo)

    return jax.tree.map(copied, tree)


def check_head_dim(name: str, head_dim: int, pages: KVPages) -> None:
    """Raises unless the argument `name`, whose last axis is `head_dim`, fits the pool."""
    if head_dim != pages.head_dim:
        raise ValueError(
            f"{name} has head_dim {head_dim}, but the pool has head_dim {pages.head_dim}. "
            "Create the pool with the model's head_dim."
        )


def _check_dtype(dtype: DTypeLike) -> None:
    if dtype is None or jnp.dtype(dtype) not in _DTYPES:
        raise ValueError(
            f"The dtype of a pool must be one of {', '.join(map(str, _DTYPES))}, "
            f"got {None if dtype is None else jnp.dtype(dtype)}."
        )


def _scale(name: str, scale: Any, data: Any) -> Float[Array, " kv_heads"] | None:
    if data.dtype != FP8:
        if scale is not None:
            raise ValueError(
                f"{name} is only for {FP8} pools, and this one is {data.dtype}. Leave it out."
            )
        return None
    scale = 1.0 if scale is None else scale
    concrete = is_concrete(scale)
    scale = np.asarray(scale, np.float32).copy() if concrete else jnp.asarray(scale, jnp.float32)
    num_kv_heads = data.shape[2]
    if scale.shape not in ((), (num_kv_heads,)):
        raise ValueError(
            f"{name} must be one number or one for each of the {num_kv_heads} KV heads, "
            f"got shape {scale.shape}."
        )
    if concrete and not np.all(np.isfinite(scale) & (scale > 0)):
        raise ValueError(f"{name} must be positive and finite, got {scale}.")
    # Always a buffer of its own: JAX refuses to donate one buffer twice, and on a CPU it would
    # share the memory of the caller's array but for the copy above.
    return jnp.full(num_kv_heads, scale, jnp.float32)
