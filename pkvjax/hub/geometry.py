"""The attention geometry in a config's fields, under the names that each family gives them."""

import re
from typing import Any

from pkvjax.hub.config import Config

_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_transformer_layers")
_HIDDEN = ("hidden_size", "n_embd", "d_model", "model_dim")
_Q_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "num_query_heads")
_KV_HEADS = (
    "num_key_value_heads",
    "num_kv_heads",
    "n_kv_heads",
    "n_head_kv",
    "kv_n_heads",
    "num_query_groups",
    "num_attention_groups",
)
_HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels", "d_head", "dim_head", "head_size")
_LAYER_TYPES = (
    "layer_types",
    "layers_block_type",
    "attention_layers",
    "block_types",
    "attn_layers",
)

_SLIDING = {"sliding_attention", "local"}
# Chunked attention is a mask over ordinary keys and values, and no sliding window.
_FULL = {"full_attention", "attention", "global", "chunked_attention"}

_LATENT = "multi-head latent attention (MLA)"
_RECURRENT = "linear-attention or state-space layers"
_PER_LAYER = "per-layer head counts or sizes"
_UNSUPPORTED_FIELDS = {
    "kv_lora_rank": _LATENT,
    "qk_rope_head_dim": _LATENT,
    "is_encoder_decoder": "an encoder-decoder's cross-attention",
    "cross_attention_layers": "cross-attention layers",
    "num_kv_shared_layers": "layers that share their keys and values",
    "use_cla": "layers that share their keys and values",
    "total_ut_steps": "layers that run several times",
    "block_configs": _PER_LAYER,
}
_RECURRENT_FIELD = re.compile(
    r"mamba|^ssm_|^linear_(attn|conv|key|num)|^(state_size|attn_type_list|hybrid_override_pattern)$"
)
_RECURRENT_MODEL = re.compile("mamba|rwkv|xlstm")


def read_geometry(config: Config) -> dict[str, Any]:
    """The arguments of `CacheSpec`, or an error that names what a paged cache cannot hold."""
    _refuse_other_caches(config)
    _refuse_uneven_layers(config)
    num_layers = config.integer(*_LAYERS)
    q_heads = config.integer(*_Q_HEADS)
    kv_heads = _kv_heads(config, q_heads)
    head_dim = _head_dim(config, q_heads)
    if q_heads % kv_heads:
        raise config.error(
            f"{config.find(*_Q_HEADS)} ({q_heads}) must be a multiple of "
            f"{config.find(*_KV_HEADS) or 'the KV heads'} ({kv_heads})"
        )
    if config.integer("v_head_dim", default=head_dim) != head_dim:
        raise _unsupported(config, "keys and values of different sizes", "v_head_dim")
    usual = {"head_dim": head_dim, "key_value_heads": kv_heads, "attention_heads": q_heads}
    for name in config.fields:
        variant = re.fullmatch(rf"(?:num_)?(?:global|swa)_(?:num_)?({'|'.join(usual)})", name)
        if variant and config.get(name) not in (None, usual[variant[1]]):
            raise _unsupported(config, _PER_LAYER, name)
    return {
        "num_layers": num_layers,
        "num_q_heads": q_heads,
        "num_kv_heads": kv_heads,
        "head_dim": head_dim,
        "windows": _windows(config, num_layers),
    }


def _unsupported(config: Config, what: str, evidence: str) -> ValueError:
    model = config.get("model_type") or "this model"
    return config.error(f"{model} has {what} ({evidence}), which a KVCache cannot hold")


def _refuse_other_caches(config: Config) -> None:
    for name, what in _UNSUPPORTED_FIELDS.items():
        if config.get(name):
            raise _unsupported(config, what, name)
    if others := sorted(set(_layer_types(config) or ()) - _SLIDING - _FULL):
        recurrent = re.search("linear|mamba|hybrid|conv|recurrent", " ".join(others))
        what = f"a hybrid with {_RECURRENT}" if recurrent else "layers that are not plain attention"
        raise _unsupported(config, what, f"{config.find(*_LAYER_TYPES)} lists {', '.join(others)}")
    if _RECURRENT_MODEL.search(config.get("model_type") or ""):
        raise _unsupported(config, _RECURRENT, "model_type")
    if config.get("layer_types") is None:
        for name in config.fields:
            if _RECURRENT_FIELD.search(name) and config.get(name):
                raise _unsupported(config, _RECURRENT, name)


