"""How XLA is told to compile the engine's programs."""

from collections.abc import Callable
from typing import Any

import jax

from pkvjax.decoding.model import FlatModel
from pkvjax.engine.options import Processors
from pkvjax.models.causal_lm import CausalLM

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


class Jitted:
    """`jax.jit`, with loops inside the CUDA graph unless an argument brings a user's code.

    If a loop's condition needs no kernel, as when it returns a flag from the carry, XLA does not
    order the loop after the nodes before it. The program then hangs or returns garbage. Our own
    loops all compute their conditions.
    """

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._with_users_code = jax.jit(function, compiler_options=_OPTIONS, **options)
        self._ours = jax.jit(function, compiler_options=_OPTIONS | _LOOPS_IN_THE_GRAPH, **options)

    def __call__(self, *args: Any) -> Any:
        return self._for(args)(*args)

    def lower(self, *args: Any) -> jax.stages.Lowered:
        return self._for(args).lower(*args)

    def _for(self, args: tuple[Any, ...]) -> Any:
        return self._with_users_code if any(map(_is_users_code, args)) else self._ours


def _is_users_code(argument: Any) -> bool:
    if isinstance(argument, FlatModel):
        return argument.kind is not CausalLM
    return isinstance(argument, Processors)
