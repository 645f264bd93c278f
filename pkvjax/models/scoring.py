"""Teacher-forced log-probabilities, of whole rows and of samples that share their prompts.

They run as one packed batch. Each prompt is a row, and each of its samples is a row after it. A
sample's row is a fork of the prompt's: it lists the prompt's full pages, and its own first page
starts with a copy of the rest. In a recurrent layer it starts from the prompt's state.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import ragged_indices
from pkvjax._checks import (
    int_at_least,
    is_concrete,
    padded_tokens,
    positive_number,
)
from pkvjax.layers.custom_attention import MAX_MODELS
from pkvjax.models.backbone import PAGE_SIZE, Scratch, run_layers
from pkvjax.ops.logprobs import Scores
from pkvjax.ops.matrix import take_rows
from pkvjax.pages.batch import Batch
from pkvjax.pages.copy import Forks

# What widths and an inferred `num_tokens` are rounded up to, and what counts of rows are.
_FEWEST_TOKENS = 128
_FEWEST_ROWS = 4


class PaddedTokens(NamedTuple):
    """Right-padded tokens."""

    tokens: Int[Array, "rows length"]
    lengths: Int[Array, " rows"]


class Packed(NamedTuple):
    """In the last two, column 0 is a prompt and the other columns are its samples."""

    tokens: Int[Array, " tokens"]
    batch: Batch
    scratch: Scratch
    starts: Int[Array, "prompts 1+samples"]  # in `tokens`
    fits: Bool[Array, "prompts 1+samples"]


def checked_rows(tokens: Any, lengths: Any, vocab_size: int) -> PaddedTokens:
    return PaddedTokens(*padded_tokens(("tokens", "lengths"), tokens, lengths, vocab_size, 0))


def checked_groups(
    prompts: Any, prompt_lens: Any, tokens: Any, lengths: Any, vocab_size: int
) -> tuple[PaddedTokens, PaddedTokens]:
    """Prompts, and the same number of samples for each."""
    names = "prompts", "prompt_lens"
    prompts = PaddedTokens(*padded_tokens(names, prompts, prompt_lens, vocab_size, shortest=1))
    samples = checked_rows(tokens, lengths, vocab_size)
    rows, shape = len(samples.tokens), prompts.tokens.shape
    if rows and (0 in shape or rows % shape[0]):
        raise ValueError(
            f"tokens has {rows} rows, and prompts has shape {shape}. "
            "Give every prompt the same number of samples; spare ones can have length 0."
        )
    return prompts, samples


def token_budget(num_tokens: Any, *parts: PaddedTokens) -> int:
    """The size of the packed token axis. It is `num_tokens`, checked, or else inferred."""
    padded = sum(part.tokens.size for part in parts)
    is_known = is_concrete([part.lengths for part in parts])
    real = sum(int(np.asarray(part.lengths).sum()) for part in parts) if is_known else None
    if num_tokens is None:
        return padded if real is None else min(_bucket(real), padded)
    num_tokens = int_at_least("num_tokens", num_tokens, 0)
    if real is not None and real > num_tokens:
        raise ValueError(
            f"The rows have {real} tokens in all, but num_tokens is {num_tokens}. "
            "Raise num_tokens or leave it out."
        )
    return min(max(num_tokens, 1), padded)


def _bucket(count: int, fewest: int = _FEWEST_TOKENS) -> int:
    """The next of 128, 192, 256, 384, 512 and so on, or of the same steps from another start."""
    power = 1 << (max(count, fewest) - 1).bit_length()
    return 3 * power // 4 if fewest < count <= 3 * power // 4 else power


def score(
    model: Any, parts: Sequence[PaddedTokens], temperature: Any, with_entropy: bool, num_tokens: Any
) -> Any:
    """`parts` are rows, whose first tokens get no score, or prompts and their samples."""
    temperature = positive_number("temperature", temperature, ", and 1 for greedy samples")
    temperature = jnp.asarray(temperature, jnp.float32)
    num_tokens = token_budget(num_tokens, *parts)
    count, (rows, width) = len(parts[0].tokens), parts[-1].tokens.shape
    program, width = (_score_forked, width) if len(parts) > 1 else (_score_rows, max(width - 1, 0))
    if rows == 0 or width == 0:
        zeros = jnp.zeros((rows, width), jnp.float32)
        return (zeros, zeros) if with_entropy else zeros
    grid = (count, rows // count)[: len(parts)]
    # This holds under a bare `grad` too. A caller's `jit` compiles for each shape, rounded or not.
    if is_concrete(parts, jax.lax.stop_gradient(model.vocabulary.norm.weight.get_value())):
        # A budget that the padded size has capped would follow the shapes.
        if num_tokens == sum(part.tokens.size for part in parts):
            num_tokens = _bucket(num_tokens)
        parts = [_rounded(part, *grid[: i + 1]) for i, part in enumerate(parts)]
    custom = model._attention
    program = _jitted_for(program, custom.version) if custom else _jitted(program)
    scores = program(model, *parts, temperature, with_entropy, num_tokens)
    scores = jax.tree.map(lambda x: _cut(x, grid, width), scores)
    return tuple(scores) if with_entropy else scores.logprobs


def _rounded(rows: PaddedTokens, *counts: int) -> PaddedTokens:
    """`rows` in one of a few shapes. They lie in a grid of `counts`, which gains empty rows."""
    tokens, lengths = jax.device_get(rows)
    more, width = [(0, _bucket(n, _FEWEST_ROWS) - n) for n in counts], _bucket(tokens.shape[1])
    tokens = np.pad(tokens.reshape(*counts, -1), [*more, (0, width - tokens.shape[1])])
    lengths = np.pad(lengths.reshape(counts), more)
    return PaddedTokens(*jax.device_put((tokens.reshape(-1, width), lengths.ravel())))


def _cut(scores: Float[Array, "*grid width"], counts: tuple[int, ...], width: int) -> Array:
    """The scores of the rows that were asked for."""
    part = *map(slice, counts), slice(width)
    if not is_concrete(scores) or len(scores.devices()) > 1:
        return scores[part].reshape(-1, width)
    # On the host, since a slice on the device is one more program for each shape.
    cut = jax.device_get(scores)[part].reshape(-1, width)
    return jax.device_put(cut, scores.sharding if scores.committed else None)


def _new_jit(program: Any, *_: Hashable) -> Any:
    """What it compiles is freed with it."""
    return jax.jit(functools.partial(program), static_argnames=("with_entropy", "num_tokens"))


_jitted, _jitted_for = functools.cache(_new_jit), functools.lru_cache(MAX_MODELS)(_new_jit)


def _score_rows(
    model: Any, rows: PaddedTokens, temperature: Array, with_entropy: bool, num_tokens: int
) -> Scores:
    """A row's last token is never fed."""
    count, width = rows.tokens.shape
    rows, is_sound = _in_vocabulary(model, rows)
    lengths = jnp.clip(rows.lengths, 1, width) - 1
    no_samples = jnp.zeros((count, 0, 0), jnp.int32), jnp.zeros((count, 0), jnp.int32)
    packed = _planned(pack(rows.tokens, lengths, *no_samples, num_tokens), lengths + 1)
    sources = packed.starts + jnp.arange(width - 1, dtype=jnp.int32)[None, :]
    targets, is_valid = PaddedTokens(rows.tokens[:, 1:], lengths), packed.fits & is_sound[:, 1:]
    return _score(model, packed, targets, sources, is_valid, temperature, with_entropy)


