"""LoRA adapters in PEFT's format: an adapter_config.json, and the tensors that it implies."""

import collections
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pkvjax.hub import module_names as names
from pkvjax.hub.checkpoint import EMBEDDING, HEAD, TensorFiles
from pkvjax.hub.config import Config
from pkvjax.hub.factors import Factor, Shape, factor_names, is_of_experts, pieces, stacked
from pkvjax.hub.files import ADAPTER_WEIGHTS, read_json
from pkvjax.hub.module_names import INNER, OLDER, PLAIN, is_named, short_names, spelled
from pkvjax.hub.source import Source

BASE_FINGERPRINT = "pkvjax.base"  # in the metadata of the weights, which PEFT ignores

_READ = {
    *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform"),
    *("target_parameters", "modules_to_save", "ensure_weight_tying"),
}
# These concern training or other kinds of layer, and leave a trained adapter's result as it is.
_HARMLESS = {
    *("auto_mapping", "inference_mode", "peft_version", "runtime_config", "task_type"),
    *("lora_dropout", "fan_in_fan_out", "layers_pattern", "merge_weights"),
    *("corda_config", "eva_config", "loftq_config", "megatron_core", "qalora_group_size"),
}
# The others, such as PiSSA, take the adapter's starting value out of the base model's weights.
_PLAIN_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal", "nora")
_MERGE = "Merge the adapter into its base model with PEFT's merge_and_unload, and load that"


class LoRASettings(NamedTuple):
    """Those of one projection, whose update is scaled by `alpha / rank`."""

    rank: int
    alpha: float


class Contents(NamedTuple):
    """What an adapter does to a model. `tensors` are named and laid out as `Factor` says."""

    settings: dict[str, LoRASettings]
    replaced: set[str]  # the tensors of the model that it has anew
    copies: set[str]  # an embedding or a head that PEFT saved unasked, and may be the base's own
    tensors: TensorFiles


