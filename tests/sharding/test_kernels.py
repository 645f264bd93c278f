"""The kernels on a mesh: lowered for several GPUs, and run on those that are present."""

import contextlib
import math
import re
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_kernels.common import target
from pkvjax import Batch, CausalLM, KVPages, generate, paged_attention
from pkvjax.attention import dispatch, passes
from tests.attention.test_score_fn import dilated
from tests.cases import DECODE, RAGGED, every_option, typical_case
from tests.kernels.backends import needs_kernels, pretend
from tests.sharding.meshes import (
    AUTO,
    CONFIG,
    EXPLICIT,
    PROMPT_LENS,
    PROMPTS,
    cpu_mesh,
    put,
    split_pool,
)

pytestmark = needs_kernels
HEADS, POOL = P(None, "model"), P(None, None, "model")
WIDE = CONFIG | {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}


@contextlib.contextmanager
def pretending(capability=(9, 0)):
    gpu = target.Target(capability, multiprocessors=100, has_wgmma=capability == (9, 0))
    arch = mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: capability)
    with pretend(gpu), arch, mock.patch.object(dispatch, "_has_gpu", lambda: True):
        yield


def lowered(function, mesh, max_q_len=1, **jit_options):
    """`function(q, pages, batch)` for CUDA, with 8 KV heads and 1000 pages of 16 x 64."""

    def array(shape, dtype, spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=mesh and NamedSharding(mesh, spec))

    tokens = 64 * max_q_len
    q = array((tokens, 32, 64), jnp.bfloat16, HEADS)
    pages = KVPages(array((1000, 2, 8, 16, 64), jnp.bfloat16, POOL))
    ints = [array(shape, jnp.int32, P()) for shape in ((64, 99), (64,), (64,))]
    traced = jax.jit(function, **jit_options).trace(q, pages, Batch(*ints, tokens, max_q_len))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def heads_seen_by_kernels(text, num_pages=1000):
    """The KV heads in the largest array that any kernel is handed, which is its pool."""
    calls = [line for line in text.splitlines() if "custom_call @mosaic_gpu" in line]
    shapes = re.findall(r"tensor<([\dx]+)xbf16>", "\n".join(calls))
    largest = max(math.prod(map(int, shape.split("x"))) for shape in shapes)
    return largest / (num_pages * 2 * 16 * 64)


def in_shard_map(mesh, attend=paged_attention, pool_specs=POOL):
    return jax.shard_map(attend, mesh=mesh, in_specs=(HEADS, pool_specs, P()), out_specs=HEADS)


@pytest.mark.parametrize(
    ("kind", "sizes"), [(AUTO, {"model": 4}), (EXPLICIT, {"data": 2, "model": 4})], ids=str
)
def test_a_sharded_pool_reaches_the_kernel_in_shards(kind, sizes):
    with pretending(), warnings.catch_warnings(action="error", category=UserWarning):
        text = lowered(lambda *args: paged_attention(*args), cpu_mesh(kind, **sizes))
    assert heads_seen_by_kernels(text) == 2


@pytest.mark.parametrize("kind", [AUTO, pytest.param(EXPLICIT, marks=pytest.mark.slow)], ids=str)
def test_the_backward_kernels_get_shards_too(kind):
    def gradients(q, pages, batch):
        out, pullback = jax.vjp(lambda *args: paged_attention(*args, batch), q, pages)
        return pullback(out)

    with pretending(), warnings.catch_warnings(action="error", category=UserWarning):
        text = lowered(gradients, cpu_mesh(kind, model=4))
    assert text.count("custom_call @mosaic_gpu") == 4 and heads_seen_by_kernels(text) == 2


@pytest.mark.slow
@pytest.mark.parametrize("capability", [(9, 0), (8, 0)], ids=str)
def test_prefill_lowers_in_a_shard_map_of_the_users(capability):
    mesh = cpu_mesh(AUTO, data=2, model=4)
    with pretending(capability):
        text = lowered(in_shard_map(mesh, lambda *args: paged_attention(*args)), mesh, 64)
    assert heads_seen_by_kernels(text) == 2


