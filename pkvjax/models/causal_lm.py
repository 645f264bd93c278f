"""A causal language model that reads and writes a `KVCache`."""

import copy
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from pkvjax._checks import (
    check_instance,
    check_token_ids,
    float_array,
    int_array,
    int_at_least,
    is_concrete,
)
from pkvjax._sharding import Split
from pkvjax.attention.invariance import check_dtype
from pkvjax.attention.options import ScoreFn
from pkvjax.cache.internals import with_altered, with_position_limit
from pkvjax.cache.kv_cache import KVCache
from pkvjax.cache.model_checks import check_model
from pkvjax.cache.spec import CacheSpec
from pkvjax.hub.config import read_config
from pkvjax.hub.files import Location
from pkvjax.hub.fp8 import is_fp8
from pkvjax.hub.generation_config import Suppressed
from pkvjax.hub.origin import Origin, Seed
from pkvjax.hub.pretrained import Pretrained
from pkvjax.layers.context import Hidden
from pkvjax.layers.custom_attention import CustomAttention
from pkvjax.layers.weights import (
    cast,
    compile_random_matrices,
    default_dtype,
    materialise,
    random_source,
    weight_dtype,
)
from pkvjax.models import adapters, quantizing, saving, scoring
from pkvjax.models.architecture import Architecture, build
from pkvjax.models.backbone import PAGE_SIZE, Hook, run_layers
from pkvjax.models.families import read_architecture
from pkvjax.models.loading import load_weights, read_pretrained
from pkvjax.ops.backend import Backend, Implementation
from pkvjax.ops.rope import Rope
from pkvjax.pages.batch import Batch, check_pages_exist
from pkvjax.pages.beside import Summary
from pkvjax.pages.copy import pools_in
from pkvjax.pages.pool import Pages
from pkvjax.pages.spans import check_slots
from pkvjax.pages.state import RowState

# In tokens. Skipping fewer in one layer would not repay compiling it apart.
_WORTH_SKIPPING = 512
# What `embed` has returned. The keys of any other embeddings are not those of their tokens.
_EMBEDDED: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


