"""Mixtures of experts, which take the place of a layer's MLP."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pkvjax._sharding import varying_alike
from pkvjax.layers.context import Context, Hidden
from pkvjax.layers.linear import Adapted, Linear, RMSNorm, matrix_of, parameter, project
from pkvjax.layers.mlp import GatedMLP, MLPSettings
from pkvjax.layers.moe.router import Choice, Router, RouterSettings
from pkvjax.layers.weights import Stack, Weight
from pkvjax.ops.expert_dispatch import Rows, arrange
from pkvjax.ops.grouped_matmul import Routed
from pkvjax.ops.matmul import ACTIVATIONS, Activation, epilogue
from pkvjax.ops.matrix import Matrix, take_rows
from pkvjax.ops.sums import sum_of_few

_ByChoice = Float[Array, "tokens top_k hidden"]


class ClampedGate(NamedTuple):
    """`gate * sigmoid(slope * gate) * (value + 1)`, of inputs that are clamped to `limit`."""

    slope: float
    limit: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixtureSettings(MLPSettings):
    """One layer's mixture of experts. The fields of an MLP are those of each expert."""

    router: RouterSettings
    name: str = "mlp"  # in a checkpoint
    down_name: str = "down_proj"
    shared: MLPSettings | None = None  # a dense MLP that every token takes too
    shared_name: str = "shared_experts"  # in a checkpoint
    shared_gate: bool = False  # whether each token scales that MLP's output by a sigmoid
    beside_mlp: bool = False  # whether that MLP and the experts each have their own norms
    clamped_gate: ClampedGate | None = None  # in place of the activation
    stacked: bool = False  # whether a checkpoint has one tensor for all experts
    transposed: bool = False  # whether that is [experts, inputs, outputs]

    @property
    def widths(self) -> dict[str, int]:
        shared = {} if self.shared is None else {"the shared MLP's width": self.shared.width}
        return {"an expert's width": self.width} | shared


class ExpertLinear(Adapted):
    """A linear layer of each expert. `weight` describes one, and `stack` their tensor."""

    inputs_axis = 2

    def __init__(self, weight: Weight, stack: Stack, *, bias: bool) -> None:
        assert weight.split_axis is not None
        super().__init__(weight.split_axis + 1)
        self.weight = parameter(
            dataclasses.replace(weight, stack=stack, split_axis=self.split_axis, is_linear=True)
        )
        name, axis = f"{stack.name}_bias", 1 if weight.split_axis == 0 else None
        biases = Weight((name,), weight.sections, split_axis=axis, stack=Stack(name, stack.experts))
        self.bias = parameter(biases) if bias else None

    def __call__(self, x: Routed, rows: Rows, activation: Activation | None = None) -> Routed:
        """Each row times its expert's matrix. The bias is left to the caller."""
        matrices, backend = matrix_of(self.weight), rows.backend
        if self.lora is None:
            return rows.multiply(x, matrices, activation)
        [update] = self.updates()
        a, b = (factor.astype(matrices.dtype) for factor in update.factors)
        spare = -a.shape[1] % rows.granule
        a, b = jnp.pad(a, ((0, 0), (0, spare), (0, 0))), jnp.pad(b, ((0, 0), (0, 0), (0, spare)))
        ranks = rows.multiply(x, Matrix(a))
        if update.applies is not None:
            ranks = jnp.where(rows.of_tokens(update.applies), ranks, 0)
        terms = rows.multiply(x, matrices), rows.multiply(ranks, Matrix(b))
        gate = functools.partial(epilogue, activation=activation)
        return backend.elementwise(gate, backend.elementwise(jnp.add, *terms))


class Experts(nnx.Module):
    """Gated MLPs, of which each token takes a few. A mesh divides each as it does a `GatedMLP`."""

    def __init__(self, name: str, settings: MixtureSettings) -> None:
        def linear(part: str, projections: tuple[str, ...], weight: Weight) -> ExpertLinear:
            stack = Stack(f"{name}.{part}", settings.router.num_experts, settings.transposed)
            apart = tuple(f"{name}.{{}}.{projection}.weight" for projection in projections)
            names = (stack.name,) if settings.stacked else apart
            return ExpertLinear(dataclasses.replace(weight, names=names), stack, bias=settings.bias)

        self.settings, hidden, width = settings, settings.hidden_size, settings.width
        gate_up = Weight((), (width, width), hidden, groups=width, split_axis=0)
        if settings.transposed:  # its gates and values alternate already
            gate_up = Weight((), (2 * width,), hidden, split_axis=0)
        self.gate_up = linear("gate_up_proj", settings.projections, gate_up)
        self.down = linear(
            "down_proj", (settings.down_name,), Weight((), (hidden,), width, split_axis=1)
        )

    def __call__(
        self, x: Hidden, context: Context, choice: Choice, shared: Hidden | None = None
    ) -> Hidden:
        """The weighted sum of the chosen experts, and of this device's part of a `shared` one."""
        backend, shape = context.backend, (*choice.experts.shape, x.shape[1])
        weigh = functools.partial(_weighted, backend.batch_invariant)

        def total(results: Array, weights: Array, shared: Array | None) -> Hidden:
            y = weigh(results, weights)
            return (y if shared is None else y + shared.astype(jnp.float32)).astype(x.dtype)

        def with_bias(y: Hidden, biases: Array, weights: Array) -> Hidden:
            return y + weigh(biases, weights).astype(y.dtype)

        results = self._results(x, context, choice) if len(x) else jnp.zeros(shape, x.dtype)
        y = context.summed(backend.elementwise(total, results, choice.weights, shared))
        if self.down.bias is None:
            return y
        biases = take_rows(self.down.bias[...], choice.experts)
        return backend.elementwise(with_bias, y, biases, choice.weights)

    def _results(self, x: Hidden, context: Context, choice: Choice) -> _ByChoice:
        settings, backend = self.settings, context.backend
        gate_up, down = matrix_of(self.gate_up.weight), matrix_of(self.down.weight)
        # Before the tokens are repeated, so that the devices sum a smaller gradient.
        x, experts = varying_alike((x.astype(gate_up.dtype), choice.experts), gate_up)
        rows = arrange(experts, down, backend)
        if (clamp := settings.clamped_gate) is None or self.gate_up.bias is None:
            gated = self.gate_up(rows.dispatch(x), rows, ACTIVATIONS[settings.activation])
        else:

            def gate(pairs: Array, biases: Array, rows: Any) -> Array:
                return _clamped_gate(rows.add_bias(pairs, biases), clamp)

            pairs = self.gate_up(rows.dispatch(x), rows)
            gated = backend.elementwise(gate, pairs, self.gate_up.bias[...], rows)
        return rows.collect(self.down(gated, rows))


