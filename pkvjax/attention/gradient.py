"""Gives any implementation's forward pass a gradient."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array

from pkvjax.attention.dispatch import Forward
from pkvjax.attention.xla.backward import backward
from pkvjax.pages.pool import FP8


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def differentiable(forward: Forward, return_lse: bool, *args: Any) -> tuple[Array, Any]:
    """Calls `forward` on `(q, pages, batch, options)`, and gives it a gradient."""
    return forward(return_lse, *args)


def _forward_rule(forward: Forward, return_lse: bool, *args: Any) -> tuple[Any, Any]:
    _, pages, _, _ = args
    pool_is_varied = any(leaf.perturbed for leaf in jax.tree.leaves(pages))
    if pool_is_varied and pages.data.value.dtype == FP8:
        raise ValueError(
            f"Cannot differentiate with respect to a {FP8} pool, whose gradient would be rounded "
            "to 8 bits. Use a wider pool, or pass jax.lax.stop_gradient(pages)."
        )
    args = custom_vjp_primal_tree_values(args)
    out, lse = forward(True, *args)
    # An empty tuple or None: a flag among the residuals that stays static.
    wants_pool = () if pool_is_varied else None
    return (out, lse if return_lse else None), (*args, out, lse, wants_pool)


def _backward_rule(_: Forward, __: bool, residuals: Any, cotangents: Any) -> tuple[Any, ...]:
    *inputs, out, lse, wants_pool = residuals
    d_out, d_lse = (
        jnp.zeros_like(primal) if given is None or isinstance(given, SymbolicZero) else given
        for primal, given in zip((out, lse), cotangents, strict=True)
    )
    return backward(*inputs, out, lse, d_out, d_lse, wants_pool=wants_pool is not None)


differentiable.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
