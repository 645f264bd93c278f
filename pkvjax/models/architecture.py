"""A model without its weights: its static description, and the abstract modules built from it.

A family's reader makes the description from a config.
"""

import dataclasses
import warnings
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from pallas_kernels import grouped_alignment, why_no_delta_rule
from pkvjax.attention.invariance import check_kernels, refuse
from pkvjax.cache.spec import CacheSpec
from pkvjax.hub.checkpoint import Checkpoint
from pkvjax.hub.origin import Origin
from pkvjax.layers.attention import AttentionSettings
from pkvjax.layers.delta_rule import DeltaRuleSettings
from pkvjax.layers.embedding import EmbeddingAndHead
from pkvjax.layers.layer_inputs import LayerEmbedding
from pkvjax.layers.moe.experts import MixtureSettings
from pkvjax.layers.moe.router import RouterSettings
from pkvjax.models.decoder import DecoderLayer, LayerSettings
from pkvjax.ops.backend import Backend
from pkvjax.ops.logprobs import Head
from pkvjax.ops.norm import Norm
from pkvjax.pages.pool import FP8

# From here fp8's steps are 1 or more, which is the size of what tells one key from another.
_LARGE = 8.0


@dataclasses.dataclass
class KeyBias:
    """The largest bias on a checkpoint's keys, noted on loading since `jit` hides the weights."""

    largest: float = 0.0
    has_warned: bool = False

    def measure(self, checkpoint: Checkpoint) -> None:
        biases = (name for name in checkpoint if name.endswith("k_proj.bias"))
        chunks = (chunk for name in biases for chunk in checkpoint.chunks(name))
        self.largest = max((float(np.abs(chunk).max()) for chunk in chunks), default=0.0)

    def check(self, cache_dtype: DTypeLike) -> None:
        if self.largest > _LARGE and jnp.dtype(cache_dtype) == FP8 and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"This model adds biases of up to {self.largest:.0f} to its keys, which use up the "
                f"three mantissa bits of an fp8 cache ({FP8}) whatever its scales, so its "
                "results will be inaccurate. Use a bfloat16 cache.",
                stacklevel=2,
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """Everything static about a model. Equal architectures share their compiled code."""

    class_name: str
    spec: CacheSpec
    layers: tuple[LayerSettings, ...] = dataclasses.field(repr=False)
    vocab_size: int
    hidden_size: int
    norm: Norm
    embedding_gain: float
    tied: bool
    logit_cap: float | None
    logit_gain: float
    max_context: int
    has_replacements: bool = False  # whether an adapter has put weights in the place of some
    backend: Backend = dataclasses.field(default_factory=Backend)
    origin: Origin
    key_bias: KeyBias = dataclasses.field(default_factory=KeyBias, compare=False, repr=False)

    @property
    def router(self) -> RouterSettings | None:
        """That of the layers which are mixtures of experts, if any are."""
        mlps = (layer.mlp for layer in self.layers)
        return next((mlp.router for mlp in mlps if isinstance(mlp, MixtureSettings)), None)

    @property
    def original_context(self) -> int | None:
        """The longest row that has RoPE's usual frequencies, if longer ones have others."""
        return next((x.rope.original for x in self.layers if x.rope and x.rope.original), None)

    @property
    def attentions(self) -> list[AttentionSettings]:
        """The mixers of the layers that attend."""
        return [x.mixer for x in self.layers if isinstance(x.mixer, AttentionSettings)]

    def with_vocabulary(self, size: int, tied: bool) -> Self:
        """Its config changes with it."""
        fields = {"vocab_size": size} if size != self.vocab_size else {}
        fields |= {"tie_word_embeddings": tied} if tied != self.tied else {}
        origin = self.origin.with_fields(**fields)
        return dataclasses.replace(self, vocab_size=size, tied=tied, origin=origin)

    def check_invariance(self, mesh: Mesh | None) -> None:
        """Refuses a model that cannot be batch-invariant."""
        if mesh is not None:
            refuse("there is a mesh, and a sum over devices takes its order from the batch's size")
        for layer in self.layers:
            if isinstance(mixer := layer.mixer, DeltaRuleSettings):
                refuse(why_no_delta_rule(mixer.k_dim, mixer.v_dim))
                continue
            assert isinstance(mixer, AttentionSettings)
            if layer.input_size or layer.has_gain or mixer.kv_parts != 2:
                refuse(f"the layers of {self.class_name} have parts that only XLA runs")
            check_kernels(self.backend.implementation, layer.spec.head_dim, layer.spec.latent_dim)
        for mlp in (x.mlp for x in self.layers if isinstance(x.mlp, MixtureSettings)):
            if mlp.router.scoring == "sigmoid":
                refuse(f"the router of {self.class_name} is float32, which only XLA runs")
            like: Any = jax.ShapeDtypeStruct((1, mlp.width, self.hidden_size), jnp.bfloat16)
            if grouped_alignment(1, like) is None:
                refuse(
                    "the kernels for experts take sizes that are multiples of 16 from 64 on, not "
                    f"{self.hidden_size} and {mlp.width}"
                )


def build(architecture: Architecture, mesh: Mesh | None) -> tuple[EmbeddingAndHead, nnx.List]:
    """A model's modules, with a description in the place of each array."""
    layers = nnx.List(
        DecoderLayer(f"model.layers.{index}", settings, mesh)
        for index, settings in enumerate(architecture.layers)
    )
    shape, norm = (architecture.vocab_size, architecture.hidden_size), architecture.norm
    size = architecture.layers[0].input_size
    ends = EmbeddingAndHead(
        shape,
        norm,
        Head(architecture.logit_cap, architecture.backend, architecture.logit_gain),
        gain=architecture.embedding_gain,
        tied=architecture.tied,
        per_layer=LayerEmbedding(*shape, len(layers), size, norm) if size else None,
    )
    return ends, layers