def _weighted(order_free: bool, values: _ByChoice, weights: Float[Array, "tokens top_k"]) -> Hidden:
    if order_free:  # the products are then exact, and so the same whether or not they are fused
        weights = jax.lax.reduce_precision(weights, 8, 15)
    return sum_of_few(values.astype(jnp.float32) * weights[:, :, None], order_free)


def _clamped_gate(y: Float[Array, "rows pairs"], settings: ClampedGate) -> Array:
    pairs, limit = y.reshape(len(y), -1, 2).astype(jnp.float32), settings.limit
    gate, value = jnp.minimum(pairs[..., 0], limit), jnp.clip(pairs[..., 1], -limit, limit)
    return (gate * jax.nn.sigmoid(settings.slope * gate) * (value + 1)).astype(y.dtype)


class Mixture(nnx.Module):
    """A router and its experts, and perhaps a shared expert that every token takes."""

    def __init__(self, name: str, settings: MixtureSettings) -> None:
        router, shared, hidden = settings.router, settings.shared, settings.hidden_size
        self.router = Router(f"{name}.{router.name}", hidden, router)
        self.experts = Experts(f"{name}.experts", settings)
        name = f"{name}.{settings.shared_name}"
        self.shared = None if shared is None else GatedMLP(name, shared)
        gate = Linear([f"{name}_gate"], (1,), hidden, bias=False, split_axis=None)
        self.shared_gate = gate if settings.shared_gate else None

    def __call__(self, x: Hidden, context: Context, *, norm: RMSNorm, residual: Hidden) -> Hidden:
        x, own, backend = norm(x, context), dataclasses.replace(context, over=()), context.backend
        shared = None if self.shared is None else self.shared(x, own, norm=None)
        if shared is not None and self.shared_gate is not None:
            shared = backend.elementwise(_gated, shared, project(self.shared_gate, x, own))
        mixed = self.experts(x, context, self.router(x, backend), shared)
        return backend.elementwise(jnp.add, residual, mixed)


def _gated(y: Hidden, gate: Float[Array, "tokens 1"]) -> Hidden:
    return y.astype(jnp.float32) * jax.nn.sigmoid(gate.astype(jnp.float32))


class MixtureBesideMLP(nnx.Module):
    """The sum of a mixture and a dense MLP, each between norms of its own, as Gemma 4 has it."""

    def __init__(self, layer: str, settings: MixtureSettings) -> None:
        router, hidden = settings.router, settings.hidden_size
        assert settings.shared is not None and router.norm is not None
        self.router = Router(f"{layer}.{router.name}", hidden, router)
        self.experts = Experts(f"{layer}.experts", settings)
        self.shared = GatedMLP(f"{layer}.mlp", settings.shared)
        self.experts_norm, self.shared_out_norm, self.experts_out_norm = (
            RMSNorm(f"{layer}.{place}_feedforward_layernorm_{number}", hidden, router.norm)
            for place, number in (("pre", 2), ("post", 1), ("post", 2))
        )

    def __call__(self, x: Hidden, context: Context, *, norm: RMSNorm) -> Hidden:
        mixed = self.experts(self.experts_norm(x, context), context, self.router(x))
        shared = self.shared(x, context, norm=norm)
        return self.shared_out_norm(shared, context) + self.experts_out_norm(mixed, context)


def make_mlp(layer: str, settings: MLPSettings) -> nnx.Module:
    """What follows the attention of the layer that a checkpoint calls `layer`."""
    if not isinstance(settings, MixtureSettings):
        return GatedMLP(f"{layer}.mlp", settings)
    if settings.beside_mlp:
        return MixtureBesideMLP(layer, settings)
    return Mixture(f"{layer}.{settings.name}", settings)
