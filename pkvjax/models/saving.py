"""A model's arrays as the tensors of a checkpoint or an adapter, brought to the host in chunks."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pkvjax._checks import positive_int
from pkvjax._sharding import least_of_all_processes
from pkvjax.hub.adapter import adapter_config
from pkvjax.hub.checkpoint import HEAD
from pkvjax.hub.factors import Factor
from pkvjax.hub.files import CONFIG, Location, check_location, has_adapter, has_weights
from pkvjax.hub.fp8 import SCALES, quantization_config, scales_shape
from pkvjax.hub.module_names import PREFIX, short_name, todays_name
from pkvjax.hub.origin import Place, Seed
from pkvjax.hub.source import Source
from pkvjax.hub.text_files import TOKENIZER, with_tokenizer
from pkvjax.hub.writing import Tensor, write_adapter, write_checkpoint
from pkvjax.layers import fp8
from pkvjax.layers.weights import DTYPES, Weight
from pkvjax.models.adapters import check_mergeable
from pkvjax.models.fingerprint import Fingerprint, join_samples, sample
from pkvjax.models.inventory import base_weights, projections, sites
from pkvjax.models.loading import stored_fingerprint
from pkvjax.models.quantizing import is_quantized
from pkvjax.models.replacing import folded, replacements
from pkvjax.ops.matrix import Matrix

_SCALE = np.dtype(np.float32)
_CHUNK_ELEMENTS = 1 << 20
_TRACED = "A model cannot be saved under jit or grad. Return it and save it outside."


def save_checkpoint(
    model: Any, folder: Location, tokenizer: Location | None, max_shard_bytes: int
) -> None:
    folder = _checked_folder(folder)
    max_shard_bytes = positive_int("max_shard_bytes", max_shard_bytes)
    model = folded(model)
    adapted = {site.weight: site for site in sites(model) if site.holder.lora is not None}
    # A weight's tensors are written one after another, and there may be hundreds.
    merge = functools.lru_cache(1)(lambda weight: adapted[weight].merged(model.mesh))
    merges = {weight: functools.partial(merge, weight) for weight in adapted}
    origin, pairs = model._architecture.origin, base_weights(model)
    tensors = [x for weight, array in pairs for x in _tensors(weight, array, merges.get(weight))]
    if check_mergeable(model) is not None:
        raise TypeError(_TRACED)
    files = origin.text_files
    if tokenizer is not None:
        files = with_tokenizer(files, origin.config, Source(tokenizer, anchor=TOKENIZER).text())
    config = origin.saved_config(model.dtype.name)
    if is_quantized(model):
        wide = [w.stacked() for w, x in pairs if w.inputs and not isinstance(x, Matrix)]
        names = [HEAD, *(name for weight in wide for name in weight.names), *origin.mtp]
        config["quantization_config"] = quantization_config(names)
    write = functools.partial(write_checkpoint, folder, config, files, max_shard_bytes, origin)
    _write_once(model, tensors, write)
    origin.remember(Place.of(folder / CONFIG))


def save_adapter(model: Any, folder: Location) -> None:
    folder, found = _checked_folder(folder), projections(model)
    loras = {
        name: site.holder.lora[short_name(name)]
        for name, (_, site) in found.items()
        if site.holder.lora is not None and short_name(name) in site.holder.lora
    }
    settings, tensors = {name: lora.settings for name, lora in loras.items()}, []
    for module, lora in loras.items():
        projection, rank = found[module][0], lora.settings.rank
        parts = Factor.pair(module, projection.shape, rank), projection.factors(rank)
        for factor, weight, variable in zip(*parts, (lora.lora_a, lora.lora_b), strict=True):
            [tensor] = _tensors(weight, variable.get_value())
            chunks = functools.partial(_as_stored, factor, tensor)
            stored = factor.stored_name(loras), factor.stored_shape
            tensors.append(Tensor(*stored, tensor.dtype, chunks))
    replaced = []
    for weight, array in replacements(model):
        for tensor in _tensors(weight.stacked(), array):
            if (module := tensor.name.removesuffix(".weight")) in loras:
                tensor = tensor._replace(name=f"{module}.base_layer.weight")
            else:
                replaced.append(tensor.name)
            tensors.append(tensor)
    if not settings:
        raise ValueError("The model has no LoRA to save. Call with_lora, or use save_pretrained.")
    for weight, array in base_weights(model):
        _check_array(weight, array)
    fingerprint, origin = Fingerprint.of_model(model), model._architecture.origin
    name, revision, is_multimodal = None, None, origin.has_multimodal_lora
    if (base := _find_base(model, fingerprint, folder)) is not None:
        name, revision, is_multimodal = base.name, base.revision, base.is_multimodal
    else:
        _check_untrained(model, fingerprint)
    config = adapter_config(settings, found, replaced, name, revision, is_multimodal=is_multimodal)
    tensors = [x._replace(name=PREFIX + todays_name(x.name, is_multimodal)) for x in tensors]
    about = config, fingerprint, base and base.folder, origin
    _write_once(model, tensors, functools.partial(write_adapter, folder, *about))


def _as_stored(factor: Factor, tensor: Tensor) -> Iterator[np.ndarray]:
    yield np.ascontiguousarray(factor.to_stored(np.concatenate(list(tensor.chunks()))))


def _find_base(model: Any, fingerprint: Fingerprint, folder: Path) -> Place | None:
    """A checkpoint that holds the weights under the model's LoRA, for an adapter in `folder`."""
    is_base, origin = functools.partial(_holds, model, fingerprint), model._architecture.origin
    places = [
        x for x in origin.known(Place) if x.folder == folder.resolve() or not has_adapter(x.folder)
    ]
    places.sort(key=lambda place: place.is_multimodal != origin.has_multimodal_lora)
    if has_weights(folder):
        if not is_base(beside := Place.of(folder / CONFIG)):
            raise FileExistsError(
                f"{folder} holds weights that are not this adapter's base model, and loading would "
                "apply the adapter on top of them. Save it to a folder of its own."
            )
        places = [*(x for x in places if x.is_multimodal == beside.is_multimodal), beside]
    return next(filter(is_base, places), None)


