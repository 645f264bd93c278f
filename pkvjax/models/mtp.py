"""Qwen's head for multi-token prediction: one more layer, which guesses the token after next."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from pallas_kernels import why_not_hopper
from pkvjax.hub.checkpoint import HEAD
from pkvjax.hub.origin import Place, Seed, find_mtp
from pkvjax.layers import fp8
from pkvjax.layers.context import Context, Hidden
from pkvjax.layers.linear import Linear, RMSNorm, matrix_of
from pkvjax.layers.weights import Weight, checkpoint_source, materialise, random_source
from pkvjax.models.architecture import Architecture
from pkvjax.models.causal_lm import CausalLM
from pkvjax.models.decoder import DecoderLayer
from pkvjax.ops.matrix import Matrix
from pkvjax.pages.batch import Batch
from pkvjax.pages.pool import Pool


class MTPHead(nnx.Module):
    """It has keys and values of its own, and shares the model's embedding and output matrix."""

    def __init__(self, architecture: Architecture, mesh: Mesh | None) -> None:
        size, self.backend = architecture.hidden_size, architecture.backend
        settings = [layer for layer in architecture.layers if not layer.spec.state][-1]
        self.embedding_norm, self.hidden_norm, self.norm = (
            RMSNorm(f"mtp.{name}", size, architecture.norm)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
        self.fc = Linear(["mtp.fc"], (size,), 2 * size, bias=False, split_axis=None)
        self.layer = DecoderLayer("mtp.layers.0", settings, mesh)

    def __call__(
        self, embedded: Hidden, previous: Hidden, pages: Pool, batch: Batch
    ) -> tuple[Hidden, Pool]:
        """Stands in for the model's normed output at each token, given that at the token before.

        A row's first token has none before it, and so is hidden from the others.
        """
        positions = batch.positions
        batch = batch.with_key_range(jnp.minimum(positions, 1), positions + 1)
        assert self.layer.rope is not None
        context = Context(batch, self.backend, self.layer.rope.at(positions))
        both = self.embedding_norm(embedded, context), self.hidden_norm(previous, context)
        x, pages = self.layer(self.fc(jnp.concatenate(both, axis=1), context), context, pages)
        return self.norm(x, context), pages


def narrow_head(model: CausalLM) -> Matrix | None:
    """The output matrix in fp8, where kernels read that. It is most of what a draft costs."""
    matrix, backend = matrix_of(model.vocabulary.output_matrix()), model._architecture.backend
    is_quicker = matrix.values.dtype == jnp.bfloat16 and not (backend.batch_invariant or model.mesh)
    if not (is_quicker and backend.allows_kernels(matrix)) or why_not_hopper():
        return None
    return fp8.quantized(matrix.values, Weight((HEAD,), matrix.shape[:1], matrix.shape[1]), None)


def load_mtp(model: CausalLM) -> MTPHead:
    """The head of the model's checkpoint. A random model whose config has one gets a random one."""
    architecture, origin = model._architecture, model._architecture.origin
    is_random = isinstance(origin.place, Seed) and origin.config.get("mtp_num_hidden_layers")
    if not (model.spec.recurrent_layers and architecture.attentions and (origin.mtp or is_random)):
        raise ValueError(
            f"draft is 'mtp', but this {architecture.class_name} has no head for multi-token "
            "prediction, which Qwen3.5's checkpoints keep as mtp.* tensors. Use 'ngram' or a "
            "smaller model."
        )
    head = MTPHead(architecture, model.mesh)
    if isinstance(origin.place, Seed):
        key = jax.random.key(origin.place.seed + 1)
        return materialise(head, random_source(key, model.dtype, model.mesh), model.mesh)
    if (found := find_mtp(origin)) is None:
        names = " or ".join(place.name for place in origin.known(Place))
        raise FileNotFoundError(
            f"draft is 'mtp', but {names} no longer has the model's mtp.* tensors. Put it back."
        )
    checkpoint = found.checkpoint.only_mtp()
    weights = [weight.as_stored_in(checkpoint) for weight in jax.tree.leaves(head)]
    shapes = {name: shape for weight in weights for name, shape in weight.tensors.items()}
    if differences := checkpoint.differences(shapes):
        raise ValueError(
            f"draft is 'mtp', but the tensors in {found.folder} are not a head of one layer for "
            f"this model; {differences}. Use 'ngram' or a smaller model."
        )
    return materialise(head, checkpoint_source(checkpoint, model.dtype), model.mesh)
