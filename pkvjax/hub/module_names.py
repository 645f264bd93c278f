"""The names by which PEFT knows a model's modules."""

import re
from collections.abc import Iterable

from pkvjax.hub.checkpoint import HEAD, text_model_name
from pkvjax.hub.factors import EMBEDDING_MODULE, is_of_experts

PREFIX = "base_model.model."  # of every tensor's name
HEAD_MODULE = HEAD.removesuffix(".weight")
ENDS = EMBEDDING_MODULE, HEAD_MODULE
# transformers' names for the decoder: alone, in a multimodal model, and in one of older releases.
PLAIN, INNER, OLDER = "model.", "model.language_model.", "language_model.model."
# Mixtral's checkpoints keep a name that transformers has given up.
MIXTRALS_MLP, MLP = ".block_sparse_moe.", ".mlp."

_ROUTER = re.compile(r"\.(gate|router|router\.proj)$")
# PEFT's wrappers, and the adapter's own name, which a state dict that was saved by hand has.
_WRAPPERS = re.compile(r"\.default(?=\.|$)|\.modules_to_save|\.base_layer(?=\.weight$)")


def spelled(name: str, decoder: str) -> str:
    """A checkpoint's name, in a model whose decoder is called `decoder`."""
    if name.startswith(PLAIN):
        return decoder + name.removeprefix(PLAIN)
    return OLDER.removesuffix(PLAIN) + name if decoder == OLDER else name


def todays_name(name: str, is_multimodal: bool) -> str:
    return spelled(name, INNER if is_multimodal else PLAIN).replace(MIXTRALS_MLP, MLP)


def plain_name(tensor: str) -> str:
    """A tensor of an adapter's file, named as in a text model's checkpoint."""
    return _WRAPPERS.sub("", text_model_name(tensor.removeprefix(PREFIX)))


def is_named(module: str, name: str) -> bool:
    """Whether `name` is the whole of a module's dotted name, or its last parts."""
    return f".{module}".endswith(f".{name}")


def modules_around(name: str) -> list[str]:
    """Those that hold a tensor or a module, from the outermost."""
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]


def is_router(projection: str) -> bool:
    return _ROUTER.search(projection) is not None


def is_usual(projection: str) -> bool:
    """Whether it is a linear layer of the decoder, which is where LoRA goes by default."""
    return not (projection in ENDS or is_router(projection) or is_of_experts(projection))


def short_name(module: str) -> str:
    return module.rpartition(".")[2]


def short_names(modules: Iterable[str]) -> list[str]:
    return list(dict.fromkeys("experts." * is_of_experts(x) + short_name(x) for x in modules))
