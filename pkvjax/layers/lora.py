"""LoRA: low-rank updates of the projections that a linear layer fuses."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from pkvjax.hub.adapter import LoRASettings
from pkvjax.hub.factors import factor_names
from pkvjax.layers.weights import Stack, Weight
from pkvjax.ops.backend import Backend
from pkvjax.ops.matmul import Operands, matmul
from pkvjax.ops.matrix import Matrix

# In the place of a slot of `ByToken`: the model's own LoRA, and none at all.
OWN_LORA, NO_LORA = -1, -2


class Projection(NamedTuple):
    """A matrix of the checkpoint, or a stack of them: tensor number `part` of a fused weight."""

    fused: Weight
    part: int

    @classmethod
    def all_of(cls, weight: Weight) -> list[Self]:
        if weight.stack is not None:
            stack = dataclasses.replace(weight.stack, transposed=False)
            weight = dataclasses.replace(weight.stacked(), stack=stack)
        return [cls(weight, part) for part in range(len(weight.names))]

    @property
    def name(self) -> str:
        return self.fused.names[self.part].removesuffix(".weight")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.fused.tensors[self.fused.names[self.part]]

    @property
    def rows(self) -> tuple[int, int, int]:
        """How many rows of each group of the fused weight come before its own, are, and follow."""
        sizes = [sum(sections) // self.fused.groups for sections in self.fused.tensor_sections]
        return sum(sizes[: self.part]), sizes[self.part], sum(sizes[self.part + 1 :])

    def factors(self, rank: int) -> tuple[Weight, Weight]:
        """LoRA's A and B. Each is divided over a mesh if it has the axis that the weight's is."""
        fused, axis, (of_a, of_b) = self.fused, self.fused.split_axis, factor_names(self.name)

        def factor(name: str, *sizes: Any) -> Weight:
            stack = fused.stack and Stack(name, fused.stack.experts)
            return dataclasses.replace(Weight((name,), *sizes), stack=stack)

        a = factor(of_a, (rank,), fused.inputs)
        b = factor(of_b, fused.tensor_sections[self.part], rank, fused.groups)
        if axis == len(fused.shape) - 1:
            return dataclasses.replace(a, split_axis=axis), b
        return a, dataclasses.replace(b, split_axis=axis)


class LoRA(nnx.Module):
    """Adds `alpha / rank * lora_b @ lora_a` to a projection's weight."""

    def __init__(self, projection: Projection, alpha: float, a: Array, b: Array) -> None:
        self.rows, self.alpha = projection.rows, alpha
        self.lora_a, self.lora_b = nnx.LoRAParam(a), nnx.LoRAParam(b)

    @property
    def settings(self) -> LoRASettings:
        return LoRASettings(self.lora_a.shape[-2], self.alpha)

    def fused_b(self) -> Float[Array, "*experts rows rank"]:
        """B with its scale, in the rows of the fused weight, and with zeros in the others."""
        (before, own, after), (rank, alpha) = self.rows, self.settings
        groups = self.lora_b[...].astype(jnp.float32).reshape(-1, own, rank) * (alpha / rank)
        padded = jnp.pad(groups, ((0, 0), (before, after), (0, 0)))
        return padded.reshape(*self.lora_b.shape[:-2], -1, rank)


class Factors(NamedTuple):
    """An A and a B, whose product is the update of a whole fused weight."""

    lora_a: Float[Array, "*experts ranks inputs"]
    lora_b: Float[Array, "*experts rows ranks"]


class Slots(NamedTuple):
    """Several adapters' factors for one fused weight, side by side and padded to one rank."""

    factors: Factors
    is_used: Bool[Array, " slots"]  # whether the slot's adapter changes this weight


class ByToken(NamedTuple):
    """Which update of a linear layer each token of a step takes."""

    choices: Int[Array, " tokens"]
    slots: Slots | None


class Update(NamedTuple):
    factors: Factors
    applies: Bool[Array, "tokens #ranks"] | None = None  # unless it does everywhere

    def masked(self, ranks: Float[Array, "tokens ... ranks"]) -> Float[Array, "tokens ... ranks"]:
        if self.applies is None:
            return ranks
        return jnp.where(jnp.expand_dims(self.applies, range(1, ranks.ndim - 1)), ranks, 0)

    def term(self, operands: Operands, backend: Backend, **options: Any) -> Operands:
        """The matmul whose result it adds to that of `operands`.

        It stays beside the weight and is not added to it, where 16 bits would lose a small update.
        """
        a, b = (Matrix(factor.astype(operands.matrix.dtype)) for factor in self.factors)
        ranks = matmul(Operands(operands.x, a, operands.gain), backend, **options)
        return Operands(self.masked(ranks), b)


def updates_of(own: nnx.Dict | None, by_token: ByToken | None) -> list[Update]:
    """Every token is multiplied by all the slots' factors, and keeps the ranks of its own."""
    if by_token is None:
        return [] if own is None else [Update(fused_factors(own))]
    choices = by_token.choices[:, None]
    updates = [] if own is None else [Update(fused_factors(own), choices == OWN_LORA)]
    if slots := by_token.slots:
        ranks = len(slots.factors.lora_a)
        owners = jnp.arange(ranks, dtype=jnp.int32) // (ranks // len(slots.is_used))
        updates.append(Update(slots.factors, choices == owners[None]))
    return updates


def is_updated(own: nnx.Dict | None, by_token: ByToken) -> Bool[Array, " tokens"]:
    choices, slots = by_token
    by_own = (choices == OWN_LORA) & (own is not None)
    return by_own if slots is None else by_own | ((choices >= 0) & slots.is_used[choices.clip(0)])


def fused_factors(adapters: nnx.Dict) -> Factors:
    """Those of a matrix's own LoRA, in float32."""
    in_order = (adapters[name] for name in sorted(adapters))
    pairs = [(lora.lora_a[...].astype(jnp.float32), lora.fused_b()) for lora in in_order]
    a, b = zip(*pairs, strict=True)
    return Factors(jnp.concatenate(a, axis=-2), jnp.concatenate(b, axis=-1))
