"""Argument checks shared by the whole package."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

INT32_MAX = 2**31 - 1


def is_concrete(*values: Any) -> bool:
    """Whether this process can read all the values now, so that checks on them can raise."""
    return all(_is_readable(leaf) for leaf in jax.tree.leaves(values))


def _is_readable(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    if isinstance(leaf, jax.Array):
        return leaf.is_fully_addressable or leaf.is_fully_replicated
    return True


def int_at_least(name: str, value: Any, minimum: int) -> int:
    """Returns `value` as a Python int. It must be static, and no bool or float."""
    check_static(name, value, int)
    if np.ndim(value) != 0 or np.asarray(value).dtype.kind not in "iu":
        raise TypeError(f"{name} must be an int, got {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return operator.index(value)


def positive_int(name: str, value: Any) -> int:
    """Returns `value` as a Python int of at least 1."""
    return int_at_least(name, value, 1)


def number(
    name: str, value: Any, valid: str = "finite", is_valid: Callable[[float], bool] = math.isfinite
) -> Any:
    """Returns one number as a Python float, or as it is if it is traced. `valid` says what is."""
    array = np.asarray(value) if is_concrete(value) else jnp.asarray(value)
    if array.ndim or not any(jnp.issubdtype(array.dtype, x) for x in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} must be one number, got {value!r}.")
    if not is_concrete(value):
        return value
    if not is_valid(float(array)):
        raise ValueError(f"{name} must be {valid}, got {value}.")
    return float(array)


def positive_number(name: str, value: Any, otherwise: str = "") -> Any:
    return number(name, value, f"above 0 and finite{otherwise}", lambda x: 0 < x < math.inf)


def check_token_ids(name: str, ids: np.ndarray, vocab_size: int) -> None:
    if ids.size and not 0 <= ids.min() <= ids.max() < vocab_size:
        index = np.argwhere((ids < 0) | (ids >= vocab_size))[0]
        raise ValueError(
            f"{name} holds {ids[*index]} at {index.tolist()}, but the model's token ids are 0 to "
            f"{vocab_size - 1}. Use the model's own tokenizer, and pad on the right."
        )


def padded_tokens(
    names: tuple[str, str], tokens: Any, lengths: Any, vocab_size: int | None, shortest: int
) -> tuple[jax.Array, jax.Array]:
    """Returns right-padded rows of token ids and their lengths, which go by those `names`."""
    tokens = int_array(names[0], tokens, "rows", "length")
    lengths, (rows, width) = int_array(names[1], lengths, "rows"), tokens.shape
    check_rows(names[1], lengths, rows, f"{names[0]} has {rows}")
    why = f"must be from {shortest} to the width of {names[0]}, {width}."
    check_range(names[1], lengths, why, least=shortest, most=width)
    if vocab_size is not None and is_concrete(tokens, lengths):
        real = np.where(np.arange(width) < np.asarray(lengths)[:, None], np.asarray(tokens), 0)
        check_token_ids(names[0], real, vocab_size)
    return tokens, lengths


def int_array(name: str, value: Any, *axes: str) -> jax.Array:
    """Returns a list or array of integers as an int32 array with one dimension for each of `axes`.

    Concrete input stays concrete even under a trace, so its values can still be checked. Wider
    integers never wrap: concrete ones that do not fit raise, and traced ones saturate.
    """
    array = int_array_in_place(name, value, *axes)
    if isinstance(array, jax.Array):
        return array
    # Under `set_mesh`, `jnp.asarray` would put it on the mesh, which `shard_map` cannot close over.
    with _computed_now(array):
        return jax.device_put(array)


def int_array_in_place(name: str, value: Any, *axes: str) -> Any:
    """Like `int_array`, but what is on the host stays there, as a NumPy array."""
    array = _as_array(name, value)
    # An empty list has no dtype of its own.
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"{name} must hold integers, got dtype {array.dtype}. Cast it to int32.")
    _check_rank(name, array, axes)
    with _computed_now(array):
        if array.size and not np.can_cast(array.dtype, np.int32):
            array = _fit_int32(name, array)
        return array.astype(np.int32)


def float_array(name: str, value: Any, *axes: str) -> jax.Array:
    """Returns a floating-point array with one dimension for each of `axes`, in its own dtype."""
    array = _as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(
            f"{name} must hold floating-point numbers, got dtype {array.dtype}. Cast it first."
        )
    _check_rank(name, array, axes)
    return array if isinstance(array, jax.Array) else jnp.asarray(array)


def check_instance(name: str, value: Any, kind: type, fix: str) -> None:
    """Raises unless `value` is a `kind`. `fix` says how to make one."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}. {fix}")


def check_static(name: str, value: Any, kind: type) -> None:
    """Raises if `value` is traced. `kind` is the Python type to pass instead."""
    if not is_concrete(value):
        raise TypeError(
            f"{name} is traced, but must be static. Pass a Python {kind.__name__}, "
            "or list it in the static_argnames of jax.jit."
        )


def check_rows(name: str, array: Any, rows: int, why: str) -> None:
    """Raises unless `array` has so many `rows`. `why` says what else has them."""
    if len(array) != rows:
        raise ValueError(
            f"{name} has {len(array)} rows, but {why}. Give an entry for every row, even if idle."
        )


def check_range(
    name: str, values: Any, why: str, *, least: float = -math.inf, most: float = math.inf
) -> None:
    """Raises if the vector is concrete and has an entry out of range. `why` follows a "but"."""
    if is_concrete(values):
        values = np.asarray(values)
        for i in np.flatnonzero((values < least) | (values > most)):
            raise ValueError(f"{name}[{i}] is {values[i]}, but {why}")


def row_lengths(name: str, value: Any, rows: int, why: str) -> jax.Array:
    """Returns a length for each of the `rows`. `why` says what else has that many."""
    lengths = int_array(name, value, "rows")
    check_rows(name, lengths, rows, why)
    check_range(name, lengths, "lengths cannot be negative. Use 0 for an idle row.", least=0)
    return lengths


@contextlib.contextmanager
def _computed_now(value: Any) -> Iterator[None]:
    """Keeps what is computed from `value` concrete if it is, even under `jit` or `shard_map`."""
    with contextlib.ExitStack() as stack:
        if is_concrete(value):
            stack.enter_context(jax.core.eval_context())
            # The mesh inside `shard_map` has no devices to compute on.
            if jax.sharding.get_abstract_mesh().manual_axes:
                no_mesh = jax.sharding.AbstractMesh((), ())
                stack.enter_context(jax.sharding.use_abstract_mesh(no_mesh))
        yield


def _as_array(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array | np.ndarray):
        return value
    try:
        return np.asarray(value) if is_concrete(value) else jnp.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} is not a rectangular array of numbers. Pad its rows to one length."
        ) from error


def _check_rank(name: str, array: Any, axes: tuple[str, ...]) -> None:
    if array.ndim != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {array.shape}.")


def _fit_int32(name: str, array: Any) -> Any:
    if not is_concrete(array):
        return jnp.clip(array, max(jnp.iinfo(array.dtype).min, -INT32_MAX), INT32_MAX)
    values = np.asarray(array)
    for extreme in (int(values.min()), int(values.max())):
        if not -INT32_MAX - 1 <= extreme <= INT32_MAX:
            raise ValueError(f"{name} holds {extreme}, which does not fit in int32.")
    return array
