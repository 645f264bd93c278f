"""A warning for the one way in which a pool can be sharded without its type showing a mesh.

`jit(..., in_shardings=...)` shards its arguments after tracing. XLA then gathers the pool for each
kernel, and only lowering knows that there are several devices.
"""

import warnings
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, Int


def warn_if_on_several_devices(lengths: Int[Array, " rows"]) -> Int[Array, " rows"]:
    """Returns `lengths`, and compiles to nothing."""
    return _identity.bind(lengths) if jax.device_count() > 1 else lengths


def _lower(context: Any, lengths: Any) -> list[Any]:
    # Inside shard_map the context is of another kind, which has no count.
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
    if devices > 1:
        warnings.warn(
            f"paged_attention is compiled for {devices} devices, but was traced with no mesh, so "
            "every device gathers the whole pool. Shard the pool before the call, or use "
            "jax.set_mesh.",
            stacklevel=1,
        )
    return [lengths]


_identity = Primitive("pkvjax_warn_if_on_several_devices")
_identity.def_impl(lambda lengths: lengths)
_identity.def_abstract_eval(lambda lengths: lengths)
batching.primitive_batchers[_identity] = lambda args, axes: (_identity.bind(*args), axes[0])
mlir.register_lowering(_identity, _lower)
