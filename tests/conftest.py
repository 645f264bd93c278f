"""Settings, markers and fixtures for the whole suite."""

import ctypes
import gc
import importlib.util
import os
from pathlib import Path

# Several pytest workers share one card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Nothing is read from the user's cache of programs, or left in it.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
if importlib.util.find_spec("jax_plugins") is None:
    # Compiling takes most of the suite's time. The flag would reach a GPU's compiler too.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 " + os.getenv("XLA_FLAGS", "")
else:
    # On a GPU most of that is XLA timing candidates for each product, while the workers queue.
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 " + os.getenv("XLA_FLAGS", "")

import jax
import numpy as np
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")

# OpenBLAS's threads spin, which makes the oracle ten times slower on a busy machine. It is too late
# for OPENBLAS_NUM_THREADS, because pytest's plugins have already imported NumPy.
_numpy_library = ctypes.CDLL(np._core._multiarray_umath.__file__)
if hasattr(_numpy_library, "scipy_openblas_set_num_threads64_"):
    _numpy_library.scipy_openblas_set_num_threads64_(1)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="fail the tests marked gpu, rather than skip them, when there is no GPU",
    )


def pytest_collection_finish():
    # Tracing makes millions of objects, and Python would scan all the modules again for each batch.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        reason = f"needs an NVIDIA GPU, and JAX's default back end is {jax.default_backend()}"
        if item.config.getoption("--require-gpu"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


@pytest.fixture(scope="module", autouse=True)
def _bounded_mappings():
    """Compiled CPU code takes memory mappings, and Linux allows a process 65,530 by default."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def smollm2():
    """The local folder of SmolLM2-135M-Instruct, downloaded if need be."""
    from pkvjax.hub.source import Source

    try:
        return str(Source(SMOLLM2).weights())
    except ConnectionError as error:
        if os.environ.get("CI", "").lower() == "true":
            raise
        pytest.skip(f"{SMOLLM2} is not cached and the hub cannot be reached: {error}")
