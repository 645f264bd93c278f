"""Bringing tokens to their experts and back. Each choice of an expert by a token gets a row."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

import pallas_kernels
from pallas_kernels import Groups, locate
from pkvjax.ops.backend import Backend
from pkvjax.ops.grouped_matmul import Routed, grouped_matmul
from pkvjax.ops.matmul import Activation, epilogue, on_arrays
from pkvjax.ops.matrix import Matrix, take_rows

Experts = Int32[Array, "tokens top_k"]

# With this many experts to a choice, few are chosen twice, and sorting would cost more than that.
_EXPERTS_TO_A_CHOICE = 4
_KERNELS_GRANULE = 64


def arrange(experts: Experts, matrices: Matrix, backend: Backend) -> "Rows":
    """The order of rows in which matrices like these are multiplied fastest."""
    count, alignment = len(matrices.values), None
    is_few = len(experts) == 1 or experts.size * _EXPERTS_TO_A_CHOICE <= count
    if is_few and jax.default_backend() == "gpu" and not backend.batch_invariant:
        return ByToken(experts, backend)
    if backend.allows_kernels(experts, matrices):
        alignment = pallas_kernels.grouped_alignment(
            experts.size, jax.eval_shape(Matrix.dense, matrices)
        )
    return ByExpert.sort(experts, count, alignment or 1, backend)


class ByToken(NamedTuple):
    """Nothing is sorted, and each row reads its own expert. It suits a few tokens on a GPU."""

    experts: Experts
    backend: Backend

    @property
    def granule(self) -> int:
        return 1

    def dispatch(self, x: Float[Array, "tokens hidden"]) -> Routed:
        return x  # `multiply` repeats it

    def of_tokens(self, values: Array) -> Array:
        return jnp.repeat(values, self.experts.shape[1], axis=0)

    def multiply(self, x: Routed, matrices: Matrix, activation: Activation | None = None) -> Routed:
        def plain(x: Array, matrices: Matrix, experts: Array) -> Routed:
            rows = jnp.repeat(x.astype(jnp.float32), len(experts) // len(x), axis=0)
            # XLA fuses the gather into this reduction, as it would not into a matmul.
            terms = matrices.of_experts(experts).astype(jnp.float32) * rows[:, None]
            return epilogue(terms.sum(axis=2).astype(x.dtype), activation)

        fusion, kernel = pallas_kernels.Fusion(activation=activation), None
        if self.backend.allows_kernels(self.experts, matrices):
            kernel = pallas_kernels.choose_gemvs(fusion, x, matrices.for_kernels)
        return self.backend.run(plain, on_arrays(kernel), x, matrices, self.experts.ravel())

    def add_bias(self, x: Routed, biases: Float[Array, "experts outputs"]) -> Routed:
        return x + take_rows(biases, self.experts.ravel())

    def collect(self, y: Routed) -> Float[Array, "tokens top_k hidden"]:
        return y.reshape(*self.experts.shape, y.shape[1])


class ByExpert(NamedTuple):
    """An expert's rows are together, so that its weights are read once. Zeros pad each group."""

    groups: Groups
    rows: Experts  # of each choice
    choices: Int32[Array, " rows"]  # the inverse, which is out of range for padding
    backend: Backend

    @classmethod
    def sort(cls, experts: Experts, num_experts: int, alignment: int, backend: Backend) -> Self:
        """A counting sort, into room enough for the least even choices: none is ever dropped."""
        each = jnp.arange(num_experts, dtype=jnp.int32)
        # `so_far` ends in these too, but from it XLA would take more kernels to find the groups.
        counts = (each[:, None] == experts.ravel()[None]).sum(axis=1, dtype=jnp.int32)
        groups = Groups(counts, alignment)
        is_chosen = (experts[:, :, None] == each[None, None]).any(axis=1)
        so_far = jnp.cumsum(is_chosen, axis=0, dtype=jnp.int32)
        rows = jnp.take_along_axis(groups.starts[None] + so_far - 1, experts, 1, mode="clip")
        # XLA would otherwise work out a choice's row again for each element that it gathers.
        rows, count = jax.lax.optimization_barrier(rows), experts.size
        room = (count + min(num_experts, count) * (alignment - 1)) // alignment * alignment
        places = jnp.full(room, count, jnp.int32).at[rows.ravel()]
        choices = places.set(jnp.arange(count, dtype=jnp.int32), unique_indices=True)
        return cls(groups, rows, choices, backend)

    @property
    def granule(self) -> int:
        """`multiply` takes any matrices whose sizes are multiples of this."""
        return _KERNELS_GRANULE if self.groups.is_padded else 1

    def of_tokens(self, values: Array) -> Array:
        """For each row, the value of its token."""
        return jnp.take(values, self.choices // self.rows.shape[1], axis=0, mode="clip")

    def dispatch(self, x: Float[Array, "tokens hidden"]) -> Routed:
        def plain(x: Array, order: ByExpert) -> Routed:
            # By way of float32, in which a token's gradient is then summed.
            copies = jnp.repeat(x.astype(jnp.float32), order.rows.shape[1], axis=0).astype(x.dtype)
            return _permute(copies, order.choices, order.rows.ravel())

        def kernel(x: Array, order: ByExpert) -> Routed:
            return pallas_kernels.dispatch(len(order.choices), x, order.rows, order.groups)

        return self.backend.run(plain, kernel if self.groups.is_padded else None, x, self)

    def multiply(self, x: Routed, matrices: Matrix, activation: Activation | None = None) -> Routed:
        return grouped_matmul(x, matrices, self.groups, self.backend, activation)

    def add_bias(self, x: Routed, biases: Float[Array, "experts outputs"]) -> Routed:
        experts = locate(self.groups.ends, jnp.arange(len(x), dtype=jnp.int32))
        return jnp.where(experts[:, None] < len(biases), x + take_rows(biases, experts), 0)

    def collect(self, y: Routed) -> Float[Array, "tokens top_k hidden"]:
        return _permute(y, self.rows.ravel(), self.choices).reshape(*self.rows.shape, y.shape[1])


Rows = ByExpert | ByToken


@jax.custom_vjp
def _permute(x: Routed, index: Int32[Array, " new"], inverse: Int32[Array, " rows"]) -> Routed:
    """`x[index]`, or zeros out of range. Its gradient is a gather too, and not a slower scatter."""
    return jnp.where(index[:, None] < len(x), jnp.take(x, index, axis=0, mode="clip"), 0)


def _permute_backward(saved: Any, d_y: Routed) -> tuple[Routed, None, None]:
    index, inverse = saved
    return _permute(d_y, inverse, index), None, None


_permute.defvjp(lambda x, *indices: (_permute(x, *indices), indices), _permute_backward)