class Adapter:
    """An adapter's files."""

    def __init__(self, source: Source) -> None:
        self._source, self.name, self.folder = source, source.name, source.folder
        path = source.adapter_config()
        fields = read_json(path)
        self._config = Config(str(path), fields, fields)

    def check_options(self) -> None:
        """Refuses by name any option, known or not, that might change what LoRA computes."""
        config = self._config
        if (kind := config.get("peft_type")) != "LORA":
            raise config.error(f"peft_type is {kind!r}, and only 'LORA' is supported. {_MERGE}")
        for name, value in config.fields.items():
            if name not in _READ | _HARMLESS and value and value != "none":
                given = f"{name} is {value!r:.80}" + (" (DoRA)" if name == "use_dora" else "")
                raise config.error(
                    f"{given}, which is not supported. {_MERGE}. A field that is only a note, and "
                    "no option of PEFT's, can be removed"
                )
        if (start := config.get("init_lora_weights")) not in _PLAIN_INITIALISATIONS:
            raise config.error(
                f"init_lora_weights is {start!r}, which is not supported because it may change "
                f"the base model's weights. {_MERGE}"
            )

    def base(self) -> Source:
        """The model that the adapter's config names."""
        name = self._config.get("base_model_name_or_path")
        fix = "Give the base model's name or folder, and this one as adapter="
        if not (name and isinstance(name, str)):
            raise self._config.error(f"base_model_name_or_path is {name!r}. {fix}")
        try:
            return Source(name, self._config.get("revision"))
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"{self._config.origin} names a base model that cannot be found: {error}. {fix}"
            ) from error

    def base_fingerprint(self) -> list[str] | None:
        """That of the weights which it was added to, if `save_adapter` has recorded it."""
        return self.tensors().metadata.get(BASE_FINGERPRINT, "").split() or None

    def tensors(self) -> TensorFiles:
        return TensorFiles([self._source.adapter_weights()], names.plain_name)

    def read(
        self,
        tensors: TensorFiles,
        projections: Mapping[str, Shape],
        weights: Mapping[str, Shape],
    ) -> Contents:
        """Checks its `tensors` against a model's, of which the `projections` can have LoRA."""
        tensors.check_dtypes()
        decoder, settings = self._settings(tensors, projections)
        by_stack = pieces(list(tensors), projections)
        apart = {piece: stack for stack, some in by_stack.items() for piece in some}
        settings |= {x.module: self._settings_of(x.module, decoder) for x in apart}
        matrices = {**projections, **{x.module: x.shape_in(projections[apart[x]]) for x in apart}}
        factors = {
            factor.stored_name(settings): factor
            for name, (rank, _) in settings.items()
            for factor in Factor.pair(name, matrices[name], rank)
        }
        # Older releases of PEFT took any module whose name merely ends like a listed one.
        replaced = {
            name
            for name in weights
            if self._is_saved(name, decoder, str.endswith if name in tensors else is_named)
        }
        copies = {name for name in (EMBEDDING, HEAD) if name in tensors} - replaced
        shapes = {name: factor.stored_shape for name, factor in factors.items()}
        self._check_shapes(tensors, shapes | {name: weights[name] for name in replaced | copies})
        for name, factor in factors.items():
            tensors.put(factor.name, factor.from_stored(tensors.pop(name)))
        for stack, some in by_stack.items():
            own = {piece: settings.pop(piece.module) for piece in some}
            scale, pairs = own[some[0]].alpha / own[some[0]].rank, {}
            for piece, (rank, alpha) in own.items():
                a, b = (tensors.pop(x).astype(np.float32) for x in factor_names(piece.module))
                pairs[piece] = a, b * (alpha / rank / scale)
            a, b = stacked(projections[stack], pairs)
            settings[stack] = LoRASettings(a.shape[1], a.shape[1] * scale)
            for name, array in zip(factor_names(stack), (a, b), strict=True):
                tensors.put(name, array)
        return Contents(settings, replaced, copies, tensors)

    def _check_shapes(self, tensors: TensorFiles, shapes: Mapping[str, Shape]) -> None:
        if differences := tensors.differences(shapes):
            base = self._config.get("base_model_name_or_path")
            raise ValueError(
                f"{self.folder / ADAPTER_WEIGHTS} does not fit this model and its own config; "
                f"{differences}. "
                f"Load the model that the adapter was made for{f', {base}' if base else ''}"
            )

    def _settings(
        self, tensors: TensorFiles, projections: Collection[str]
    ) -> tuple[str, dict[str, LoRASettings]]:
        """What its config calls the decoder, and the settings of the projections that it names."""
        # The config has the names of the model that PEFT saw, as a rule. Converters may have
        # renamed the tensors alone.
        stored = [name.removeprefix(names.PREFIX) for name in tensors.stored_names]
        usual = next((x for x in (INNER, OLDER) if any(n.startswith(x) for n in stored)), PLAIN)
        for decoder in (usual, INNER, OLDER, PLAIN):
            if targets := [x for x in projections if self._adapts(x, decoder, tensors)]:
                return decoder, {name: self._settings_of(name, decoder) for name in targets}
        if any(".experts." in name for name in stored):
            return usual, {}
        raise self._config.error(
            f"target_modules is {self._config.get('target_modules')!r}, but the model has "
            f"{', '.join(short_names(projections))}. Load the model that the adapter was made for"
        )

    def _adapts(self, projection: str, decoder: str, tensors: TensorFiles) -> bool:
        """Whether PEFT gives it LoRA. For mixtures its releases differ, so the file decides."""
        spellings = _spellings(projection, decoder)
        as_parameter = any(self._lists("target_parameters", x) for x in spellings)
        if is_of_experts(projection):
            return as_parameter and factor_names(projection.rpartition(".")[0])[0] in tensors
        is_stored = Factor(projection, False, ()).stored_name(()) in tensors
        if projection in names.ENDS and is_stored and self._config.flag("ensure_weight_tying"):
            return True
        if self._is_saved(f"{projection}.weight", decoder, is_named):
            return False
        is_target = as_parameter or self._targets(spellings)
        return is_target and (is_stored or not names.is_router(projection))

    def _is_saved(self, tensor: str, decoder: str, matches: Callable[[str, str], bool]) -> bool:
        """Whether it lies in one of the modules that the adapter holds whole."""
        listed = self._config.get("modules_to_save") or []
        if not (isinstance(listed, list) and all(isinstance(name, str) for name in listed)):
            raise self._config.error(f"modules_to_save must be a list of names, got {listed!r}")
        spellings = [spelled(tensor, decoder), names.todays_name(tensor, decoder != PLAIN)]
        modules = (module for name in spellings for module in names.modules_around(name))
        return any(matches(module, name) for module in modules for name in listed)

    def _targets(self, spellings: Sequence[str]) -> bool:
        modules = [name for name in spellings if not name.endswith(".weight")]
        if any(self._lists("exclude_modules", module) for module in modules):
            return False
        layer = re.search(r"layers\.(\d+)\.", modules[0])
        if self._config.get("target_modules") == "all-linear":
            return layer is not None
        chosen = self._config.get("layers_to_transform")
        if chosen not in (None, []):
            chosen = chosen if isinstance(chosen, list) else [chosen]
            if layer is None or int(layer[1]) not in chosen:
                return False
        return any(self._lists("target_modules", module) for module in modules)

    def _lists(self, field: str, module: str) -> bool:
        """A field is a regular expression for whole names, or a list of their last parts."""
        value = self._config.get(field) or []
        if isinstance(value, str):
            return self._matches(field, value, module)
        if not isinstance(value, list):
            raise self._config.error(f"{field} must be a list of names, got {value!r}")
        return any(is_named(module, name) for name in value)

    def _settings_of(self, module: str, decoder: str) -> LoRASettings:
        # PEFT gives an older adapter's tensors today's names, which its patterns may have.
        known = _spellings(module, decoder) + _spellings(module, INNER) * (decoder == OLDER)

        def field(usual: str, exceptions: str) -> tuple[Config, str]:
            section = self._config.section(exceptions)
            for pattern in section.fields:
                if any(self._matches(exceptions, rf"(.*\.)?({pattern})", x) for x in known):
                    return section, pattern
            return self._config, usual

        rank = Config.integer(*field("r", "rank_pattern"))
        alpha = Config.number(*field("lora_alpha", "alpha_pattern"))
        # Rank-stabilised LoRA scales by alpha / sqrt(rank).
        return LoRASettings(rank, alpha * rank**0.5 if self._config.flag("use_rslora") else alpha)

    def _matches(self, field: str, pattern: str, module: str) -> bool:
        try:
            return re.fullmatch(pattern, module) is not None
        except re.error as error:
            raise self._config.error(
                f"{field} holds {pattern!r}, which is no regular expression: {error}"
            ) from error


