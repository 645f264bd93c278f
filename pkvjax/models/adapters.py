"""Giving a whole model LoRA, new or from an adapter's files, and merging it into the weights."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from pkvjax._checks import (
    check_static,
    int_at_least,
    is_concrete,
    positive_int,
    positive_number,
)
from pkvjax._sharding import made_in_shards
from pkvjax.hub import module_names
from pkvjax.hub.adapter import Adapter, Contents, LoRASettings
from pkvjax.hub.checkpoint import EMBEDDING, HEAD, TensorFiles
from pkvjax.hub.factors import EMBEDDING_MODULE
from pkvjax.hub.module_names import is_named, modules_around, short_name, short_names
from pkvjax.layers.linear import Adapted, matrix_of
from pkvjax.layers.lora import LoRA
from pkvjax.layers.weights import (
    Weight,
    WeightSource,
    checkpoint_source,
    place,
    random_source,
    widened,
)
from pkvjax.models.fingerprint import rounded
from pkvjax.models.inventory import (
    Member,
    Model,
    copied,
    members,
    merged_weight,
    projections,
    sites,
    without_replacements,
)
from pkvjax.models.replacing import check_whole, folded, with_replacements

# Whatever the model's dtype, since an optimiser's small steps would be lost in a narrower one.
_DTYPE = np.dtype(np.float32)


def with_new_lora(
    model: Model, rank: Any, alpha: Any, targets: Any, seed: Any, modules_to_save: Any
) -> Model:
    if _adapted(model):
        raise ValueError(
            "The model has LoRA already. Call merge_lora first, or use the base model."
        )
    rank = positive_int("rank", rank)
    check_static("alpha", alpha, float)
    settings = LoRASettings(rank, positive_number("alpha", rank if alpha is None else alpha))
    whole = _checked_modules(modules_to_save, model)
    names = _checked_targets(targets, list(projections(model)), whole)
    random = random_source(jax.random.key(int_at_least("seed", seed, 0)), _DTYPE, model.mesh)

    def draw(weight: Weight) -> Any:
        if not weight.names[0].endswith("lora_A.weight"):
            sizes = {"shape": weight.shape, "dtype": _DTYPE}
            return made_in_shards(jnp.zeros, model.mesh, weight.split_axis, **sizes)
        # With the variance that PEFT gives it, so that learning rates carry over.
        is_embedding = weight.names[0].startswith(EMBEDDING_MODULE)
        return random(weight) * (weight.shape[-1] ** 0.5 if is_embedding else 3**-0.5)

    def twin(at: Member) -> Any:
        """A copy, so that a step can donate it and keep the base's."""
        return jnp.copy(widened(_variable(model, at).get_value()))

    model = with_replacements(model, whole, twin) if whole else model
    return _with_lora(model, dict.fromkeys(names, settings), draw)


def read_adapter(model: Any, adapter: Adapter) -> Contents:
    """What `with_adapter` takes, if the adapter fits `model`, which may be abstract."""
    tensors = adapter.tensors()
    tensors.drop_borrowed(model.spec.borrows)
    model = _with_vocabulary_of(tensors, model)
    shapes = {name: projection.shape for name, (projection, _) in projections(model).items()}
    if any(module_names.MIXTRALS_MLP in name for name in shapes):
        tensors.rename(module_names.MLP, module_names.MIXTRALS_MLP)
    weights = {name: x for at in members(model) for name, x in at.weight.stacked().tensors.items()}
    contents = adapter.read(tensors, shapes, weights)
    check_whole(model, contents.replaced)
    return contents


def with_adapter(model: Model, contents: Contents) -> Model:
    """A copy of `model` that shares the arrays which the adapter leaves."""
    tensors, resized = contents.tensors, _with_vocabulary_of(contents.tensors, model)
    weights = {at.weight.stacked().names[0]: at.weight.stacked() for at in members(resized)}

    def read(name: str, dtype: np.dtype) -> jax.Array:
        weight = weights[name]
        return place(checkpoint_source(tensors, dtype)(weight), weight, model.mesh)

    ends = {EMBEDDING: model.vocabulary.embedding, HEAD: model.vocabulary.output_matrix()}
    new = [x for x in contents.copies if not _is_same(ends[x][...], read(x, tensors.layout(x)[1]))]
    sources = {name: name for name in (*contents.replaced, *new)}
    if new and model._architecture.tied:  # PEFT loads it into the weight that both are
        sources = dict.fromkeys(ends, new[0]) | sources

    def replacement(at: Member) -> jax.Array:
        return read(sources[at.weight.stacked().names[0]], model.dtype)

    if sources:
        model = with_replacements(model, sources, replacement, frozen=contents.settings)
    return _with_lora(model, contents.settings, checkpoint_source(tensors, _DTYPE))


def _with_vocabulary_of(tensors: TensorFiles, model: Any) -> Any:
    """An abstract model with the tokens that the adapter has added, or else `model` itself."""
    architecture = model._architecture
    if not (EMBEDDING in tensors and HEAD in tensors) or model.vocabulary.per_layer is not None:
        return model
    if (size := tensors.layout(EMBEDDING)[0][0]) == architecture.vocab_size:
        return model
    return type(model)(architecture.with_vocabulary(size, architecture.tied), model.mesh)


