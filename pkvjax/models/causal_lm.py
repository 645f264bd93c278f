"""A causal language model that reads and writes a `KVCache`."""

from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from pkvjax._checks import check_instance, int_array, int_at_least, is_concrete
from pkvjax._sharding import Split, num_shards
from pkvjax.cache.kv_cache import KVCache, with_written
from pkvjax.cache.spec import CacheSpec
from pkvjax.hub.checkpoint import Checkpoint
from pkvjax.hub.config import read_config
from pkvjax.hub.files import Location, Source
from pkvjax.models.decoder import DecoderLayer, Hidden
from pkvjax.models.families import Architecture, Implementation, read_architecture
from pkvjax.models.rope import Rope, Rotation
from pkvjax.models.vocabulary import Vocabulary
from pkvjax.models.weights import (
    checkpoint_source,
    default_dtype,
    materialise,
    random_source,
    weight_dtype,
)
from pkvjax.pages.batch import Batch, check_pages_exist
from pkvjax.pages.pool import KVPages, with_data

_SCORING_PAGE_SIZE = 16
# In tokens. Skipping fewer in one layer would not repay compiling it apart.
_WORTH_SKIPPING = 512


class CausalLM(nnx.Module):
    """A decoder of the Llama, Mistral, Qwen, Gemma or Phi-3 families.

    Make one with `from_pretrained` or `from_config`. It is a pytree of its weights, so it passes
    through `jax.jit` and `jax.grad` as an argument, and new weights never recompile.
    """

    def __init__(self, architecture: Architecture, mesh: Mesh | None = None) -> None:
        if not isinstance(architecture, Architecture):
            raise TypeError(
                "Make a CausalLM with CausalLM.from_pretrained or CausalLM.from_config."
            )
        spec = architecture.spec
        num_shards(mesh, num_kv_heads=spec.num_kv_heads, intermediate_size=architecture.mlp_size)
        self._architecture = architecture
        self.vocabulary = Vocabulary(architecture)
        self.layers = nnx.List(
            [DecoderLayer(index, architecture, mesh) for index in range(spec.num_layers)]
        )

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: Location,
        *,
        dtype: DTypeLike | None = None,
        implementation: Implementation = None,
        mesh: Mesh | None = None,
        revision: str | None = None,
    ) -> Self:
        """Loads a safetensors checkpoint from the Hugging Face hub or a folder.

        `dtype=None` means the checkpoint's on an accelerator and float32 on a CPU.
        `implementation` is passed to every `paged_attention` call. With a `mesh` the model is
        tensor-parallel over its axis `"model"`, or over its only axis. `revision` is a hub name's
        branch, tag or commit.
        """
        dtype = None if dtype is None else weight_dtype(dtype)
        source = Source(name_or_folder, revision)
        return load_weights(cls(read_pretrained(source, implementation), mesh), source, dtype)

    @classmethod
    def from_config(
        cls,
        config: Any,
        *,
        dtype: DTypeLike | None = None,
        seed: int = 0,
        implementation: Implementation = None,
        mesh: Mesh | None = None,
        revision: str | None = None,
    ) -> Self:
        """Makes a model with random weights, from anything that `CacheSpec.from_config` reads."""
        config = read_config(config, revision)
        skeleton = cls(read_architecture(config, implementation), mesh)
        if dtype is None:
            dtype = default_dtype(config.get("dtype", "torch_dtype") or jnp.float32)
        key = jax.random.key(int_at_least("seed", seed, 0))
        return materialise(skeleton, random_source(key, weight_dtype(dtype), mesh), mesh)

    @property
    def spec(self) -> CacheSpec:
        return self._architecture.spec

    @property
    def dtype(self) -> np.dtype:
        return self.vocabulary.embedding.dtype

    @property
    def mesh(self) -> Mesh | None:
        """The mesh that the model was made with, which is also the one for its caches."""
        return self.layers[0].mesh

    @property
    def vocab_size(self) -> int:
        return self._architecture.vocab_size

    @property
    def max_context(self) -> int:
        """The longest sequence that the model is meant for."""
        return self._architecture.max_context

    def __call__(
        self, tokens: Int[ArrayLike, " tokens"], cache: KVCache, batch: Batch
    ) -> tuple[Float[Array, "rows vocab"], KVCache]:
        """Runs the packed tokens of `batch`, which `cache.extend` returned.

        Returns float32 logits for each row's last token, zeros for an idle row, and the cache with
        the new keys and values.
        """
        self._check_cache(cache)
        check_instance("batch", batch, Batch, "Pass the batch that cache.extend returned.")
        tokens = int_array("tokens", tokens, "tokens")
        if len(tokens) != batch.num_tokens:
            raise ValueError(
                f"tokens has length {len(tokens)}, but batch.num_tokens is {batch.num_tokens}. "
                "Pack the new tokens of all rows end to end, or pass num_tokens to cache.extend."
            )
        if is_concrete(tokens, batch.q_lens):
            self._check_ids(np.asarray(tokens)[: np.asarray(batch.q_lens).sum()])
        check_pages_exist(batch, cache.layers[0], window=1)
        x = self.vocabulary.embed(tokens)
        last = _last_tokens(batch)
        for index, (layer, rotation) in enumerate(self._layers_at(batch.positions)):
            # Of the last layer's outputs, only those that give logits are needed.
            only = None
            if index == len(self.layers) - 1 and len(x) >= len(last) + _WORTH_SKIPPING:
                only, last = last, jnp.where(last < len(x), jnp.arange(len(last)), len(last))
            x, data = layer(x, rotation, cache.layers[index], batch, only)
            cache = with_written(cache, index, with_data(cache.layers[index], data), batch)
        return self.vocabulary.logits_at(x, last), cache

    def score(
        self, tokens: Int[ArrayLike, "rows length"], lengths: Int[ArrayLike, " rows"]
    ) -> Float[Array, "rows length-1"]:
        """The log-probability of each token but the first, given those before it.

        `tokens` are right-padded, and the result is 0 past each row's end. It is differentiable in
        the weights. The backward pass recomputes each layer and each chunk of logits, so memory
        grows with neither the square of the length nor the vocabulary.
        """
        tokens = int_array("tokens", tokens, "rows", "length")
        lengths = int_array("lengths", lengths, "rows")
        rows, length = tokens.shape
        if len(lengths) != rows:
            raise ValueError(f"lengths has {len(lengths)} rows, but tokens has {rows}.")
        check_context(self, length, "the width of tokens")
        if is_concrete(lengths):
            known = np.asarray(lengths)
            if (bad := known[(known < 0) | (known > length)]).size:
                raise ValueError(f"lengths holds {bad[0]}, but rows have 0 to {length} tokens.")
            if is_concrete(tokens):
                self._check_ids(np.asarray(tokens)[np.arange(length) < known[:, None]])
        if rows == 0 or length < 2:
            return jnp.zeros((rows, max(length - 1, 0)), jnp.float32)
        return self._score(tokens, lengths)

    @jax.jit
    def _score(self, tokens: Array, lengths: Array) -> Array:
        # Padding comes last and attention is causal, so every row can be run at full length.
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        rows, length = inputs.shape
        width = -(-length // _SCORING_PAGE_SIZE)
        full = np.full(rows, length)
        batch = Batch.create(np.arange(rows * width).reshape(rows, width), full, full)
        x = self.vocabulary.embed(inputs.ravel())
        for layer, rotation in self._layers_at(batch.positions):
            x = _uncached_layer(layer, x, rotation, batch)
        logprobs = self.vocabulary.logprobs(x, targets.ravel()).reshape(rows, length)
        is_scored = jnp.arange(1, length + 1, dtype=jnp.int32)[None, :] < lengths[:, None]
        return jnp.where(is_scored, logprobs, 0.0)

    def _layers_at(self, positions: Int[Array, " tokens"]) -> list[tuple[DecoderLayer, Rotation]]:
        """Each layer with its RoPE tables, which are computed once for the layers sharing them."""
        ropes = self._architecture.ropes
        tables = {rope: _rotation(rope, positions) for rope in dict.fromkeys(ropes)}
        return [(layer, tables[rope]) for layer, rope in zip(self.layers, ropes, strict=True)]

    def _check_cache(self, cache: KVCache) -> None:
        check_instance("cache", cache, KVCache, "Make one with KVCache.create(model.spec, ...).")
        found = [("num_layers", len(cache.layers))]
        for pages in cache.layers:
            found += [("head_dim", pages.head_dim), ("num_kv_heads", pages.num_kv_heads)]
        for name, size in found:
            if size != getattr(self.spec, name):
                raise ValueError(
                    f"The cache has {name} {size}, but the model has {getattr(self.spec, name)}. "
                    "Make it with KVCache.create(model.spec, ...)."
                )
        if self.mesh is not None:
            self._check_sharding(cache.layers[0], Split.of_mesh(self.mesh))
        check_context(self, cache.max_seq_len, "the cache's max_seq_len")
        check_cache_dtype(self, cache.layers[0].dtype)

    def _check_sharding(self, pages: KVPages, wanted: Split) -> None:
        """A pool laid out in any other way would be sent between devices in every layer."""
        found, (axis,) = Split.of_pool(pages.data), wanted.over
        has_mesh = not jax.typeof(pages.data).sharding.mesh.empty
        differs = found is not None and axis in found.known and found.over != wanted.over
        if wanted.mesh.shape[axis] > 1 and (differs or not has_mesh):
            raise ValueError(
                f"The model's heads are divided over the mesh axis {axis!r}, and the cache's are "
                "not. Make it with KVCache.create(model.spec, ..., mesh=model.mesh)."
            )

    def _check_ids(self, ids: np.ndarray) -> None:
        if (bad := ids[(ids < 0) | (ids >= self.vocab_size)]).size:
            raise ValueError(
                f"tokens holds {bad[0]}, but the model's ids are 0 to {self.vocab_size - 1}. "
                "Use the model's own tokenizer."
            )

    def __repr__(self) -> str:
        return (
            f"CausalLM({self._architecture.family.class_name}, vocab_size={self.vocab_size}, "
            f"spec={self.spec})"
        )

    __str__ = __repr__


Model = TypeVar("Model", bound=CausalLM)


def read_pretrained(source: Source, implementation: Implementation) -> Architecture:
    """A checkpoint's architecture. One that cannot run is refused before its download."""
    config = read_config(source)
    source.refuse_adapter()
    return read_architecture(config, implementation)


def load_weights(skeleton: Model, source: Source, dtype: np.dtype | None) -> Model:
    checkpoint, architecture = Checkpoint(source.weights()), skeleton._architecture
    shapes = {name: shape for w in jax.tree.leaves(skeleton) for name, shape in w.tensors.items()}
    checkpoint.check(shapes)
    if not architecture.family.qk_norm:
        architecture.key_bias.measure(checkpoint, shapes)
    chosen = default_dtype(checkpoint.dtype) if dtype is None else dtype
    return materialise(skeleton, checkpoint_source(checkpoint, chosen), skeleton.mesh)


def check_context(model: CausalLM, length: int, what: str) -> None:
    """Refuses a length at which the model's RoPE would change its frequencies."""
    for rope in model._architecture.ropes:
        if rope.limit is not None and length > rope.limit:
            raise ValueError(
                f"{rope.limit_reason}, {rope.limit} tokens, but {what} is {length}. Lower it."
            )


def check_cache_dtype(model: CausalLM, dtype: DTypeLike) -> None:
    """Warns, once for each model, of a cache that is too coarse for its keys."""
    model._architecture.key_bias.check(dtype)


@jax.jit
def _last_tokens(batch: Batch) -> Int[Array, " rows"]:
    """The index of each row's last token, or one past the end for an idle row."""
    ends = jnp.cumsum(jnp.maximum(batch.q_lens, 0), dtype=jnp.int32)
    return jnp.where(batch.q_lens > 0, ends - 1, batch.num_tokens)


_rotation = jax.jit(Rope.at, static_argnums=0)


@jax.jit
@jax.checkpoint
def _uncached_layer(layer: DecoderLayer, x: Hidden, rotation: Rotation, batch: Batch) -> Hidden:
    """A layer over whole sequences, through a pool that lives only as long as the call."""
    settings = layer.attention.settings
    pages = KVPages.create(
        num_pages=batch.block_tables.size,
        page_size=_SCORING_PAGE_SIZE,
        num_kv_heads=settings.num_kv_heads,
        head_dim=settings.head_dim,
        dtype=x.dtype,
        mesh=layer.mesh,
    )
    return layer(x, rotation, pages, batch)[0]
