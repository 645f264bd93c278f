"""Adapters that requests choose: reading them, and the slots that they take in a step.

An engine has a fixed number of slots, so that more adapters need no other programs. Each slot holds
an adapter for as long as a running sequence has it, and until another needs the room.
"""

import dataclasses
import functools
import itertools
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from pkvjax._sharding import made_in_shards
from pkvjax.decoding.model import FlatModel
from pkvjax.hub import adapter as files
from pkvjax.hub.atomic import check_finished
from pkvjax.hub.files import ADAPTER_CONFIG
from pkvjax.hub.source import Source
from pkvjax.layers.linear import matrix_of
from pkvjax.layers.lora import NO_LORA, OWN_LORA, ByToken, Factors, Slots, fused_factors
from pkvjax.models.adapters import read_adapter, with_adapter, without_lora
from pkvjax.models.causal_lm import CausalLM
from pkvjax.models.fingerprint import Fingerprint
from pkvjax.models.inventory import Site, base_weights, has_replacements, sites
from pkvjax.models.quantizing import is_quantized

# A matmul sums this many ranks at once, so every slot then has the same order of sums.
_RANKS_AT_ONCE = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """A copy of some LoRA, by the path of each module that it changes."""

    factors: dict[str, Factors]
    id: int = dataclasses.field(default_factory=itertools.count(1).__next__)

    @classmethod
    def read(cls, source: Any, model: CausalLM) -> "Adapter":
        """`source` is a model, a folder or a hub name, whose LoRA must be for `model`'s weights."""
        if isinstance(source, str | os.PathLike):
            adapted = _from_files(source, model)
        elif isinstance(adapted := source, CausalLM):
            pairs = zip(*map(_base_arrays, (model, source)), strict=False)
            if not all(ours is theirs for ours, theirs in pairs):
                like = source.quantize("fp8") if is_quantized(model) else source
                _check_base("source", Fingerprint.of_model(like), model)
        else:
            raise TypeError(
                "source must be a CausalLM with LoRA, or the folder or hub name of an adapter, "
                f"got {type(source).__name__}."
            )
        own = [site for site in sites(adapted) if site.holder.lora is not None]
        if has_replacements(adapted) or any(site.weight.stack for site in own):
            kind = "modules_to_save" if has_replacements(adapted) else "LoRA on routed experts"
            raise ValueError(
                f"source has {kind}, which requests cannot choose one by one. Give that model to "
                "update, or to an LLM of its own."
            )
        factors, dtypes = {}, {x.path: matrix_of(x.variable).dtype for x in sites(model)}
        for site in own:
            assert site.holder.lora is not None
            # Copies, so that the trainer may donate its own.
            copy = functools.partial(jnp.array, dtype=dtypes[site.path], copy=True)
            factors[site.path] = jax.tree.map(copy, fused_factors(site.holder.lora))
        if not factors:
            raise ValueError("source is a model without LoRA. Call with_lora on it first.")
        for path, pair in factors.items():
            # Other requests multiply it by zeros.
            if not all(jnp.isfinite(factor).all() for factor in pair):
                raise ValueError(
                    f"source has NaN or infinity, as {model.dtype}, in the LoRA of {path}. "
                    "Give an adapter from before its training diverged."
                )
        return cls(factors)


BASE = Adapter({}, 0)  # the model without its LoRA


class Names:
    """What the `adapter` of a call can be."""

    def __init__(self, model: Callable[[], Any]) -> None:
        self.added: dict[str, Adapter] = {}
        self._model, self._is_checked = model, False

    def model_for(self, argument: str) -> CausalLM:
        """The model, if its linear layers can choose by token."""
        if type(model := self._model()) is not CausalLM:
            kind = type(model).__name__
            raise TypeError(
                f"{argument} needs a CausalLM, but the model is a {kind}. Leave it out."
            )
        if not self._is_checked:
            base_weights(model)  # which refuses modules of the user's own
            self._is_checked = True
        check_has_base(argument, model)
        return model

    def find(self, argument: str, name: Any) -> Adapter | None:
        if name is None:
            return None
        adapter = BASE if name is False else self.named(argument, name)
        self.model_for(f"{argument}={name!r}")
        return adapter

    def named(self, argument: str, name: Any) -> Adapter:
        if not isinstance(name, str) or name not in self.added:
            raise ValueError(
                f"{argument} is {name!r:.80}, but the adapters are {sorted(self.added)}. "
                "Give one of those names, or call add_adapter first."
            )
        return self.added[name]


def _base_arrays(model: CausalLM) -> list[Array]:
    return jax.tree.leaves([array for _, array in base_weights(model)])


def check_has_base(argument: str, model: CausalLM) -> None:
    if has_replacements(model):
        raise ValueError(
            f"{argument} needs the base model's weights, but this model's adapter replaces some "
            "with its modules_to_save. Make another LLM for the base model."
        )


