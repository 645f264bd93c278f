"""What `LLM` takes from a checkpoint: the model, its tokenizer and end tokens."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from pkvjax.hub.config import end_tokens
from pkvjax.hub.files import Location, locate_checkpoint, locate_config, locate_tokenizer
from pkvjax.hub.tokenizer import Tokenizer
from pkvjax.models.causal_lm import CausalLM, check_context, read_skeleton
from pkvjax.models.weights import weight_dtype


class Loaded(NamedTuple):
    model: Any
    tokenizer: Tokenizer | None
    eos_ids: frozenset[int]


def load(
    source: Any,
    *,
    tokenizer: Location | None = None,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    max_seq_len: int | None = None,
) -> Loaded:
    """Loads a hub name or a folder, or checks a model that is loaded already.

    `revision` is the model's, or the tokenizer's if the model is loaded. The end tokens are those
    of the model's folder, or else of the tokenizer's, and the tokenizer's own.
    """
    if not isinstance(tokenizer, str | os.PathLike | None):
        raise TypeError(
            f"tokenizer must be a hub name or a folder, got {type(tokenizer).__name__}."
        )
    folder: Path | None
    if isinstance(source, str | os.PathLike):
        _check_model(read_skeleton(locate_config(source, revision), None, mesh), max_seq_len)
        folder = locate_checkpoint(source, revision)
        model = CausalLM.from_pretrained(folder, dtype=dtype, mesh=mesh)
        if tokenizer is None or tokenizer == source:
            text = Tokenizer(folder) if tokenizer or (folder / "tokenizer.json").is_file() else None
        else:
            text = Tokenizer(locate_tokenizer(tokenizer))
    else:
        model = source
        _check_model(model, max_seq_len)
        _check_options(model, dtype, mesh)
        folder = None if tokenizer is None else locate_tokenizer(tokenizer, revision)
        text = None if folder is None else Tokenizer(folder)
    ends = set(end_tokens(folder) if folder else ())
    if text is not None and text.eos_id is not None and text.eos_id < model.vocab_size:
        ends.add(text.eos_id)
    return Loaded(model, text, frozenset(ends))


def _check_model(model: Any, max_seq_len: int | None) -> None:
    is_model = callable(model) and not isinstance(model, type)
    if not (is_model and hasattr(model, "spec") and hasattr(model, "vocab_size")):
        raise TypeError(
            "name_or_folder must be a hub name, a folder, or a model that can be called and has "
            f"spec and vocab_size, got {type(model).__name__}."
        )
    if isinstance(model, CausalLM) and max_seq_len is not None:
        check_context(model, max_seq_len, "max_seq_len")


def _check_options(model: Any, dtype: DTypeLike | None, mesh: Mesh | None) -> None:
    """Refuses a dtype or a mesh that a loaded model is known not to have."""
    if dtype is not None and weight_dtype(dtype) != getattr(model, "dtype", dtype):
        raise ValueError(
            f"dtype is {weight_dtype(dtype)}, but the model is already loaded in "
            f"{jnp.dtype(model.dtype)}. Leave dtype out, or load the model with it."
        )
    if mesh is not None and mesh != getattr(model, "mesh", mesh):
        raise ValueError(
            f"mesh is {mesh}, but the model is already loaded with mesh={model.mesh}. "
            "Leave mesh out, or load the model with it."
        )
