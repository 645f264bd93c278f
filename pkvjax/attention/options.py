"""The options that shape attention scores, checked and bundled for the implementations."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pkvjax._checks import INT32_MAX, check_static, positive_int


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["traced_scale", "alibi_slopes", "sinks"],
    meta_fields=["static_scale", "window", "soft_cap"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class ScoreOptions:
    """A pytree of the score options of `paged_attention`.

    A scale given as a number stays one, so that the kernels can compile it in as a constant.
    """

    static_scale: float
    traced_scale: Float[Array, ""] | None
    window: int | None
    soft_cap: float | None
    alibi_slopes: Float[Array, " q_heads"] | None
    sinks: Float[Array, " q_heads"] | None

    @classmethod
    def create(
        cls,
        q: Float[Array, "tokens q_heads head_dim"],
        *,
        scale: Any,
        window: Any,
        soft_cap: Any,
        alibi_slopes: Any,
        sinks: Any,
    ) -> Self:
        _, q_heads, head_dim = q.shape
        static_scale, traced_scale = head_dim**-0.5, None
        if isinstance(scale, jax.Array):
            if scale.ndim != 0:
                raise ValueError(f"scale must be one number, got shape {scale.shape}.")
            traced_scale = scale.astype(jnp.float32)
        elif scale is not None:
            static_scale = _finite_number("scale", scale)
        if window is not None:
            window = min(positive_int("window", window), INT32_MAX // 2)
        if soft_cap is not None and (soft_cap := _finite_number("soft_cap", soft_cap)) <= 0:
            raise ValueError(f"soft_cap must be positive, got {soft_cap}. Use None for no cap.")
        alibi_slopes = _per_head("alibi_slopes", alibi_slopes, q_heads)
        sinks = _per_head("sinks", sinks, q_heads)
        return cls(static_scale, traced_scale, window, soft_cap, alibi_slopes, sinks)

    @property
    def scale(self) -> float | Float[Array, ""]:
        return self.static_scale if self.traced_scale is None else self.traced_scale


def _finite_number(name: str, value: Any) -> float:
    check_static(name, value, float)
    if isinstance(value, bool | str) or np.ndim(value) != 0:
        raise TypeError(f"{name} must be one number, got {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}.")
    return float(value)


def _per_head(name: str, value: Any, q_heads: int) -> Float[Array, " q_heads"] | None:
    if value is None:
        return None
    array = jnp.asarray(value, jnp.float32)
    if array.shape != (q_heads,):
        raise ValueError(
            f"{name} must have one entry for each of the {q_heads} query heads, "
            f"got shape {array.shape}."
        )
    return array
