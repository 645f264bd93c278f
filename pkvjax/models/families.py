"""The model families, each with a function that reads its architecture from a config."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

from pkvjax.attention.dispatch import check_implementation
from pkvjax.hub.config import Config
from pkvjax.hub.fp8 import check_quantization
from pkvjax.layers.attention import AttentionSettings
from pkvjax.layers.mlp import MLPSettings
from pkvjax.layers.moe.experts import ClampedGate
from pkvjax.models.architecture import Architecture
from pkvjax.models.decoder import LayerSettings, NormNames
from pkvjax.models.reader import Reader
from pkvjax.ops.backend import Backend

_GEMMA_NORMS = NormNames(
    mlp="pre_feedforward_layernorm",
    attention_out="post_attention_layernorm",
    mlp_out="post_feedforward_layernorm",
)


def _llama(read: Reader) -> Architecture:
    attention = read.attention(bias=read.config.flag("attention_bias"))
    return read.decoder(attention, read.mlp(bias=read.config.flag("mlp_bias")))


def _mistral(read: Reader) -> Architecture:
    return read.decoder(read.attention(), read.mlp())


def _ministral3(read: Reader) -> Architecture:
    rope = read.config.section("rope_parameters")
    weight = rope.get("llama_4_scaling_beta") and rope.number("llama_4_scaling_beta")
    growth = (weight, rope.integer("original_max_position_embeddings")) if weight else None
    return read.decoder(read.attention(query_growth=growth), read.mlp())


def _mixtral(read: Reader) -> Architecture:
    router = read.router("gate", "num_local_experts", "num_experts_per_tok")
    names = {"name": "block_sparse_moe", "projections": ("w1", "w3"), "down_name": "w2"}
    mixture = read.mixture(read.mlp(), router, "intermediate_size", **names)
    return read.decoder(read.attention(), mixture)


def _granite(read: Reader) -> Architecture:
    config = read.config
    scale, gain = config.number("attention_multiplier"), config.number("residual_multiplier")
    return read.decoder(
        read.attention(bias=config.flag("attention_bias"), scale=scale),
        read.mlp(bias=config.flag("mlp_bias")),
        embedding_gain=config.number("embedding_multiplier"),
        logit_gain=1 / config.number("logits_scaling"),
        vary=lambda _, layer: replace(layer, branch_gain=gain),
    )


def _qwen2(read: Reader) -> Architecture:
    return read.decoder(read.attention(qkv_bias=True), read.mlp())


def _qwen3(read: Reader, **differences: Any) -> Architecture:
    attention = read.attention(bias=read.config.flag("attention_bias"), qk_norm=read.norm())
    return read.decoder(attention, read.mlp(), **differences)


def _qwen3_moe(read: Reader) -> Architecture:
    normalise = read.config.flag("norm_topk_prob")
    router = read.router("gate", "num_experts", "num_experts_per_tok", normalise=normalise)
    mixture = read.mixture(read.mlp(), router, "moe_intermediate_size")
    return _qwen3(read, vary=_in_sparse_layers(read.config, mixture))


def _in_sparse_layers(
    config: Config, mixture: MLPSettings
) -> Callable[[int, LayerSettings], LayerSettings]:
    step, dense = config.integer("decoder_sparse_step"), config.get("mlp_only_layers") or ()
    return lambda i, layer: layer if i in dense or (i + 1) % step else replace(layer, mlp=mixture)


def _qwen3_5(read: Reader) -> Architecture:
    return _qwen_hybrid(read, read.mlp())


def _qwen3_5_moe(read: Reader) -> Architecture:
    return _qwen_hybrid(read, _qwen_hybrid_mixture(read, normalise=True))


def _qwen3_next(read: Reader) -> Architecture:
    mixture = _qwen_hybrid_mixture(read, normalise=read.config.flag("norm_topk_prob"))
    return _qwen_hybrid(read, read.mlp(), fused=True, vary=_in_sparse_layers(read.config, mixture))


def _qwen_hybrid(
    read: Reader, mlp: MLPSettings, *, fused: bool = False, **differences: Any
) -> Architecture:
    """For text, the sections of its multimodal RoPE all have the same position."""
    config, norm = read.config, read.norm(offset=1.0)
    _require(config, "attn_output_gate", True)
    _require(config, "output_gate_type", "swish", "silu")
    attention = read.attention(bias=config.flag("attention_bias"), qk_norm=norm, gated=True)
    recurrent = read.delta_rule(fused=fused)
    return read.decoder(
        attention, mlp, recurrent=recurrent, norm=norm, partial_rope=True, **differences
    )


def _qwen_hybrid_mixture(read: Reader, *, normalise: bool) -> MLPSettings:
    router = read.router("gate", "num_experts", "num_experts_per_tok", normalise=normalise)
    mlp = read.mlp("shared_expert_intermediate_size")
    shared = {"shared": mlp, "shared_name": "shared_expert", "shared_gate": True}
    return read.mixture(mlp, router, "moe_intermediate_size", **shared)


def _phi3(read: Reader) -> Architecture:
    attention = read.attention(projections=("qkv_proj",))
    return read.decoder(attention, read.mlp(projections=("gate_up_proj",)), partial_rope=True)


def _gemma(read: Reader) -> Architecture:
    activation = read.config.get("hidden_act")
    return read.decoder(
        read.attention(bias=read.config.flag("attention_bias")),
        # Its files say "gelu" and mean the approximation.
        read.mlp(activation="gelu_pytorch_tanh" if activation == "gelu" else activation),
        norm=read.norm(offset=1.0),
        embedding_gain=read.hidden_size**0.5,
    )


def _gemma2(read: Reader) -> Architecture:
    return _later_gemma(read, soft_cap=read.config.optional_number("attn_logit_softcapping"))


def _gemma3(read: Reader) -> Architecture:
    return _later_gemma(read, qk_norm=read.norm(offset=1.0))


def _later_gemma(read: Reader, **attention: Any) -> Architecture:
    scalar = read.config.optional_number("query_pre_attn_scalar")
    scale = None if scalar is None else scalar**-0.5
    return read.decoder(
        read.attention(bias=read.config.flag("attention_bias"), scale=scale, **attention),
        read.mlp(activation=read.config.get("hidden_activation")),
        norm=read.norm(offset=1.0),
        norm_names=_GEMMA_NORMS,
        embedding_gain=read.hidden_size**0.5,
        logit_cap=read.config.optional_number("final_logit_softcapping"),
    )


def _gemma4(read: Reader) -> Architecture:
    config, norm = read.config, read.norm()
    input_size = None
    if config.get("hidden_size_per_layer_input"):
        input_size = config.integer("hidden_size_per_layer_input")
        if (rows := config.get("vocab_size_per_layer_input")) != config.integer("vocab_size"):
            raise config.error(f"vocab_size_per_layer_input is {rows}, but must equal vocab_size")

    def vary(index: int, layer: LayerSettings) -> LayerSettings:
        attention, mlp, borrows = layer.mixer, layer.mlp, layer.spec.borrows_from is not None
        assert isinstance(attention, AttentionSettings)
        if borrows and config.flag("use_double_wide_mlp"):
            mlp = replace(mlp, width=2 * mlp.width)
        if config.flag("enable_moe_block"):
            router = read.router("router", "num_experts", "top_k_experts", norm=norm)
            layout = {"shared": mlp, "beside_mlp": True, "stacked": True}
            mlp = read.mixture(mlp, router, "moe_intermediate_size", **layout)
        if not borrows and attention.window is None and config.flag("attention_k_eq_v"):
            attention = replace(attention, kv_parts=1, projections=("q_proj", "k_proj"))
        return replace(layer, mixer=attention, mlp=mlp, input_size=input_size, has_gain=True)

    return read.decoder(
        read.attention(bias=config.flag("attention_bias"), scale=1.0, qk_norm=norm, v_norm=norm),
        read.mlp(activation=config.get("hidden_activation")),
        norm_names=_GEMMA_NORMS,
        embedding_gain=read.hidden_size**0.5,
        logit_cap=config.optional_number("final_logit_softcapping"),
        vary=vary,
    )


def _smollm3(read: Reader) -> Architecture:
    has_rope = read.config.get("no_rope_layers")  # despite its name
    if not isinstance(has_rope, list) or len(has_rope) < read.spec.num_layers:
        raise read.config.error(f"no_rope_layers must have a flag for each layer, got {has_rope}")
    return read.decoder(
        read.attention(bias=read.config.flag("attention_bias")),
        read.mlp(bias=read.config.flag("mlp_bias")),
        vary=lambda i, x: x if has_rope[i] else replace(x, rope=x.rope and x.rope.stopped()),
    )


def _olmo(read: Reader) -> Architecture:
    attention = read.attention(bias=read.config.flag("attention_bias"), wide_qk_norm=read.norm())
    after_only = _GEMMA_NORMS._replace(attention=None, mlp=None)
    return read.decoder(attention, read.mlp(), norm_names=after_only)


def _youtu(read: Reader) -> Architecture:
    return read.decoder(read.latent_attention(), read.mlp())


def _deepseek_v3(read: Reader) -> Architecture:
    return _with_balanced_experts(read, read.latent_attention())


def _glm4_moe(read: Reader) -> Architecture:
    norm = read.norm() if read.config.flag("use_qk_norm") else None
    attention = read.attention(qkv_bias=read.config.flag("attention_bias"), qk_norm=norm)
    return _with_balanced_experts(read, attention, partial_rope=True)


def _glm4_moe_lite(read: Reader) -> Architecture:
    kinds = read.config.get("mlp_layer_types")
    if len(kinds) != read.spec.num_layers:
        raise read.config.error(f"mlp_layer_types must have an entry for each layer, got {kinds}")
    dense = [index for index, kind in enumerate(kinds) if kind != "sparse"]
    return _with_balanced_experts(read, read.latent_attention(), dense)


def _with_balanced_experts(
    read: Reader,
    attention: AttentionSettings,
    dense: Container[int] | None = None,
    **differences: Any,
) -> Architecture:
    """The mixture of DeepSeek-V3, in all layers but the `dense` ones."""
    config, mlp = read.config, read.mlp()
    usual = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    for name, value in usual.items():
        _require(config, name, value)
    router = read.router(
        "gate",
        "n_routed_experts",
        "num_experts_per_tok",
        scoring="sigmoid",
        normalise=config.flag("norm_topk_prob"),
        gain=config.number("routed_scaling_factor"),
        groups=config.integer("n_group", default=1),
        top_groups=config.integer("topk_group", default=1),
    )
    shared_width = config.integer("moe_intermediate_size") * config.integer("n_shared_experts")
    shared = replace(mlp, width=shared_width)
    mixture = read.mixture(mlp, router, "moe_intermediate_size", shared=shared)
    plain = range(config.get("first_k_dense_replace") or 0) if dense is None else dense
    differences["vary"] = lambda i, layer: layer if i in plain else replace(layer, mlp=mixture)
    return read.decoder(attention, mlp, **differences)


def _gpt_oss(read: Reader) -> Architecture:
    config = read.config
    mixture = read.mixture(
        read.mlp(bias=True),
        read.router("router", "num_local_experts", "num_experts_per_tok", bias=True),
        "intermediate_size",
        clamped_gate=ClampedGate(
            config.number("swiglu_alpha", default=1.702), config.number("swiglu_limit", default=7.0)
        ),
        stacked=True,
        transposed=True,
    )
    return read.decoder(read.attention(bias=config.flag("attention_bias"), sinks=True), mixture)


def _require(config: Config, name: str, *values: Any) -> None:
    """For a field that transformers ignores, though it could describe another model."""
    if config.get(name) not in (None, *values):
        raise config.error(f"{name} is {config.get(name)!r}, but only {values[0]!r} is supported")


# For each model_type, transformers' class and our reader.
FAMILIES: dict[str, tuple[str, Callable[[Reader], Architecture]]] = {
    "llama": ("LlamaForCausalLM", _llama),
    "mistral": ("MistralForCausalLM", _mistral),
    "ministral": ("MinistralForCausalLM", _mistral),
    "ministral3": ("Ministral3ForCausalLM", _ministral3),
    "mixtral": ("MixtralForCausalLM", _mixtral),
    "granite": ("GraniteForCausalLM", _granite),
    "qwen2": ("Qwen2ForCausalLM", _qwen2),
    "qwen3": ("Qwen3ForCausalLM", _qwen3),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _qwen3_moe),
    "qwen3_next": ("Qwen3NextForCausalLM", _qwen3_next),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", _qwen3_5),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", _qwen3_5_moe),
    "phi3": ("Phi3ForCausalLM", _phi3),
    "gemma": ("GemmaForCausalLM", _gemma),
    "gemma2": ("Gemma2ForCausalLM", _gemma2),
    "gemma3_text": ("Gemma3ForCausalLM", _gemma3),
    "gemma4_text": ("Gemma4ForCausalLM", _gemma4),
    "gemma4_unified_text": ("Gemma4UnifiedForCausalLM", _gemma4),
    "smollm3": ("SmolLM3ForCausalLM", _smollm3),
    "olmo2": ("Olmo2ForCausalLM", _olmo),
    "olmo3": ("Olmo3ForCausalLM", _olmo),
    "youtu": ("YoutuForCausalLM", _youtu),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _deepseek_v3),
    "glm4_moe": ("Glm4MoeForCausalLM", _glm4_moe),
    "glm4_moe_lite": ("Glm4MoeLiteForCausalLM", _glm4_moe_lite),
    "gpt_oss": ("GptOssForCausalLM", _gpt_oss),
}
# Of these the text model is loaded.
_MULTIMODAL = {
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    "mistral3": "Mistral3ForConditionalGeneration",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
}
_CLASS_NAMES = {class_name.lower() for class_name, _ in FAMILIES.values()}
_CLASS_NAMES |= {class_name.lower() for class_name in _MULTIMODAL.values()}


def read_architecture(config: Config, backend: Backend) -> Architecture:
    """The architecture in `config`, or an error that names what `CausalLM` cannot run."""
    check_implementation(backend.implementation)
    class_name, read = FAMILIES[_model_type(config)]
    _refuse_variants(config)
    return replace(read(Reader(config, class_name, backend.batch_invariant)), backend=backend)


def _model_type(config: Config) -> str:
    written = config.outer.get("model_type")
    is_known = written in (*FAMILIES, *_MULTIMODAL, "kimi_k2")
    model_type = config.get("model_type") if is_known else written
    class_names = config.outer.get("architectures") or []
    if not isinstance(class_names, list):
        raise config.error(f"architectures must be a list of names, got {class_names!r}")
    if model_type not in FAMILIES or any(str(n).lower() not in _CLASS_NAMES for n in class_names):
        raise config.error(
            f"CausalLM cannot run model_type {written!r}"
            + (f" with architectures {class_names}" if class_names else "")
            + f"; it runs the causal language models of {', '.join(FAMILIES)}"
        )
    return model_type


def _refuse_variants(config: Config) -> None:
    check_quantization(config)
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise config.error("use_bidirectional_attention is set, but CausalLM is causal")
    if not config.holds_throughout("is_causal", default=True):
        raise config.error("is_causal is false, but CausalLM is causal")
