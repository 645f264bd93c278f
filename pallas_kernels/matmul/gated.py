"""The gated GEMM kernel: many tokens times an MLP's gate and up matrices, and their activation.

cuBLAS would write both results to memory, for another kernel to read them and write their product.

Thread blocks are persistent, and take tiles of the result in turn. The thread blocks of a cluster
have the same columns and different tokens, so each copies a part of the matrix for all of them.

    role       waits for   arrives at
    producer   `empty`     `full`, as its copies and those of the rest of the cluster land
    consumer   `full`      `empty`, in every thread block of the cluster
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.common import ptx
from pallas_kernels.common.integers import Ints, cdiv, div, rem
from pallas_kernels.common.layouts import ACCUMULATOR, row_numbers, swizzled
from pallas_kernels.common.modes import default_dtypes
from pallas_kernels.common.target import MMA_ROWS
from pallas_kernels.common.types import Ref
from pallas_kernels.matmul.fusion import Fusion
from pallas_kernels.matmul.tuning import GATED_DEPTH, GATED_TOKENS, GatedTiling

# Tiles are taken in bands of this many tokens, which then stay in L2 while the matrix goes by.
_BAND_TOKENS = 2048
_CONSUMERS = GATED_TOKENS // MMA_ROWS
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 232, 40


class _Shared(NamedTuple):
    x: Ref  # [stages, GATED_TOKENS, depth]
    matrix: Ref  # [stages, 2 * columns, depth]: the gates, and then their values
    full: Ref
    empty: Ref


@default_dtypes()
def run(
    tiling: GatedTiling,
    fusion: Fusion,
    x: Float[Array, "tokens inputs"],
    matrix: Float[Array, "rows inputs"],
) -> Float[Array, "tokens outputs"]:
    (tokens, inputs), outputs = x.shape, len(matrix) // 2
    rows, columns, stages, depth = GATED_TOKENS, tiling.columns, tiling.stages, GATED_DEPTH
    steps = inputs // depth
    tiles_down, tiles_across = pl.cdiv(tokens, rows * tiling.cluster), outputs // columns
    clusters = min(tiles_down * tiles_across, tiling.clusters)
    band = max(_BAND_TOKENS // (rows * tiling.cluster), 1)
    collective = "member" if tiling.cluster > 1 else None

    def locate(turn: Ints) -> tuple[Ints, Ints]:
        """The first token and the column number of this thread block's tile."""
        tile = lax.axis_index("cluster") + turn * clusters
        first, within = div(tile, band * tiles_across) * band, rem(tile, band * tiles_across)
        height = jnp.minimum(tiles_down - first, band)
        down = (first + rem(within, height)) * tiling.cluster + lax.axis_index("member")
        return down * rows, div(within, height)

    def producer(x: Ref, matrix: Ref, shared: _Shared, turns: Ints) -> None:
        def claim(n: Ints) -> Ints:
            pl.when(n >= stages)(lambda: plgpu.barrier_wait(shared.empty.at[rem(n, stages)]))
            return rem(n, stages)

        @pl.loop(0, turns)
        def _(turn: Ints) -> None:
            token, across = locate(turn)

            @pl.loop(0, steps)
            def _(step: Ints) -> None:
                stage = claim(turn * steps + step)
                full = shared.full.at[stage]
                start = step * depth
                for half in range(2):
                    plgpu.copy_gmem_to_smem(
                        matrix.at[
                            pl.ds(across * columns, columns),
                            pl.ds(half * inputs + start, depth),
                        ],
                        shared.matrix.at[stage, pl.ds(half * columns, columns)],
                        full,
                        collective_axes=collective,
                    )
                # The copy engine fills in zeros for tokens past the end.
                own = x.at[pl.ds(token, rows), pl.ds(start, depth)]
                plgpu.copy_gmem_to_smem(own, shared.x.at[stage], full)

        # No thread block may end while another has yet to arrive at its barriers.
        @pl.loop(turns * steps, turns * steps + stages)
        def _(n: Ints) -> None:
            claim(n)

    def consumer(out: Ref, shared: _Shared, turns: Ints, me: Ints) -> None:
        def release(n: Ints) -> None:
            plgpu.barrier_arrive(shared.empty.at[rem(n, stages)])

        @pl.loop(0, turns)
        def _(turn: Ints) -> None:
            def multiply(total: Ref) -> Array:
                @pl.loop(turn * steps, (turn + 1) * steps)
                def _(n: Ints) -> None:
                    stage = rem(n, stages)
                    plgpu.barrier_wait(shared.full.at[stage])
                    own = shared.x.at[stage, pl.ds(me * MMA_ROWS, MMA_ROWS)]
                    plgpu.wgmma(total, own, shared.matrix.at[stage].T)
                    plgpu.wgmma_wait(1)
                    pl.when(n > turn * steps)(lambda: release(n - 1))

                return total[...]

            total = pl.run_scoped(multiply, plgpu.ACC((MMA_ROWS, 2 * columns), jnp.float32))
            release((turn + 1) * steps - 1)
            value = fusion.epilogue([total[:, :columns], total[:, columns:]], None, None)
            first, across = locate(turn)
            token = row_numbers(MMA_ROWS, ACCUMULATOR) + (first + me * MMA_ROWS)
            ptx.scatter(out, token * tiles_across + across, value.astype(out.dtype), ACCUMULATOR)

    def gated_gemm(x: Ref, matrix: Ref, out: Ref, shared: _Shared) -> None:
        me = lax.axis_index("warpgroup")
        turns = cdiv(tiles_down * tiles_across - lax.axis_index("cluster"), clusters)

        @pl.when(me < _CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            consumer(out, shared, turns, me)

        @pl.when(me == _CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            producer(x, matrix, shared, turns)

    arrivals: dict[str, Any] = {"num_arrivals": _CONSUMERS, "num_barriers": stages}
    shared = _Shared(
        plgpu.SMEM((stages, rows, depth), x.dtype, transforms=swizzled(depth)),
        plgpu.SMEM((stages, 2 * columns, depth), x.dtype, transforms=swizzled(depth)),
        plgpu.Barrier(num_arrivals=3, num_barriers=stages),
        plgpu.ClusterBarrier(collective_axes=(collective,), **arrivals)
        if collective
        else plgpu.Barrier(**arrivals),
    )
    # The copy engine takes whole groups of 8 rows, and a tile no larger than the array.
    padded = jnp.pad(x, ((0, max(-tokens % 8, rows - tokens)), (0, 0)))
    out = plgpu.kernel(
        gated_gemm,
        out_type=jax.ShapeDtypeStruct((tokens * tiles_across, columns), x.dtype),
        scratch_types=[shared],
        grid=(clusters,),
        grid_names=("cluster",),
        cluster=(tiling.cluster,),
        cluster_names=("member",),
        num_threads=_CONSUMERS + 1,
        thread_name="warpgroup",
        compiler_params=ptx.COMPILER_PARAMS,
    )(padded, matrix.reshape(outputs, 2 * inputs))
    return out.reshape(tokens, outputs)
