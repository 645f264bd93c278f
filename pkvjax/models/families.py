"""How each family departs from Llama, and the architecture that a config then describes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax

from pkvjax.attention.dispatch import check_implementation
from pkvjax.cache.spec import CacheSpec
from pkvjax.hub.config import Config
from pkvjax.models.key_bias import KeyBias
from pkvjax.models.rope import Rope, read_rope

Implementation = Literal["pallas", "xla"] | None

_gelu_tanh = functools.partial(jax.nn.gelu, approximate=True)
# These run inside a kernel too, where the exact gelu and the relu of `jax.nn` cannot.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_new": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
    "relu": lambda x: jax.lax.select(x <= 0, jax.lax.full_like(x, 0), x),
}


@dataclasses.dataclass(frozen=True)
class Family:
    """What a model type implies. `options` are the config fields that it heeds and others don't."""

    class_name: str
    options: tuple[str, ...] = ()
    qkv_bias: bool = False
    qk_norm: bool = False
    prefused: bool = False  # the checkpoint has qkv_proj and gate_up_proj
    norm_offset: float = 0.0  # added to every norm's weight
    scaled_embedding: bool = False
    output_norms: bool = False  # attention's and the MLP's outputs are normalised too


_gemma = functools.partial(Family, norm_offset=1.0, scaled_embedding=True)
_GEMMA3_OPTIONS = (
    "attention_bias",
    "hidden_activation",
    "query_pre_attn_scalar",
    "final_logit_softcapping",
)
FAMILIES = {
    "llama": Family("LlamaForCausalLM", ("attention_bias", "mlp_bias")),
    "mistral": Family("MistralForCausalLM"),
    "ministral": Family("MinistralForCausalLM"),
    "qwen2": Family("Qwen2ForCausalLM", qkv_bias=True),
    "qwen3": Family("Qwen3ForCausalLM", ("attention_bias",), qk_norm=True),
    "phi3": Family("Phi3ForCausalLM", ("partial_rotary_factor",), prefused=True),
    "gemma": _gemma("GemmaForCausalLM", ("attention_bias",)),
    "gemma2": _gemma(
        "Gemma2ForCausalLM", (*_GEMMA3_OPTIONS, "attn_logit_softcapping"), output_norms=True
    ),
    "gemma3_text": _gemma("Gemma3ForCausalLM", _GEMMA3_OPTIONS, output_norms=True, qk_norm=True),
}
_CLASS_NAMES = {family.class_name.lower() for family in FAMILIES.values()}
_CLASS_NAMES.add("gemma3forconditionalgeneration")  # of which the text model is loaded


@dataclasses.dataclass(frozen=True)
class Norm:
    """The settings that a model's RMS norms share."""

    eps: float
    offset: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionSettings:
    """Everything static about one attention layer."""

    hidden_size: int
    num_q_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None
    scale: float | None
    soft_cap: float | None
    qkv_bias: bool
    out_bias: bool
    qk_norm: Norm | None
    implementation: Implementation

    @property
    def use_kernels(self) -> bool:
        return self.implementation != "xla"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """Everything static about a model. Equal architectures share their compiled code."""

    family: Family
    spec: CacheSpec
    attention: tuple[AttentionSettings, ...] = dataclasses.field(repr=False)  # one for each layer
    ropes: tuple[Rope, ...] = dataclasses.field(repr=False)
    vocab_size: int
    hidden_size: int
    mlp_size: int
    mlp_bias: bool
    activation: str
    norm: Norm
    tied: bool
    logit_cap: float | None
    max_context: int
    key_bias: KeyBias = dataclasses.field(default_factory=KeyBias, compare=False, repr=False)


