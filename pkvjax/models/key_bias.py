"""The warning for keys that an fp8 cache cannot hold accurately."""

import dataclasses
import warnings
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pkvjax.hub.checkpoint import Checkpoint
from pkvjax.pages.pool import FP8

# From here fp8's steps are 1 or more, which is the size of what tells one key from another.
_LARGE = 8.0


@dataclasses.dataclass
class KeyBias:
    """The largest bias on a checkpoint's keys, noted on loading since `jit` hides the weights."""

    largest: float = 0.0
    has_warned: bool = False

    def measure(self, checkpoint: Checkpoint, names: Iterable[str]) -> None:
        biases = (name for name in names if name.endswith("k_proj.bias"))
        chunks = (chunk for name in biases for chunk in checkpoint.chunks(name))
        self.largest = max((float(np.abs(chunk).max()) for chunk in chunks), default=0.0)

    def check(self, cache_dtype: DTypeLike) -> None:
        if self.largest > _LARGE and jnp.dtype(cache_dtype) == FP8 and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"This model adds biases of up to {self.largest:.0f} to its keys, which use up the "
                f"three mantissa bits of an fp8 cache ({FP8}) whatever its scales, so its "
                "results will be inaccurate. Use a bfloat16 cache.",
                stacklevel=2,
            )
