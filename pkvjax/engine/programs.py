"""Compiling the engine's programs: ahead of their calls, side by side, and once."""

import contextlib
import functools
import gc
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from pallas_kernels import KERNEL_PRIMITIVES
from pkvjax.decoding.model import FlatModel
from pkvjax.engine import program_cache
from pkvjax.engine.interrupts import uninterrupted
from pkvjax.layers.custom_attention import MAX_MODELS
from pkvjax.models.causal_lm import CausalLM

Compiling = Future[Callable[..., Any]]

# Timing candidates for each matmul adds seconds to a compilation, and what it picks is no faster
# than cuBLAS's own choice.
_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
# XLA's default and WHILE. As a node of the CUDA graph, a loop need not stop at the host after each
# step. One that holds collectives still does.
_LOOPS_IN_THE_GRAPH = {
    "xla_gpu_enable_command_buffer": (
        "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,WHILE"
    ),
}
THREAD_NAME = "pkvjax-compile"
_PACKAGE = Path(__file__).parents[1]

# By device. Engines that are alike share these for as long as `jit` remembers the trace.
_compiled: weakref.WeakKeyDictionary[Jaxpr, dict[jax.Device, jax.stages.Compiled]]
_compiled = weakref.WeakKeyDictionary()


class Program:
    """A function for `jit`, of which the first `num_static` arguments are static."""

    def __init__(self, function: Callable[..., Any], num_static: int, *donated: str) -> None:
        self._num_static = num_static

        def new_jits(*_: Any) -> Callable[..., Any]:
            # `jit` keeps what it compiled for as long as the function lives.
            own = functools.partial(function)
            settings: Any = {"static_argnums": range(num_static), "donate_argnames": donated}
            return functools.cache(lambda *x: jax.jit(own, compiler_options=dict(x), **settings))

        self._jits = new_jits()
        # For each version of a user's code, so that what was compiled for an old one is freed.
        self._jits_for = functools.lru_cache(MAX_MODELS)(new_jits)

    def trace(self, *args: Any) -> tuple[Any, dict[str, Any], jax.stages.Traced]:
        """The jitted function for these arguments, its options for XLA, and its trace."""
        versions = [x.version for x in args if isinstance(x, FlatModel) and x.version is not None]
        jits = self._jits_for(*versions) if versions else self._jits
        options = compiler_options(has_loops_in_graph=True)
        traced = jits(*options.items()).trace(*args)
        if any(map(is_users_code, args)) and _has_foreign_loop(traced.jaxpr.jaxpr):
            options = compiler_options(has_loops_in_graph=False)
            traced = jits(*options.items()).trace(*args)
        return jits(*options.items()), options, traced

    def start(self, *args: Any) -> tuple[Compiling, Any]:
        """Begins to compile for arguments like these, and also returns the types of the results.

        Only tracing and lowering need Python's lock. The rest goes on in a thread.
        """
        jitted, options, traced = self.trace(*args)
        static, lowered, future = args[: self._num_static], traced.lower(), Compiling()
        arrays = (x for x in jax.tree.leaves(args[self._num_static :]) if hasattr(x, "sharding"))
        device, *others = next(arrays).sharding.device_set

        def through_jit() -> None:
            """`jit` follows whatever shardings and settings a user's code or a mesh may bring."""
            lowered.compile()
            future.set_result(functools.partial(jitted, *static))

        def through_caches() -> None:
            known, begin = _compiled.setdefault(traced.jaxpr.jaxpr, {}), time.perf_counter()
            path = None if device in known else program_cache.path_of(lowered, options, device)
            found = known.get(device) or (path and program_cache.load(path, lowered, device))
            known[device] = found or lowered.compile()
            future.set_result(known[device])
            least = jax.config.values["jax_persistent_cache_min_compile_time_secs"]
            if path and not found and time.perf_counter() - begin >= least:
                program_cache.store(path, known[device])

        def report(job: Future[None]) -> None:
            if not future.done():
                future.set_exception(job.exception())
            else:
                job.result()  # so that a failure to store it is logged

        pool = ThreadPoolExecutor(1, THREAD_NAME)
        work = through_jit if others or any(map(is_users_code, args)) else through_caches
        pool.submit(work).add_done_callback(report)
        pool.shutdown(wait=False)  # so that an interrupt need not wait for it
        return future, traced.out_info


def result_of(future: Compiling) -> Callable[..., Any]:
    # A signal that goes to another thread does not wake this one, which must handle it.
    while not future.done():
        wait([future], timeout=0.1)
    return future.result()


_tracing = threading.RLock()


@contextlib.contextmanager
def collecting_once() -> Iterator[None]:
    """Tracing makes millions of objects, which the garbage collector would scan again and again."""
    with _tracing:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()
    if was_enabled:
        with uninterrupted():  # a callback of the collector's would swallow Ctrl-C
            gc.collect()  # now, since later it would stall the steps


def compiler_options(*, has_loops_in_graph: bool) -> dict[str, Any]:
    """Any option that `XLA_FLAGS` names is left as the user set it."""
    users = set(re.findall(r"--(\w+)", os.environ.get("XLA_FLAGS", "")))
    wanted = _OPTIONS | _LOOPS_IN_THE_GRAPH if has_loops_in_graph else _OPTIONS
    return {name: value for name, value in wanted.items() if name not in users}


def is_users_code(argument: Any) -> bool:
    """Whether it is a model that is not wholly ours."""
    is_model = isinstance(argument, FlatModel)
    return is_model and (argument.kind is not CausalLM or argument.version is not None)


def _has_foreign_loop(jaxpr: Jaxpr) -> bool:
    """Whether there is a `while` that this library did not write.

    If a loop's condition needs no kernel, as when it returns a flag from the carry, XLA does not
    order it after the earlier nodes of a CUDA graph. The program then hangs or returns garbage.
    Our own loops all compute their conditions, and so does a scan.
    """
    for equation in jaxpr.eqns:
        if equation.primitive.name == "while":
            source = equation.params["cond_jaxpr"].jaxpr.debug_info.func_filename
            if not Path(source or "").is_relative_to(_PACKAGE):
                return True
        is_kernel = equation.primitive.name in KERNEL_PRIMITIVES
        inner = () if is_kernel else jaxprs_in_params(equation.params)
        if any(map(_has_foreign_loop, inner)):
            return True
    return False