def _from_files(location: Any, model: CausalLM) -> CausalLM:
    source = Source(location, anchor=ADAPTER_CONFIG)
    check_finished(source.folder)
    adapter, base = files.Adapter(source), without_lora(model)
    adapter.check_options()
    lora = read_adapter(base, adapter)
    if (recorded := adapter.base_fingerprint()) is not None:
        _check_base(f"The adapter {adapter.name}", Fingerprint(recorded), model)
    return with_adapter(base, lora)


def _check_base(name: str, theirs: Fingerprint, model: CausalLM) -> None:
    ours = Fingerprint.of_model(model)
    if not (ours.is_cast_of(theirs) or theirs.is_cast_of(ours)):
        raise ValueError(
            f"{name} has its LoRA on other weights than this LLM's. Give the LLM that base model "
            "first, with update."
        )


def with_choices(model: CausalLM, bank: dict[str, Slots], choices: Int[Array, " tokens"]) -> None:
    """Makes each token of a step take the LoRA that it chooses. It changes `model`."""
    check_has_base("A request's adapter", model)
    for path, _, holder, _ in sites(model):
        if holder.lora is not None or path in bank:
            holder.by_token = nnx.data(ByToken(choices, bank.get(path)))


class SlotTable:
    """Which adapter has which slot, as the scheduler decides."""

    def __init__(self, count: int) -> None:
        self._count, self._users = count, Counter[Adapter]()
        self.slots: dict[Adapter, int] = {}  # least recently used first

    def has_room_for(self, adapter: Adapter | None) -> bool:
        return adapter in (None, BASE) or adapter in self.slots or len(self._users) < self._count

    def take(self, adapter: Adapter | None) -> int:
        if adapter is None or adapter is BASE:
            return OWN_LORA if adapter is None else NO_LORA
        if adapter in self.slots:
            slot = self.slots.pop(adapter)
        elif (slot := len(self.slots)) == self._count:
            slot = self.slots.pop(next(each for each in self.slots if each not in self._users))
        self.slots[adapter] = slot
        self._users[adapter] += 1
        return slot

    def release(self, adapter: Adapter | None) -> None:
        if adapter is not None:
            self._users -= Counter([adapter])


class Bank:
    """The slots on the device. Each linear layer's are as large as any adapter has needed."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._ranks: dict[str, int] = {}
        self._held: list[int | None] = []  # the id of the adapter in each slot
        self.arrays: dict[str, Slots] | None = None

    def make_room_for(self, adapter: Adapter) -> None:
        for path, (a, _) in adapter.factors.items():
            if len(a) > self._ranks.get(path, 0):
                self._ranks[path], self.arrays = len(a) + -len(a) % _RANKS_AT_ONCE, None

    def follow(self, table: SlotTable, flat: FlatModel) -> dict[str, Slots]:
        """The arrays, once they hold what the table says."""
        # An interrupt may come between the donation of an array and the storing of the new one.
        arrays, self.arrays = self.arrays, None
        if arrays is None:
            model, self._held = flat.whole(), [None] * self._count
            arrays = {x.path: self._empty(x, model) for x in sites(model) if x.path in self._ranks}
        for adapter, slot in table.slots.items():
            if self._held[slot] != adapter.id:
                for path, slots in arrays.items():
                    shardings = jax.tree.map(lambda x: x.sharding, slots)
                    new = adapter.factors.get(path)
                    new = new and jax.device_put(new, shardings.factors)
                    arrays[path] = jax.device_put(_put(slots, new, slot), shardings)
                self._held[slot] = adapter.id
        self.arrays = arrays
        return arrays

    def _empty(self, site: Site, model: CausalLM) -> Slots:
        matrix, axis = matrix_of(site.variable), site.holder.split_axis
        weight, ranks = matrix.values, self._count * self._ranks[site.path]

        def zeros(axis: int | None, *shape: int, dtype: Any = matrix.dtype) -> Array:
            if model.mesh is None:
                return jnp.zeros(shape, dtype, device=weight.sharding)
            return made_in_shards(jnp.zeros, model.mesh, axis, shape=shape, dtype=dtype)

        a = zeros(1 if axis == 1 else None, ranks, weight.shape[1])
        b = zeros(0 if axis == 0 else None, weight.shape[0], ranks)
        return Slots(Factors(a, b), zeros(None, self._count, dtype=bool))


@functools.partial(jax.jit, donate_argnums=0)
def _put(slots: Slots, new: Factors | None, slot: int) -> Slots:
    def put(old: Array, axis: int) -> Array:
        rank = old.shape[axis] // len(slots.is_used)
        part = jax.lax.slice_in_dim(old, 0, 0, axis=axis) if new is None else new[axis]
        widths = [(0, 0), (0, 0)]
        widths[axis] = (0, rank - part.shape[axis])
        return jax.lax.dynamic_update_slice_in_dim(old, jnp.pad(part, widths), slot * rank, axis)

    a, b = slots.factors
    return Slots(Factors(put(a, 0), put(b, 1)), slots.is_used.at[slot].set(new is not None))
