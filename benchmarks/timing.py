"""Timing, the card's limits, and saving results."""

import functools
import itertools
import json
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

_REPEATS = 16
_ENOUGH_SECONDS = 5  # of timing, after which further runs would add nothing


def seconds_per_launch(launch: Callable[[], Any], wait: Callable[[], Any], runs: int = 5) -> float:
    """The median time that one more launch adds to a queue, which leaves out dispatch latency."""

    def queue(launches: int) -> float:
        start = time.perf_counter()
        for _ in range(launches):
            launch()
        wait()
        return time.perf_counter() - start

    queue(2)
    short, long = [queue(1)], [queue(4)]
    while len(long) < runs and sum(long) < _ENOUGH_SECONDS:
        short.append(queue(1))
        long.append(queue(4))
    return (statistics.median(long) - statistics.median(short)) / 3


def seconds_per_run(run: Callable[..., Any], carry: Any, *args: Any) -> float:
    """Times `carry = run(carry, *args)`, for a compiled `run` that may donate its carry."""

    def launch() -> None:
        nonlocal carry
        carry = run(carry, *args)

    return seconds_per_launch(launch, lambda: jax.block_until_ready(carry))


def seconds_per_call(step: Callable[..., Any], carry: Any, *args: Any, calls: int = 16) -> float:
    """Times `carry = step(carry, *args)`, chained inside one jit that donates the carry.

    A step must use its carry, or XLA drops the steps before it.
    """

    @functools.partial(jax.jit, donate_argnums=0)
    def chain(carry: Any, *args: Any) -> Any:
        for _ in range(calls):
            # The barrier keeps the calls apart, and stops XLA sharing work between them.
            carry, args = jax.lax.optimization_barrier((step(carry, *args), args))
        return carry

    return seconds_per_run(chain, carry, *args) / calls


def kernel_period(name: str, run: Callable[[], Any]) -> float:
    """The median seconds from one start of a GPU kernel to its next, while `run` is profiled."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.pb"))))
    lines = [line for plane in profile.planes if "GPU" in plane.name for line in plane.lines]
    events = [event for line in lines if "Stream" in line.name for event in line.events]
    starts = sorted(event.start_ns for event in events if event.name.startswith(name))
    if len(starts) < 2:
        raise RuntimeError(
            f"The profiler saw {len(starts)} kernels named {name!r}. If it has logged an error of "
            "CUPTI, upgrade nvidia-cuda-cupti."
        )
    return statistics.median(b - a for a, b in itertools.pairwise(starts)) / 1e9


def _on_gpu() -> bool:
    return jax.default_backend() == "gpu"


# Without Triton's candidates to time, the matmul compiles in a moment.
@functools.partial(
    jax.jit, static_argnums=0, compiler_options={"xla_gpu_enable_triton_gemm": False}
)
def _repeat(operation: Callable[[Any], Any], x: Any) -> list[Any]:
    results = [None]
    for _ in range(_REPEATS):
        results[-1], x = jax.lax.optimization_barrier((results[-1], x))
        results.append(operation(x))
    return results


def _seconds_each(operation: Callable[[Any], Any], x: Any) -> float:
    """Times an operation in launches as long as attention's, so at the same clock and power."""
    return seconds_per_run(lambda _: _repeat(operation, x), None) / _REPEATS


def _read(x: jax.Array) -> jax.Array:
    return x.sum(axis=1)


def _multiply(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
    return pair[0] @ pair[1].T


@functools.cache
def memory_bandwidth() -> float:
    """Bytes a second in a large read, which is what decoding does. A copy is slower."""
    x = jax.random.normal(jax.random.key(0), (2**14 if _on_gpu() else 2**8, 2**15))
    return x.nbytes / _seconds_each(_read, x)


@functools.cache
def matmul_rate() -> float:
    """Operations a second in a large bfloat16 product of random matrices."""
    m, k = (4096, 16384) if _on_gpu() else (128, 512)
    pair = tuple(jax.random.normal(jax.random.key(i), (m, k), jnp.bfloat16) for i in range(2))
    return 2 * m * m * k / _seconds_each(_multiply, pair)


def environment() -> dict[str, str]:
    device = jax.devices()[0].device_kind
    return {"device": device, "python": platform.python_version(), "jax": jax.__version__}


def save(out_dir: str | Path, name: str, results: Any) -> Path:
    path = Path(out_dir) / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({**environment(), "results": results}, indent=1) + "\n")
    return path
