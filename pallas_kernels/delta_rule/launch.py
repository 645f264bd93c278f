"""The entry points, which say whether the kernels take a call and which rows go to which."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.common import target
from pallas_kernels.common.tracing import default_dtypes, on_own_device
from pallas_kernels.delta_rule.arrays import (
    DIM,
    HALF,
    Chunks,
    Heads,
    Saved,
    Sections,
    Spans,
    Tail,
    Tokens,
    in_rows,
    shaped_like,
)

Checkpoints = Float[Array, "slots v_heads v_dim k_dim"]
# In a step of drafts, the few rows of one token do not repay launching the kernel for decode.
_FEW_TOKENS = 16
_WIDEST_CONVOLUTION = 8  # its window is in registers


def why_no_delta_rule(k_dim: int, v_dim: int, **dtypes: Any) -> str | None:
    """Why the kernels cannot serve heads of these sizes, in arrays of these dtypes, or None."""
    if reason := target.why_not_hopper():
        return reason
    if (k_dim, v_dim) != (DIM, DIM):
        return f"the kernels take a k_dim and a v_dim of {DIM}, not {k_dim} and {v_dim}"
    for name, dtype in dtypes.items():
        if dtype != jnp.bfloat16:
            return f"the kernels take bfloat16, and {name} is {jnp.dtype(dtype)}"
    return None


def _entry_point(launch: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of a static scale and `max_q_len`, and then arrays."""
    jitted = jax.jit(default_dtypes()(launch), static_argnums=(0, 1))

    def call(scale: float, max_q_len: int, *arrays: Any) -> Any:
        run = functools.partial(on_own_device, functools.partial(jitted, scale, max_q_len))
        return jax.custom_batching.sequential_vmap(run)(*arrays)

    return functools.wraps(launch)(call)


@_entry_point
def delta_rule_forward(
    scale: float,
    max_q_len: int,
    tokens: Tokens,
    checkpoints: Checkpoints | None,
    tail: Tail | None,
    rows: Spans,
) -> tuple[Array, Checkpoints | None, Tail | None]:
    """The outputs and the new state. Without a tail, rows must start with a chunk."""
    # Imported late: they name parts of Mosaic GPU that older versions of JAX lack.
    from pallas_kernels.delta_rule import decode, scan, solve

    heads, original = Heads.of(tokens), (tokens.v, checkpoints, tail)
    row, _, is_real = rows.locate(len(tokens.v))
    tokens, (states, tail) = in_rows(tokens), in_rows((checkpoints, tail))
    holds_updates = tail is not None and tail.betas is None
    decodes = holds_updates and not 1 < max_q_len <= _FEW_TOKENS
    if decodes and max_q_len == 1:
        out: Any = jax.ShapeDtypeStruct(tokens.v.shape, tokens.v.dtype)
        rows = rows.at(row)._replace(counts=is_real.astype(jnp.int32))
    else:
        longer = rows._replace(counts=jnp.where(decodes & (rows.counts == 1), 0, rows.counts))
        chunks = Chunks.of(longer, is_real, max_q_len)
        solved, out, tail = solve.run(heads, scale, tokens, tail, chunks)
        keys, values = (None, None) if tail is None else (tail.keys, tail.values.reshape(-1, HALF))
        outputs = scan.Outputs(out.reshape(-1, HALF), states, keys, values, None)
        out, states, keys, values, _ = scan.run(
            heads, scale, tokens, solved, chunks, outputs, holds_updates
        )
        out, tail = (
            out.reshape(-1, DIM),
            tail and tail._replace(keys=keys, values=values.reshape(-1, DIM)),
        )
    if decodes:
        out, states, tail = decode.run(heads, scale, tokens, rows, (out, states, tail))
    return shaped_like((out, states, tail), original)


@_entry_point
def delta_rule_backward(
    scale: float,
    max_q_len: int,
    tokens: Tokens,
    checkpoints: Checkpoints | None,
    rows: Spans,
    d_out: Array,
    d_checkpoints: Checkpoints | None,
) -> tuple[Tokens, Checkpoints | None]:
    """The gradients of a call without a tail, in which each row has a slot of its own.

    `d_checkpoints` must be 0 for a row that ends inside a chunk.
    """
    from pallas_kernels.delta_rule import backward, gradients, scan, solve

    heads, count, is_real = Heads.of(tokens), len(tokens.v), rows.locate(len(tokens.v))[2]
    flat, chunks = in_rows(tokens), Chunks.of(rows, is_real, max_q_len)
    d_out, (states, d_states) = d_out.reshape(-1, DIM), in_rows((checkpoints, d_checkpoints))
    solved, _, _ = solve.run(heads, scale, flat, None, chunks)
    outputs = scan.Outputs(None, states, None, None, Saved.types(len(chunks.row) * heads.v))
    forward = scan.run(heads, scale, flat, solved, chunks, outputs, False).saved
    assert forward is not None
    reverse, d_states = backward.run(heads, scale, flat._replace(v=d_out), solved, chunks, d_states)
    by_head = gradients.run(heads, scale, flat, d_out, solved.gates, (forward, reverse), chunks)

    def summed(gradient: Array, x: Array) -> Array:
        parts = gradient.reshape(count, x.shape[1], -1, math.prod(x.shape[2:]))
        total = jnp.where(is_real[:, None, None, None], parts, 0).sum(axis=2, dtype=jnp.float32)
        return total.astype(x.dtype).reshape(x.shape)

    return jax.tree.map(summed, by_head, tokens), shaped_like(d_states, checkpoints)


def choose_convolution(
    sections: Sections,
    activation: Callable[[Array], Array] | None,
    max_q_len: int,
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "width channels"],
    ring: Float[Array, "slots length channels"] | None,
) -> Callable[..., tuple[list[Array], Array | None]] | None:
    """The kernel that takes arrays like these and the rows, or None if the call is for XLA."""
    dtypes = {array.dtype for array in (x, weight, ring) if array is not None}
    if target.why_not_hopper() or dtypes != {jnp.dtype(jnp.bfloat16)}:
        return None
    if any(size % DIM for size in (*sections.sizes, sections.stride)):
        return None
    if len(weight) > _WIDEST_CONVOLUTION or set(sections.sizes[: sections.unit]) - {DIM}:
        return None

    from pallas_kernels.delta_rule import conv

    run = functools.partial(conv.run, sections, activation, max_q_len)
    return functools.partial(on_own_device, default_dtypes()(run))
