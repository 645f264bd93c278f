"""Filling an abstract model from a checkpoint and its adapter."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pkvjax._checks import is_concrete
from pkvjax.hub.atomic import stamps
from pkvjax.hub.checkpoint import Checkpoint
from pkvjax.hub.config import read_config
from pkvjax.hub.files import CONFIG
from pkvjax.hub.origin import Place
from pkvjax.hub.pretrained import Pretrained
from pkvjax.layers import fp8
from pkvjax.layers.moe.experts import MixtureSettings
from pkvjax.layers.weights import Weight, checkpoint_source, default_dtype, materialise
from pkvjax.models.adapters import read_adapter, with_adapter
from pkvjax.models.architecture import Architecture
from pkvjax.models.families import read_architecture
from pkvjax.models.fingerprint import Fingerprint, join_samples, sample
from pkvjax.models.inventory import Model, base_weights
from pkvjax.ops.backend import Backend

# By folder, files and layout, so that a run which saves adapters reads their base only once.
_STORED: dict[Any, Fingerprint] = {}


def read_pretrained(pretrained: Pretrained, backend: Backend) -> Architecture:
    """A checkpoint's architecture. One that cannot run is refused before its download."""
    if pretrained.adapter is not None:
        pretrained.adapter.check_options()
    return read_architecture(read_config(pretrained.base), backend)


def load_weights(abstract: Model, pretrained: Pretrained, dtype: np.dtype | None) -> Model:
    # The adapter is checked first, so that a fault in it does not wait for the weights.
    lora = None if pretrained.adapter is None else read_adapter(abstract, pretrained.adapter)
    architecture, base = abstract._architecture, pretrained.base
    checkpoint = Checkpoint(base.weights())
    if architecture.tied and checkpoint.has_own_head:
        # transformers uses such a head whatever the config says.
        architecture = architecture.with_vocabulary(architecture.vocab_size, tied=False)
        abstract = type(abstract)(architecture, abstract.mesh)
    origin = architecture.origin.with_mtp(checkpoint.mtp_digests())
    _fit(checkpoint, abstract)
    if not all(attention.qk_norm for attention in architecture.attentions):
        architecture.key_bias.measure(checkpoint)
    chosen = default_dtype(checkpoint.dtype) if dtype is None else dtype
    source, samples = checkpoint_source(checkpoint, chosen), {}

    def read(weight: Weight) -> Any:
        array = fp8.read(checkpoint, weight, chosen, abstract.mesh) or source(weight)
        samples[weight] = sample(array)
        return array

    model = materialise(abstract, read, abstract.mesh)
    place = Place.of(base.config(), base.name, base.commit)
    place = place._replace(gave_text=pretrained.has_text_of_base(), sample=join_samples(samples))
    origin = origin.loaded_from(place, pretrained.text_files())
    model._architecture = replace(architecture, origin=origin)
    if pretrained.adapter is not None:  # so that a save there knows its files for this model's
        origin.remember(Place.of(pretrained.adapter.folder / CONFIG))
    if lora is not None:
        _check_is_base(model, pretrained)
        model = with_adapter(model, lora)
    pretrained.check_unchanged()
    return model


def stored_fingerprint(model: Any, folder: Path) -> Fingerprint:
    """That of the checkpoint in `folder`, which must have the tensors of `model`."""
    weights = tuple(weight for weight, _ in base_weights(model))
    key = folder.resolve(), frozenset(stamps(folder).items()), weights
    if key not in _STORED:
        _STORED[key] = Fingerprint.of_files(_fit(Checkpoint(folder), model), weights, model.mesh)
    return _STORED[key]


def _fit(checkpoint: Checkpoint, model: Any) -> Checkpoint:
    """`checkpoint`, if its weights fit `model`, which may be abstract."""
    for mlp in {layer.mlp for layer in model._architecture.layers}:
        if isinstance(mlp, MixtureSettings):  # transformers may have saved it by its own name
            checkpoint.rename(".mlp.", f".{mlp.name}.")
    weights = [weight.as_stored_in(checkpoint) for weight, _ in base_weights(model)]
    shapes = {name: shape for weight in weights for name, shape in weight.tensors.items()}
    checkpoint.drop_prediction_layers(model.spec.num_layers)
    checkpoint.drop_borrowed(model.spec.borrows)
    checkpoint.turn_to(shapes)
    checkpoint.check(shapes)
    return checkpoint


def _check_is_base(model: Any, pretrained: Pretrained) -> None:
    """A name proves nothing, since its folder may have been overwritten."""
    adapter, base = pretrained.adapter, pretrained.base
    if adapter is None or (recorded := adapter.base_fingerprint()) is None:
        return
    wanted = Fingerprint(recorded)
    is_loaded = is_concrete(model.vocabulary.embedding.get_value())
    if is_loaded and wanted.is_cast_of(Fingerprint.of_model(model)):
        return
    with jax.core.eval_context():
        found = stored_fingerprint(model, base.folder)  # loading may have rounded the weights
    if not (wanted.is_cast_of(found) or (pretrained.is_base_given and found.is_cast_of(wanted))):
        raise ValueError(
            f"The adapter {adapter.name} was added to other weights than {base.name} now holds: "
            "one of the two was trained, merged or replaced. Give the name or folder of its own "
            "base model, at the revision that it had, and the adapter as adapter=. To put it on "
            "other weights on purpose, save its tensors again without their metadata, with "
            "safetensors' load_file and save_file"
        )
