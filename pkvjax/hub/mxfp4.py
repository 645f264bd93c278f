"""Expanding MXFP4: blocks of 32 four-bit floats that share a power of two as their scale."""

import functools

import jax.numpy as jnp
import numpy as np

BLOCK = 32  # numbers, in half as many bytes
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_EXPONENT_BIAS = 127


def expand(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """From bytes [..., n, 16] and [..., n] to bfloat16 [..., n * 32], which holds them exactly."""
    codes = scales[..., None].astype(np.uint16) << 8 | blocks
    return _pairs().take(codes).view(jnp.bfloat16).reshape(*scales.shape[:-1], -1)


@functools.cache
def _pairs() -> np.ndarray:
    """For each scale and byte, its two numbers as one word. The low four bits come first."""
    values, byte = np.array([*_MAGNITUDES, *(-x for x in map(float, _MAGNITUDES))]), np.arange(256)
    pairs = np.stack([values[byte & 15], values[byte >> 4]], axis=-1)
    with np.errstate(over="ignore"):
        scaled = np.ldexp(pairs[None], byte[:, None, None] - _EXPONENT_BIAS).astype(np.float32)
    return scaled.astype(jnp.bfloat16).view(np.uint32).ravel()