def _refuse_uneven_layers(config: Config) -> None:
    for name in (*_Q_HEADS, *_KV_HEADS, *_HEAD_DIM):
        if isinstance(config.get(name), list):
            raise _unsupported(config, _PER_LAYER, name)
        per_layer = config.get(f"{name}_per_layer")
        if isinstance(per_layer, list) and any(size != config.get(name) for size in per_layer):
            raise _unsupported(config, _PER_LAYER, f"{name}_per_layer")
    overrides = config.section("per_layer_config")
    for layer in overrides.fields:
        for name in overrides.section(layer).fields:
            if re.search("head|window|hidden_size|skip", name):
                raise _unsupported(config, _PER_LAYER, f"per_layer_config sets {name}")


def _kv_heads(config: Config, q_heads: int) -> int:
    if config.flag("new_decoder_architecture"):  # Falcon 40B, whose multi_query means nothing
        return config.integer("num_kv_heads", "n_head_kv", default=q_heads)
    if config.find("multi_query") and not config.find("n_head_kv"):  # Falcon 7B, GPTBigCode
        return 1 if config.flag("multi_query") else q_heads
    if config.find("multi_query_attention"):  # ChatGLM
        grouped = config.flag("multi_query_attention")
        return config.integer("multi_query_group_num", default=1) if grouped else q_heads
    attention = config.section("attn_config")  # MPT, DBRX
    if attention.get("attn_type") == "multiquery_attention":
        return 1
    if attention.find("kv_n_heads") and attention.get("attn_type") != "multihead_attention":
        return attention.integer("kv_n_heads")
    if not config.find(*_KV_HEADS):
        for name in config.fields:
            if re.search("(kv|key_value).*(head|group)|head.*kv", name) and config.get(name):
                raise config.error(f"cannot tell what {name} means; set num_key_value_heads")
    return config.integer(*_KV_HEADS, default=q_heads)


def _head_dim(config: Config, q_heads: int) -> int:
    if config.find(*_HEAD_DIM):
        return config.integer(*_HEAD_DIM)
    hidden = config.integer(*_HIDDEN)
    if hidden < q_heads:
        raise config.error(f"{config.find(*_HIDDEN)} ({hidden}) is too small for {q_heads} heads")
    return hidden // q_heads


def _layer_types(config: Config) -> list[str] | None:
    types = config.get(*_LAYER_TYPES)
    if types is None:
        return None
    if not isinstance(types, list | tuple) or not all(isinstance(kind, str) for kind in types):
        raise config.error(f"{config.find(*_LAYER_TYPES)} must be a list of names, got {types!r}")
    return list(types)


def _windows(config: Config, num_layers: int) -> tuple[int | None, ...]:
    types = _layer_types(config)
    if types is not None and len(types) != num_layers:
        raise config.error(
            f"{config.find(*_LAYER_TYPES)} lists {len(types)} layers, "
            f"but {config.find(*_LAYERS)} is {num_layers}"
        )
    names = ("sliding_window", "sliding_window_size", *(("window_size",) if types else ()))
    if config.get(*names) in (None, 0, -1):
        return (None,) * num_layers
    window = config.integer(*names)
    if types is not None:
        return tuple(window if kind in _SLIDING else None for kind in types)
    if not config.flag("use_sliding_window", default=True):
        return (None,) * num_layers
    for name in config.fields:
        if re.search("window_(pattern|layers)|global_att|interleave", name) and config.get(name):
            raise config.error(f"cannot tell which layers {name} gives a window; set layer_types")
    return (window,) * num_layers
