"""Checks on the arguments of `KVCache`'s methods. Only concrete values can be checked."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from pkvjax._checks import check_lengths, int_array, int_at_least, is_concrete, positive_int
from pkvjax.cache.hashing import Salt, salt_words


def geometry(spec: Any) -> list[int]:
    fields = ("num_layers", "num_kv_heads", "head_dim")
    if not all(hasattr(spec, field) for field in fields):
        raise TypeError(
            f"spec must be a CacheSpec, got {type(spec).__name__}. "
            "Pass model.spec or CacheSpec.from_config(config)."
        )
    return [positive_int(f"spec.{field}", getattr(spec, field)) for field in fields]


def layer_scales(name: str, scale: Any, num_layers: int, num_kv_heads: int) -> list[Any]:
    """An fp8 scale, split by layer."""
    if scale is None:
        return [None] * num_layers
    xp: Any = np if is_concrete(scale) else jnp
    scale, shape = xp.asarray(scale, np.float32), (num_layers, num_kv_heads)
    if scale.ndim > 2 or any(
        n not in (1, m) for n, m in zip(scale.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(
            f"{name} must broadcast to [layers, kv_heads] = {list(shape)}, got shape {scale.shape}."
        )
    return list(xp.broadcast_to(scale, shape))


def index(name: str, value: Any, size: int) -> int:
    """A static index."""
    if (value := int_at_least(name, value, 0)) >= size:
        raise ValueError(f"{name} is {value}, but the cache has {size} {name}s, counted from 0.")
    return value


def row(value: Any, rows: int) -> int | Int[Array, ""]:
    """A row's index, which may be traced."""
    return index("row", value, rows) if is_concrete(value) else int_array("row", value)


def lengths(name: str, value: Any, rows: int) -> Int[Array, " rows"]:
    array = _one_a_row(name, int_array(name, value, "rows"), rows)
    check_lengths(name, array)
    return array


def parents(value: Any, rows: int) -> Int[Array, " rows"]:
    array = _one_a_row("parents", int_array("parents", value, "rows"), rows)
    if is_concrete(array):
        values = np.asarray(array)
        for child in np.flatnonzero((values < 0) | (values >= rows)):
            raise ValueError(
                f"parents[{child}] is {values[child]}, but the rows are 0 to {rows - 1}. "
                "A row that is to stay as it is names itself."
            )
    return array


def mask(value: Any, rows: int) -> Bool[Array, " rows"]:
    # JAX may read NumPy's memory after the call has returned, when the caller has changed it.
    value = value.copy() if isinstance(value, np.ndarray) else value
    array = _one_a_row("mask", jnp.asarray(value), rows)
    if array.dtype != bool:
        raise ValueError(
            f"mask must hold booleans, got dtype {array.dtype}. "
            f"For row numbers, pass np.isin(np.arange({rows}), numbers)."
        )
    return array


def prefixes(tokens: Any, counts: Any, salt: Salt, rows: int) -> tuple[Array, Array, Array]:
    """The arguments of `publish` and `attach`."""
    tokens = int_array("tokens", tokens, "rows", "length")
    if len(tokens) != rows:
        raise ValueError(
            f"tokens has {len(tokens)} rows, but the cache has max_seqs={rows}. "
            "Pad it, and give the extra rows length 0."
        )
    counts = lengths("lengths", counts, rows)
    if is_concrete(counts) and (values := np.asarray(counts)).max() > tokens.shape[1]:
        raise ValueError(
            f"lengths[{values.argmax()}] is {values.max()}, but tokens is only "
            f"{tokens.shape[1]} wide. Pass each row's tokens from its start."
        )
    return tokens, counts, salt_words(salt, rows)


def _one_a_row(name: str, array: jax.Array, rows: int) -> jax.Array:
    if array.shape != (rows,):
        raise ValueError(
            f"{name} has shape {array.shape}, but the cache has max_seqs={rows}. "
            "Give one entry for every row, idle ones included."
        )
    return array
