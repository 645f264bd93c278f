"""Telling whether two sets of weights are the same, but for a cast.

Adapters store the fingerprint of their base model, so what is computed here can never change.
"""

import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, UInt32

from pkvjax.hub.checkpoint import TensorFiles
from pkvjax.hub.origin import Seed
from pkvjax.layers.weights import Weight, checkpoint_source, place, random_source
from pkvjax.models.inventory import base_weights
from pkvjax.ops.matrix import Matrix

_PRECISIONS = jnp.float32, jnp.bfloat16, jnp.float16
_SAMPLE_SIZE = 256


class Fingerprint(tuple[str, ...]):
    """A digest of every value of a model as it is, then as bfloat16 and float16 would hold it."""

    @classmethod
    def of_model(cls, model: Any) -> Self:
        """Any LoRA is left out."""
        return cls._of({weight: _checksums(array) for weight, array in base_weights(model)})

    @classmethod
    def of_files(cls, files: TensorFiles, weights: Iterable[Weight], mesh: Mesh | None) -> Self:
        """The devices hold one weight at a time."""

        def checksums(weight: Weight) -> Array:
            dtype = next(files.chunks(next(iter(weight.as_stored_in(files).tensors)))).dtype
            array = place(checkpoint_source(files, dtype)(weight), weight, mesh)
            return _checksums(array).block_until_ready()

        return cls._of({weight: checksums(weight) for weight in weights})

    @classmethod
    def of_seed(cls, model: Any, seed: Seed) -> Self:
        """That of what `from_config` drew. The devices hold one weight at a time."""
        draw = random_source(jax.random.key(seed.seed), jnp.dtype(seed.dtype), model.mesh)
        weights = jax.tree.leaves(type(model)(model._architecture, model.mesh))
        return cls._of({x: _checksums(draw(x)).block_until_ready() for x in weights})

    @classmethod
    def of_sample(cls, weights: Iterable[Weight], joined: bytes) -> Self:
        rows = np.frombuffer(joined, np.float32).reshape(-1, _SAMPLE_SIZE)
        return cls._of(dict(zip(_in_order(weights), map(_checksums, rows), strict=True)))

    @classmethod
    def _of(cls, checksums: dict[Weight, Array]) -> Self:
        rows = []
        for weight in _in_order(checksums):
            row = np.asarray(checksums[weight].addressable_data(0))
            rows.append(np.full_like(row, row[0]) if weight.float32 else row)  # no cast rounds it
        return cls(hashlib.sha256(x.tobytes()).hexdigest() for x in np.array(rows, "<u4").T)

    def is_cast_of(self, other: Self) -> bool:
        """Whether these values are the other's, or what a cast to 16 bits leaves of them."""
        return self[0] in other


def sample(array: Any) -> Any:
    """Values from all over a weight: so few that every load can keep them."""
    spread = np.arange(_SAMPLE_SIZE, dtype=np.int64) * 0x9E3779B1 % math.prod(array.shape)
    *rows, columns = index = np.unravel_index(spread, array.shape)
    if not isinstance(array, Matrix) or array.scales is None:
        return array[index].astype(np.float32)
    wide = array.values[index].astype(np.float32) * array.scales[*rows, columns // array.block]
    return wide.astype(array.dtype).astype(np.float32)


def join_samples(samples: Mapping[Weight, Any]) -> bytes:
    return b"".join(np.asarray(samples[weight]).tobytes() for weight in _in_order(samples))


def _in_order(weights: Iterable[Weight]) -> list[Weight]:
    return sorted(weights, key=lambda weight: weight.names)


def rounded(x: Float[Array, "*shape"], dtype: Any) -> Float[Array, "*shape"]:
    """What `dtype` keeps of a float32. XLA may leave out a cast there and back."""
    info = jnp.finfo(dtype)
    normal = jax.lax.reduce_precision(x, info.nexp, info.nmant)
    if jnp.dtype(dtype) != jnp.float16:
        return normal
    return jnp.where(jnp.abs(x) < 2.0**-14, jnp.round(x * 2.0**24) * 2.0**-24, normal)


@jax.jit
def _checksums(array: Float[Array, "*shape"] | Matrix) -> UInt32[Array, " precisions"]:
    """Sums of integers, which are the same on any device and in any order."""
    if isinstance(array, Matrix):
        array = rounded(array.dense(np.dtype(np.float32)), array.dtype)
    x, index = array.astype(jnp.float32), jnp.uint32(0)
    for axis in range(x.ndim):
        stride = np.uint32(math.prod(x.shape[axis + 1 :]) * 0x9E3779B1 % 2**32)
        index += jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis) * stride

    def checksum(x: Array) -> Array:
        bits = jax.lax.bitcast_convert_type(x, jnp.uint32)
        # Zeros of either sign are alike, and so are the subnormals that some devices flush.
        mixed = jnp.where((bits & 0x7F800000) == 0, jnp.uint32(0), bits) + index
        for factor in (0x85EBCA6B, 0xC2B2AE35):
            mixed = (mixed ^ (mixed >> 16)) * np.uint32(factor)
        return jnp.sum(mixed ^ (mixed >> 16), dtype=jnp.uint32)

    return jnp.stack([checksum(rounded(x, dtype)) for dtype in _PRECISIONS])