def _is_same(a: jax.Array, b: jax.Array) -> bool:
    """Whether one is known to be the other, cast or not."""
    if a.shape != b.shape or not is_concrete(a, b):
        return False
    return bool((a.astype(b.dtype) == b).all() | (b.astype(a.dtype) == a).all())


def _variable(model: Any, at: Member) -> nnx.Variable:
    variable = getattr(at.module, at.attribute)
    return model.vocabulary.output_matrix() if variable is None else variable


def _with_lora(model: Model, settings: Mapping[str, LoRASettings], source: WeightSource) -> Model:
    model = _copy(model, has_lora=True)
    found = projections(model)
    for name, (rank, alpha) in settings.items():
        projection, site = found[name]
        a, b = (place(source(weight), weight, model.mesh) for weight in projection.factors(rank))
        if site.holder.lora is None:
            site.holder.lora = nnx.Dict()
        site.holder.lora[short_name(name)] = LoRA(projection, alpha, a, b)
    return model


def merged(model: Model) -> Model:
    """A copy of `model` with the structure of one that has no adapter."""
    model = _copy(folded(model))
    is_lost = check_mergeable(model)
    for site in sites(model):
        if site.holder.lora is not None:
            weight, site.holder.lora = site.merged(model.mesh), None
            weight = weight if is_lost is None else jnp.where(is_lost, jnp.nan, weight)
            site.variable.set_value(weight)
    return model


def check_mergeable(model: Any) -> jax.Array | None:
    """Refuses LoRA that merging would mostly round away. Under `jit`, returns whether it would."""
    pairs = [(x.holder, matrix_of(x.variable)) for x in sites(model) if x.holder.lora is not None]
    if any(matrix.scales is not None for _, matrix in pairs):
        raise ValueError(
            "LoRA cannot be merged into fp8 weights, whose rounding would lose its update. Call "
            "astype first, or keep the LoRA apart, with save_adapter."
        )
    narrow = [(holder, matrix.values) for holder, matrix in pairs if matrix.dtype != _DTYPE]
    if not narrow:
        return None
    squares = [_rounding(*pair, model.mesh) for pair in narrow]
    error, update = (sum(column) ** 0.5 for column in zip(*squares, strict=True))
    if not is_concrete(error):
        return error > update / 2
    if error > update / 2:
        raise ValueError(
            f"Merging LoRA into {narrow[0][1].dtype} weights would lose "
            f"{min(float(error / update), 1):.0%} of its update to rounding. Call "
            "astype(jnp.float32) first, or keep the LoRA apart, with save_adapter."
        )
    return None


def without_lora(model: Model) -> Model:
    """A copy of `model` that shares its arrays, less any adapter."""
    model = _copy(without_replacements(model))
    for holder in _adapted(model):
        holder.lora = None
    return model


@functools.partial(jax.jit, static_argnums=2)
def _rounding(holder: Adapted, weight: jax.Array, mesh: Mesh | None) -> tuple[jax.Array, jax.Array]:
    """The squared norms of the error of merging, and of the update."""
    holder, wide = jax.lax.stop_gradient((holder, weight.astype(_DTYPE)))
    exact = merged_weight(holder, wide, mesh)
    error, update = exact - rounded(exact, weight.dtype), exact - wide
    return jnp.sum(error**2), jnp.sum(update**2)


def _copy(model: Model, has_lora: bool = False) -> Model:
    model = copied(model)
    origin = model._architecture.origin.adapted(has_lora)
    model._architecture = dataclasses.replace(model._architecture, origin=origin)
    return model


def _adapted(model: Any) -> list[Adapted]:
    """The modules of `model` itself that have LoRA."""
    modules = (module for _, module in nnx.iter_modules(model))
    return [each for each in modules if isinstance(each, Adapted) and each.lora is not None]


def _listed(names: Any) -> list[Any]:
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def _checked_targets(targets: Any, names: Sequence[str], whole: set[str]) -> list[str]:
    """Those of the projections `names` that are meant, and whose tensors are not saved `whole`."""
    names = [name for name in names if whole.isdisjoint((name, f"{name}.weight"))]
    usual = list(filter(module_names.is_usual, names))
    if targets is None:
        return usual
    # Routed experts share the name down_proj with dense layers, which come first.
    meant = {
        target: [x for x in usual if is_named(x, target)]
        or [x for x in names if is_named(x, target)]
        for target in _listed(targets)
    }
    unknown = [target for target, some in meant.items() if not some]
    if unknown or not meant:
        problem = f"holds {unknown[0]!r}" if unknown else "is empty"
        raise ValueError(
            f"targets {problem}, but the model's projections are "
            f"{', '.join(short_names(names))}. Give some of those, or None for the usual ones."
        )
    chosen = set().union(*meant.values())
    return [name for name in names if name in chosen]


def _checked_modules(modules: Any, model: Any) -> set[str]:
    """The tensors in these modules."""
    names = [name for at in members(model) for name in at.weight.stacked().names]
    tensors = set()
    for module in _listed(() if modules is None else modules):
        own = {x for x in names if any(is_named(around, module) for around in modules_around(x))}
        if not own:
            known = dict.fromkeys(short_name(modules_around(name)[-1]) for name in names)
            raise ValueError(
                f"modules_to_save holds {module!r}, but the model's modules are "
                f"{', '.join(known)}. Give some of those."
            )
        tensors |= own
    check_whole(model, tensors)
    return tensors
