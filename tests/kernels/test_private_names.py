"""Under a JAX that lacks a private name of Mosaic GPU, a model runs on XLA and says so once."""

import warnings

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels
from pkvjax import CausalLM
from pkvjax.attention import passes
from tests.kernels.backends import H100, kernels_in, needs_kernels, pretend
from tests.models import tiny

pytestmark = needs_kernels
CALL = {"q_dtype": jnp.bfloat16, "pool_dtype": jnp.bfloat16, "head_dim": 128, "page_size": 16}


@pytest.fixture
def mgpu():
    """Mosaic GPU, with what we know of it forgotten before and after the test."""
    from pallas_kernels.common import mosaic_private

    mosaic_private.first_missing.cache_clear()
    passes.warn_of_xla.cache_clear()
    yield mosaic_private.mgpu
    mosaic_private.first_missing.cache_clear()


def rename_the_keywords(monkeypatch, cls):
    monkeypatch.setattr(cls, "__init__", lambda self, *, renamed: None)


def test_this_jax_has_them_all(mgpu):
    with pretend(H100):
        assert pallas_kernels.why_unsupported(**CALL) is None


def test_a_missing_function_is_named(mgpu, monkeypatch):
    monkeypatch.delattr(mgpu.utils, "memref_ptr")
    with pretend(H100):
        assert "utils.memref_ptr" in pallas_kernels.why_unsupported(**CALL)


def test_a_missing_keyword_is_named(mgpu, monkeypatch):
    rename_the_keywords(monkeypatch, mgpu.TiledLayout)
    with pretend(H100):
        assert "TiledLayout(_check_canonical=...)" in pallas_kernels.why_unsupported(**CALL)


def test_a_model_takes_xla_with_one_warning(mgpu, monkeypatch):
    sizes = {"hidden_size": 2048, "intermediate_size": 2048, "num_hidden_layers": 1}
    config = tiny.references()["llama3"]["config"] | sizes
    model = jax.eval_shape(lambda: CausalLM.from_config(config, dtype=jnp.bfloat16))
    rename_the_keywords(monkeypatch, mgpu.FragmentedArray)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        assert kernels_in(lambda model: model.score([[1, 2, 3]], [3]), model) == 0
    [message] = [str(warning.message) for warning in caught if warning.category is UserWarning]
    assert "attention and matmul kernels need Mosaic GPU's FragmentedArray(_registers" in message
