"""How long a step takes, estimated from the sizes of the model and of the device.

The processes of a mesh must all plan the same steps, so none may go by its clock. The rates here
are about those of the slowest device of each kind.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
from jax.sharding import Mesh

from pkvjax._sharding import least_of_all_processes

MAX_LOOP_STEPS = 32
# A stream's reader waits this long for a loop's tokens.
_LOOP_SECONDS = 0.04
# A slow host takes about this long to dispatch a step, during which an accelerator needs work.
_DISPATCH_SECONDS = 0.016
# An interrupt waits for the step that is running.
_PREFILL_SECONDS = 0.5
# In a larger step a token gets no cheaper.
_MOST_TOKENS_ON_A_CPU, _MOST_TOKENS = 256, 16_384
# Data-centre cards, which have high-bandwidth memory.
_FAST_CAPABILITIES = ("8.0", "9.0", "10.0", "10.3")
# XLA's attention is this much slower than the kernels, and true float32 than the tensor cores.
_XLA_SLOWDOWN, _FLOAT32_SLOWDOWN = 6, 10
_MOST_GAIN_FROM_SHARING = 3
# Rows of several tokens take slower kernels, and have more logits to sample from.
_LAUNCHES_WITH_DRAFTS = 1.5


class Load(NamedTuple):
    """The rows of a decode step."""

    rows: int
    context: int  # the tokens that they see in all
    stored: int  # the room that those take, which is less if they share pages


@dataclasses.dataclass(frozen=True)
class Cost:
    """The seconds that one device spends on each part of a step."""

    launches: float
    weights: float  # to read them once
    experts: float  # the part of that which is for the experts of a mixture
    chosen: float  # the share of the experts that a token takes
    token: float  # to multiply it by the weights
    context_token: float  # to read its keys and values
    state: float  # to read a row's recurrent state
    most_tokens: int
    dispatch: float  # on the host, beside the step before

    @classmethod
    def estimate(
        cls,
        device: jax.Device,
        mesh: Mesh | None,
        *,
        num_layers: int,
        num_weights: int,
        weight_bytes: int,
        expert_weights: int,
        chosen: float,
        token_bytes: int,
        has_kernels: bool,
        state_bytes: int = 0,
    ) -> Self:
        """The sizes are those of one device's share. `token_bytes` is a token's in the cache."""
        if device.platform == "cpu":
            bandwidth, flops, layer, most_tokens = 5e9, 3e10, 300e-6, _MOST_TOKENS_ON_A_CPU
        else:
            is_fast = getattr(device, "compute_capability", None) in _FAST_CAPABILITIES
            is_fast = bool(least_of_all_processes(is_fast, mesh))
            cores = least_of_all_processes(getattr(device, "core_count", 64), mesh)
            bandwidth, flops = (
                cores * rate for rate in ((18e9, 2.5e12) if is_fast else (4e9, 1e12))
            )
            flops /= _FLOAT32_SLOWDOWN if weight_bytes > 3 * num_weights else 1
            layer, most_tokens = 30e-6 if mesh is None else 100e-6, _MOST_TOKENS
            if not has_kernels:
                layer, token_bytes = _XLA_SLOWDOWN * layer, _XLA_SLOWDOWN * token_bytes
        return cls(
            num_layers * layer,
            weight_bytes / bandwidth,
            weight_bytes / bandwidth * expert_weights / max(num_weights, 1),
            chosen,
            2 * max(num_weights - (1 - chosen) * expert_weights, 1) / flops,
            token_bytes / bandwidth,
            state_bytes / bandwidth,
            most_tokens,
            0.0 if device.platform == "cpu" else _DISPATCH_SECONDS,
        )

    def decode_seconds(self, size: int, load: Load, drafts: int = 0) -> float:
        """Of a step of `size` rows that each have so many drafts."""
        # Shared pages are read once, or else found in L2, which is a few times as fast as memory.
        context = max(min(load.context, load.stored), load.context // _MOST_GAIN_FROM_SHARING)
        tokens, launches = (
            size * (drafts + 1),
            self.launches * (_LAUNCHES_WITH_DRAFTS if drafts else 1),
        )
        unread = self.experts * (1 - self.chosen) ** tokens
        matmuls = max(self.weights - unread, tokens * self.token)
        return launches + matmuls + context * self.context_token + size * self.state

    def loop_steps(self, size: int, load: Load) -> int:
        """The decode steps for one dispatch."""
        return min(max(int(_LOOP_SECONDS / self.decode_seconds(size, load)), 1), MAX_LOOP_STEPS)

    def fewest_steps(self, seconds: float) -> int:
        """How many steps that each take so long keep the device busy until the next dispatch."""
        return max(math.ceil(self.dispatch / seconds), 1)

    @property
    def negligible_tokens(self) -> int:
        """Fewer than this, as padding, cost less than a step's launches."""
        return int(self.launches / self.token)

    @property
    def efficient_tokens(self) -> int:
        """With this many, what a step costs whatever its size is a few hundredths of the whole."""
        return int(max(32 * self.launches, 4 * self.weights) / self.token)

    @property
    def step_tokens(self) -> int:
        """The budget of a step: a power of two, and never less than on a CPU."""
        tokens = self.most_tokens
        while tokens > _MOST_TOKENS_ON_A_CPU and tokens * self.token > _PREFILL_SECONDS:
            tokens //= 2
        return tokens
