"""The tokens that each row's grammar allows, found in a thread while a step is dispatched and run.

The thread reads the tokens of the step before for itself, so it need not wait for the engine to.
"""

from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, Int

from pkvjax.engine.scheduler import Feed, Step
from pkvjax.engine.steps import Result

Allowed = Future[Int[Array, "rows words"]]


class Masks:
    """For the steps of one engine, in order."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "pkvjax-masks")
        self._rows: dict[int, int] = {}  # of each sample in the last step
        self._drawn: Array | None = None

    def note(self, feeds: list[Feed], result: Result) -> None:
        """Of a step whose tokens the next may need."""
        self._rows = {feed.sequence.id: row for row, feed in enumerate(feeds)}
        self._drawn = result.drawn

    def start(self, step: Step, sharding: Sharding) -> Allowed | None:
        """None if no row with a grammar draws."""
        guides, unread, drawn = {}, [], self._drawn
        for row, (sequence, _, _, draws) in enumerate(step.feeds):
            if sequence.guide and draws:
                guides[row], compiler = (
                    (sequence.guide, sequence.request.eos_ids),
                    sequence.guide.compiler,
                )
                if sequence.num_drawn - 1 > (position := len(sequence.tokens)):
                    unread.append((row, self._rows[sequence.id], position))

        @jax.transfer_guard("allow")
        def find() -> Array:
            tokens = np.asarray(drawn)[0, :, 0].tolist() if unread else []
            for row, old_row, position in unread:
                guide, ends = guides[row]
                if (token := tokens[old_row]) < 0 or token in ends:
                    del guides[row]
                else:
                    guide.push(position, token)
            masks = compiler.masks(guides, step.shape.rows)
            return jax.make_array_from_callback(masks.shape, sharding, masks.__getitem__)

        return self._thread.submit(find) if guides else None
