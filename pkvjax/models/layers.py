"""The dense pieces of a decoder. Each holds `Weight`s until it is materialised."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from pkvjax._sharding import Split
from pkvjax.models.families import ACTIVATIONS, Architecture, Norm
from pkvjax.models.matmul import Activation, Operands, epilogue, fused_matmul, matmul, rms_norm
from pkvjax.models.weights import Weight


def parameter(weight: Weight) -> nnx.Param:
    """A parameter that holds the description of its array, for now."""
    return nnx.Param(weight)


class RMSNorm(nnx.Module):
    """Normalises the last axis, in float32."""

    def __init__(self, name: str, features: int, settings: Norm) -> None:
        self.settings = settings
        self.weight = parameter(
            Weight((f"{name}.weight",), (features,), initial=1 - settings.offset)
        )

    def __call__(self, x: Float[Array, "... features"]) -> Float[Array, "... features"]:
        return rms_norm(x, self.weight[...], self.settings)


class Linear(nnx.Module):
    """The linear layers `names` of a checkpoint as one matmul. `Weight` describes the layout."""

    def __init__(
        self,
        names: list[str],
        sections: tuple[int, ...],
        inputs: int,
        *,
        bias: bool,
        split_axis: int,
        use_kernel: bool,
        groups: int = 1,
    ) -> None:
        weights = tuple(f"{name}.weight" for name in names)
        biases = tuple(f"{name}.bias" for name in names)
        bias_axis = 0 if split_axis == 0 else None
        self.split_axis, self.use_kernel = split_axis, use_kernel
        self.weight = parameter(Weight(weights, sections, inputs, groups, split_axis))
        self.bias = parameter(Weight(biases, sections, None, groups, bias_axis)) if bias else None

    def __call__(
        self,
        x: Float[Array, "tokens inputs"],
        over: tuple[str, ...] = (),
        *,
        norm: RMSNorm | None = None,
        activation: Activation | None = None,
        residual: Float[Array, "tokens outputs"] | None = None,
    ) -> Float[Array, "tokens outputs"]:
        """The layer on `norm(x)`, gated and added to `residual`, in one kernel where it can be.

        `over` names the mesh axes that divide the inputs, under `shard_map`.
        """
        gain, settings = (None, None) if norm is None else (norm.weight[...], norm.settings)
        multiply = functools.partial(fused_matmul if self.use_kernel else matmul, norm=settings)
        if self.bias is None and not over:
            return multiply(Operands(x, self.weight[...], gain, residual), activation=activation)
        y = multiply(Operands(x, self.weight[...], gain))
        y = jax.lax.psum(y, over) if over else y
        y = y if self.bias is None else y + self.bias[...][None, :]
        return epilogue(y, activation, residual)


def project(
    layer: Callable[..., Array],
    x: Float[Array, "tokens inputs"],
    over: tuple[str, ...] = (),
    *,
    norm: RMSNorm | None = None,
    activation: Activation | None = None,
    residual: Float[Array, "tokens outputs"] | None = None,
) -> Float[Array, "tokens outputs"]:
    """Calls a `Linear`, or a module such as `nnx.LoRA` that a user has put in its place.

    Such a module stands for the matmul and the bias alone, so nothing is fused into it.
    """
    if isinstance(layer, Linear):
        return layer(x, over, norm=norm, activation=activation, residual=residual)
    # An adapter's parameters may be wider than the weights that it wraps.
    nodes = jax.tree.leaves(layer, is_leaf=lambda node: isinstance(node, Linear))
    dtype = next((node.weight.dtype for node in nodes if isinstance(node, Linear)), x.dtype)
    return epilogue(layer(x if norm is None else norm(x)).astype(dtype), activation, residual)


def weight_specs(module: nnx.Module, split: Split) -> Any:
    """How the weights of `module` are divided. Those of all but linear layers are whole."""

    def specs(node: Any) -> Any:
        if not isinstance(node, Linear):
            return P()
        axis = node.split_axis
        return jax.tree.map(lambda x: split.spec(axis if axis < x.ndim else None), node)

    return jax.tree.map(specs, module, is_leaf=lambda node: isinstance(node, Linear))


class GatedMLP(nnx.Module):
    """`down(activation(gate(x)) * up(x))` of a normed x. The rows of gate and up alternate."""

    def __init__(self, name: str, architecture: Architecture) -> None:
        hidden, width = architecture.hidden_size, architecture.mlp_size
        linear = functools.partial(
            Linear, bias=architecture.mlp_bias, use_kernel=architecture.attention[0].use_kernels
        )
        parts = ["gate_up"] if architecture.family.prefused else ["gate", "up"]
        names = [f"{name}.{part}_proj" for part in parts]
        self.activation = architecture.activation
        self.gate_up = linear(names, (width, width), hidden, split_axis=0, groups=width)
        self.down = linear([f"{name}.down_proj"], (hidden,), width, split_axis=1)

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        over: tuple[str, ...] = (),
        *,
        norm: RMSNorm,
        residual: Float[Array, "tokens hidden"] | None = None,
    ) -> Float[Array, "tokens hidden"]:
        gated = project(self.gate_up, x, norm=norm, activation=ACTIVATIONS[self.activation])
        return project(self.down, gated, over, residual=residual)
