"""JAX's global modes that change dtypes, as context managers."""

import contextlib
import functools

import jax
import pytest

x64 = functools.partial(jax.enable_x64, True)
strict = functools.partial(jax.numpy_dtype_promotion, "strict")


@contextlib.contextmanager
def both():
    with x64(), strict():
        yield


in_each_mode = pytest.mark.parametrize(
    "mode",
    [
        pytest.param(both, id="x64-and-strict"),
        pytest.param(x64, id="x64", marks=pytest.mark.slow),
        pytest.param(strict, id="strict", marks=pytest.mark.slow),
    ],
)
