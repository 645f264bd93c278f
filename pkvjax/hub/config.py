"""Reading a model's config into the fields of its decoder.

transformers' config classes supply the defaults and translate the spellings of older releases.
A model type that they do not know is read as it is written: no remote code is ever run.
"""

import copy
import dataclasses
import math
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from pkvjax.hub._transformers import quiet_transformers
from pkvjax.hub.files import CONFIG, read_json
from pkvjax.hub.generation_config import GENERATION_CONFIG, end_ids
from pkvjax.hub.source import Source, refuse_revision

_NESTED = ("text_config", "llm_config", "language_config")
# Said once for a whole multimodal model, and true of its decoder too.
_INHERITED = ("dtype", "torch_dtype", "quantization_config", "is_encoder_decoder")
_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads")
_MAX_LAYERS = 10_000
_TIED = "tie_word_embeddings"
_LAYER_TYPES = ("full_attention", "sliding_attention")


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of a decoder, with getters whose errors name the file and the field.

    Each getter takes the spellings of one field, and reads the first that is not null.
    """

    origin: str
    fields: Mapping[str, Any]
    outer: Mapping[str, Any]  # the whole config as written, of which the decoder may be a part

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.origin}: {message}")

    def find(self, *names: str) -> str | None:
        return next((name for name in names if self.fields.get(name) is not None), None)

    def get(self, *names: str) -> Any:
        name = self.find(*names)
        return None if name is None else self.fields[name]

    def integer(self, *names: str, default: int | None = None) -> int:
        value = self.number(*names, default=default)
        if value != int(value):
            raise self.error(f"{self.find(*names)} must be a whole number, got {value!r}")
        return int(value)

    def number(self, *names: str, default: float | None = None) -> float:
        value = self.get(*names)
        if value is None:
            if default is None:
                raise self.error(f"{names[0]} is missing")
            return default
        if not is_positive(value):
            raise self.error(f"{self.find(*names)} must be a positive number, got {value!r}")
        return float(value)

    def layer_count(self, *names: str) -> int:
        if (count := self.integer(*names)) > _MAX_LAYERS:
            raise self.error(f"{self.find(*names)} is {count}, above the limit of {_MAX_LAYERS}")
        return count

    def optional_number(self, name: str) -> float | None:
        return None if self.get(name) is None else self.number(name)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name)
        if value not in (None, False, True):
            raise self.error(f"{name} must be true or false, got {value!r}")
        return default if value is None else bool(value)

    def holds_throughout(self, flag: str, default: bool = False) -> bool:
        """A multimodal model's own config can turn a flag of its decoder off too."""
        outer = dataclasses.replace(self, fields=self.outer)
        return self.flag(flag, default) and outer.flag(flag, default=True)

    def section(self, name: str) -> "Config":
        """The object under `name`, which is empty if there is none."""
        fields = self.get(name) or {}
        if not isinstance(fields, Mapping):
            raise self.error(f"{name} must be an object, got {fields!r}")
        return Config(f"{self.origin}, in {name}", fields, self.outer)


def is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def read_config(source: Any, revision: str | None = None) -> Config:
    """Read a transformers config, a dict, a folder, a config.json or a hub name."""
    if isinstance(source, str | os.PathLike):
        source = Source(source, revision)
    else:
        refuse_revision(revision, f"config is a {type(source).__name__}")
    if isinstance(source, Config):
        return source
    if isinstance(source, Source):
        path = source.config()
        origin, written = str(path), read_json(path)
    elif isinstance(source, Mapping):
        origin, written = "config", dict(source)
    elif hasattr(source, "to_dict") and not isinstance(source, type):
        origin, written = type(source).__name__, source.to_dict()
    else:
        raise TypeError(
            "config must be a transformers config, a dict, a folder or a hub name, "
            f"got {type(source).__name__}"
        )
    written = copy.deepcopy(written)
    _restate_rope(Config(origin, written, written))
    fields = _decoder_fields(Config(origin, copy.deepcopy(written), written))
    inherited = {
        name: written[name] for name in _INHERITED if not fields.get(name) and name in written
    }
    return Config(origin, _as_a_text_model({**fields, **inherited}, written), written)