def _score_forked(
    model: Any,
    prompts: PaddedTokens,
    samples: PaddedTokens,
    temperature: Array,
    with_entropy: bool,
    num_tokens: int,
) -> Scores:
    """The scores are [prompts, samples of each, length].

    Under longrope a prompt has other keys before a long sample than before a short one. So it is
    run once for each kind that it has.
    """
    (count, prompt_width), width = prompts.tokens.shape, samples.tokens.shape[1]
    original, options = model._architecture.original_context, (temperature, with_entropy)
    if original is None or prompt_width + width <= original:
        return _score_groups(model, prompts, samples, 0 * prompts.lengths, *options, num_tokens)
    lengths = samples.lengths.reshape(count, -1)
    is_long = prompts.lengths[:, None] + lengths > original
    by_kind = jnp.concatenate([jnp.where(is_long, 0, lengths), jnp.where(is_long, lengths, 0)])
    prompt_lens = jnp.where(by_kind.max(axis=1) > 0, jnp.tile(prompts.lengths, 2), 0)
    twice = (jnp.tile(x.tokens, (2, 1)) for x in (prompts, samples))
    parts = PaddedTokens(next(twice), prompt_lens), PaddedTokens(next(twice), by_kind.ravel())
    planned = jnp.repeat(jnp.array([0, original + 1], jnp.int32), count)
    num_tokens += count * min(prompt_width, original)
    scores = _score_groups(model, *parts, planned, *options, num_tokens)
    return jax.tree.map(lambda x: x[:count] + x[count:], scores)