@pytest.mark.slow
def test_a_score_fn_lowers_on_a_mesh_and_its_gradient_warns():
    def gradient(q, pages, batch):
        out, pullback = jax.vjp(lambda q: paged_attention(q, pages, batch, score_fn=dilated), q)
        return pullback(out)

    passes.warn_of_xla.cache_clear()
    with pretending(), pytest.warns(UserWarning, match="backward kernels take no tree"):
        text = lowered(gradient, cpu_mesh(EXPLICIT, model=4))
    assert text.count("custom_call @mosaic_gpu") == 2 and heads_seen_by_kernels(text) == 2


def test_the_kernels_do_not_guess_between_auto_axes():
    mesh = cpu_mesh(AUTO, data=2, model=4)
    passes.warn_of_xla.cache_clear()
    with pretending():
        with pytest.raises(ValueError, match="make the axes Explicit"):
            lowered(lambda *args: paged_attention(*args, implementation="pallas"), mesh)
        with pytest.warns(UserWarning, match="make the axes Explicit"):
            assert "mosaic_gpu" not in lowered(lambda *args: paged_attention(*args), mesh)


def test_a_pool_sharded_only_by_in_shardings_is_not_gathered_in_silence():
    mesh = cpu_mesh(AUTO, model=4)
    shardings = tuple(NamedSharding(mesh, spec) for spec in (HEADS, POOL, P()))
    with (
        pretending(),
        mock.patch.object(jax, "device_count", lambda: 4),
        pytest.warns(UserWarning, match="4 devices, but was traced with no mesh"),
    ):
        lowered(lambda *args: paged_attention(*args), None, in_shardings=shardings)


@pytest.mark.slow
def test_a_model_lowers_for_several_gpus():
    mesh = cpu_mesh(AUTO, data=2, model=4)
    model = CausalLM.from_config(WIDE, dtype=jnp.bfloat16, mesh=mesh)
    with pretending():
        traced = jax.jit(lambda m: generate(m, [[1]], [1], max_new_tokens=1)).trace(model)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert heads_seen_by_kernels(text, traced.out_info.cache.layers[0].num_pages) == 2


def gpu_mesh(kind):
    devices = jax.devices()
    return Mesh(devices[: np.gcd(len(devices), 2)], ("model",), axis_types=(kind,))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [DECODE.but(fp8=True), RAGGED], ids=str)
@pytest.mark.parametrize("way", ["shard_map", "auto", "explicit"])
def test_the_kernels_run_on_a_mesh(way, shape):
    mesh = gpu_mesh(EXPLICIT if way == "explicit" else AUTO)
    options = every_option(shape)
    if way == "shard_map":
        del options["alibi_slopes"], options["sinks"]
    case = typical_case(shape, **options)
    pages = split_pool(case.pages, mesh, "model")

    def attend(*args):
        return paged_attention(*args, return_lse=True, implementation="pallas", **options)

    if way == "shard_map":
        attend = in_shard_map(mesh, attend, jax.tree.map(lambda x: x.sharding.spec, pages))
    case.check(*jax.jit(attend)(put(case.q, mesh, *HEADS), pages, case.batch))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_a_model_on_a_mesh_generates_through_the_kernels(kind):
    model = CausalLM.from_config(
        WIDE, dtype=jnp.bfloat16, implementation="pallas", mesh=gpu_mesh(kind)
    )
    out = generate(model, PROMPTS, PROMPT_LENS, max_new_tokens=6)
    places = PROMPT_LENS[:, None] + np.arange(6)
    texts = np.pad(PROMPTS, ((0, 0), (0, 6)))
    np.put_along_axis(texts, places, np.asarray(out.tokens), axis=1)
    whole = CausalLM.from_config(WIDE, dtype=jnp.bfloat16, implementation="xla")
    want = np.take_along_axis(np.asarray(whole.score(texts, PROMPT_LENS + 6)), places - 1, axis=1)
    np.testing.assert_allclose(out.logprobs, want, atol=0.1)
