"""One decoder layer, for every family."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from pkvjax._sharding import Split, num_shards
from pkvjax.cache.spec import LayerSpec
from pkvjax.layers.context import Context, Hidden
from pkvjax.layers.layer_inputs import InputGate
from pkvjax.layers.linear import RMSNorm, is_linear, project, weight_specs
from pkvjax.layers.mixer import MixerSettings
from pkvjax.layers.mlp import GatedMLP, MLPSettings
from pkvjax.layers.moe.experts import make_mlp
from pkvjax.layers.weights import Buffer, Weight
from pkvjax.ops.norm import Norm
from pkvjax.ops.rope import Rope
from pkvjax.pages.pool import Pool
from pkvjax.pages.state import RowState

Store = Pool | RowState | None  # None where a recurrent layer's rows all start in this batch


class NormNames(NamedTuple):
    """A checkpoint's names for any norms before the mixer and the MLP, and after them."""

    attention: str | None = "input_layernorm"
    mlp: str | None = "post_attention_layernorm"
    attention_out: str | None = None
    mlp_out: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSettings:
    """The parts of one decoder layer."""

    mixer: MixerSettings
    rope: Rope | None  # None in a recurrent layer
    mlp: MLPSettings
    norm: Norm
    norm_names: NormNames
    spec: LayerSpec
    lends_as: int | None  # its index, if later layers borrow its keys and values
    input_size: int | None = None  # of its per-layer input
    has_gain: bool = False  # a constant that scales its whole output
    branch_gain: float = 1.0  # on what the mixer and the MLP add to the stream


class DecoderLayer(nnx.Module):
    """A mixer, which is at `attention` whatever its kind, and an MLP or a mixture of experts.

    It has a `jit` of its own. Like layers are then traced and lowered once rather than once each,
    and an eager model compiles one layer rather than all of them.

    On a mesh each device runs its own heads and its own part of the MLP. Devices meet only to sum
    the outputs of the mixer and of the MLP.
    """

    def __init__(self, name: str, settings: LayerSettings, mesh: Mesh | None) -> None:
        mixer, names, size = settings.mixer, settings.norm_names, settings.input_size
        num_shards(mesh, **mixer.widths, **settings.mlp.widths)

        def norm(part: str | None) -> RMSNorm | None:
            return RMSNorm(f"{name}.{part}", mixer.hidden_size, settings.norm) if part else None

        self.mesh, self.rope = mesh, settings.rope
        self.spec, self.lends_as = settings.spec, settings.lends_as
        self.branch_gain = settings.branch_gain
        self.attention = mixer.make(name)
        self.mlp: Any = make_mlp(name, settings.mlp)
        self.attention_norm, self.mlp_norm = norm(names.attention), norm(names.mlp)
        self.attention_out_norm, self.mlp_out_norm = norm(names.attention_out), norm(names.mlp_out)
        self.input_gate = InputGate(name, settings.mlp, size, settings.norm) if size else None
        gain = Weight((f"{name}.layer_scalar",), (1,), initial=1.0)
        self.gain = Buffer(gain) if settings.has_gain else None
        paths = (path for path, module in nnx.iter_modules(self) if is_linear(module))
        self._linear_paths = tuple(".".join(map(str, path)) for path in paths)

    @jax.jit
    def __call__(self, x: Hidden, context: Context, store: Store) -> tuple[Hidden, Store]:
        """The layer's output, and its new store, or None if it borrows."""
        return self.without_jit(x, context, store)

    def without_jit(self, x: Hidden, context: Context, store: Store) -> tuple[Hidden, Store]:
        if context.backend.batch_invariant:
            self._check_linears("which is not batch-invariant", "batch_invariant=True")
        if self.mesh is None:
            return self._run(x, context, store)
        self._check_linears("whose weights cannot be divided over the model's mesh", "mesh=")
        split = Split.of_mesh(self.mesh)
        context = dataclasses.replace(context, over=split.over)
        heads, scores = split.head_specs((store, context.score_fn))
        whole = dataclasses.replace(jax.tree.map(lambda _: P(), context), score_fn=scores)
        arguments, specs = (self, x, context, store), (weight_specs(self, split), P(), whole, heads)
        written = heads if self.spec.borrows_from is None else None
        return split.run(DecoderLayer._run, arguments, specs, (P(), written))

    def _check_linears(self, fault: str, argument: str) -> None:
        for path in self._linear_paths:
            if not is_linear(layer := operator.attrgetter(path)(self)):
                raise TypeError(
                    f"A layer's {path} has been replaced by a {type(layer).__name__}, {fault}. "
                    f"Use model.with_lora, or make the model without {argument}."
                )

    def _run(self, x: Hidden, context: Context, store: Store) -> tuple[Hidden, Store]:
        mix = self.attention._mix
        if context.custom is not None:
            writes = self.spec.borrows_from is None
            mix = functools.partial(context.custom.mix, self.attention, writes=writes)
        heads, store = mix(x, context, self.attention_norm, store)
        layer_input = context.layer_input
        if context.only is not None:
            take = functools.partial(jnp.take, indices=context.only, axis=0, mode="clip")
            x, heads, layer_input = jax.tree.map(take, (x, heads, layer_input))
        then = self.mlp.gate_up if isinstance(self.mlp, GatedMLP) else None
        out = functools.partial(project, self.attention.out, heads, context, then=then)
        x = self._added(x, out, self.attention_out_norm, context)
        mlp = functools.partial(self.mlp, x, context, norm=self.mlp_norm)
        x = self._added(x, mlp, self.mlp_out_norm, context)
        if self.input_gate is not None and layer_input is not None:
            x += self.input_gate(x, layer_input)
        if self.gain is not None:
            x *= jax.lax.stop_gradient(self.gain[0])  # a buffer in transformers, so not trained
        return x, store

    def _added(
        self, x: Hidden, sublayer: Callable[..., Hidden], norm: RMSNorm | None, context: Context
    ) -> Hidden:
        """`x + norm(sublayer())`. If that is all, the epilogue of its last matmul adds `x`."""
        if norm is None and self.branch_gain == 1:
            return sublayer(residual=x)
        y = sublayer() if norm is None else norm(sublayer(), context)
        return context.backend.elementwise(lambda x, y: x + self.branch_gain * y, x, y)
