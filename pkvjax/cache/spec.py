"""The geometry of a model's attention, which is all that a cache needs to know of it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pkvjax._checks import positive_int
from pkvjax.hub.config import read_config
from pkvjax.hub.geometry import read_geometry


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class CacheSpec:
    """The layers and heads of a decoder.

    `windows` has each layer's sliding window, or None where a layer sees the whole context.
    Left out, no layer has a window.
    """

    num_layers: int
    num_q_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...] = dataclasses.field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        for name in ("num_layers", "num_q_heads", "num_kv_heads", "head_dim"):
            object.__setattr__(self, name, positive_int(name, getattr(self, name)))
        if self.num_q_heads % self.num_kv_heads:
            raise ValueError(
                f"num_q_heads ({self.num_q_heads}) must be a multiple of "
                f"num_kv_heads ({self.num_kv_heads})"
            )
        windows = tuple(w if w is None else positive_int("window", w) for w in self.windows)
        if len(windows) not in (0, self.num_layers):
            raise ValueError(
                f"windows has {len(windows)} entries; give one for each of {self.num_layers} layers"
            )
        object.__setattr__(self, "windows", windows or (None,) * self.num_layers)

    @classmethod
    def from_config(cls, config: Any, *, revision: str | None = None) -> "CacheSpec":
        """Read a transformers config, a dict, a folder or a hub name, of any decoder.

        A geometry that a `KVCache` cannot hold, such as latent attention, is a ValueError that
        names it. No remote code is run. `revision` is a hub name's branch, tag or commit.
        """
        return cls(**read_geometry(read_config(config, revision)))

    @property
    def sliding_window(self) -> int | None:
        """The window of the sliding layers (the widest, should they differ), or None."""
        return max(filter(None, self.windows), default=None)

    @property
    def sliding_layers(self) -> tuple[int, ...]:
        """The indices of the layers that have a window."""
        return tuple(layer for layer, window in enumerate(self.windows) if window)

    def bytes_per_token(self, dtype: DTypeLike = jnp.bfloat16) -> int:
        """What one token's keys and values take in a cache of `dtype`, over all layers."""
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim * jnp.dtype(dtype).itemsize

    def __repr__(self) -> str:
        sliding = f", sliding_window={self.sliding_window} on {len(self.sliding_layers)} layers"
        return (
            f"CacheSpec(num_layers={self.num_layers}, num_q_heads={self.num_q_heads}, "
            f"num_kv_heads={self.num_kv_heads}, head_dim={self.head_dim}"
            f"{sliding if self.sliding_layers else ''})"
        )