class CausalLM(nnx.Module):
    """A decoder of Llama's, Qwen's, Gemma's or another family, dense or a mixture of experts.

    Make one with `from_pretrained` or `from_config`. It is a pytree of its weights, so it passes
    through `jax.jit` and `jax.grad` as an argument, and new weights never recompile.
    """

    def __init__(self, architecture: Architecture, mesh: Mesh | None = None) -> None:
        fix = "Make a CausalLM with CausalLM.from_pretrained or CausalLM.from_config."
        check_instance("architecture", architecture, Architecture, fix)
        if architecture.backend.batch_invariant:
            architecture.check_invariance(mesh)
        self._architecture = architecture
        self.vocabulary, self.layers = build(architecture, mesh)
        self._attention: CustomAttention | None = nnx.data(None)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: Location,
        *,
        dtype: DTypeLike | None = None,
        implementation: Implementation = None,
        mesh: Mesh | None = None,
        revision: str | None = None,
        adapter: Location | None = None,
        batch_invariant: bool = False,
    ) -> Self:
        """Loads a safetensors checkpoint from the Hugging Face hub or a folder.

        `dtype=None` means the checkpoint's on an accelerator and float32 on a CPU.
        `implementation` is passed to every `paged_attention` call. With a `mesh` the model is
        tensor-parallel over its axis `"model"`, or over its only axis. `revision` is a hub name's
        branch, tag or commit. `adapter` is the hub name or folder of a LoRA adapter in PEFT's
        format. `name_or_folder` may be one too, beside its base model or naming it.

        With `batch_invariant`, a token's logits have the same bits in any batch, and `score` gives
        exactly the sampler's log-probabilities. That needs Hopper and bfloat16, or it raises.
        """
        dtype = None if dtype is None else weight_dtype(dtype)
        files = Pretrained(name_or_folder, revision, adapter)
        architecture = read_pretrained(files, Backend(implementation, bool(batch_invariant)))
        return load_weights(cls(architecture, mesh), files, dtype)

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
        batch_invariant: bool = False,
    ) -> Self:
        """Makes a model with random weights, from anything that `CacheSpec.from_config` reads."""
        config = read_config(config, revision)
        architecture = read_architecture(config, Backend(implementation, bool(batch_invariant)))
        if dtype is None:
            dtype = default_dtype(config.get("dtype", "torch_dtype") or jnp.float32)
        drawn = Seed(int_at_least("seed", seed, 0), weight_dtype(dtype).name)
        origin = architecture.origin.loaded_from(drawn, {})
        model = cls(dataclasses.replace(architecture, origin=origin), mesh)
        source = random_source(jax.random.key(drawn.seed), weight_dtype(dtype), mesh)
        if mesh is None:
            compile_random_matrices(model, weight_dtype(dtype))
        return materialise(
            model, quantizing.source(source, mesh) if is_fp8(config) else source, mesh
        )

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
    def batch_invariant(self) -> bool:
        """Whether the model was made with `batch_invariant=True`."""
        return self._architecture.backend.batch_invariant

    @property
    def vocab_size(self) -> int:
        return self._architecture.vocab_size

    @property
    def max_context(self) -> int:
        """The longest sequence that the model is meant for."""
        return self._architecture.max_context

    @property
    def _suppressed(self) -> Suppressed:
        """The tokens that its checkpoint forbids, which `generate` and `LLM` never draw."""
        return self._architecture.origin.suppressed()

    def __call__(
        self,
        tokens: Int[ArrayLike, " tokens"],
        cache: KVCache,
        batch: Batch,
        *,
        score_fn: ScoreFn | None = None,
    ) -> tuple[Float[Array, "rows vocab"], KVCache]:
        """Runs the packed tokens of `batch`, which `cache.extend` returned.

        Returns float32 logits for each row's last token, zeros for an idle row, and the cache with
        the new keys and values. `score_fn` is given to every layer's `paged_attention`.
        """
        cache = self._checked_step(cache, batch)
        tokens = self._checked_tokens(tokens, batch)
        x, last, only = self.vocabulary.embed(tokens), last_tokens(batch), None
        if len(x) >= len(last) + _WORTH_SKIPPING:
            # Of the last layer's outputs, only those that give logits are needed.
            only, last = last, jnp.where(last < len(x), jnp.arange(len(last)), len(last))
        x, cache = run_layers(self, tokens, x, cache, batch, only=only, score_fn=score_fn)
        return self.vocabulary.logits_at(x, last), cache

    def embed(self, tokens: Int[ArrayLike, " tokens"]) -> Hidden:
        """The first layer's input for packed tokens, with any scaling that the family has."""
        tokens = int_array("tokens", tokens, "tokens")
        if is_concrete(tokens):
            check_token_ids("tokens", np.asarray(tokens), self.vocab_size)
        x = self.vocabulary.embed(tokens)
        _EMBEDDED[id(x)] = x
        return x

    def hidden(
        self,
        x: Float[ArrayLike, "tokens hidden"],
        cache: KVCache,
        batch: Batch,
        hook: Hook | None = None,
        *,
        score_fn: ScoreFn | None = None,
        tokens: Int[ArrayLike, " tokens"] | None = None,
    ) -> tuple[Hidden, KVCache]:
        """Runs the layers on `x`, which is from `embed` or is your own embeddings.

        Returns the residual stream after the last layer, before the final norm, and the new cache.
        `hook(layer, x)` is called with the stream after each layer, and returns it, changed or not.
        A model with per-layer inputs, such as Gemma 4 E2B, needs the `tokens` too.
        """
        cache = self._checked_step(cache, batch)
        if _EMBEDDED.get(id(x)) is not x:
            cache = with_altered(cache, batch)
        x = self._checked_stream("x", x, "tokens")
        _check_packed("x", x, batch)
        if not (hook is None or callable(hook)):
            raise TypeError(f"hook must be a function of (layer, x), got {type(hook).__name__}.")
        if tokens is None and self.vocabulary.per_layer is not None:
            raise ValueError(
                "tokens is None, but this model embeds the tokens again for each layer. "
                "Pass tokens=, with the ids that x stands for."
            )
        ids = None if tokens is None else self._checked_tokens(tokens, batch)
        return run_layers(
            self, ids, x.astype(self.dtype), cache, batch, hook=hook, score_fn=score_fn
        )

    def logits(self, h: Float[ArrayLike, "*tokens hidden"]) -> Float[Array, "*tokens vocab"]:
        """Applies the final norm, the head and any soft cap to a residual stream. float32."""
        leading = ["..."] * (np.ndim(h) - 1)
        return self.vocabulary.logits(self._checked_stream("h", h, *leading))

    def score(
        self,
        tokens: Int[ArrayLike, "rows length"],
        lengths: Int[ArrayLike, " rows"],
        *,
        temperature: Float[ArrayLike, ""] = 1.0,
        return_entropy: bool = False,
        num_tokens: int | None = None,
    ) -> Any:
        """The log-probability of each token but the first, given those before it.

        `tokens` are right-padded. The result is float32 `[rows, length - 1]`, and 0 past each row's
        end. With `return_entropy` it is `(logprobs, entropy)`, both at `temperature`. It is
        differentiable, in memory that grows with neither the length squared nor the vocabulary.

        `num_tokens` is a static bound on `sum(lengths)`, so that padding costs nothing. It is
        inferred if `lengths` is concrete. Traced rows that do not fit in it get NaN.
        """
        rows = scoring.checked_rows(tokens, lengths, self.vocab_size)
        check_context(self, rows.tokens.shape[1], "the width of tokens")
        model = self._without_origin()
        return scoring.score(model, [rows], temperature, bool(return_entropy), num_tokens)

    def score_samples(
        self,
        prompts: Int[ArrayLike, "rows prompt_length"],
        prompt_lens: Int[ArrayLike, " rows"],
        tokens: Int[ArrayLike, "samples length"],
        lengths: Int[ArrayLike, " samples"],
        *,
        temperature: Float[ArrayLike, ""] = 1.0,
        return_entropy: bool = False,
        num_tokens: int | None = None,
    ) -> Any:
        """Like `score` for what `generate` took and gave, but each prompt is run only once.

        Sample `j` of prompt `i` is row `i * n + j` of `tokens`, and the result has the shape of
        `tokens`. `num_tokens` bounds `sum(prompt_lens) + sum(lengths)`.
        """
        parts = scoring.checked_groups(prompts, prompt_lens, tokens, lengths, self.vocab_size)
        width = sum(part.tokens.shape[1] for part in parts)
        check_context(self, width, "the width of prompts and tokens together")
        model = self._without_origin()
        return scoring.score(model, parts, temperature, bool(return_entropy), num_tokens)

    def astype(self, dtype: DTypeLike) -> Self:
        """The model with its weights cast to `dtype`, and any in fp8 widened to it.

        It is differentiable, so a loss that casts float32 master weights to bfloat16 computes in
        bfloat16 and has float32 gradients.
        """
        return cast(self, weight_dtype(dtype))

    def quantize(self, format: Literal["fp8"]) -> Self:
        """The model with its layers' matrices in e4m3, with a scale for each 128 x 128 block.

        Those cannot be trained, but LoRA on them can. It stays as it is, and so do the embedding,
        the head and routers.
        """
        return quantizing.quantized(self, format)

    def with_lora(
        self,
        rank: int,
        *,
        alpha: float | None = None,
        targets: Iterable[str] | None = None,
        seed: int = 0,
        modules_to_save: Iterable[str] = (),
    ) -> Self:
        """The model with LoRA, which starts as no change. Its arrays are float32 `nnx.LoRAParam`s.

        `targets` are Hugging Face names such as `"q_proj"`, by default every linear layer of the
        decoder. Others are `"lm_head"`, `"embed_tokens"`, a router, `"experts.gate_up_proj"` and
        `"experts.down_proj"`. Updates are scaled by `alpha / rank`, and `alpha` defaults to `rank`.

        The weights of `modules_to_save` become `nnx.LoRAParam`s too, to be trained and saved whole.
        """
        return adapters.with_new_lora(self, rank, alpha, targets, seed, modules_to_save)

    def with_attention(
        self,
        fn: Callable[..., Array],
        *,
        summaries: Mapping[str, Summary] | None = None,
        token_arrays: Mapping[str, Callable[[int, Hidden], Array]] | None = None,
    ) -> Self:
        """The model with `fn(layer, q, pages, batch, **options)` in the place of `paged_attention`.

        `layer` is a Python int, `options` are that layer's, and the new keys are in `pages`. On a
        mesh `fn` gets each device's heads. If it is a pytree, its arrays are leaves of the model.

        Each layer keeps `summaries` beside its pages, as in `CacheSpec.with_arrays`, and
        `token_arrays`, each `function(layer, x)` of its normed input. `fn` gets them by name.

        It compiles again if a global or a closure that `fn` reads changes. A save has none of it.
        """
        custom = CustomAttention.of(fn, token_arrays, summaries)
        spec = custom.spec_from(self.spec, summaries, self._architecture.hidden_size, self.dtype)
        model = jax.tree.map(lambda array: array, self)
        model._architecture = dataclasses.replace(self._architecture, spec=spec)
        model._attention = custom
        return model

    def merge_lora(self) -> Self:
        """The model without LoRA, whose updates have been added to its weights.

        If rounding to 16 bits would take over half of them, it raises, or under `jit` gives NaN.
        """
        return adapters.merged(self)

    def save_pretrained(
        self,
        folder: Location,
        *,
        tokenizer: Location | None = None,
        max_shard_bytes: int = 5_000_000_000,
    ) -> None:
        """Writes a checkpoint that transformers loads, in the model's dtype and with LoRA merged.

        It has the tokenizer files of the model's source, or of the hub name or folder `tokenizer`.
        A save that fails or is interrupted leaves an earlier one in `folder` whole, and files of
        your own stay unless it has one of the same name.
        """
        saving.save_checkpoint(self, folder, tokenizer, max_shard_bytes)

    def save_adapter(self, folder: Location) -> None:
        """Writes the model's LoRA in PEFT's format, for the weights that it is on now.

        It has the model's tokenizer and generation config where they are not those of its base.
        """
        saving.save_adapter(self, folder)

    def _without_origin(self) -> Self:
        """The model for a program that returns none, which all its checkpoints can then share."""
        bare = copy.copy(self)
        # Flax would refuse an assignment under another trace than the model was made in.
        vars(bare)["_architecture"] = dataclasses.replace(self._architecture, origin=Origin({}))
        return bare

    def _checked_tokens(self, tokens: Any, batch: Batch) -> Int[Array, " tokens"]:
        tokens = int_array("tokens", tokens, "tokens")
        _check_packed("tokens", tokens, batch)
        if is_concrete(tokens, batch.q_lens):
            real = np.asarray(tokens)[: np.asarray(batch.q_lens).sum()]
            check_token_ids("tokens", real, self.vocab_size)
        return tokens

    def _checked_stream(self, name: str, value: Any, *axes: str) -> Array:
        x, size = float_array(name, value, *axes, "hidden"), self._architecture.hidden_size
        if x.shape[-1] != size:
            raise ValueError(
                f"{name} has shape {x.shape}, but the model's hidden size is {size}. "
                "Put that axis last."
            )
        return x

    def _checked_step(self, cache: KVCache, batch: Batch) -> KVCache:
        check_instance("cache", cache, KVCache, "Make one with KVCache.create(model.spec, ...).")
        check_model(cache, self.spec)
        if self.mesh is not None:
            self._check_sharding(pools_in("cache", cache.layers)[0], Split.of_mesh(self.mesh))
        check_context(self, cache.max_seq_len, "the cache's max_seq_len")
        # The first layer of each kind, which has no earlier one to borrow from.
        kinds = [bool(layer.state) for layer in self.spec.layers]
        for pages, layer_batch in (cache.view(kinds.index(kind), batch) for kind in set(kinds)):
            if isinstance(pages, RowState):
                check_slots(layer_batch, pages.num_slots, allows_chains=True)
            else:
                check_cache_dtype(self, pages.dtype)
                _check_page_size(self.spec, pages.page_size)
                check_pages_exist(layer_batch, pages, window=1)
        limits = [rope.limit for rope in _ropes(self) if rope.limit]
        return with_position_limit(cache, min(limits)) if limits else cache

    def _check_sharding(self, pages: Pages, wanted: Split) -> None:
        """A pool laid out in any other way would be sent between devices in every layer."""
        found, (axis,) = Split.of_pool(pages), wanted.over
        has_mesh = not jax.typeof(pages.data).sharding.mesh.empty
        over = () if pages._HEAD_AXIS is None else wanted.over
        differs = found is not None and axis in found.known and found.over != over
        if wanted.mesh.shape[axis] > 1 and (differs or not has_mesh):
            raise ValueError(
                f"The model's heads are divided over the mesh axis {axis!r}, and the cache's are "
                "not. Make it with KVCache.create(model.spec, ..., mesh=model.mesh)."
            )

    def __repr__(self) -> str:
        return (
            f"CausalLM({self._architecture.class_name}, vocab_size={self.vocab_size}, "
            f"spec={self.spec})"
        )

    __str__ = __repr__


