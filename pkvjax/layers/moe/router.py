"""The router, which chooses each token's experts and their weights in its output."""

import dataclasses
import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32, Int32

from pkvjax.layers.linear import Adapted, matrix_of, parameter
from pkvjax.layers.weights import Float32Buffer, Float32Param, Weight
from pkvjax.ops.backend import XLA, Backend
from pkvjax.ops.matmul import Operands, sum_of_matmuls
from pkvjax.ops.norm import Norm, rms_norm
from pkvjax.ops.sums import sum_of_few


@dataclasses.dataclass(frozen=True, kw_only=True)
class RouterSettings:
    """How a token's experts are chosen and weighted."""

    name: str  # in a checkpoint
    num_experts: int
    top_k: int
    # Sigmoid scores come with a bias that changes the choice and not the weights.
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalise: bool = True  # whether the chosen weights are made to sum to 1
    gain: float = 1.0
    groups: int = 1  # of experts, of which a token may use its `top_groups` best
    top_groups: int = 1
    bias: bool = False
    norm: Norm | None = None  # of its own, which comes with a gain for each expert


class Choice(NamedTuple):
    experts: Int32[Array, "tokens top_k"]  # always in range, and distinct within a token
    weights: Float32[Array, "tokens top_k"]


class Router(Adapted):
    """Scores the experts in float32. Every device of a mesh has all of it."""

    def __init__(self, name: str, hidden_size: int, settings: RouterSettings) -> None:
        def vector(part: str, size: int = settings.num_experts, initial: float = 0) -> nnx.Param:
            return parameter(Weight((f"{name}.{part}",), (size,), initial=initial))

        super().__init__()
        self.settings, experts, has_norm = settings, (settings.num_experts,), settings.norm
        matrix = f"{name}.proj.weight" if has_norm else f"{name}.weight"
        is_balanced = settings.scoring == "sigmoid"  # DeepSeek's, which is stored in float32 too
        weight = Weight((matrix,), experts, hidden_size, float32=is_balanced)
        self.weight = Float32Param(weight) if is_balanced else parameter(weight)
        self.bias = vector("bias") if settings.bias else None
        self.norm_gain = vector("scale", hidden_size, 1) if has_norm else None
        self.expert_gains = vector("per_expert_scale", initial=1) if has_norm else None
        balance = Weight((f"{name}.e_score_correction_bias",), experts, float32=True)
        self.choice_bias = Float32Buffer(balance) if is_balanced else None

    def __call__(self, x: Float[Array, "tokens hidden"], backend: Backend = XLA) -> Choice:
        settings = self.settings
        logits = merits = self._logits(x, backend)
        if self.choice_bias is not None:
            merits = self._in_best_groups(jax.nn.sigmoid(logits) + _float32(self.choice_bias)[None])
        shape = len(x), settings.top_k, settings.num_experts
        place, expert = (jax.lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (1, 2))
        experts = jnp.where(_ranks(merits)[:, None] == place, expert, 0).sum(2, dtype=jnp.int32)
        chosen = jnp.take_along_axis(logits, experts, 1, mode="clip")
        weigh = functools.partial(self._weights, backend.batch_invariant)
        weights = backend.elementwise(weigh, chosen, logits)
        if self.expert_gains is not None:
            weights *= jnp.take(_float32(self.expert_gains), experts, mode="clip")
        return Choice(experts, weights * settings.gain)

    def _weights(
        self, order_free: bool, chosen: Float32[Array, "tokens top_k"], logits: Array
    ) -> Array:
        if self.settings.scoring == "sigmoid":
            weights = jax.nn.sigmoid(chosen)
        elif self.settings.normalise:
            weights = jnp.exp(chosen - chosen[:, :1])  # the first is the largest
        else:
            best = chosen[:, :1]
            total = sum_of_few(jnp.exp(logits - best), order_free)
            weights = jnp.exp(chosen - best) / total[:, None]
        if self.settings.normalise:
            return weights / (sum_of_few(weights, order_free)[:, None] + 1e-20)
        return weights

    def _logits(self, x: Array, backend: Backend) -> Float32[Array, "tokens experts"]:
        if self.norm_gain is not None and self.settings.norm is not None:
            x = rms_norm(x, _float32(self.norm_gain) * x.shape[1] ** -0.5, self.settings.norm)
        own = Operands(x, matrix_of(self.weight))
        updates = (each.term(own, backend, dtype=own.matrix.dtype) for each in self.updates())
        logits = sum_of_matmuls([own, *updates], backend)
        if self.bias is None:
            return logits
        return backend.elementwise(
            lambda y, bias: y + bias.astype(y.dtype)[None], logits, self.bias[...]
        )

    def _in_best_groups(self, merits: Float32[Array, "tokens experts"]) -> Array:
        """Rules out the other groups of experts. A group is as good as its two best together."""
        settings = self.settings
        if settings.top_groups == settings.groups:
            return merits
        grouped = merits.reshape(len(merits), settings.groups, merits.shape[1] // settings.groups)
        of_groups = jnp.where(_ranks(grouped) < 2, grouped, 0).sum(axis=2)
        is_kept = _ranks(of_groups) < settings.top_groups
        return jnp.where(is_kept[:, :, None], grouped, -jnp.inf).reshape(merits.shape)


def _float32(variable: nnx.Variable) -> Float32[Array, "..."]:
    return variable[...].astype(jnp.float32)


def _ranks(values: Float32[Array, "*rows n"]) -> Int32[Array, "*rows n"]:
    """Each value's place from the largest down: a permutation, even with ties and NaN.

    Comparing all pairs fuses into one small kernel, where `lax.top_k` would sort.
    """
    values = jnp.where(jnp.isnan(values), jnp.inf, values)
    own, other = values[..., :, None], values[..., None, :]
    pairs, last = (*values.shape, values.shape[-1]), values.ndim
    i, j = (jax.lax.broadcasted_iota(jnp.int32, pairs, axis) for axis in (last - 1, last))
    return jnp.where(j < i, other >= own, other > own).sum(axis=-1, dtype=jnp.int32)
