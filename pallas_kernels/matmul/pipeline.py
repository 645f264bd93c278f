"""The pipeline of a persistent GEMM, whatever it multiplies.

Thread blocks are persistent, and take tiles of the result in turn. One warpgroup copies operands
into stages of shared memory, and each of the others multiplies them for 64 rows of the tile.

    role       waits for   arrives at
    producer   `empty`     `full`, as its copies and those of the rest of the cluster land
    consumer   `full`      `empty`, in every thread block of the cluster
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.common import Ref
from pallas_kernels.common.integers import Ints, cdiv, rem
from pallas_kernels.common.launch import launch
from pallas_kernels.common.layouts import swizzled
from pallas_kernels.common.target import MMA_ROWS
from pallas_kernels.matmul.tuning import PersistentTiling

_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 232, 40


class Stages(NamedTuple):
    left: Ref
    right: Ref
    full: Ref
    empty: Ref


# Starts the copies of a tile's step into a stage.
Copy = Callable[[Ints, Stages, Ints], None]


class Product(Protocol):
    """What is multiplied. It is made inside the kernel, of the operands and the result."""

    def num_tiles(self) -> Ints | int: ...

    @property
    def num_steps(self) -> int | Callable[[Ints], Ints]:
        """Those of every tile, or a function of the tile."""

    def copier(self, tile: Ints) -> Copy: ...

    def factors(self, stages: Stages, stage: Ints, consumer: Ints) -> tuple[Ref, Ref]:
        """What a consumer multiplies in a step: [64, depth] by [depth, columns]."""

    def store(self, tile: Ints, consumer: Ints, total: Array) -> None: ...


class Steps(NamedTuple):
    """A consumer's way through the stages of one tile."""

    length: Ints | int
    wait: Callable[[Ints], Ints]  # for a step's copies, and returns its stage
    release: Callable[[Any], None]


# Multiplies a tile and stores it, given the product, the tile, the consumer, stages and steps.
Consume = Callable[[Any, Ints, Ints, Stages, Steps], None]


class StageShapes(NamedTuple):
    left: tuple[int, ...]
    right: tuple[int, ...]
    copies: int  # that fill it
    columns: int  # of the product


def run(
    name: str,
    make_product: Callable[..., Product],
    tiling: PersistentTiling,
    shapes: StageShapes,
    out_type: jax.ShapeDtypeStruct,
    *operands: Any,
    consume: Consume | None = None,
) -> Array:
    """The first two `operands` are those that are multiplied, by default into one accumulator."""
    consumers = tiling.consumers

    def kernel(*refs: Any) -> None:
        *arrays, stages = refs
        product, me = make_product(*arrays), lax.axis_index("warpgroup")
        turns = cdiv(product.num_tiles() - lax.axis_index("cluster"), tiling.clusters)
        pipeline = _Pipeline(tiling, product, stages, turns)

        @pl.when(me < consumers)
        def _() -> None:
            if consumers > 1:  # two warpgroups both get the maximum anyway
                plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            pipeline.consume(me, consume or functools.partial(_accumulate, shapes.columns))

        @pl.when(me == consumers)
        def _() -> None:
            if consumers > 1:
                plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            pipeline.produce()

    kernel.__name__ = name
    arrivals: dict[str, Any] = {"num_arrivals": consumers, "num_barriers": tiling.stages}
    dtype = operands[0].dtype
    transforms = swizzled(tiling.depth, dtype.itemsize)
    left, right = (
        plgpu.SMEM((tiling.stages, *shape), dtype, transforms=transforms)
        for shape in (shapes.left, shapes.right)
    )
    full = plgpu.Barrier(num_arrivals=shapes.copies, num_barriers=tiling.stages)
    empty = (
        plgpu.ClusterBarrier(collective_axes=("member",), **arrivals)
        if tiling.cluster > 1
        else plgpu.Barrier(**arrivals)
    )
    return launch(
        kernel,
        operands,
        out_type,
        Stages(left, right, full, empty),
        grid={"cluster": tiling.clusters},
        cluster={"member": tiling.cluster},
        warpgroups=consumers + 1,
    )


class _Pipeline(NamedTuple):
    """Both roles number the steps of all the thread block's tiles, to find their stages."""

    tiling: PersistentTiling
    product: Product
    stages: Stages
    turns: Ints

    def each_tile(self, work: Callable[[Ints, Ints, Ints | int], None]) -> Ints:
        """Calls `work(tile, its first step, its number of steps)`, and returns the steps in all."""
        num_steps = self.product.num_steps

        def take(turn: Ints, done: Ints) -> Ints:
            tile = lax.axis_index("cluster") + turn * self.tiling.clusters
            first, steps = (
                (done, num_steps(tile)) if callable(num_steps) else (turn * num_steps, num_steps)
            )
            work(tile, first, steps)
            return first + steps

        done = lax.fori_loop(0, self.turns, take, 0)
        return done if callable(num_steps) else self.turns * num_steps

    def produce(self) -> None:
        count = self.tiling.stages

        def claim(n: Ints) -> Ints:
            pl.when(n >= count)(lambda: plgpu.barrier_wait(self.stages.empty.at[rem(n, count)]))
            return rem(n, count)

        def copy_tile(tile: Ints, first: Ints, steps: Ints | int) -> None:
            copy = self.product.copier(tile)
            pl.loop(0, steps)(lambda step: copy(step, self.stages, claim(first + step)))

        done = self.each_tile(copy_tile)

        # No thread block may end while another has yet to arrive at its barriers.
        @pl.loop(done, done + count)
        def _(n: Ints) -> None:
            claim(n)

    def consume(self, me: Ints, consume: Consume) -> None:
        stages, count = self.stages, self.tiling.stages

        def take(tile: Ints, first: Ints, steps: Ints | int) -> None:
            def wait(step: Ints) -> Ints:
                plgpu.barrier_wait(stages.full.at[stage := rem(first + step, count)])
                return stage

            def release(step: Ints) -> None:
                plgpu.barrier_arrive(stages.empty.at[rem(first + step, count)])

            consume(self.product, tile, me, stages, Steps(steps, wait, release))

        self.each_tile(take)


def _accumulate(
    columns: int, product: Product, tile: Ints, me: Ints, stages: Stages, steps: Steps
) -> None:
    def multiply(total: Ref) -> Array:
        @pl.loop(0, steps.length)
        def _(step: Ints) -> None:
            plgpu.wgmma(total, *product.factors(stages, steps.wait(step), me))
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: steps.release(step - 1))

        return total[...]

    total = pl.run_scoped(multiply, plgpu.ACC((MMA_ROWS, columns), jnp.float32))
    pl.when(steps.length > 0)(lambda: steps.release(steps.length - 1))
    product.store(tile, me, total)
