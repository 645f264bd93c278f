"""One decoder layer, for every family."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from pkvjax._sharding import Split
from pkvjax.models.attention import Attention
from pkvjax.models.families import Architecture
from pkvjax.models.layers import GatedMLP, Linear, RMSNorm, project, weight_specs
from pkvjax.models.qkv import Pool, split_and_write
from pkvjax.models.rope import Rotation
from pkvjax.pages.batch import Batch
from pkvjax.pages.pool import KVPages, with_data

Hidden = Float[Array, "tokens hidden"]


class DecoderLayer(nnx.Module):
    """Attention and an MLP.

    It has a `jit` of its own. Like layers are then traced and lowered once rather than once each,
    and an eager model compiles one layer rather than all of them.

    On a mesh each device runs its own heads and its own part of the MLP. Devices meet only to sum
    the outputs of attention and of the MLP.
    """

    def __init__(self, index: int, architecture: Architecture, mesh: Mesh | None) -> None:
        self.mesh = mesh
        name, family = f"model.layers.{index}", architecture.family

        def norm(part: str) -> RMSNorm:
            return RMSNorm(f"{name}.{part}_layernorm", architecture.hidden_size, architecture.norm)

        self.attention = Attention(
            f"{name}.self_attn", architecture.attention[index], prefused=family.prefused
        )
        self.mlp = GatedMLP(f"{name}.mlp", architecture)
        self.attention_norm = norm("input")
        self.mlp_norm = norm("pre_feedforward" if family.output_norms else "post_attention")
        self.attention_out_norm = norm("post_attention") if family.output_norms else None
        self.mlp_out_norm = norm("post_feedforward") if family.output_norms else None

    @jax.jit
    def __call__(
        self,
        x: Hidden,
        rotation: Rotation,
        pages: KVPages,
        batch: Batch,
        only: Int[Array, " some"] | None = None,
    ) -> tuple[Hidden, Pool]:
        """The output of all tokens or `only` some, and `pages.data` with all keys and values."""
        arguments = self, x, rotation, pages, batch, only
        if self.mesh is None:
            return DecoderLayer._run(*arguments)
        split = Split.of_mesh(self.mesh)
        specs = self._weight_specs(split), P(), P(), split.head_specs(pages), P(), P()
        local = functools.partial(DecoderLayer._run, over=split.over)
        return split.run(local, arguments, specs, (P(), split.spec(2)))

    def _weight_specs(self, split: Split) -> Any:
        for path in ("attention.qkv", "attention.out", "mlp.gate_up", "mlp.down"):
            if not isinstance(layer := operator.attrgetter(path)(self), Linear):
                raise TypeError(
                    f"A layer's {path} has been replaced by a {type(layer).__name__}, whose "
                    "weights cannot be divided over the model's mesh. Make the model without "
                    "mesh=, or add the change to the original layer's weight."
                )
        return weight_specs(self, split)

    def _run(
        self,
        x: Hidden,
        rotation: Rotation,
        pages: KVPages,
        batch: Batch,
        only: Int[Array, " some"] | None,
        over: tuple[str, ...] = (),
    ) -> tuple[Hidden, Pool]:
        settings = self.attention.settings
        projected = self.attention._project(x, rotation, self.attention_norm)
        q, data = split_and_write(
            projected, pages, batch, norm=settings.qk_norm, use_kernel=settings.use_kernels
        )
        heads = self.attention._attend(q, with_data(pages, data), batch)
        if only is not None:
            x, heads = (jnp.take(each, only, axis=0, mode="clip") for each in (x, heads))
        out = functools.partial(project, self.attention.out, heads, over)
        x = _added(x, out, self.attention_out_norm)
        mlp = functools.partial(self.mlp, x, over, norm=self.mlp_norm)
        return _added(x, mlp, self.mlp_out_norm), data


def _added(x: Hidden, sublayer: Callable[..., Hidden], norm: RMSNorm | None) -> Hidden:
    """`x + norm(sublayer())`. Without a norm, the epilogue of its last matmul adds `x`."""
    return sublayer(residual=x) if norm is None else x + norm(sublayer())