def _check_page_size(spec: CacheSpec, page_size: int) -> None:
    if spec._beside and spec._beside.summaries and page_size != PAGE_SIZE:
        raise ValueError(
            f"page_size is {page_size}, but score and generate summarize pages of {PAGE_SIZE}, and "
            f"so would run another model. Use page_size={PAGE_SIZE}."
        )


def _ropes(model: CausalLM) -> list[Rope]:
    return [layer.rope for layer in model._architecture.layers if layer.rope]


def check_context(model: CausalLM, length: int, what: str) -> None:
    """Refuses a length at which the model's RoPE would change its frequencies."""
    for rope in _ropes(model):
        if rope.limit is not None and length > rope.limit:
            raise ValueError(
                f"{rope.limit_reason}, {rope.limit} tokens, but {what} is {length}. Lower it."
            )


def check_cache_dtype(model: CausalLM, dtype: DTypeLike) -> None:
    """Warns, once for each model, of a cache that is too coarse for its keys."""
    if model.batch_invariant:
        check_dtype("the model", model.dtype)
        check_dtype("the cache", dtype)
    model._architecture.key_bias.check(dtype)


@jax.jit
def last_tokens(batch: Batch) -> Int[Array, " rows"]:
    """The index of each row's last token, or one past the end for an idle row."""
    ends = jnp.cumsum(jnp.maximum(batch.q_lens, 0), dtype=jnp.int32)
    return jnp.where(batch.q_lens > 0, ends - 1, batch.num_tokens)


def _check_packed(name: str, array: Array, batch: Batch) -> None:
    if len(array) != batch.num_tokens:
        raise ValueError(
            f"{name} has length {len(array)}, but batch.num_tokens is {batch.num_tokens}. "
            "Pack the new tokens of all rows end to end, or pass num_tokens to cache.extend."
        )
