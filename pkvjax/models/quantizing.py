"""Turning a whole model's matrices into fp8."""

from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from pkvjax.layers import fp8
from pkvjax.layers.weights import Quantized, WeightSource, originals
from pkvjax.models.inventory import Model, copied, members


def quantized(model: Model, format: Any) -> Model:
    """A copy that shares the other arrays. What an adapter has replaced is the adapter's."""
    if format != "fp8":
        raise ValueError(f"format is {format!r}, but the only one is 'fp8'. Pass that.")
    model = copied(model)
    for weight, module, attribute in members(model):
        owner = module.replaced if attribute in originals(module) else module
        if fp8.is_worth_quantizing(weight) and not _is_fp8(variable := getattr(owner, attribute)):
            setattr(owner, attribute, Quantized(fp8.quantized(variable[...], weight, model.mesh)))
    return model


def source(wide: WeightSource, mesh: Mesh | None) -> WeightSource:
    """Quantizes each weight as it comes, so that the wide model never exists."""
    return lambda x: fp8.quantized(wide(x), x, mesh) if fp8.is_worth_quantizing(x) else wide(x)


def is_quantized(model: nnx.Module) -> bool:
    return any(map(_is_fp8, jax.tree.leaves(model, is_leaf=_is_fp8)))


def _is_fp8(node: Any) -> bool:
    return isinstance(node, Quantized)
