"""Reading a model's parts from the fields of a config that all families spell alike."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from pkvjax.cache.spec import CacheSpec, LayerSpec
from pkvjax.hub.config import Config
from pkvjax.hub.geometry import delta_rule_sizes
from pkvjax.hub.origin import Origin
from pkvjax.layers.attention import AttentionSettings
from pkvjax.layers.delta_rule import DeltaRuleSettings
from pkvjax.layers.latent_attention import LatentSettings
from pkvjax.layers.mixer import MixerSettings
from pkvjax.layers.mlp import MLPSettings
from pkvjax.layers.moe.experts import MixtureSettings
from pkvjax.layers.moe.router import RouterSettings
from pkvjax.models.architecture import Architecture
from pkvjax.models.decoder import LayerSettings, NormNames
from pkvjax.models.rope_scaling import read_rope, yarn_gain
from pkvjax.ops.matmul import ACTIVATIONS
from pkvjax.ops.norm import Norm
from pkvjax.ops.rope import Rope
from pkvjax.pages.state import invariant

_LLAMA_NORMS = NormNames()


@dataclasses.dataclass(frozen=True)
class Reader:
    """Each method reads a part as Llama has it. Its keywords say how a family differs."""

    config: Config
    class_name: str
    batch_invariant: bool

    @functools.cached_property
    def spec(self) -> CacheSpec:
        spec = CacheSpec.from_config(self.config)
        if not (self.batch_invariant and spec.states):
            return spec
        return dataclasses.replace(spec, states=tuple(x and invariant(x) for x in spec.states))

    @property
    def hidden_size(self) -> int:
        return self.config.integer("hidden_size")

    def norm(self, *, offset: float = 0.0) -> Norm:
        return Norm(self.config.number("rms_norm_eps"), offset)

    def attention(self, *, bias: bool = False, **differences: Any) -> AttentionSettings:
        """Attention with the first layer's sizes. `decoder` gives each its own, and its window."""
        differences = {"qkv_bias": bias, "out_bias": bias, **differences}
        return AttentionSettings(
            hidden_size=self.hidden_size,
            num_q_heads=self.spec.num_q_heads,
            num_kv_heads=self.spec.layers[0].num_kv_heads,
            head_dim=self.spec.layers[0].head_dim,
            **differences,
        )

    def latent_attention(self) -> AttentionSettings:
        """Attention as DeepSeek-V3 has it."""
        config, rope = self.config, self.config.section("rope_parameters")
        key_dim, rope_dim = config.integer("qk_nope_head_dim"), config.integer("qk_rope_head_dim")
        scale = (key_dim + rope_dim) ** -0.5
        if rope.get("rope_type") != "default" and rope.get("mscale_all_dim"):
            scale *= yarn_gain(rope.number("factor"), rope.number("mscale_all_dim")) ** 2
        return LatentSettings(
            **vars(self.attention(bias=config.flag("attention_bias"), scale=scale)),
            latent_dim=config.integer("kv_lora_rank"),
            key_dim=key_dim,
            rope_dim=rope_dim,
            value_dim=config.integer("v_head_dim"),
            q_rank=None if config.get("q_lora_rank") is None else config.integer("q_lora_rank"),
            norm=Norm(1e-6),  # whatever rms_norm_eps is
            interleaved=config.flag("rope_interleave"),
        )

    def delta_rule(self, **differences: Any) -> DeltaRuleSettings:
        """Gated DeltaNet as Qwen3.5 has it."""
        return DeltaRuleSettings(
            hidden_size=self.hidden_size,
            activation=self._activation(),
            norm=self.norm(),
            **delta_rule_sizes(self.config),
            **differences,
        )

    def mlp(
        self, width: str = "intermediate_size", *, activation: str | None = None, **differences: Any
    ) -> MLPSettings:
        """`width` names the field that holds it."""
        return MLPSettings(
            hidden_size=self.hidden_size,
            activation=self._activation(activation),
            width=self.config.integer(width),
            **differences,
        )

    def _activation(self, activation: str | None = None) -> str:
        activation = activation or self.config.get("hidden_act")
        if activation not in ACTIVATIONS:
            raise self.config.error(
                f"the activation {activation!r} is not supported; use {', '.join(ACTIVATIONS)}"
            )
        return activation

    def router(self, name: str, experts: str, top_k: str, **differences: Any) -> RouterSettings:
        """`experts` and `top_k` name the fields that hold them."""
        config = self.config
        sizes: Any = {"num_experts": config.integer(experts), "top_k": config.integer(top_k)}
        router = RouterSettings(name=name, **sizes, **differences)
        groups, top_groups = router.groups, router.top_groups
        if router.num_experts % groups or top_groups > groups:
            raise config.error(
                f"n_group is {groups}, but must divide {experts} ({router.num_experts}) and be at "
                f"least topk_group ({top_groups})"
            )
        if router.top_k > (most := router.num_experts // groups * top_groups):
            raise config.error(
                f"{top_k} is {router.top_k}, but a token has only {most} experts to choose from"
            )
        return router

    def mixture(
        self, mlp: MLPSettings, router: RouterSettings, width: str, **differences: Any
    ) -> MixtureSettings:
        """Experts that are like `mlp`, but have the width in the field `width`."""
        fields: Any = vars(mlp) | {"width": self.config.integer(width)} | differences
        return MixtureSettings(router=router, **fields)

    def decoder(
        self,
        attention: AttentionSettings,
        mlp: MLPSettings,
        *,
        recurrent: MixerSettings | None = None,
        norm: Norm | None = None,
        norm_names: NormNames = _LLAMA_NORMS,
        partial_rope: bool = False,
        embedding_gain: float = 1.0,
        logit_cap: float | None = None,
        logit_gain: float = 1.0,
        vary: Callable[[int, LayerSettings], LayerSettings] = lambda index, layer: layer,
    ) -> Architecture:
        """A model whose layers have these parts, each with its own sizes, window and RoPE.

        A layer with a state has the mixer `recurrent`. `vary` makes any other change to a layer.
        """
        config, norm = self.config, norm or self.norm()
        layer_types = config.get("layer_types") or ["full_attention"] * self.spec.num_layers
        if "chunked_attention" in layer_types:
            raise config.error("layer_types lists chunked_attention, which is not supported")
        kinds = list(zip(layer_types, self.spec.layers, strict=True))
        attending = {(kind, spec) for kind, spec in kinds if spec.state is None}
        ropes = {kind: self._rope(*kind, partial_rope) for kind in attending}

        def layer(index: int, spec: LayerSpec) -> LayerSettings:
            sizes: Any = {"num_kv_heads": spec.num_kv_heads, "head_dim": spec.head_dim}
            if spec.borrows_from is not None:
                sizes |= {"kv_parts": 0, "projections": ("q_proj",)}
            own = dataclasses.replace(attention, window=spec.window, **sizes)
            return LayerSettings(
                mixer=own if recurrent is None or spec.state is None else recurrent,
                rope=ropes.get(kinds[index]),
                mlp=mlp,
                norm=norm,
                norm_names=norm_names,
                spec=spec,
                lends_as=index if index in self.spec.borrows else None,
            )

        layers = tuple(vary(i, layer(i, spec)) for i, spec in enumerate(self.spec.layers))
        limits = [rope.limit or self._context() for rope in ropes.values()]
        return Architecture(
            class_name=self.class_name,
            spec=self.spec,
            layers=layers,
            vocab_size=config.integer("vocab_size"),
            hidden_size=self.hidden_size,
            norm=norm,
            embedding_gain=embedding_gain,
            tied=config.holds_throughout("tie_word_embeddings"),
            logit_cap=logit_cap,
            logit_gain=logit_gain,
            max_context=min(limits or [self._context()]),
            origin=Origin.of(config, self.class_name),
        )

    def _rope_parameters(self, layer_type: str) -> Config:
        parameters = self.config.section("rope_parameters")
        return parameters.section(layer_type) if parameters.find(layer_type) else parameters

    def _rope(self, layer_type: str, spec: LayerSpec, may_be_partial: bool) -> Rope:
        parameters = self._rope_parameters(layer_type)
        partial = parameters.number("partial_rotary_factor", default=1.0)
        if partial != 1 and not may_be_partial and parameters.get("rope_type") != "proportional":
            raise self.config.error(
                f"{self.class_name} has no partial_rotary_factor, but it is {partial}"
            )
        max_positions = self.config.integer("max_position_embeddings")
        rope = read_rope(parameters, spec.head_dim - (spec.latent_dim or 0), max_positions)
        if self.batch_invariant and rope.original:
            # A long row's first tokens would be scored by other frequencies than they were drawn.
            reason = "With batch_invariant, longrope is supported up to its original context"
            return Rope(rope.frequencies, rope.gain, rope.original, reason)
        return rope

    def _context(self) -> int:
        """YaRN is often switched on in a config whose max_position_embeddings stays as it was."""
        max_positions = self.config.integer("max_position_embeddings")
        parameters = self._rope_parameters("full_attention")
        if parameters.get("rope_type") != "yarn":
            return max_positions
        original = parameters.integer("original_max_position_embeddings")
        return max(max_positions, int(original * parameters.number("factor", default=1.0)))