def _holds(model: Any, fingerprint: Fingerprint, place: Place) -> bool:
    try:
        return fingerprint.is_cast_of(stored_fingerprint(model, place.folder))
    except (OSError, ValueError):  # it is gone, or holds a model of other shapes
        return False


def _check_untrained(model: Any, fingerprint: Fingerprint) -> None:
    """An adapter may name no base only if the weights are as they were loaded or drawn."""
    origin, arrays = model._architecture.origin, dict(base_weights(model))
    places = origin.known(Place)
    if taken := next((x for x in places if _holds(model, fingerprint, x)), None):
        raise ValueError(
            f"The base model, {taken.name}, holds another adapter, which loading would apply too. "
            "Move that one to a folder of its own, or replace it by saving there."
        )
    if any(not has_weights(x.folder) for x in places if x.sample):
        own = Fingerprint.of_sample(
            arrays, join_samples({w: _sample(x) for w, x in arrays.items()})
        )
        alike = [
            x
            for x in places
            if x.sample and own.is_cast_of(Fingerprint.of_sample(arrays, x.sample))
        ]
        # One that is still there has been compared in full.
        if alike and not any(has_weights(x.folder) for x in alike):
            problem = f"{alike[0].name} is gone, so the adapter names no base model"
            warnings.warn(f"{problem}. Load it with adapter=.", stacklevel=4)
            return
    if any(fingerprint.is_cast_of(Fingerprint.of_seed(model, x)) for x in origin.known(Seed)):
        return
    if narrow := next((w for w, x in arrays.items() if w.float32 and x.dtype != np.float32), None):
        raise ValueError(
            f"{narrow.names[0]} must stay float32, but was cast to {arrays[narrow].dtype}, so the "
            "weights under this LoRA are not those of its base. Cast the loaded model with "
            "model.astype, not jax.tree.map, or call save_pretrained, which saves all of this one."
        )
    source, other = "that from_config drew", ", or quantized" * is_quantized(model)
    if isinstance(origin.place, Place):
        source, other = f"of {origin.place.name}", f"{other}, or that folder was overwritten"
    raise ValueError(
        f"The weights under this LoRA are not those {source}: they were trained or merged"
        f"{other}. An adapter alone would lose them. Call save_pretrained, "
        "which saves all of the model. To make adapters for changed weights, save those before "
        "with_lora."
    )


