"""Linear layers and norms, and how a mesh divides them."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from pkvjax._sharding import Split
from pkvjax.layers.context import Context
from pkvjax.layers.lora import ByToken, Update, is_updated, updates_of
from pkvjax.layers.weights import Quantized, Weight
from pkvjax.ops.backend import XLA, Backend
from pkvjax.ops.matmul import Activation, Operands, epilogue, matmul
from pkvjax.ops.matrix import Matrix
from pkvjax.ops.norm import Norm, rms_norm


def parameter(weight: Weight) -> nnx.Param:
    """A parameter that holds the description of its array, for now."""
    return nnx.Param(weight)


def matrix_of(variable: nnx.Variable) -> Matrix:
    """A stored weight, as operations take it."""
    return variable.get_value() if isinstance(variable, Quantized) else Matrix(variable[...])


class Divided(nnx.Module):
    """A module whose arrays a mesh divides along `split_axis`, if they have it."""

    split_axis: int | None
    inputs_axis: ClassVar[int] = 1  # of its matrices


class Adapted(Divided):
    """A module that can hold LoRA for one weight, which as a rule is its own."""

    by_token: ByToken | None = None  # set for one step, in which requests choose their adapters

    def __init__(self, split_axis: int | None = None) -> None:
        self.split_axis = split_axis
        self.lora: nnx.Dict | None = nnx.data(None)  # a `LoRA` for each of some projections

    def updates(self) -> list[Update]:
        """What LoRA adds to the weight."""
        return updates_of(self.lora, self.by_token)


class RMSNorm(Divided):
    """Normalises the last axis, in float32. With `split_axis=0`, a mesh divides that axis."""

    def __init__(
        self, name: str, features: int, settings: Norm, split_axis: int | None = None
    ) -> None:
        self.settings, self.split_axis = settings, split_axis
        names, initial = (f"{name}.weight",), 1 - settings.offset
        self.weight = parameter(Weight(names, (features,), split_axis=split_axis, initial=initial))

    def __call__(
        self, x: Float[Array, "... features"], context: Context | None = None
    ) -> Float[Array, "... features"]:
        over = context.over if context and self.split_axis == 0 else ()
        return rms_norm(x, self.weight[...], self.settings, _backend(context), over)


class Linear(Adapted):
    """The linear layers `names` of a checkpoint as one matmul. `Weight` describes the layout."""

    def __init__(
        self,
        names: list[str],
        sections: tuple[int, ...],
        inputs: int,
        *,
        bias: bool,
        split_axis: int | None,
        groups: int = 1,
    ) -> None:
        weights = tuple(f"{name}.weight" for name in names)
        biases = tuple(f"{name}.bias" for name in names)
        bias_axis = 0 if split_axis == 0 else None
        super().__init__(split_axis)
        self.weight = parameter(
            Weight(weights, sections, inputs, groups, split_axis, is_linear=True)
        )
        self.bias = parameter(Weight(biases, sections, None, groups, bias_axis)) if bias else None

    def __call__(
        self,
        x: Float[Array, "tokens inputs"],
        context: Context | None = None,
        *,
        norm: RMSNorm | None = None,
        activation: Activation | None = None,
        residual: Float[Array, "tokens outputs"] | None = None,
        then: Any = None,
    ) -> Float[Array, "tokens outputs"]:
        """The layer on `norm(x)`, gated and added to `residual`, in one kernel where it can be.

        `then` is the layer whose weights are read next.
        """
        gain, settings = (None, None) if norm is None else (norm.weight[...], norm.settings)
        operands, backend = Operands(x, matrix_of(self.weight), gain), _backend(context)
        if isinstance(then, Linear):
            operands = operands._replace(following=matrix_of(then.weight))
        is_partial = context is not None and context.over and self.split_axis == 1
        updates, is_fusable = self.updates(), self.bias is None and not is_partial

        def fused() -> Array:
            whole = operands._replace(residual=residual)
            return matmul(whole, backend, norm=settings, activation=activation)

        if is_fusable and not updates:
            return fused()
        y = matmul(operands, backend, norm=settings)
        for update in updates:
            y = matmul(update.term(operands, backend, norm=settings)._replace(residual=y), backend)
        y = context.summed(y) if context and is_partial else y

        def finish(y: Array, bias: Array | None, residual: Array | None) -> Array:
            return epilogue(y if bias is None else y + bias[None, :], activation, residual)

        bias = None if self.bias is None else self.bias[...]
        y = backend.elementwise(finish, y, bias, residual)
        if backend.batch_invariant and is_fusable and self.by_token is not None:
            # A token without an update must be rounded as it is in a model that has none.
            return jnp.where(is_updated(self.lora, self.by_token)[:, None], y, fused())
        return y


def _backend(context: Context | None) -> Backend:
    """There is no context where a user's module, such as `nnx.LoRA`, calls one of these."""
    return XLA if context is None else context.backend


def is_linear(node: Any) -> bool:
    return isinstance(node, Linear)


def project(
    layer: Callable[..., Array],
    x: Float[Array, "tokens inputs"],
    context: Context | None = None,
    *,
    norm: RMSNorm | None = None,
    activation: Activation | None = None,
    residual: Float[Array, "tokens outputs"] | None = None,
    then: Any = None,
) -> Float[Array, "tokens outputs"]:
    """Calls a `Linear`, or a module such as `nnx.LoRA` that a user has put in its place.

    Such a module stands for the matmul and the bias alone, so nothing is fused into it.
    """
    if isinstance(layer, Linear):
        return layer(x, context, norm=norm, activation=activation, residual=residual, then=then)
    # An adapter's parameters may be wider than the weights that it wraps.
    nodes = jax.tree.leaves(layer, is_leaf=is_linear)
    dtype = next((matrix_of(node.weight).dtype for node in nodes if is_linear(node)), x.dtype)
    return epilogue(layer(x if norm is None else norm(x)).astype(dtype), activation, residual)


def weight_specs(module: nnx.Module, split: Split) -> Any:
    """How the weights of `module` are divided."""

    def has_axis(node: Any) -> bool:
        return isinstance(node, Divided)

    def specs(node: Any) -> Any:
        if not has_axis(node) or (axis := node.split_axis) is None:
            return jax.tree.map(lambda _: P(), node)
        # Of LoRA's factors, only B has the weight's outputs, and only A its inputs.
        names = "lora_b" if axis == node.inputs_axis else "lora_a", "choices", "is_used"
        whole = set(map(jax.tree_util.GetAttrKey, names))
        return jax.tree.map_with_path(
            lambda path, x: split.spec(axis if axis < x.ndim and whole.isdisjoint(path) else None),
            node,
        )

    return jax.tree.map(specs, module, is_leaf=has_axis)
