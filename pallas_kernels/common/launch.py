"""The one way to launch a kernel: with results in place, inside a scan, and started early.

On Hopper every kernel of ours has programmatic dependent launch. It may start as soon as the kernel
before it allows, and then waits for that one's results. A kernel allows it by ending, or sooner by
releasing its successor.

XLA's own kernels start early too, and ptxas may move their loads above their wait. So a kernel may
release its successor only if nothing but another kernel of ours reads its results, as in a `chain`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import target
from pallas_kernels.common.chain import is_chained


def launch(
    body: Callable[..., None],
    inputs: tuple[Any, ...],
    outputs: Any,
    *scratch: Any,
    grid: Mapping[str, int],
    cluster: Mapping[str, int] | None = None,
    warpgroups: int | None = None,
    feeds_our_kernel: bool = False,
    read_ahead: Callable[..., Any] | None = None,
    reads_weights_first: bool = False,
) -> Any:
    """Runs `body(*inputs, outputs, *scratch)` on references, and returns the outputs.

    In the pytree `outputs`, a `ShapeDtypeStruct` is a new array, and an array is updated in place.

    `feeds_our_kernel` says that all its results go straight into one other launch. There,
    `read_ahead(*inputs)` may read before the wait what was an input of both, and `body` gets its
    result as a first argument. A `body` that `reads_weights_first` calls `await_inputs` after that.
    """
    gpu, cluster = target.current_target(), cluster or {}
    waits_first = gpu is not None and gpu.has_wgmma
    waits_first &= not (reads_weights_first and is_chained.value)

    def call(inputs: tuple[Any, ...], outputs: list[Any]) -> list[Any]:
        def kernel(inputs: tuple[Any, ...], *refs: Any) -> None:
            rest = iter(refs)
            own = jax.tree.unflatten(structure, [next(rest) if _is_new(x) else x for x in outputs])
            ahead = () if read_ahead is None else (read_ahead(*inputs),)
            if waits_first:
                _wait(releases=feeds_our_kernel or is_chained.value)
            body(*ahead, *inputs, own, *rest)

        kernel.__name__ = body.__name__  # for profiles
        return plgpu.kernel(
            kernel,
            out_type=tuple(filter(_is_new, outputs)),
            scratch_types=scratch,
            grid=tuple(grid.values()),
            grid_names=tuple(grid),
            cluster=tuple(cluster.values()),
            cluster_names=tuple(cluster),
            num_threads=warpgroups,
            thread_name=None if warpgroups is None else "warpgroup",
            # Inline code needs lane semantics. The kernels place every barrier themselves.
            compiler_params=plgpu.CompilerParams(
                approx_math=True,
                unsafe_no_auto_barriers=True,
                reduction_scratch_bytes=0,
                lowering_semantics=plgpu.LoweringSemantics.Lane,
            ),
        )(inputs)

    leaves, structure = jax.tree.flatten(outputs)
    if all(map(_is_new, leaves)):
        return jax.tree.unflatten(structure, call(inputs, leaves))

    # In a scan, XLA would point the kernel at slices of stacked operands or results, and forget
    # that it updates some in place. Barriers on both sides prevent that.
    inputs, old = lax.optimization_barrier((inputs, [None if _is_new(x) else x for x in leaves]))

    def update(refs: list[Any]) -> None:
        pairs = list(zip(leaves, refs, strict=True))
        results = call(inputs, [leaf if _is_new(leaf) else ref for leaf, ref in pairs])
        for ref, result in zip((ref for leaf, ref in pairs if _is_new(leaf)), results, strict=True):
            ref[...] = result

    start = [jnp.zeros_like(leaf) if x is None else x for leaf, x in zip(leaves, old, strict=True)]
    # Unlike `jax.new_ref`, `run_state` may be used within a custom JVP.
    results = pl.run_state(update)(start)
    # One barrier around all of a kernel's results would make XLA print a warning.
    return jax.tree.unflatten(structure, map(lax.optimization_barrier, results))


def await_inputs() -> None:
    """In a chain, a kernel may touch nothing but its weights until it has called this."""
    if is_chained.value:
        _wait(releases=True)


def _wait(*, releases: bool) -> None:
    plgpu.griddepcontrol_wait()
    if releases:  # only now, so that whatever starts next overlaps no earlier kernel
        plgpu.griddepcontrol_launch_dependents()


def _is_new(output: Any) -> bool:
    return isinstance(output, jax.ShapeDtypeStruct)