def _planned(packed: Packed, lengths: Int[Array, " prompts"]) -> Packed:
    planned = jnp.repeat(lengths, packed.starts.shape[1])
    return packed._replace(scratch=dataclasses.replace(packed.scratch, planned=planned))


def _score_groups(
    model: Any,
    prompts: PaddedTokens,
    samples: PaddedTokens,
    planned: Int[Array, " prompts"],
    temperature: Array,
    with_entropy: bool,
    num_tokens: int,
) -> Scores:
    (count, prompt_width), (rows, width) = prompts.tokens.shape, samples.tokens.shape
    prompts, is_prompt_sound = _in_vocabulary(model, prompts)
    samples, is_sound = _in_vocabulary(model, samples)
    prompt_lens = jnp.clip(prompts.lengths, 0, prompt_width)
    lengths = jnp.clip(samples.lengths, 0, width)
    fed = samples.tokens.reshape(count, -1, width), jnp.maximum(lengths - 1, 0).reshape(count, -1)
    packed = _planned(pack(prompts.tokens, prompt_lens, *fed, num_tokens), planned)

    # A sample's first token is predicted by its prompt's last.
    lasts = jnp.repeat(packed.starts[:, 0] + prompt_lens - 1, rows // count)
    others = packed.starts[:, 1:].reshape(rows, 1) + jnp.arange(width - 1, dtype=jnp.int32)[None, :]
    sources = jnp.concatenate([lasts[:, None], others], axis=1)
    has_prompt = (prompt_lens > 0) & is_prompt_sound[:, -1]
    is_valid = (packed.fits[:, 1:] & has_prompt[:, None]).reshape(rows, 1) & is_sound
    targets = PaddedTokens(samples.tokens, lengths)
    scores = _score(model, packed, targets, sources, is_valid, temperature, with_entropy)
    return jax.tree.map(lambda x: x.reshape(count, -1, width), scores)


def _in_vocabulary(
    model: Any, rows: PaddedTokens
) -> tuple[PaddedTokens, Bool[Array, "rows length"]]:
    """The rows with 0 for each id that the model lacks, and which tokens come before any such.

    Those ids are not run as NaN, which would spoil the gradient that the other rows give.
    """
    is_known = model.vocabulary.has(rows.tokens)
    columns = jnp.arange(rows.tokens.shape[1], dtype=jnp.int32)[None, :]
    is_fault = ~is_known & (columns < rows.lengths[:, None])
    first_fault = jnp.where(is_fault, columns, columns.size).min(axis=1, keepdims=True)
    return PaddedTokens(jnp.where(is_known, rows.tokens, 0), rows.lengths), columns < first_fault


def _score(
    model: Any,
    packed: Packed,
    targets: PaddedTokens,
    sources: Int[Array, "rows length"],
    is_valid: Bool[Array, "rows length"],
    temperature: Array,
    with_entropy: bool,
) -> Scores:
    """Scores each target from the packed token `sources` names.

    An invalid target gets NaN. In a row, the valid ones come first.
    """
    x = model.vocabulary.embed(packed.tokens)
    x, _ = run_layers(model, packed.tokens, x, packed.scratch, packed.batch)

    # The head takes the targets packed too. Only a row's first can be without a token of its own.
    size = min(targets.tokens.size, len(x) + len(sources))
    counts = jnp.minimum(is_valid.sum(axis=1, dtype=jnp.int32), targets.lengths)
    row, index, is_real = ragged_indices(counts, size)
    source, target = (each.at[row, index].get(mode="clip") for each in (sources, targets.tokens))
    x = jnp.where(is_real[:, None], take_rows(x, source), 0)
    scores = model.vocabulary.score(x, target, temperature, with_entropy)

    columns = jnp.arange(sources.shape[1], dtype=jnp.int32)[None, :]
    places = (jnp.cumsum(counts, dtype=jnp.int32) - counts)[:, None] + columns

    def padded(values: Float[Array, " size"]) -> Float[Array, "rows length"]:
        values = jnp.where(is_valid, jnp.take(values, places, mode="clip"), jnp.nan)
        return jnp.where(columns < targets.lengths[:, None], values, 0)

    return jax.tree.map(padded, scores)


def pack(
    prompts: Int[Array, "prompts prompt_length"],
    prompt_lens: Int[Array, " prompts"],
    samples: Int[Array, "prompts samples sample_length"],
    sample_lens: Int[Array, "prompts samples"],
    num_tokens: int,
) -> Packed:
    """Lays the rows end to end. Those that would end past `num_tokens` are left out."""
    q_lens = jnp.concatenate([prompt_lens[:, None], sample_lens], axis=1)
    ends = _running_total(q_lens)
    starts, fits = ends - q_lens, ends <= num_tokens
    is_sample = (jnp.arange(q_lens.shape[1], dtype=jnp.int32) > 0)[None, :]
    prefix_lens = jnp.where(is_sample & fits, prompt_lens[:, None], 0)
    q_lens = jnp.where(fits, q_lens, 0)

    shared, copied = jnp.divmod(prefix_lens, PAGE_SIZE)
    owned = (copied + q_lens) // PAGE_SIZE + 1
    first_pages = _running_total(owned) - owned
    longest = prompts.shape[1] + samples.shape[2]
    tables = _page_tables(first_pages, shared, owned, width=longest // PAGE_SIZE + 1)
    batch = Batch.create(
        tables.reshape(q_lens.size, -1),
        (prefix_lens + q_lens).ravel(),
        q_lens.ravel(),
        num_tokens=num_tokens,
        max_q_len=max(prompts.shape[1], samples.shape[2]),
    )

    row, index, is_real = ragged_indices(q_lens.ravel(), num_tokens)
    prompt, column = jnp.divmod(row, q_lens.shape[1])
    tokens, forks = prompts.at[prompt, index].get(mode="clip"), None
    if samples.size:
        sampled = samples.at[prompt, column - 1, index].get(mode="clip")
        tokens = jnp.where(column > 0, sampled, tokens)
        batch = dataclasses.replace(batch, _num_samples=samples.shape[1])
        last_pages = first_pages[:, 0] + owned[:, 0] - 1
        forks = Forks(last_pages, first_pages[:, 1:], q_lens[:, 0] % PAGE_SIZE)
    # A row owns at most two pages more than its tokens fill.
    scratch = Scratch(forks, num_pages=num_tokens // PAGE_SIZE + 2 * q_lens.size)
    return Packed(jnp.where(is_real, tokens, 0), batch, scratch, starts, fits)


def _running_total(counts: Int[Array, "prompts rows"]) -> Int[Array, "prompts rows"]:
    return jnp.cumsum(counts.ravel(), dtype=jnp.int32).reshape(counts.shape)


def _page_tables(
    first_pages: Int[Array, "prompts rows"],
    shared: Int[Array, "prompts rows"],
    owned: Int[Array, "prompts rows"],
    width: int,
) -> Int[Array, "prompts rows width"]:
    """For each row, the first `shared` pages of its prompt, then its own, then -1."""
    first_pages, shared, owned = (x[:, :, None] for x in (first_pages, shared, owned))
    columns = jnp.arange(width, dtype=jnp.int32)[None, None, :]
    pages = columns + jnp.where(columns < shared, first_pages[:, :1], first_pages - shared)
    return jnp.where(columns < shared + owned, pages, -1)
