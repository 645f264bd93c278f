"""A model's arrays as the tensors of a checkpoint or an adapter, brought to the host in chunks."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from operator import getitem
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pkvjax._checks import positive_int
from pkvjax._sharding import least_of_all_processes
from pkvjax.hub.adapter import adapter_config
from pkvjax.hub.checkpoint import Checkpoint
from pkvjax.hub.files import (
    ADAPTER_CONFIG,
    Location,
    Source,
    has_weights,
    no_tokenizer,
    other_tokenizer,
    text_files,
)
from pkvjax.hub.writing import Tensor, write_adapter, write_checkpoint
from pkvjax.models.adapters import adapters, merged_weight, projections
from pkvjax.models.layers import is_linear
from pkvjax.models.skeleton import described
from pkvjax.models.weights import DTYPES, Weight

_CHUNK_ELEMENTS = 1 << 20


def save_checkpoint(
    model: Any, folder: Location, tokenizer: Location | None, max_shard_bytes: int
) -> None:
    folder = _checked_folder(folder)
    max_shard_bytes = positive_int("max_shard_bytes", max_shard_bytes)
    if (folder / ADAPTER_CONFIG).exists():
        raise FileExistsError(
            f"{folder} holds an adapter ({ADAPTER_CONFIG}), which loading would apply on top of "
            "the saved weights. Save to another folder."
        )
    origin, tensors = model._architecture.origin, _checkpoint_tensors(model, merge=True)
    files = origin.text_files
    if tokenizer is not None:
        source = Source(tokenizer, anchor="tokenizer.json").text()
        if "tokenizer.json" not in (files := text_files(source)):
            raise FileNotFoundError(no_tokenizer(source, other_tokenizer(source)))
    spellings = {"dtype"} | ({"torch_dtype"} & origin.config.keys())
    config = origin.config | dict.fromkeys(spellings, model.dtype.name)
    with _sent_to_writer(model, tensors) as sent:
        if sent:
            write_checkpoint(folder, sent, config, files, max_shard_bytes)


def save_adapter(model: Any, folder: Location) -> None:
    folder, found = _checked_folder(folder), adapters(model)
    if not found:
        raise ValueError("The model has no LoRA to save. Call with_lora, or use save_pretrained.")
    if has_weights(folder):
        _check_is_base(model, folder)
    settings, tensors = {}, []
    for name, (projection, lora) in found.items():
        settings[name] = lora.settings
        a, b = projection.factors(lora.settings.rank)
        tensors += _tensors(a, lora.lora_a.get_value()) + _tensors(b, lora.lora_b.get_value())
    origin, has_experts = model._architecture.origin, model._architecture.router is not None
    names = list(projections(model))
    config = adapter_config(settings, names, origin.name, origin.revision, has_experts)
    with _sent_to_writer(model, tensors) as sent:
        if sent:
            write_adapter(folder, sent, config)


def _checkpoint_tensors(model: Any, *, merge: bool) -> list[Tensor]:
    tensors = []
    for plan, node in described(model):
        if not is_linear(node):
            tensors += _tensors(plan, node)
            continue
        compute = None
        if merge and node.lora is not None:
            compute = functools.partial(merged_weight, node, model.mesh)
        tensors += _tensors(plan.weight.get_value(), node.weight.get_value(), compute)
        if node.bias is not None:
            tensors += _tensors(plan.bias.get_value(), node.bias.get_value())
    return tensors


def _tensors(weight: Weight, array: Any, compute: Callable[[], Any] | None = None) -> list[Tensor]:
    """The tensors that `array` fuses. `compute` gives an array to save in its place."""
    if isinstance(array, jax.core.Tracer):
        raise TypeError("A model cannot be saved under jit or grad. Return it and save it outside.")
    if array.shape != weight.shape or array.dtype not in DTYPES:
        raise ValueError(
            f"The array for {weight.names[0]} is {array.dtype}{list(array.shape)}, but must be "
            f"{list(weight.shape)} in float32, bfloat16 or float16 to be saved."
        )
    if weight.stack is None or weight.is_stacked:
        return _unfused(weight, array.dtype, compute or (lambda: array))
    return [
        tensor
        for i in range(weight.stack.experts)
        for tensor in _unfused(weight.expert(i), array.dtype, functools.partial(getitem, array, i))
    ]


def _unfused(weight: Weight, dtype: np.dtype, get_array: Callable[[], Any]) -> list[Tensor]:
    destinations = weight.destinations().astype(np.int32)

    def chunks(indices: np.ndarray) -> Iterator[np.ndarray]:
        whole = _on_one_device(get_array())
        step = max(_CHUNK_ELEMENTS // math.prod(weight.shape[1:]), 1)
        for start in range(0, len(indices), step):
            # A JAX array keeps the copy that it gave to the host, so only slices are asked for one.
            chunk = jax.device_get(_take(whole, indices[start : start + step]))
            yield weight.turned(chunk[:, destinations]) if weight.is_stacked else chunk

    shapes = weight.tensors
    ends = np.cumsum([shape[0] for shape in shapes.values()])
    indices = np.arange(weight.shape[0], dtype=np.int32) if weight.is_stacked else destinations
    return [
        Tensor(name, shape, dtype, functools.partial(chunks, part))
        for (name, shape), part in zip(shapes.items(), np.split(indices, ends[:-1]), strict=True)
    ]


def _take(array: Any, rows: np.ndarray) -> Any:
    if isinstance(array, np.ndarray):
        return array[rows]
    with jax.set_mesh(None):
        return _take_on_device(array, jax.device_put(rows, array.sharding))


_take_on_device = jax.jit(lambda array, rows: array.at[rows].get(mode="promise_in_bounds"))


def _on_one_device(array: Any) -> Any:
    if (mesh := _mesh_of(array)) is None:
        return array
    return jax.device_put(array, NamedSharding(mesh, P())).addressable_data(0)


def _mesh_of(array: Any) -> Mesh | None:
    return getattr(getattr(array, "sharding", None), "mesh", None)


@contextlib.contextmanager
def _sent_to_writer(model: Any, tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Gives `tensors` to the first of the processes that share a model, and none to the others.

    All of them must fetch every tensor, in order, even if the writer has failed.
    """
    mesh = _mesh_of(model.vocabulary.embedding.get_value())
    if mesh is None or len(mesh.local_devices) == mesh.size:
        yield tensors
        return
    unsent, is_saved = list(tensors), False
    in_turn = [tensor._replace(chunks=lambda: unsent.pop(0).chunks()) for tensor in tensors]
    try:
        yield in_turn if mesh.devices.flat[0].process_index == jax.process_index() else []
        is_saved = True
    finally:
        for tensor in unsent:
            next(tensor.chunks())
        is_saved = bool(least_of_all_processes(int(is_saved), mesh))
    if not is_saved:
        raise OSError("The first process of the mesh could not save. Its own error says why.")


def _check_is_base(model: Any, folder: Path) -> None:
    """Loading applies an adapter to the weights beside it, which may have it merged in already."""
    checkpoint, adapted = Checkpoint(folder), {f"{name}.weight" for name in adapters(model)}

    def starts_alike(tensor: Tensor) -> bool:
        ours, theirs = next(tensor.chunks()), next(checkpoint.chunks(tensor.name))
        return np.array_equal(ours[: len(theirs)], theirs[: len(ours)].astype(ours.dtype))

    tensors = [each for each in _checkpoint_tensors(model, merge=False) if each.name in adapted]
    if not all(tensor.name in checkpoint and starts_alike(tensor) for tensor in tensors):
        raise FileExistsError(
            f"{folder} holds weights that are not this adapter's base model, and loading would "
            "apply the adapter on top of them. Save it to a folder of its own."
        )


def _checked_folder(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise TypeError(f"folder must be a path, got {folder!r:.80}.")
    path = Path(folder).expanduser()
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"folder is {path}, which is a file. Give a folder to save into.")
    return path
