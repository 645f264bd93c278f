"""Filling a model's skeleton from a checkpoint and its adapter."""

import jax
import numpy as np

from pkvjax.hub.checkpoint import Checkpoint
from pkvjax.hub.config import read_config
from pkvjax.hub.pretrained import Pretrained
from pkvjax.models.adapters import Model, read_adapter, with_lora_from
from pkvjax.models.architecture import Architecture, Implementation
from pkvjax.models.families import read_architecture
from pkvjax.models.weights import checkpoint_source, default_dtype, materialise


def read_pretrained(
    pretrained: Pretrained, implementation: Implementation, batch_invariant: bool = False
) -> Architecture:
    """A checkpoint's architecture. One that cannot run is refused before its download."""
    if pretrained.adapter is not None:
        pretrained.adapter.check_options()
    return read_architecture(read_config(pretrained.base), implementation, batch_invariant)


def load_weights(skeleton: Model, pretrained: Pretrained, dtype: np.dtype | None) -> Model:
    # The adapter is checked first, so that a fault in it does not wait for the weights.
    lora = None if pretrained.adapter is None else read_adapter(skeleton, pretrained.adapter)
    base, architecture = pretrained.base, skeleton._architecture
    checkpoint = Checkpoint(base.weights())
    weights = [weight.as_stored_in(checkpoint) for weight in jax.tree.leaves(skeleton)]
    shapes = {name: shape for weight in weights for name, shape in weight.tensors.items()}
    checkpoint.drop_prediction_layers(architecture.spec.num_layers)
    for index, source in enumerate(architecture.spec.borrows):
        if source is not None:
            checkpoint.drop_keys_and_values(index)
    checkpoint.check(shapes)
    if not architecture.layers[0].attention.qk_norm:
        architecture.key_bias.measure(checkpoint, shapes)
    chosen = default_dtype(checkpoint.dtype) if dtype is None else dtype
    model = materialise(skeleton, checkpoint_source(checkpoint, chosen), skeleton.mesh)
    model._architecture = architecture.with_origin(
        name=base.name, revision=base.revision, text_files=pretrained.text_files()
    )
    return model if lora is None else with_lora_from(model, *lora)
