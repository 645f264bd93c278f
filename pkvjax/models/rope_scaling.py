"""Reading RoPE from a config, with the ways of stretching it to longer contexts."""

import functools
import math

import numpy as np

from pkvjax.hub.config import Config, is_positive
from pkvjax.ops.rope import Rope


def read_rope(parameters: Config, head_dim: int, max_positions: int) -> Rope:
    """Read one `rope_parameters` object, as transformers has normalised it."""
    kind = parameters.get("rope_type")
    share = (
        1.0 if kind == "proportional" else parameters.number("partial_rotary_factor", default=1.0)
    )
    features = int(head_dim * share)
    if features % 2 or not 0 < features <= head_dim:
        raise parameters.error(
            f"RoPE turns pairs of features, but head_dim and partial_rotary_factor give it "
            f"{features} of {head_dim}"
        )
    if not isinstance(kind, str) or kind not in _SCALINGS:
        raise parameters.error(f"rope_type {kind!r} is not supported; use {', '.join(_SCALINGS)}")
    plain = Rope.plain(parameters.number("rope_theta"), features)
    return _SCALINGS[kind](parameters, np.array(plain.frequencies), max_positions)


def _default(parameters: Config, frequencies: np.ndarray, max_positions: int) -> Rope:
    return Rope(tuple(frequencies.tolist()))


def _linear(parameters: Config, frequencies: np.ndarray, max_positions: int) -> Rope:
    return Rope(_slowed(frequencies, parameters.number("factor"), 1.0))


def _proportional(parameters: Config, frequencies: np.ndarray, max_positions: int) -> Rope:
    """Only the fastest pairs turn."""
    turning = int(len(frequencies) * parameters.number("partial_rotary_factor", default=1.0))
    frequencies = np.where(np.arange(len(frequencies)) < turning, frequencies, 0)
    return Rope(_slowed(frequencies, parameters.number("factor", default=1.0), 1.0))


def _dynamic(parameters: Config, frequencies: np.ndarray, max_positions: int) -> Rope:
    """Dynamic NTK scaling within the trained context, where it changes nothing."""
    reason = "rope_type 'dynamic' is supported up to max_position_embeddings"
    return Rope(tuple(frequencies.tolist()), limit=max_positions, limit_reason=reason)


def _llama3(parameters: Config, frequencies: np.ndarray, max_positions: int) -> Rope:
    """Slow the pairs that turn only a few times within the original context."""
    few, many = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    turns = frequencies * parameters.integer("original_max_position_embeddings") / (2 * math.pi)
    share = (many - turns) / max(many - few, 1e-9)
    return Rope(_slowed(frequencies, parameters.number("factor"), share))


def _yarn(parameters: Config, frequencies: np.ndarray, max_positions: int) -> Rope:
    """Like llama3, with a ramp that is linear in the pair's index, and a gain."""
    original = parameters.integer("original_max_position_embeddings")
    factor = parameters.number("factor", default=max_positions / original)
    pairs = len(frequencies)

    def pair_that_turns(name: str, default: float) -> float:
        turns = parameters.number(name, default=default)
        return pairs * math.log(original / (2 * math.pi * turns), parameters.number("rope_theta"))

    gain_for = functools.partial(yarn_gain, factor)
    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if parameters.flag("truncate", default=True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = (np.arange(pairs) - first) / (last - first or 1e-3)
    gain = gain_for(1)
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        gain = gain_for(parameters.number("mscale")) / gain_for(parameters.number("mscale_all_dim"))
    gain = parameters.number("attention_factor", default=gain)
    return Rope(_slowed(frequencies, factor, share), gain)


def yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _longrope(parameters: Config, frequencies: np.ndarray, max_positions: int) -> Rope:
    """One list of factors is for rows within the original context, and one for longer rows."""
    original = parameters.integer("original_max_position_embeddings")

    def divided(name: str) -> tuple[float, ...]:
        factors = parameters.get(name)
        if not isinstance(factors, list) or sum(map(is_positive, factors)) != len(frequencies):
            raise parameters.error(
                f"longrope's {name} must list {len(frequencies)} positive numbers, got {factors}"
            )
        return tuple((frequencies / factors).tolist())

    stretch = parameters.number("factor", default=max_positions / original)
    gain = math.sqrt(1 + math.log(max(stretch, 1), original))
    gain = parameters.number("attention_factor", default=gain)
    return Rope(divided("short_factor"), gain, long=divided("long_factor"), original=original)


def _slowed(frequencies: np.ndarray, factor: float, share: np.ndarray | float) -> tuple[float, ...]:
    """Blend each frequency with itself over `factor`, by a share that is clipped to [0, 1]."""
    share = np.clip(share, 0, 1)
    return tuple((frequencies * (1 - share + share / factor)).tolist())


_SCALINGS = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
