"""What `generate` and `beam_search` share: checking the arguments, making a cache, and prefill.

A call has `copies` rows of the cache for each prompt, side by side. The prompt goes into the
first of them, and the others are forked from it. Any further rows of the cache are left alone.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import ragged_indices
from pkvjax._checks import check_instance, int_array, is_concrete, padded_tokens, positive_int
from pkvjax._sharding import varying_alike
from pkvjax.cache import capacity
from pkvjax.cache.failure import Reason
from pkvjax.cache.internals import failed, planning
from pkvjax.cache.kv_cache import KVCache, extended
from pkvjax.cache.layout import Layout
from pkvjax.cache.sizes import TableSizes, pages_for
from pkvjax.cache.spec import CacheSpec
from pkvjax.decoding.model import CacheNeeds, FlatModel, pack_active
from pkvjax.decoding.tracing import MAX_PROGRAMS, version_of

MAX_BATCH_TOKENS = 2048
_PAGE_SIZE = 16


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["model", "prompts", "prompt_lens", "eos_ids"],
    meta_fields=["needs", "vocab_size", "copies", "max_new_tokens", "max_batch_tokens"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Arguments:
    """The checked arguments of one call. `needs` is set only if the call brought no cache."""

    model: FlatModel
    prompts: Int[Array, "rows length"]
    prompt_lens: Int[Array, " rows"]
    eos_ids: Int[Array, " ids"]
    needs: CacheNeeds | None
    vocab_size: int | None
    copies: int
    max_new_tokens: int
    max_batch_tokens: int

    @classmethod
    @jax.transfer_guard("allow")  # converting and checking the arguments are deliberate transfers
    def create(
        cls,
        model: Any,
        prompts: Any,
        prompt_lens: Any,
        eos_ids: Any,
        cache: KVCache | None,
        *,
        copies: int,
        max_new_tokens: int,
        max_batch_tokens: int,
    ) -> Self:
        vocab_size = getattr(model, "vocab_size", None)
        args = cls(
            FlatModel.of(model),
            *_checked_prompts(prompts, prompt_lens, vocab_size),
            _checked_eos_ids(eos_ids),
            CacheNeeds.of(model) if cache is None else None,
            None if vocab_size is None else int(vocab_size),
            copies,
            positive_int("max_new_tokens", max_new_tokens),
            positive_int("max_batch_tokens", max_batch_tokens),
        )
        if args.needs is None:
            _check_cache(cache, len(args.prompts), copies)
        else:
            spec, dtype, mesh = args.needs
            fix = "Pass fewer prompts or lower max_new_tokens."
            layout = Layout.of(spec)
            sizes = capacity.table_sizes(layout, args._sizes, None, args._num_states(spec))
            capacity.check_memory(layout, sizes, dtype, mesh, fix)
        return args

    @property
    def rows(self) -> int:
        """The rows of the cache that the call uses."""
        return len(self.prompts) * self.copies

    @property
    def _sizes(self) -> TableSizes:
        """Enough for any lengths: each prompt's full pages once, and the rest for every copy."""
        own = pages_for(_PAGE_SIZE - 1 + self.max_new_tokens, _PAGE_SIZE)
        rows, width = self.prompts.shape
        num_pages = rows * (width // _PAGE_SIZE) + self.rows * own
        return TableSizes(num_pages, self.rows, width + self.max_new_tokens, _PAGE_SIZE)

    def _num_states(self, spec: CacheSpec) -> int | None:
        return self.rows if spec.states else None

    def _new_cache(self, needs: CacheNeeds) -> KVCache:
        return KVCache.create(
            needs.spec,
            num_pages=self._sizes.num_pages,
            max_seqs=self.rows,
            max_seq_len=self._sizes.max_seq_len,
            page_size=_PAGE_SIZE,
            dtype=needs.dtype,
            mesh=needs.mesh,
            num_states=self._num_states(needs.spec),
        )

    def run(
        self, function: Any, cache: Any, *others: Any, hook: Hashable = None, **static: Hashable
    ) -> Any:
        """Calls `function`, jitted for the user's code as it is now. `hook` stands for more of it.

        Outside `jit`, this raises the failure in the cache that it returns.
        """
        model = self.model
        version = model.version if model.kind else version_of(Arguments.prefill, self, cache)
        jitted = _jitted if version is None and hook is None else _jitted_for
        out = jitted(function, tuple(static), version, hook)(self, cache, *others, **static)
        if is_concrete(out.lengths):
            out.cache.check()
        return out

    def without_bad_prompts(self) -> tuple[Self, Int[Array, " prompts"]]:
        """Makes idle the traced prompts that `create` would refuse, and gives those a fault."""
        lengths, width = self.prompt_lens, self.prompts.shape[1]
        is_bad = (lengths < 0) | (lengths > width)
        if self.vocab_size is not None:
            is_real = jnp.arange(width, dtype=jnp.int32)[None] < lengths[:, None]
            is_bad |= (is_real & ((self.prompts < 0) | (self.prompts >= self.vocab_size))).any(1)
        args = dataclasses.replace(self, prompt_lens=jnp.where(is_bad, 0, lengths))
        return args, jnp.where(is_bad, jnp.int32(Reason.BAD_PROMPT), 0)

    def is_end(self, tokens: Array) -> Bool[Array, "..."]:
        return jnp.isin(tokens, self.eos_ids, method="compare_all")

    def prefill(self, cache: Any) -> tuple[Float[Array, "rows vocab"], KVCache]:
        """Appends the prompts to their rows, in a new cache if need be. Returns their last logits.

        The prompts are packed end to end and cut into equal chunks of at most `max_batch_tokens`.
        """
        if self.needs is not None:
            cache = self._new_cache(self.needs)
        num_chunks = -(-self.prompts.size // self.max_batch_tokens)
        size = -(-self.prompts.size // num_chunks)
        lengths, firsts = self.prompt_lens, slice(0, self.rows, self.copies)
        whole = jnp.zeros_like(cache.lengths).at[firsts].set(lengths)
        cache = planning(cache, jnp.where(cache.lengths == 0, whole, 0))

        def chunk(done: Array, cache: KVCache) -> tuple[Array, Array, KVCache]:
            left = lengths - done
            q_lens = jnp.clip(size - (jnp.cumsum(left) - left), 0, left)
            row, index, is_real = ragged_indices(q_lens, size)
            tokens = jnp.where(is_real, self.prompts.at[row, done[row] + index].get(mode="clip"), 0)
            cache, batch = cache.extend(
                jnp.zeros_like(cache.lengths).at[firsts].set(q_lens),
                num_tokens=size,
                max_q_len=self.prompts.shape[1],
            )
            logits, cache = self.model(tokens, cache, batch)
            return done + q_lens, logits[firsts], cache

        done = jnp.zeros_like(lengths)
        if num_chunks == 1:
            return chunk(done, cache)[1:]

        # Jitted, so that asking for the shape of the logits and the loop share one trace.
        traced_once = jax.jit(chunk)

        def step(state: tuple[Array, Array, KVCache]) -> tuple[Array, Array, KVCache]:
            before, logits, cache = state
            done, new, cache = traced_once(before, cache)
            return done, jnp.where((done > before)[:, None], new, logits), cache

        logits = jnp.zeros(traced_once.eval_shape(done, cache)[1].shape, jnp.float32)
        return jax.lax.while_loop(
            lambda state: (state[0] < lengths).any() & ~failed(state[2]),
            step,
            varying_alike((done, logits, cache), self),
        )[1:]

    def decode(
        self,
        cache: KVCache,
        tokens: Int[Array, " rows"],
        active: Bool[Array, " rows"],
        *,
        frees: bool = True,
    ) -> tuple[Float[Array, "rows vocab"], KVCache]:
        """Feeds one token to each active row. The others cost no attention.

        Unless it `frees` the pages behind their windows, rows can be cut back to their prompts.
        """
        q_lens = jnp.pad(active.astype(jnp.int32), (0, cache.max_seqs - self.rows))
        cache, batch = extended(cache, q_lens, self.rows, 1, frees=frees)
        logits, cache = self.model(pack_active(tokens, active), cache, batch)
        return logits[: self.rows], cache


def _new_jit(function: Any, static: tuple[str, ...], *_: Hashable) -> Any:
    """What it compiles is freed with it."""
    return jax.jit(functools.partial(function), static_argnames=static)


_jitted, _jitted_for = functools.cache(_new_jit), functools.lru_cache(MAX_PROGRAMS)(_new_jit)


def _check_cache(cache: Any, num_prompts: int, copies: int) -> None:
    check_instance("cache", cache, KVCache, "Make one with KVCache.create, or leave it out.")
    if cache.max_seqs < num_prompts * copies:
        raise ValueError(
            f"{num_prompts} prompts with {copies} sequences each need {num_prompts * copies} rows, "
            f"but the cache has max_seqs={cache.max_seqs}. Create it with more."
        )


def listed(eos_ids: Any) -> Any:
    """End tokens as a list or an array. They may come as a set, or as one id."""
    if isinstance(eos_ids, set | frozenset):
        return sorted(eos_ids)
    return eos_ids if isinstance(eos_ids, list | tuple) or np.ndim(eos_ids) else [eos_ids]


def _checked_eos_ids(eos_ids: Any) -> Int[Array, " ids"]:
    ids = int_array("eos_ids", () if eos_ids is None else listed(eos_ids), "ids")
    # An empty constant inside shard_map crashes the compiler of JAX 0.11.2.
    return ids if ids.size else jnp.zeros(0, jnp.int32)


def _checked_prompts(prompts: Any, lengths: Any, vocab_size: int | None) -> tuple[Array, Array]:
    prompts = int_array("prompts", prompts, "rows", "length")
    if prompts.size == 0:
        raise ValueError(f"prompts has shape {prompts.shape}. Give at least one token.")
    return padded_tokens(("prompts", "prompt_lens"), prompts, lengths, vocab_size, shortest=1)