def _sample(array: Any) -> Any:
    whole = jax.tree.map(_on_one_device, array)
    with jax.set_mesh(None):
        return jax.jit(sample)(whole)


def _check_array(weight: Weight, array: Any) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(array)):
        raise TypeError(_TRACED)
    if array.shape != weight.shape or array.dtype not in DTYPES:
        raise ValueError(
            f"The array for {weight.names[0]} is {array.dtype}{list(array.shape)}, but must be "
            f"{list(weight.shape)} in float32, bfloat16 or float16 to be saved."
        )


def _tensors(weight: Weight, array: Any, compute: Callable[[], Any] | None = None) -> list[Tensor]:
    """The tensors that `array` fuses. `compute` gives an array to save in its place."""
    _check_array(weight, array)
    if not isinstance(array, Matrix):
        return _of_one_array(weight, array.dtype, compute or (lambda: array))
    values = _of_one_array(weight, array.values.dtype, lambda: array.values)
    by_row = _of_one_array(fp8.scales_of(weight, array.block), _SCALE, lambda: array.scales)

    def scales(of: Tensor, rows: Tensor) -> Tensor:
        def chunks() -> Iterator[np.ndarray]:
            blocks = fp8.in_blocks(of.name, np.concatenate(list(rows.chunks())), array.block)
            yield weight.turned(blocks) if weight.is_stacked else blocks

        return Tensor(of.name + SCALES, scales_shape(of.shape), _SCALE, chunks)

    return values + list(map(scales, values, by_row))


def _of_one_array(weight: Weight, dtype: np.dtype, whole: Callable[[], Any]) -> list[Tensor]:
    def expert(index: int) -> Any:
        return whole()[index]

    if weight.stack is None or weight.is_stacked:
        return _unfused(weight, dtype, whole)
    return [
        tensor
        for i in range(weight.stack.experts)
        for tensor in _unfused(weight.expert(i), dtype, functools.partial(expert, i))
    ]


def _unfused(weight: Weight, dtype: np.dtype, get_array: Callable[[], Any]) -> list[Tensor]:
    destinations = weight.destinations().astype(np.int32)

    def chunks(indices: np.ndarray) -> Iterator[np.ndarray]:
        whole = _on_one_device(get_array())
        whole = np.asarray(whole).T if weight.depthwise else whole
        step = max(_CHUNK_ELEMENTS // math.prod(whole.shape[1:]), 1)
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


def _write_once(model: Any, tensors: list[Tensor], write: Callable[[list[Tensor]], None]) -> None:
    """Writes `tensors` in the first of the processes that share a model.

    All of them must fetch every tensor, in order, even if the writer has failed.
    """
    mesh = _mesh_of(model.vocabulary.embedding.get_value())
    if mesh is None or len(mesh.local_devices) == mesh.size:
        write(tensors)
        return
    unsent, is_saved = list(tensors), False
    in_turn = [tensor._replace(chunks=lambda: unsent.pop(0).chunks()) for tensor in tensors]
    try:
        if mesh.devices.flat[0].process_index == jax.process_index():
            write(in_turn)
        is_saved = True
    finally:
        for tensor in unsent:
            next(tensor.chunks())
        is_saved = bool(least_of_all_processes(int(is_saved), mesh))
    if not is_saved:
        raise OSError("The first process of the mesh could not save. Its own error says why.")


def _checked_folder(folder: Any) -> Path:
    check_location("folder", folder, "a path")
    path = Path(folder).expanduser()
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"folder is {path}, which is a file. Give a folder to save into.")
    return path
