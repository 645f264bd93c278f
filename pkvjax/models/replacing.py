"""Weights that an adapter holds whole, as with PEFT's `modules_to_save`.

Each takes the place of the model's own, which its module keeps in `replaced`.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from flax import nnx

from pkvjax.layers.weights import Float32Param, Quantized, Weight, originals
from pkvjax.models.inventory import Member, Model, copied, has_replacements, members


class Float32LoRAParam(nnx.LoRAParam, Float32Param):
    """An adapter's parameter that stays in float32 whatever the model's dtype."""


_TRAINED: dict[type, type] = {nnx.Param: nnx.LoRAParam, Float32Param: Float32LoRAParam}
_FOLDED = {trained: own for own, trained in _TRAINED.items()}


def check_whole(model: Any, tensors: Collection[str]) -> None:
    """Tensors that one array fuses are trained and saved together."""
    for weight, *_ in members(model):
        names = weight.stacked().names
        if 0 < len(some := [name for name in names if name in tensors]) < len(names):
            other = next(name for name in names if name not in some)
            raise ValueError(
                f"modules_to_save has {some[0]} but not {other}, and the two are one array here. "
                "List both, or merge such an adapter with PEFT's merge_and_unload."
            )


def with_replacements(
    model: Model,
    tensors: Collection[str],
    new: Callable[[Member], Any],
    frozen: Collection[str] = (),
) -> Model:
    """A copy of `model` in which the weights with these `tensors` are what `new` gives.

    They are trained with the LoRA, but for those of the modules `frozen`.
    """
    model = copied(model)
    arrays = {x: new(x) for x in members(model) if x.weight.stacked().names[0] in tensors}
    for (weight, module, attribute), array in arrays.items():
        kind: type = nnx.Param
        if (old := getattr(module, attribute)) is not None:
            module.replaced, kind = nnx.Dict({**originals(module), attribute: old}), type(old)
            kind = nnx.Param if kind is Quantized else kind
        if weight.names[0].removesuffix(".weight") not in frozen:
            kind = _TRAINED.get(kind, kind)
        setattr(module, attribute, kind(array))
    size, architecture = len(model.vocabulary.embedding), model._architecture
    architecture = architecture.with_vocabulary(size, architecture.tied)
    model._architecture = dataclasses.replace(architecture, has_replacements=True)
    return model


def replacements(model: Any) -> list[tuple[Weight, Any]]:
    return [(x.weight, getattr(x.module, x.attribute).get_value()) for x in _replaced(model)]


def folded(model: Model) -> Model:
    """A copy whose own weights are the replacements. Its LoRA can then be merged weight by weight.

    A tied head gets a weight of its own if the adapter changes it or the embedding.
    """
    model = copied(model)
    ends, architecture, replaced = model.vocabulary, model._architecture, _replaced(model)
    is_changed = ends.on_head.lora or ends.on_embedding.lora or originals(ends)
    if ends.head is None and is_changed:
        ends.head = nnx.Param(ends.output_matrix().get_value())
    for _, module, attribute in replaced:
        variable = getattr(module, attribute)
        setattr(module, attribute, _FOLDED.get(type(variable), type(variable))(variable[...]))
        if originals(module):
            del module.replaced
    architecture = architecture.with_vocabulary(architecture.vocab_size, tied=ends.head is None)
    model._architecture = dataclasses.replace(architecture, has_replacements=False)
    return model


def _replaced(model: Any) -> list[Member]:
    if not has_replacements(model):
        return []
    has_new_head = model._architecture.tied and model.vocabulary.head is not None
    return [
        x
        for x in members(model)
        if x.attribute in originals(x.module) or (x.attribute == "head" and has_new_head)
    ]
