"""The format in which publishers ship fp8 weights: e4m3, with a scale for each block."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

from pkvjax.hub.config import Config

FP8 = jnp.dtype(jnp.float8_e4m3fn)
BLOCK = 128  # the side of the square that shares a scale
SCALES = "_scale_inv"  # ends the name of a tensor's scales, by which its values are multiplied
SUPPORTED = (
    f"load one with float32, bfloat16 or float16 weights, or fp8 in blocks of {BLOCK} x {BLOCK}"
)

_FIELDS: dict[str, Any] = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "weight_block_size": [BLOCK, BLOCK],
}


def scales_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-2], *(-(-size // BLOCK) for size in shape[-2:])


def is_fp8(config: Config) -> bool:
    return config.section("quantization_config").get("quant_method") == "fp8"


def check_quantization(config: Config) -> None:
    """Refuses by name any that cannot be loaded."""
    section = config.section("quantization_config")
    method, fields = section.get("quant_method"), section.fields
    if not fields or (config.get("model_type"), method) == ("gpt_oss", "mxfp4"):
        return
    problem = f"quant_method {method!r}"
    if is_fp8(config):
        given = {name: list(x) if isinstance(x, tuple) else x for name, x in fields.items()}
        wanted = _FIELDS | {"expert_dtype": "fp8"}
        if not (other := [name for name, x in wanted.items() if given.get(name, x) != x]):
            return
        problem += f" and {other[0]} {fields[other[0]]!r}"
    raise config.error(
        f"the checkpoint is quantized (quantization_config with {problem}); {SUPPORTED}"
    )


def quantization_config(wide: Iterable[str]) -> dict[str, Any]:
    """That of a checkpoint whose matrices are in fp8, but for the tensors `wide`."""
    modules = dict.fromkeys(name.rpartition(".")[0] for name in wide)
    return {"quant_method": "fp8", **_FIELDS, "modules_to_not_convert": list(modules)}
