"""What `LLM` takes from a checkpoint: the model, its tokenizer and end tokens."""

import os

from jax.sharding import Mesh
from jax.typing import DTypeLike

from pkvjax.hub.config import end_tokens
from pkvjax.hub.files import Location, locate_checkpoint, locate_tokenizer
from pkvjax.hub.tokenizer import Tokenizer
from pkvjax.models.causal_lm import CausalLM
from pkvjax.models.weights import weight_dtype


def load_model(source: Location | CausalLM, dtype: DTypeLike | None, mesh: Mesh | None) -> CausalLM:
    if isinstance(source, str | os.PathLike):
        return CausalLM.from_pretrained(source, dtype=dtype, mesh=mesh)
    if not isinstance(source, CausalLM):
        raise TypeError(
            "name_or_folder must be a hub name, a folder or a CausalLM, "
            f"got {type(source).__name__}."
        )
    if dtype is not None and weight_dtype(dtype) != source.dtype:
        raise ValueError(
            f"dtype is {weight_dtype(dtype)}, but the model is already loaded in {source.dtype}. "
            "Leave dtype out, or load the model with it."
        )
    if mesh is not None and mesh != source.mesh:
        raise ValueError(
            f"mesh is {mesh}, but the model is already loaded with mesh={source.mesh}. "
            "Leave mesh out, or load the model with it."
        )
    return source


def load_text(
    source: Location | CausalLM, tokenizer: Location | None
) -> tuple[Tokenizer | None, frozenset[int]]:
    """The tokenizer, if there is one, and the end tokens of the model's folder or else of its."""
    own = None if isinstance(source, CausalLM) else locate_checkpoint(source)
    if tokenizer is None:
        found = Tokenizer(own) if own and (own / "tokenizer.json").is_file() else None
        return found, frozenset(end_tokens(own) if own else ())
    if not isinstance(tokenizer, str | os.PathLike):
        raise TypeError(
            f"tokenizer must be a hub name or a folder, got {type(tokenizer).__name__}."
        )
    folder = locate_tokenizer(tokenizer)
    return Tokenizer(folder), frozenset(end_tokens(own or folder))
