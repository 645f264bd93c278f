"""LoRA: low-rank updates of the projections that a linear layer fuses."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from pkvjax.hub.adapter import LoRASettings
from pkvjax.layers.weights import Weight

# In the place of a slot of `ByToken`: the model's own LoRA, and none at all.
OWN_LORA, NO_LORA = -1, -2


class Projection(NamedTuple):
    """A linear layer of the checkpoint, which is tensor number `part` of a fused weight."""

    fused: Weight
    part: int

    @property
    def name(self) -> str:
        return self.fused.names[self.part].removesuffix(".weight")

    @property
    def rows(self) -> tuple[int, int, int]:
        """How many rows of each group of the fused weight come before its own, are, and follow."""
        sizes = [shape[0] // self.fused.groups for shape in self.fused.tensors.values()]
        return sum(sizes[: self.part]), sizes[self.part], sum(sizes[self.part + 1 :])

    def factors(self, rank: int) -> tuple[Weight, Weight]:
        """LoRA's A and B. Each is divided over a mesh if it has the axis that the weight's is."""
        fused, axis = self.fused, self.fused.split_axis
        a = Weight((f"{self.name}.lora_A.weight",), (rank,), fused.inputs)
        sections = fused.tensor_sections[self.part]
        b = Weight((f"{self.name}.lora_B.weight",), sections, rank, fused.groups)
        if axis == 0:
            return a, dataclasses.replace(b, split_axis=axis)
        return dataclasses.replace(a, split_axis=axis), b


class LoRA(nnx.Module):
    """Adds `alpha / rank * lora_b @ lora_a` to a projection's weight."""

    def __init__(self, projection: Projection, alpha: float, a: Array, b: Array) -> None:
        self.rows, self.alpha = projection.rows, alpha
        self.lora_a, self.lora_b = nnx.LoRAParam(a), nnx.LoRAParam(b)

    @property
    def settings(self) -> LoRASettings:
        return LoRASettings(self.lora_a.shape[0], self.alpha)

    def fused_b(self) -> Float[Array, "rows rank"]:
        """B with its scale, in the rows of the fused weight, and with zeros in the others."""
        (before, own, after), (rank, alpha) = self.rows, self.settings
        groups = self.lora_b[...].astype(jnp.float32).reshape(-1, own, rank) * (alpha / rank)
        return jnp.pad(groups, ((0, 0), (before, after), (0, 0))).reshape(-1, rank)


class Factors(NamedTuple):
    """An A and a B, whose product is the update of a whole fused weight."""

    lora_a: Float[Array, "ranks inputs"]
    lora_b: Float[Array, "rows ranks"]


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
    """Those of a linear layer's own LoRA, in float32."""
    in_order = (adapters[name] for name in sorted(adapters))
    pairs = [(lora.lora_a[...].astype(jnp.float32), lora.fused_b()) for lora in in_order]
    a, b = zip(*pairs, strict=True)
    return Factors(jnp.concatenate(a, axis=0), jnp.concatenate(b, axis=1))
