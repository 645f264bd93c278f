"""Launching a kernel inside `shard_map`.

`shard_map` marks each array's type with the mesh axes over which its value varies. Pallas refuses
arguments that have this mark and does not put it on its results, so both are done here.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

# JAX has no operation that takes the mark off. This one compiles to nothing.
_unmark = Primitive("pkvjax_unmark")
_unmark.def_impl(lambda x: x)
_unmark.def_abstract_eval(lambda x: jax.core.ShapedArray(x.shape, x.dtype, sharding=x.sharding))
mlir.register_lowering(_unmark, lambda _, x: [x])


def on_own_device(launch: Callable[..., Any], *args: Any) -> Any:
    """Calls `launch` on unmarked arguments, and marks its results as any of them was."""
    types = [jax.typeof(x).manual_axis_type for x in jax.tree.leaves(args)]
    varying = frozenset[str]().union(*(each.varying for each in types))
    if not varying:
        return launch(*args)
    return jax.lax.pcast(launch(*jax.tree.map(_unmark.bind, args)), tuple(varying), to="varying")
