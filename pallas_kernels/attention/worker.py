"""What the Hopper kernels have in common: persistent thread blocks that work through items.

One thread block stays on each multiprocessor. Its warpgroups have one role each, and all follow
the same items. Where those come from the work queue, the producer draws each one, and every role
waits for `announced` to learn of it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import chosen, pipeline
from pallas_kernels.common import Ref, ptx
from pallas_kernels.common.integers import Ints, rem
from pallas_kernels.common.launch import launch
from pallas_kernels.plan.items import Item
from pallas_kernels.plan.problem import Inputs, Problem
from pallas_kernels.plan.tuning import Tiling

CONSUMER, DEQUANTIZER, PRODUCER = range(3)
# For each count of (consumers, dequantizers): the registers of a thread in each role. (1, 0) is
# absent, as two warpgroups both get the maximum by default.
_REGISTERS = {
    (2, 0): (240, 0, 24),
    (1, 1): (240, 168, 96),
    (1, 2): (240, 104, 40),
    (2, 1): (216, 56, 24),
}
# A producer of chosen blocks holds an address for each of its copies.
_REGISTERS_IF_GATHERING = {
    (2, 0): (232, 0, 40),
    (1, 1): (240, 168, 96),
    (1, 2): (240, 104, 64),
    (2, 1): (208, 56, 40),
}


class Cursor(NamedTuple):
    """How far a warpgroup has come."""

    item: Item
    items_done: Ints
    steps_done: Ints  # KV tiles


@dataclasses.dataclass(frozen=True)
class Worker:
    tiling: Tiling
    items: Ref
    counter: Ref | None  # of the items taken from the queue; None if there is no queue
    tickets: Ref  # places in the queue that the producer has drawn
    announced: Ref
    narrow: Callable[[Item], Item] | None = None  # finds an item's keys among chosen blocks

    def read(self, line: Ints) -> Item:
        item = Item.read(self.items, line)
        return item if self.narrow is None else self.narrow(item)

    def start(self) -> Cursor:
        return Cursor(self.read(lax.axis_index("worker")), jnp.int32(0), jnp.int32(0))

    def advance(self, cursor: Cursor, *, draw: bool = False) -> Cursor:
        """Moves to the next item. With a queue, the warpgroup that draws it tells the others."""
        line = cursor.item.successor
        if self.counter is not None:
            box = rem(cursor.items_done, self.tickets.shape[0])
            if draw:
                ptx.take_ticket(self.counter, self.tickets.at[pl.ds(box, 1)])
                plgpu.barrier_arrive(self.announced.at[box])
            plgpu.barrier_wait(self.announced.at[box])
            line = jnp.minimum(self.tiling.workers + self.tickets[box], self.items.shape[0] - 1)
        steps_done = cursor.steps_done + cursor.item.steps(self.tiling)
        return Cursor(self.read(line), cursor.items_done + 1, steps_done)

    @staticmethod
    def each_item(work: Callable[..., tuple[Any, ...]], *state: Any) -> tuple[Any, ...]:
        """Repeats `work` until the items end. `state` is a cursor, and whatever else it carries."""
        return lax.while_loop(lambda state: state[0].item.queries > 0, lambda s: work(*s), state)

    def fetch_items(
        self,
        problem: Problem,
        inputs: Inputs,
        ring: pipeline.Ring,
        labels: chosen.Labels | None = None,
    ) -> None:
        """The producer of a kernel that streams each item's keys and values."""

        def work(cursor: Cursor) -> tuple[Cursor]:
            def fetch() -> None:
                item, _, n = cursor
                if labels is None:
                    pipeline.fetch(problem, self.tiling, inputs, ring, item, n)
                else:
                    chosen.fetch(problem, self.tiling, inputs, ring, labels, item, n)

            if self.counter is None:
                following = self.advance(cursor)  # early, to hide the latency of reading it
                fetch()
                return (following,)
            fetch()
            return (self.advance(cursor, draw=True),)  # late, so that an idle worker gets the item

        if labels is not None:
            chosen.start_fetching(ring)
        (end,) = self.each_item(work, self.start())
        (pipeline if labels is None else chosen).finish_fetching(ring, end.steps_done)

    def rank(self, me: Ints) -> tuple[Ints, int]:
        """A consumer's number among those of all workers, and how many there are."""
        consumers = self.tiling.consumers
        return lax.axis_index("worker") * consumers + me, self.tiling.workers * consumers

    def play(self, role: int, work: Callable[[Ints], None]) -> None:
        """Runs `work` in the warpgroups that have this role, with their number among those."""
        counts = (self.tiling.consumers, self.tiling.dequantizers, 1)
        me = lax.axis_index("warpgroup") - sum(counts[:role])

        @pl.when((me >= 0) & (me < counts[role]))
        def _() -> None:
            table = _REGISTERS if self.narrow is None else _REGISTERS_IF_GATHERING
            if registers := table.get(counts[:2]):
                action = "increase" if role == CONSUMER else "decrease"
                plgpu.set_max_registers(registers[role], action=action)  # type: ignore[arg-type]
            work(me)


def needs_counter(tiling: Tiling, inputs: Inputs) -> bool:
    """Whether the forward schedule is a queue with more items than the workers start on."""
    return not tiling.stream_k and len(inputs.schedule.items) > tiling.workers + 1


def launch_workers(
    body: Callable[..., None],
    tiling: Tiling,
    inputs: tuple[Inputs, *tuple[Any, ...]],
    outputs: Any,
    scratch: Any,
    *,
    has_queue: bool,
) -> Any:
    """Runs `body(worker, *inputs, outputs, scratch)` in every warpgroup, as `launch` does."""
    # The producer is never more items ahead than there are stages to fill.
    boxes = tiling.stages + tiling.fp8_stages + 2
    mailbox = plgpu.SMEM((boxes,), jnp.int32), plgpu.Barrier(num_barriers=boxes)

    def kernel(inputs: Any, written: tuple[Any, Ref | None], scratch: Any, mailbox: Any) -> None:
        outputs, counter = written
        body(Worker(tiling, inputs[0].schedule.items, counter, *mailbox), *inputs, outputs, scratch)

    kernel.__name__ = body.__name__
    results, _ = launch(
        kernel,
        (inputs,),
        (outputs, jnp.zeros(1, jnp.int32) if has_queue else None),
        scratch,
        mailbox,
        grid={"worker": tiling.workers},
        warpgroups=tiling.consumers + tiling.dequantizers + 1,
        feeds_our_kernel=tiling.may_split,
    )
    return results
