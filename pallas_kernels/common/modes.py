"""Tracing a kernel in the same way whichever of JAX's modes the caller has set."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def default_dtypes() -> Iterator[None]:
    """Turns off `jax_enable_x64` and strict dtype promotion. Also a decorator.

    A kernel's arguments and results have explicit dtypes, so neither mode concerns its caller.
    Inside, x64 would make loop bounds and constants 64 bits wide, which Mosaic GPU refuses or
    holds in twice the registers.
    """
    with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"):
        yield