def _spellings(projection: str, decoder: str) -> list[str]:
    """What a config may call a projection, as a module or as a parameter."""
    module = spelled(projection, decoder)
    modules = dict.fromkeys((module, module.replace(names.MIXTRALS_MLP, names.MLP)))
    return [*modules, *(f"{name}.weight" for name in modules if not is_of_experts(name))]


def adapter_config(
    settings: Mapping[str, LoRASettings],
    projections: Collection[str],
    replaced: Collection[str],
    base: str | None,
    revision: str | None,
    *,
    is_multimodal: bool,
) -> dict[str, Any]:
    """The adapter_config.json for LoRA on some of a model's `projections`, and whole tensors."""
    [(usual, _)] = collections.Counter(settings.values()).most_common(1)
    modules, parameters = {}, {}
    for name, each in settings.items():
        todays = names.todays_name(name, is_multimodal)
        if is_of_experts(name):
            parameters[todays] = each
        elif names.is_router(name) and not name.endswith(".proj"):  # which is no linear layer
            parameters[f"{todays}.weight"] = each
        else:
            modules[todays] = each
    # Experts and towers have projections of the same short names.
    short, has_experts = short_names(modules), any(map(is_of_experts, projections))
    is_in_all_layers = all(x in settings for x in projections if short_names([x])[0] in short)
    names_experts = has_experts and not {"gate_proj", "up_proj", "down_proj"}.isdisjoint(short)
    are_exact = is_in_all_layers and not names_experts and not is_multimodal
    around = [names.modules_around(names.todays_name(name, is_multimodal)) for name in replaced]
    holders = {each[-1] for each in around}
    optional = {
        "target_parameters": list(parameters),
        "modules_to_save": sorted({next(filter(holders.__contains__, each)) for each in around}),
    }
    settings = modules | parameters
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "target_modules": short if are_exact else list(modules),
        **{field: value for field, value in optional.items() if value},
        "r": usual.rank,
        "lora_alpha": int(usual.alpha) if usual.alpha.is_integer() else usual.alpha,
        "rank_pattern": {name: s.rank for name, s in settings.items() if s.rank != usual.rank},
        "alpha_pattern": {name: s.alpha for name, s in settings.items() if s.alpha != usual.alpha},
    }