def _as_a_text_model(fields: dict[str, Any], outer: Mapping[str, Any]) -> dict[str, Any]:
    """Mistral 3 and Qwen3-VL tie their heads by their own flag. The latter's decoder is Qwen3's."""
    if (kind := outer.get("model_type")) in ("mistral3", "qwen3_vl", "qwen3_vl_moe"):
        usual = kind == "mistral3" or (outer.get("text_config") or {}).get(_TIED, False)
        fields[_TIED] = outer.get(_TIED, usual)
    if (kind := fields.get("model_type")) in ("qwen3_vl_text", "qwen3_vl_moe_text"):
        # For text, the sections of its multimodal RoPE all have the same position.
        rope = {name: x for name, x in fields["rope_parameters"].items() if "mrope" not in name}
        fields |= {"model_type": kind.replace("_vl", "").removesuffix("_text")}
        fields |= {"rope_parameters": rope} | ({"norm_topk_prob": True} if "moe" in kind else {})
    return fields


def end_tokens(folder: Path) -> tuple[int, ...]:
    """The ids that end a text: those of generation_config.json, or else of config.json."""
    sources: list[tuple[object, Mapping[str, Any]]] = []
    if (path := folder / GENERATION_CONFIG).is_file():
        sources.append((path, read_json(path)))
    if (folder / CONFIG).is_file():
        config = read_config(folder)
        sources += [(config.origin, config.outer), (config.origin, config.fields)]
    given = (end_ids(x, origin) for origin, x in sources if x.get("eos_token_id") is not None)
    return next(given, ())


def _restate_rope(config: Config) -> None:
    """Give RoPE by layer type, in place, where it is written in a way that its class misreads.

    OLMo 3 and Gemma 3 stretch only their full layers. Their classes drop a flat `rope_parameters`,
    a scaling named by `type`, and the `rope_theta` of OLMo's sliding layers. What is restated here
    is also what a save writes, so transformers then runs the same model.
    """
    model_type = config.get("model_type")
    if model_type not in ("olmo3", "gemma3", "gemma3_text"):
        return
    config = config.section("text_config") if config.find("text_config") else config
    given, scaling = config.section("rope_parameters"), config.section("rope_scaling").fields
    flat = {name: value for name, value in given.fields.items() if name not in _LAYER_TYPES}
    is_olmo, theta = model_type == "olmo3", config.get("rope_theta")
    if not (flat or "type" in scaling or (is_olmo and theta)):
        return
    full, sliding = (dict(given.section(kind).fields) for kind in _LAYER_TYPES)
    if full.get("rope_type", "default") == "default":  # perhaps as a class has filled it in
        full |= flat
    full |= scaling
    if full.get("rope_type", "default") == "default":
        full["rope_type"] = full.get("type", "default")
    if is_olmo and "rope_theta" in flat:
        sliding["rope_theta"] = flat["rope_theta"]
    sliding.setdefault("rope_type", "default")
    local_theta = theta if is_olmo else config.get("rope_local_base_freq")
    for rope, value in ((full, theta), (sliding, local_theta)):
        if value is not None:
            rope.setdefault("rope_theta", value)
    fields = typing.cast(dict[str, Any], config.fields)
    for name in ("rope_scaling", "rope_theta", "rope_local_base_freq"):
        fields.pop(name, None)
    fields["rope_parameters"] = {"full_attention": full, "sliding_attention": sliding}


