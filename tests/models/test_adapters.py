"""`nnx.LoRA` around one of a model's linear layers, whose norm, gate and residual are fused."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pkvjax import CausalLM
from tests.models import tiny

LINEARS = ("attention.qkv", "attention.out", "mlp.gate_up", "mlp.down")
TOKENS, LENGTHS = [[5, 9, 2, 7, 11, 3]], [6]


def new_model(family, **options):
    config = tiny.references()[family]["config"] | {"num_hidden_layers": 1}
    return CausalLM.from_config(config, implementation="xla", **options)


def wrap(model, path):
    """Puts a LoRA around a linear layer, and returns what it adds to the layer's weight."""
    owner, name = path.split(".")
    base = operator.attrgetter(path)(model.layers[0])
    outputs, inputs = base.weight.shape
    normal = nnx.initializers.normal(0.1)
    lora = nnx.LoRA(inputs, 2, outputs, base_module=base, b_initializer=normal, rngs=nnx.Rngs(0))
    setattr(getattr(model.layers[0], owner), name, lora)
    return (np.asarray(lora.lora_a[...]) @ np.asarray(lora.lora_b[...])).T


@pytest.mark.parametrize("family", ["llama2", "llama3"])
@pytest.mark.slow
def test_adapters_equal_the_merged_weights(family):
    adapted, merged = (new_model(family, dtype=jnp.float32) for _ in range(2))
    before = merged.score(TOKENS, LENGTHS)
    for path in LINEARS:
        weight = operator.attrgetter(path)(merged.layers[0]).weight
        weight[...] += wrap(adapted, path)
    want = merged.score(TOKENS, LENGTHS)
    assert np.abs(want - before).max() > 0.01
    with jax.default_matmul_precision("highest"):  # on a GPU, nnx.LoRA would multiply in TF32
        np.testing.assert_allclose(adapted.score(TOKENS, LENGTHS), want, atol=2e-5)


@pytest.mark.slow
def test_float32_adapters_on_a_bfloat16_model_have_gradients():
    model = new_model("llama3", dtype=jnp.bfloat16)
    for path in LINEARS:
        wrap(model, path)
    gradient = jax.jit(jax.grad(lambda model: model.score(TOKENS, LENGTHS).sum()))(model)
    adapters = jax.tree.leaves(nnx.state(gradient, nnx.LoRAParam))
    assert len(adapters) == 2 * len(LINEARS)
    assert all(x.dtype == jnp.float32 and 0 < np.abs(x).max() < np.inf for x in adapters)


def test_an_adapter_on_a_mesh_is_refused():
    model = new_model("llama3", mesh=jax.sharding.Mesh(jax.devices("cpu")[:2], "model"))
    wrap(model, "mlp.down")
    with pytest.raises(TypeError, match=r"mlp\.down has been replaced by a LoRA.*with_lora"):
        model.score(TOKENS, LENGTHS)
