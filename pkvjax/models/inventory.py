"""A model's arrays, each with its description from the abstract model.

That knows their names in a checkpoint, which like layers cannot hold themselves.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from pkvjax._sharding import Split
from pkvjax.layers.linear import Adapted, matrix_of, weight_specs
from pkvjax.layers.lora import Projection, fused_factors
from pkvjax.layers.weights import Weight, originals
from pkvjax.models.architecture import build

Model = TypeVar("Model", bound=Any)
_NOT_OF_A_CHECKPOINT = set(map(jax.tree_util.GetAttrKey, ("_attention", "lora", "by_token")))


class Member(NamedTuple):
    """A weight, as an attribute of one of a model's modules."""

    weight: Weight
    module: Any
    attribute: str


class Site(NamedTuple):
    """A weight that can have LoRA, and the module that would hold it."""

    path: str  # of that module
    weight: Weight
    holder: Adapted
    variable: nnx.Variable

    def merged(self, mesh: Mesh | None) -> jax.Array:
        """The weight with its LoRA added in float32."""
        return merged_weight(self.holder, matrix_of(self.variable).dense(), mesh)


def base_weights(model: Any) -> list[tuple[Weight, Any]]:
    """Each array of `model` as it is without an adapter, after its description."""
    model = without_replacements(model) if has_replacements(model) else model
    vocabulary, layers = build(model._architecture, model.mesh)
    plans = _by_path(vocabulary, ".vocabulary") | _by_path(layers, ".layers")
    found = _by_path(model, "")
    if odd := sorted(found.keys() - plans.keys()) or sorted(plans.keys() - found.keys()):
        raise ValueError(
            f"model{odd[0]} has been added, replaced or removed, so the "
            "model no longer has a checkpoint's layout. For LoRA, use with_lora alone; store a "
            "model with modules of your own through nnx.state."
        )
    return [(plan.get_value(), found[path].get_value()) for path, plan in plans.items()]


def members(model: Any) -> list[Member]:
    """All its weights. A tied model has one for a head too, which may hold None."""
    return [
        Member(variable.get_value(), module, attribute)
        for _, plan, module in _modules(model)
        for attribute, variable in vars(plan).items()
        if isinstance(variable, nnx.Variable)
    ]


def sites(model: Any) -> list[Site]:
    found, ends = [], model.vocabulary
    for path, plan, module in _modules(model):
        if module is ends:
            found += [
                Site("embedding", plan.embedding.get_value(), ends.on_embedding, ends.embedding),
                Site("head", plan.head.get_value(), ends.on_head, ends.output_matrix()),
            ]
        elif isinstance(plan, Adapted) and hasattr(plan, "weight"):
            found.append(Site(path, plan.weight.get_value(), module, module.weight))
    return found


def projections(model: Any) -> dict[str, tuple[Projection, Site]]:
    """By its name in a checkpoint, each projection and the weight that it is part of."""
    return {x.name: (x, site) for site in sites(model) for x in Projection.all_of(site.weight)}


def has_replacements(model: Any) -> bool:
    """Whether an adapter has put weights of its own in the place of some."""
    return model._architecture.has_replacements


def without_replacements(model: Model) -> Model:
    """A copy of `model` with the weights that its adapter has replaced."""
    model = copied(model)
    for _, module in list(nnx.iter_modules(model)):
        if replaced := originals(module):
            for attribute, variable in replaced.items():
                setattr(module, attribute, variable)
            del module.replaced  # type: ignore[attr-defined]
    if has_replacements(model):
        architecture = dataclasses.replace(model._architecture, has_replacements=False)
        size, tied = len(model.vocabulary.embedding), architecture.tied
        model._architecture = architecture.with_vocabulary(size, tied)
        if tied:
            model.vocabulary.head = None
    return model


def copied(model: Model) -> Model:
    """It shares the arrays, and nothing else."""
    return jax.tree.map(lambda array: array, model)


@functools.partial(jax.jit, static_argnums=2)
def merged_weight(holder: Adapted, weight: jax.Array, mesh: Mesh | None) -> jax.Array:
    def merge(holder: Adapted, weight: jax.Array) -> jax.Array:
        assert holder.lora is not None
        a, b = fused_factors(holder.lora)
        update = jnp.matmul(b, a, precision=jax.lax.Precision.HIGHEST)
        return (weight.astype(jnp.float32) + update).astype(weight.dtype)

    if mesh is None:
        return merge(holder, weight)
    split = Split.of_mesh(mesh)
    spec = split.spec(holder.split_axis)
    return split.run(merge, (holder, weight), (weight_specs(holder, split), spec), spec)


def _modules(model: Any) -> list[tuple[str, Any, Any]]:
    """The path of each module, its abstract counterpart, and the module."""
    base_weights(model)  # which refuses modules of the user's own
    plans = build(dataclasses.replace(model._architecture, tied=False), model.mesh)
    modules = dict(nnx.iter_modules(model))
    return [
        (".".join(map(str, (root, *path))), plan, modules[root, *path])
        for root, tree in zip(("vocabulary", "layers"), plans, strict=True)
        for path, plan in nnx.iter_modules(tree)
    ]


def _by_path(module: Any, prefix: str) -> dict[str, Any]:
    nodes = jax.tree.leaves_with_path(module, is_leaf=lambda x: isinstance(x, nnx.Variable))
    own = ((path, node) for path, node in nodes if _NOT_OF_A_CHECKPOINT.isdisjoint(path))
    return {prefix + jax.tree_util.keystr(path): node for path, node in own}
