"""What `LLM` takes from a checkpoint: the model, its tokenizer and end tokens."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from pkvjax.hub.config import end_tokens
from pkvjax.hub.files import Location
from pkvjax.hub.generation_config import NOTHING_SUPPRESSED, Suppressed
from pkvjax.hub.pretrained import Pretrained
from pkvjax.hub.source import Source, refuse_revision
from pkvjax.hub.text_files import no_tokenizer, other_tokenizer
from pkvjax.layers.weights import weight_dtype
from pkvjax.models.causal_lm import CausalLM, check_cache_dtype, check_context
from pkvjax.models.loading import load_weights, read_pretrained
from pkvjax.ops.backend import Backend
from pkvjax.text.tokenizer import Tokenizer


class Loaded(NamedTuple):
    model: Any
    tokenizer: Tokenizer | None
    eos_ids: frozenset[int]
    suppressed: Suppressed  # by the tokenizer's folder, for a model that suppresses nothing itself


def load(
    model: Any,
    *,
    tokenizer: Location | None = None,
    revision: str | None = None,
    adapter: Location | None = None,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    max_seq_len: int | None = None,
    cache_dtype: DTypeLike | None = None,
    batch_invariant: bool = False,
) -> Loaded:
    """Loads a hub name or a folder, or checks a model that is loaded already.

    `revision` is the model's, or the tokenizer's if the model is loaded. The end tokens are those
    of the model's folder, or else of the tokenizer's, and the tokenizer's own.
    """
    if isinstance(model, Loaded):  # the command sizes its engine from the encoded prompts
        return model
    if not isinstance(tokenizer, str | os.PathLike | None):
        raise TypeError(
            f"tokenizer must be a hub name or a folder, got {type(tokenizer).__name__}."
        )
    dtype = None if dtype is None else weight_dtype(dtype)
    suppressed = NOTHING_SUPPRESSED
    if isinstance(model, str | os.PathLike):
        source = Pretrained(model, revision, adapter)
        abstract = CausalLM(read_pretrained(source, Backend(None, bool(batch_invariant))), mesh)
        _check_model(abstract, max_seq_len)
        # The small files come first, so that a fault in them does not wait for the weights.
        folder = source.text()
        if tokenizer is None:
            text = _own_tokenizer(folder, model)
        else:
            text = Tokenizer(folder if tokenizer == model else _tokenizer_folder(tokenizer, None))
        ends = source.end_tokens()
        model = load_weights(abstract, source, dtype)
    else:
        _check_model(model, max_seq_len)
        _check_options(model, dtype, mesh, adapter, batch_invariant)
        if tokenizer is None:
            refuse_revision(revision, "the model is already loaded")
            text, ends = None, ()
        else:
            folder = _tokenizer_folder(tokenizer, revision)
            text, ends = Tokenizer(folder), end_tokens(folder)
            if (path := folder / "generation_config.json").is_file():
                suppressed = Suppressed.read(path.read_bytes(), tokenizer)
    if isinstance(model, CausalLM):
        check_cache_dtype(model, model.dtype if cache_dtype is None else cache_dtype)
    if text is not None and text.eos_id is not None and text.eos_id < model.vocab_size:
        ends += (text.eos_id,)
    return Loaded(model, text, frozenset(ends), suppressed)


def check_devices(devices: Any, mesh: Mesh | None) -> list[jax.Device] | None:
    if devices is None:
        return None
    found = list(devices) if isinstance(devices, Iterable) else []
    if not (found and all(isinstance(device, jax.Device) for device in found)):
        raise TypeError(f"devices must be a list such as jax.local_devices(), got {devices!r:.80}.")
    if mesh is not None:
        raise ValueError(
            "devices repeats the model, but it has a mesh, which divides it. Leave out one of them."
        )
    is_local = all(device in device.client.local_devices() for device in found)
    if len(set(found)) < len(found) or len({x.device_kind for x in found}) > 1 or not is_local:
        raise ValueError(
            f"devices is {found}. Give devices of one kind and of this process, each of them once."
        )
    return found


def _tokenizer_folder(location: Location, revision: str | None) -> Path:
    return Source(location, revision, anchor="tokenizer.json").text()


def _own_tokenizer(folder: Path, name: Location) -> Tokenizer | None:
    """A checkpoint needs no tokenizer, since prompts may be token ids."""
    if (folder / "tokenizer.json").is_file():
        return Tokenizer(folder)
    if other := other_tokenizer(folder):
        warnings.warn(f"{no_tokenizer(name, other)} Until then, pass token ids.", stacklevel=4)
    return None


def _check_model(model: Any, max_seq_len: int | None) -> None:
    is_model = callable(model) and not isinstance(model, type)
    if not (is_model and hasattr(model, "spec") and hasattr(model, "vocab_size")):
        raise TypeError(
            "name_or_folder must be a hub name, a folder, or a model that can be called and has "
            f"spec and vocab_size, got {type(model).__name__}."
        )
    if isinstance(model, CausalLM) and max_seq_len is not None:
        check_context(model, max_seq_len, "max_seq_len")


def _check_options(
    model: Any,
    dtype: np.dtype | None,
    mesh: Mesh | None,
    adapter: Location | None,
    batch_invariant: bool,
) -> None:
    """Refuses an adapter for a loaded model, and whatever else it is known not to have."""
    if batch_invariant and not getattr(model, "batch_invariant", False):
        raise ValueError(
            "batch_invariant is True, but the model is already loaded without it. Give the model's "
            "name or folder, or load it with from_pretrained(..., batch_invariant=True)."
        )
    if adapter is not None:
        raise ValueError(
            f"adapter is {adapter}, but the model is already loaded. "
            "Give the model's name or folder, or load it with from_pretrained(..., adapter=)."
        )
    if dtype is not None and dtype != getattr(model, "dtype", dtype):
        raise ValueError(
            f"dtype is {dtype}, but the model is already loaded in "
            f"{np.dtype(model.dtype)}. Leave dtype out, or load the model with it."
        )
    if mesh is not None and mesh != getattr(model, "mesh", mesh):
        raise ValueError(
            f"mesh is {mesh}, but the model is already loaded with mesh={model.mesh}. "
            "Leave mesh out, or load the model with it."
        )