def _decoder_fields(config: Config) -> dict[str, Any]:
    """The fields of the decoder within `config`, with its class's defaults where it has a class."""
    fields = dict(config.fields)
    model_type = fields.get("model_type", "")
    if not isinstance(model_type, str):
        raise config.error(f"model_type must be a string, got {model_type!r}")
    if model_type == "mistral" and fields.get("layer_types"):
        model_type = fields["model_type"] = "ministral"  # as transformers reads such a file
    if model_type == "kimi_k2":
        model_type = fields["model_type"] = "deepseek_v3"  # whose code it names as its own
    nested = config.find(*_NESTED)
    decoder = config.section(nested) if nested else config
    _check_sizes(decoder)
    with quiet_transformers() as transformers:
        if model_type not in transformers.CONFIG_MAPPING or nested in _NESTED[1:]:
            return _decoder_fields(decoder) if nested else fields
        config_class = transformers.CONFIG_MAPPING[model_type]
        if nested and nested not in config_class.sub_configs:
            return _decoder_fields(decoder)
        held_back = _prepare(fields[nested] if nested else fields)
        _respell(fields, config_class, transformers.CONFIG_MAPPING)
        instance = _instantiate(config_class, fields, config)
        if not instance.is_encoder_decoder:
            instance = instance.get_text_config(decoder=True)
        return {**_fields_of(instance), **held_back}


def _check_sizes(config: Config) -> None:
    """Name a bad size here, since a config class would divide by it or loop over it."""
    for name in (*_SIZES, "num_key_value_heads", "head_dim"):
        if config.find(name) and not isinstance(config.get(name), list):
            (config.layer_count if name == "num_hidden_layers" else config.integer)(name)


def _prepare(fields: dict[str, Any]) -> dict[str, Any]:
    """Restate, in place, what is valid but some class rejects. Returns the fields to put back."""
    held_back = {}
    if fields.get("head_dim") is None:
        fields.pop("head_dim", None)
    hidden, heads = fields.get("hidden_size"), fields.get("num_attention_heads")
    if isinstance(heads, int):
        if "num_key_value_heads" in fields and fields["num_key_value_heads"] is None:
            fields["num_key_value_heads"] = heads
        if isinstance(hidden, int) and "head_dim" in fields and hidden % heads:
            held_back["hidden_size"], fields["hidden_size"] = hidden, hidden + -hidden % heads
    if fields.get("model_type") == "mpt" and "attn_config" in fields:
        held_back["attn_config"] = fields.pop("attn_config")  # its class knows no grouped queries
    return held_back


def _respell(fields: dict[str, Any], config_class: Any, classes: Mapping[str, Any]) -> None:
    """Suit, in place, a class that tells 30 from 30.0 and null from absent. JSON does not."""
    for field in dataclasses.fields(config_class):
        name, kinds = field.name, typing.get_args(field.type) or (field.type,)
        value = fields.get(name)
        if type(value) in kinds or Any in kinds or isinstance(field.type, str):
            continue
        if value is None:
            fields.pop(name, None)
        elif type(value) is int and float in kinds:
            fields[name] = float(value)
        elif type(value) is float and value.is_integer() and int in kinds:
            fields[name] = int(value)
    for name, part_class in config_class.sub_configs.items():
        if isinstance(part := fields.get(name), dict):
            if (model_type := str(part.get("model_type"))) in classes:
                _respell(part, classes[model_type], classes)
            elif dataclasses.is_dataclass(part_class):
                _respell(part, part_class, classes)


def _instantiate(config_class: Any, fields: dict[str, Any], config: Config) -> Any:
    try:
        return config_class(**copy.deepcopy(fields))
    except (
        StrictDataclassError,
        ArithmeticError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        message = " ".join(str(error).split())
        raise config.error(f"not a valid {config_class.__name__}: {message}") from error


def _fields_of(instance: Any) -> dict[str, Any]:
    fields = instance.to_dict()
    for alias, name in instance.attribute_map.items():
        if name in fields:
            fields[alias] = fields[name]
    declared = {field.name for field in dataclasses.fields(instance)}
    if not declared & {"sliding_window", "layer_types"}:
        fields.pop("sliding_window", None)  # a leftover of a conversion, which the model ignores
    return fields