def read_architecture(config: Config, implementation: Implementation) -> Architecture:
    """The architecture in `config`, or an error that names what `CausalLM` cannot run."""
    check_implementation(implementation)
    family = _read_family(config)
    spec = CacheSpec.from_config(config)
    heeded = dataclasses.replace(config, fields={name: config.get(name) for name in family.options})
    hidden_size = config.integer("hidden_size")
    max_positions = config.integer("max_position_embeddings")
    norm = Norm(config.number("rms_norm_eps"), family.norm_offset)
    activation = heeded.get("hidden_activation") or config.get("hidden_act")
    if family.scaled_embedding and not family.output_norms and activation == "gelu":
        activation = "gelu_pytorch_tanh"  # what the first Gemma's files mean by it
    if activation not in ACTIVATIONS:
        raise config.error(
            f"the activation {activation!r} is not supported; use {', '.join(ACTIVATIONS)}"
        )
    scalar = heeded.optional_number("query_pre_attn_scalar")
    layer_types = config.get("layer_types") or ["full_attention"] * spec.num_layers
    if "chunked_attention" in layer_types:
        raise config.error("layer_types lists chunked_attention, which is not supported")
    ropes = {
        kind: read_rope(_rope_parameters(config, family, kind), spec.head_dim, max_positions)
        for kind in set(layer_types)
    }
    attention = tuple(
        AttentionSettings(
            hidden_size=hidden_size,
            num_q_heads=spec.num_q_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            window=window,
            scale=None if scalar is None else scalar**-0.5,
            soft_cap=heeded.optional_number("attn_logit_softcapping"),
            qkv_bias=family.qkv_bias or heeded.flag("attention_bias"),
            out_bias=heeded.flag("attention_bias"),
            qk_norm=norm if family.qk_norm else None,
            implementation=implementation,
        )
        for window in spec.windows
    )
    return Architecture(
        family=family,
        spec=spec,
        attention=attention,
        ropes=tuple(ropes[kind] for kind in layer_types),
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=config.integer("intermediate_size"),
        mlp_bias=heeded.flag("mlp_bias"),
        activation=activation,
        norm=norm,
        tied=_holds_throughout(config, "tie_word_embeddings"),
        logit_cap=heeded.optional_number("final_logit_softcapping"),
        max_context=min(rope.limit or _context(config, max_positions) for rope in ropes.values()),
    )


def _read_family(config: Config) -> Family:
    written = config.outer.get("model_type")
    model_type = config.get("model_type") if written in (*FAMILIES, "gemma3") else written
    class_names = config.outer.get("architectures") or []
    if not isinstance(class_names, list):
        raise config.error(f"architectures must be a list of names, got {class_names!r}")
    if model_type not in FAMILIES or any(str(n).lower() not in _CLASS_NAMES for n in class_names):
        raise config.error(
            f"CausalLM cannot run model_type {written!r}"
            + (f" with architectures {class_names}" if class_names else "")
            + f"; it runs the causal language models of {', '.join(FAMILIES)}"
        )
    if config.get("quantization_config"):
        method = config.section("quantization_config").get("quant_method")
        raise config.error(
            f"the checkpoint is quantized (quantization_config with quant_method {method!r}); "
            "load one with float32, bfloat16 or float16 weights"
        )
    if config.get("use_bidirectional_attention"):
        raise config.error("use_bidirectional_attention is set, but CausalLM is causal")
    if not _holds_throughout(config, "is_causal", default=True):
        raise config.error("is_causal is false, but CausalLM is causal")
    return FAMILIES[model_type]


def _holds_throughout(config: Config, flag: str, default: bool = False) -> bool:
    """A multimodal model's own config can turn a flag of its decoder off too."""
    outer = dataclasses.replace(config, fields=config.outer)
    return config.flag(flag, default) and outer.flag(flag, default=True)


def _rope_parameters(config: Config, family: Family, layer_type: str) -> Config:
    parameters = config.section("rope_parameters")
    if parameters.find(layer_type):
        parameters = parameters.section(layer_type)
    partial = parameters.number("partial_rotary_factor", default=1.0)
    if partial != 1 and "partial_rotary_factor" not in family.options:
        raise config.error(f"{family.class_name} has no partial_rotary_factor, but it is {partial}")
    return parameters


def _context(config: Config, max_positions: int) -> int:
    """YaRN is often switched on in a config whose max_position_embeddings stays as it was."""
    parameters = config.section("rope_parameters")
    if parameters.get("rope_type") != "yarn":
        return max_positions
    original = parameters.integer("original_max_position_embeddings")
    return max(max_positions, int(original * parameters.number("factor", default=1.0)))
