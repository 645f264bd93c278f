"""The largest values of each row, without sorting the row."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int

from pkvjax.ops.sums import grouped

# Up to this many values, a GPU compares every pair in less time than it sorts them.
_FEW = 640

Best = tuple[Float32[Array, "rows k"], Int[Array, "rows k"]]


@functools.partial(jax.jit, static_argnums=1)
def top_k(values: Float32[Array, "rows n"], k: int) -> Best:
    """What `jax.lax.top_k` gives, which a GPU may do by sorting everything.

    The `k` largest values all lie in the `k` groups with the largest maxima.
    """
    rows, n = values.shape
    size = 1 << ((n - 1) // max(_FEW, 4 * k)).bit_length()
    if size == 1:
        is_ranked = n <= _FEW and jax.default_backend() == "gpu"
        return _by_rank(values, k) if is_ranked else jax.lax.top_k(values, k)
    groups = grouped(values, size)
    # In the order of their ids, so that ties still go to the lowest.
    best = jnp.sort(top_k(groups.max(axis=2), k)[1], axis=1)
    finalists = jnp.take_along_axis(groups, best[:, :, None], axis=1, mode="clip")
    found, places = top_k(finalists.reshape(rows, -1), k)
    chosen = jnp.take_along_axis(best, places // size, axis=1, mode="clip")
    return found, chosen * size + places % size


def _by_rank(values: Float32[Array, "rows n"], k: int) -> Best:
    """A value's rank is the number of those ahead of it."""
    bits = values.view(jnp.int32)
    keys = jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)  # in the same order, and NaN has a place
    ids = jnp.arange(values.shape[1], dtype=jnp.int32)[None]
    own, other, is_before = keys[:, None, :], keys[:, :, None], ids[:, :, None] < ids[:, None, :]
    ranks = jnp.where(is_before, other >= own, other > own).sum(axis=1, dtype=jnp.int32)
    is_at = ranks[:, None] == jnp.arange(k, dtype=jnp.int32)[None, :, None]
    best = jnp.where(is_at, ids[:, None], 0).max(axis=2)
    return jnp.take_along_axis(values, best, axis=1, mode="clip"), best
