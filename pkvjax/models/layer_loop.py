"""Two ways to loop over a model's layers: unrolled for inference, and scanned for training."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pkvjax._sharding import varying_alike

Carry = TypeVar("Carry")
Step = Callable[[Carry, int, Any], Carry]  # takes the carry, a layer's index and the layer

# What the backward pass keeps of a layer besides its input. The rest is recomputed.
_REMAT_POLICY = jax.checkpoint_policies.save_only_these_names("paged_attention")
# In layers. Gemma 3's pattern of windows repeats after six.
_LONGEST_PATTERN = 8


def unrolled(step: Step[Carry], carry: Carry, layers: Sequence[Any]) -> Carry:
    for index, layer in enumerate(layers):
        carry = step(carry, index, layer)
    return carry


def scanned(step: Step[Carry], carry: Carry, layers: Sequence[Any]) -> Carry:
    """Like `unrolled`, but a pattern of layers is compiled once however often it repeats.

    `step` gets the index that a layer has in the first repeat. It is rematerialised.
    """
    carry = varying_alike(carry, layers)
    for start, period, repeats in _patterns(list(map(_kind, layers))):
        starts = range(start, start + period * repeats, period)
        carry = _scan(step, carry, start, [layers[i : i + period] for i in starts])
    return carry


def _scan(step: Step[Carry], carry: Carry, start: int, repeats: list[Sequence[Any]]) -> Carry:
    """Scans over layers without stacking them, which would hold a second copy of the weights.

    Each iteration picks its weights with a switch. The stack only collects their gradients.
    """
    constants = jax.lax.stop_gradient(repeats)
    stack = jax.tree.map(lambda *weights: jnp.stack(weights), *repeats)

    def body(carry: Carry, repeat_and_slices: tuple[Int[Array, ""], Any]) -> tuple[Carry, None]:
        repeat, slices = repeat_and_slices

        def run(offset: int, carry: Carry, sliced: Any) -> Carry:
            choices = [lambda layer=layers[offset]: layer for layers in constants]
            layer = jax.tree.map(_with_gradient_to, jax.lax.switch(repeat, choices), sliced)
            return step(carry, start + offset, layer)

        for offset, sliced in enumerate(slices):
            carry = jax.checkpoint(functools.partial(run, offset), policy=_REMAT_POLICY)(
                carry, sliced
            )
        return carry, None

    return jax.lax.scan(body, carry, (jnp.arange(len(repeats), dtype=jnp.int32), stack))[0]


@jax.custom_jvp
def _with_gradient_to(value: Array, twin: Array) -> Array:
    """`value`, whose gradient goes to an equal array that is never read."""
    return value


_with_gradient_to.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def _kind(layer: Any) -> Any:
    """Layers of one kind can share their compiled code."""
    weights, structure = jax.tree.flatten(layer)
    return structure, list(map(jax.typeof, weights))


def _patterns(kinds: list[Any]) -> Iterator[tuple[int, int, int]]:
    """Cuts `kinds` into repeating patterns, and gives the start, period and repeats of each."""

    def repeats(period: int) -> int:
        blocks = [kinds[i : i + period] for i in range(start, len(kinds), period)]
        return next((n for n, block in enumerate(blocks) if block != blocks[0]), len(blocks))

    start = 0
    while start < len(kinds):
        period = max(range(1, _LONGEST_PATTERN + 1), key=lambda p: p * (repeats(p) - 1))
        yield start, period, repeats(period)
        start += period * repeats(period)
