"""Chains: runs of our kernels in which each starts while the one before it is still at work.

In a chain every kernel releases its successor, and a matmul reads its weights before it waits. That
is safe only if XLA computes no weights on the way and reads none of the kernels' results, as
`launch` explains. So a function is traced as a chain, and kept so only if XLA has no part in it but
for the tables of integers and of float32 that the kernels are given.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import Array

from pallas_kernels.common import target

KERNEL_PRIMITIVES = ("core_map", "mpmd_map", "pallas_call")
# These only pass arrays on.
_FREE = ("reshape", "squeeze", "optimization_barrier", "get", "swap")
_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "run_state")

is_chained = jax.make_user_context(False)


def as_chain(function: Callable[..., tuple[Array, Any]], x: Array, state: Any) -> tuple[Array, Any]:
    """`function(x, state)`, as a chain if it can be one. Its weights must not be computed nearby.

    Its first result is a matrix like `x` that depends on all its kernels. It must not be
    differentiated or batched, which would put XLA in some kernel's place.
    """
    # The matmul kernels take only bfloat16. The check below lets XLA compute in float32, for the
    # kernels' tables, and so would accept a float32 model that has no kernels at all.
    if x.dtype != jnp.bfloat16 or target.why_not_hopper():
        return function(x, state)
    jitted = jax.jit(function)
    with is_chained(True):
        is_safe = _is_all_kernels(jitted.trace(x, state).jaxpr.jaxpr)
        results = jitted(x, state) if is_safe else None
    if results is None:
        return function(x, state)

    from pallas_kernels.common.end_of_chain import run

    return run(results[0]), results[1]


def _is_all_kernels(jaxpr: Jaxpr, seen: set[Jaxpr] | None = None) -> bool:
    """Whether on a GPU only our kernels read arrays of floats of 16 bits or fewer."""
    seen = set() if seen is None else seen
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        inner = list(jaxprs_in_params(params))
        if platforms := params.get("branches_platforms"):
            inner = [each for each, names in zip(inner, platforms, strict=True) if names]
        elif name not in _CALLS:
            if name not in (*KERNEL_PRIMITIVES, *_FREE) and any(map(_is_narrow, equation.invars)):
                return False
            continue
        for each in set(inner) - seen:
            seen.add(each)
            if not _is_all_kernels(each, seen):
                return False
    return True


def _is_narrow(variable: Any) -> bool:
    narrow = jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn
    return variable.aval.ndim > 0 and variable.aval.dtype in narrow
