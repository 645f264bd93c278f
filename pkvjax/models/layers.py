"""The dense pieces of a decoder. Each holds `Weight`s until it is materialised."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pkvjax._sharding import Split
from pkvjax.models.families import ACTIVATIONS, Architecture, Norm
from pkvjax.models.weights import Weight


def parameter(weight: Weight) -> nnx.Param:
    """A parameter that holds the description of its array, for now."""
    return nnx.Param(weight)


def project(
    x: Float[Array, "*tokens inputs"],
    matrix: Float[Array, "outputs inputs"],
    dtype: DTypeLike | None = None,
) -> Float[Array, "*tokens outputs"]:
    """`x @ matrix.T`, in true float32 for float32 weights."""
    if x.shape[:-1] == (1,) and jax.default_backend() == "gpu":
        # For one token XLA's reduction reads the matrix faster than its matrix product does.
        terms = matrix.astype(jnp.float32) * x.astype(matrix.dtype).astype(jnp.float32)
        return terms.sum(axis=1).astype(dtype or matrix.dtype)[None]
    return jax.lax.dot_general(
        x.astype(matrix.dtype),
        matrix,
        (((x.ndim - 1,), (1,)), ((), ())),
        precision=jax.lax.Precision.HIGHEST if matrix.dtype == jnp.float32 else None,
        preferred_element_type=dtype,
    )


class Linear(nnx.Module):
    """The linear layers `names` of a checkpoint as one product. `Weight` describes the layout."""

    def __init__(
        self,
        names: list[str],
        sections: tuple[int, ...],
        inputs: int,
        *,
        bias: bool,
        split_axis: int,
        groups: int = 1,
    ) -> None:
        weights = tuple(f"{name}.weight" for name in names)
        biases = tuple(f"{name}.bias" for name in names)
        bias_axis = 0 if split_axis == 0 else None
        self.split_axis = split_axis
        self.weight = parameter(Weight(weights, sections, inputs, groups, split_axis))
        self.bias = parameter(Weight(biases, sections, None, groups, bias_axis)) if bias else None

    def __call__(
        self, x: Float[Array, "tokens inputs"], over: tuple[str, ...] = ()
    ) -> Float[Array, "tokens outputs"]:
        """`over` names the mesh axes that divide the inputs, under `shard_map`."""
        y = project(x, self.weight[...])
        y = jax.lax.psum(y, over) if over else y
        return y if self.bias is None else y + self.bias[...][None, :]


def weight_specs(module: nnx.Module, split: Split) -> Any:
    """How the weights of `module` are divided. Those of all but linear layers are whole."""

    def specs(node: Any) -> Any:
        if not isinstance(node, Linear):
            return P()
        axis = node.split_axis
        return jax.tree.map(lambda x: split.spec(axis if axis < x.ndim else None), node)

    return jax.tree.map(specs, module, is_leaf=lambda node: isinstance(node, Linear))


class RMSNorm(nnx.Module):
    """Normalises the last axis, in float32."""

    def __init__(self, name: str, features: int, settings: Norm) -> None:
        self.settings = settings
        self.weight = parameter(
            Weight((f"{name}.weight",), (features,), initial=1 - settings.offset)
        )

    def __call__(self, x: Float[Array, "... features"]) -> Float[Array, "... features"]:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.settings.eps)
        gain = self.weight[...].astype(jnp.float32) + self.settings.offset
        return (wide * jnp.broadcast_to(gain, x.shape)).astype(x.dtype)


class GatedMLP(nnx.Module):
    """`down(activation(gate(x)) * up(x))`, with the rows of gate and up taking turns."""

    def __init__(self, name: str, architecture: Architecture) -> None:
        hidden, width, bias = architecture.hidden_size, architecture.mlp_size, architecture.mlp_bias
        parts = ["gate_up"] if architecture.family.prefused else ["gate", "up"]
        names = [f"{name}.{part}_proj" for part in parts]
        self.activation = architecture.activation
        self.gate_up = Linear(names, (width, width), hidden, bias=bias, split_axis=0, groups=width)
        self.down = Linear([f"{name}.down_proj"], (hidden,), width, bias=bias, split_axis=1)

    def __call__(
        self, x: Float[Array, "tokens hidden"], over: tuple[str, ...] = ()
    ) -> Float[Array, "tokens hidden"]:
        both = self.gate_up(x)
        pairs = both.reshape(len(x), both.shape[1] // 2, 2).astype(jnp.float32)
        return self.down(ACTIVATIONS[self.activation](pairs[..., 0]) * pairs[..., 1], over)
