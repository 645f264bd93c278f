"""Whatever XLA runs after one of our kernels sees its results.

XLA's kernels start early, and may load before they wait where all their threads share an address.
So each kernel is followed here by one that reads a single element. Every call has new inputs, or
stale memory would hold the right answer.
"""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from pkvjax import (
    Batch,
    CausalLM,
    KVCache,
    KVPages,
    LatentPages,
    RowState,
    StateSpec,
    gated_delta_rule,
    paged_attention,
)
from pkvjax.layers import fp8
from pkvjax.layers.weights import Weight
from pkvjax.models.backbone import run_layers
from pkvjax.ops.backend import Backend
from pkvjax.ops.conv import convolve
from pkvjax.ops.expert_dispatch import arrange
from pkvjax.ops.matmul import Operands, matmul
from pkvjax.ops.matrix import Matrix
from pkvjax.ops.norm import Norm, rms_norm
from pkvjax.ops.qkv import Projected, split_and_write
from tests.kernels.backends import (
    H100,
    as_on_a_gpu,
    kernel_backend,
    kernels_in,
    needs_kernels,
    pretend,
)
from tests.marks import quick_only

pytestmark = needs_kernels
CALLS = 40
RELEASE = b"griddepcontrol.launch_dependents"


def attention(q, pool, *, rows=1, result=0, **options):
    """Every row reads the whole pool."""
    pages = LatentPages(pool, latent_dim=512) if pool.ndim == 3 else KVPages(pool)
    tables = np.tile(np.arange(len(pool)), (rows, 1))
    batch = Batch.create(tables, [16 * len(pool)] * rows, [len(q) // rows] * rows)
    options |= {"scale": 0.1, "return_lse": True, "implementation": "pallas"}
    return paged_attention(q, pages, batch, **options)[result]


def invariant(q, pool):
    return attention(q, pool, rows=len(q), batch_invariant=True)


def chosen(q, pool):
    return attention(q, pool, blocks=np.arange(0, len(pool), 2)[None, None], block_size=16)


def gradient(function, argument):
    def of_argument(*arguments):
        result, pullback = jax.vjp(function, *arguments)
        return pullback(result)[argument]

    return of_argument


def multiply(x, matrix, activation=None):
    return matmul(Operands(x, Matrix(matrix)), Backend(), activation=activation)


def in_fp8(x, matrix):
    narrow = fp8.quantized(matrix, Weight(("",), matrix.shape[:1], matrix.shape[1]), None)
    return matmul(Operands(x, narrow), Backend())


def norm(x, gain):
    return rms_norm(x, gain, Norm(1e-5), Backend(batch_invariant=True))


def rope(qkv, pool, *, result):
    angles = np.ones((len(qkv), 64), np.float32)
    projected = Projected(qkv, None, (np.cos(angles), np.sin(angles)))
    batch = Batch.create([np.arange(len(pool))], [len(qkv)], [len(qkv)])
    return split_and_write(projected, KVPages(pool), batch, None, Backend())[result]


def experts(x, matrices=None):
    """All tokens take the one expert, so that the last row is in use."""
    like = jnp.zeros((1, 64, x.shape[1]), x.dtype) if matrices is None else matrices
    order = arrange(jnp.zeros((len(x), 1), jnp.int32), Matrix(like), Backend())
    return (
        order.dispatch(x)
        if matrices is None
        else order.multiply(order.dispatch(x), Matrix(matrices))
    )


def delta_rule(q, k, v, keeps=False):
    gates = jnp.full(v.shape[:2], 0.1)
    spec = StateSpec.delta_rule(num_k_heads=1, num_v_heads=1, k_dim=128, v_dim=128)
    state = RowState.create(spec, num_slots=1) if keeps else None
    batch = Batch.create([[0]], [len(q)], [len(q)], max_q_len=len(q))
    return gated_delta_rule(q, k / 12, v, -gates, gates, state, batch, scale=4.0)[0]


def conv(x, weight):
    return convolve(x, weight, None, Batch.create([[0]], [len(x)], [len(x)]), Backend())[0][0]


def pool_of(pages):
    return pages, 2, 1, 16, 128


# A function that ends in the kernel, and the shapes of its bfloat16 arguments.
KERNELS = {
    "combine": (attention, (1, 1, 128), pool_of(2048)),
    "combine-lse": (functools.partial(attention, result=1), (1, 1, 128), pool_of(64)),
    "decode": (attention, (1, 1, 128), pool_of(4)),
    "prefill": (attention, (128, 8, 128), pool_of(8)),
    "invariant": (invariant, (8, 1, 128), pool_of(64)),
    "chosen": (chosen, (1, 1, 128), pool_of(16)),
    "chosen-combine": (chosen, (1, 1, 128), pool_of(256)),
    "latent": (attention, (1, 16, 576), (2, 16, 576)),
    "d_q": (gradient(attention, 0), (512, 2, 128), pool_of(32)),
    "d_kv": (gradient(attention, 1), (512, 2, 128), pool_of(32)),
    "gemv": (multiply, (1, 8192), (512, 8192)),
    "gemm": (multiply, (24, 4096), (2048, 4096)),
    "skinny-gemm": (multiply, (8, 4096), (1024, 4096)),
    "persistent": (functools.partial(multiply, activation=jax.nn.silu), (128, 4096), (2048, 4096)),
    "fp8-gemv": (in_fp8, (1, 8192), (512, 8192)),
    "fp8-gemm": (in_fp8, (128, 4096), (1024, 4096)),
    "norm": (norm, (64, 8192), (8192,)),
    "rope-q": (functools.partial(rope, result=0), (64, 1, 6, 128), pool_of(4)),
    "rope-pool": (functools.partial(rope, result=1), (64, 1, 6, 128), pool_of(4)),
    "delta-decode": (functools.partial(delta_rule, keeps=True), *[(1, 1, 128)] * 3),
    "delta-scan": (delta_rule, *[(512, 1, 128)] * 3),
    "delta-gradients": (gradient(delta_rule, 2), *[(512, 1, 128)] * 3),
    "conv": (conv, (64, 1024), (4, 1024)),
    "dispatch": (experts, (256, 4096)),
    "expert-gemv": (experts, (1, 8192), (1, 512, 8192)),
    "grouped": (experts, (256, 2048), (1, 512, 2048)),
    "grouped-d_matrices": (gradient(experts, 1), (256, 2048), (1, 512, 2048)),
}


def jit_with(**compiler_options):
    return functools.partial(jax.jit, compiler_options=compiler_options)


COMPILERS = {
    "default": jax.jit,
    "all-in-a-graph": jit_with(xla_gpu_graph_min_graph_size=1, xla_gpu_enable_pdl_launch=False),
    "no-graph": jit_with(xla_gpu_enable_command_buffer=""),
}


def read_one_element(others, result):
    """In just this formula, ptxas moves the element's load above the kernel's wait."""
    a, b, c = others
    return a * jnp.exp(result.ravel()[-1].astype(jnp.float32) / 1024) + b * c


OTHERS = np.ones(128, np.float32), np.zeros(128, np.float32), np.float32(0)


def then_one_element(function):
    return lambda others, *arguments: read_one_element(others, function(*arguments))


@functools.partial(jax.jit, static_argnums=1)
def new_inputs(seed, shapes):
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    return [jax.random.normal(*each, jnp.bfloat16) for each in zip(keys, shapes, strict=True)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "backend"), [*((kernel, "hopper") for kernel in KERNELS), ("combine", "portable")]
)
def test_the_next_kernel_sees_the_results(kernel, backend):
    function, *shapes = KERNELS[kernel]
    alone, read = jax.jit(lambda *x: function(*x)), jax.jit(read_one_element)
    others, wrong = jax.device_put(OTHERS), {}
    with kernel_backend(backend):
        for number, (name, jit) in enumerate(COMPILERS.items()):
            followed, answers = jit(then_one_element(function)), []
            for call in range(CALLS):
                inputs = jax.block_until_ready(new_inputs(number * CALLS + call, tuple(shapes)))
                found = np.asarray(followed(others, *inputs))
                right = np.asarray(read(others, jax.block_until_ready(alone(*inputs))))
                answers.append((found[0], right[0]))
            found, right = np.array(answers).T
            assert len(set(right)) > 5
            wrong[name] = int((found != right).sum())
    assert wrong == dict.fromkeys(COMPILERS, 0)


def launches(kernel):
    """The lowered program, which keeps its operations alive, and those that launch a kernel."""
    function, *shapes = KERNELS[kernel]
    types = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    with pretend(H100), as_on_a_gpu():
        lowered = (
            jax.jit(then_one_element(function))
            .trace(OTHERS, *types)
            .lower(lowering_platforms=("cuda",))
        )
    return lowered, list(filter(is_ours, operations(lowered.compiler_ir().operation)))


def operations(parent):
    for block in (block for region in parent.regions for block in region):
        for operation in block:
            yield operation.operation
            yield from operations(operation)


def is_ours(operation):
    is_call = operation.name == "stablehlo.custom_call"
    return is_call and "mosaic_gpu" in operation.attributes["call_target_name"].value


def releases_early(launch):
    return RELEASE in launch.attributes["mhlo.backend_config"]["module"].value_bytes


def readers(value):
    for use in value.uses:
        if use.owner.operation.name == "stablehlo.optimization_barrier":
            yield from readers(use.owner.results[use.operand_number])
        elif use.owner.operation.name == "stablehlo.reshape":  # between kernels, only a bitcast
            yield from readers(use.owner.results[0])
        else:
            yield use.owner.operation


@pytest.fixture(scope="module")
def own_traces():
    """What is traced for a pretended GPU must not be taken for this machine's."""
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("kernel", quick_only(["combine", "gemv"], KERNELS))
def test_a_kernel_releases_early_only_if_ours_alone_read_it(kernel, own_traces):
    _program, found = launches(kernel)
    early = list(filter(releases_early, found))
    assert found and (early or kernel != "combine")
    for launch in early:
        users = [reader for result in launch.results for reader in readers(result)]
        assert users and all(map(is_ours, users))


def test_every_kernel_is_launched_in_the_one_way():
    root = Path(pallas_kernels.__file__).parent
    files = [*root.rglob("*.py"), *(root.parent / "pkvjax").rglob("*.py")]
    by_hand = re.compile(
        r'griddepcontrol|\b(plgpu|pl)\.kernel\b|(pallas_call|core_map)(?!")|as_gpu_kernel'
    )
    found = [path for path in files if by_hand.search(path.read_text())]
    assert found == [root / "common" / "launch.py"]


CHAINED = {
    "model_type": "qwen3",
    **{"num_hidden_layers": 2, "hidden_size": 2048, "intermediate_size": 2048, "vocab_size": 64},
    **{"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128},
}


def decode_step(model, cache, x, may_chain=True):
    cache, batch = cache.extend(np.ones(len(x), np.int32))
    return run_layers(model, None, x, cache, batch, may_chain=may_chain)[0]


def decoding(rows, change=lambda model: model):
    model = change(CausalLM.from_config(CHAINED, dtype=jnp.bfloat16))
    sizes = {"num_pages": 64 * rows, "max_seqs": rows, "max_seq_len": 1024}
    cache = KVCache.create(model.spec, dtype=model.dtype, **sizes)
    return model, cache.extend(np.full(rows, 900))[0], jnp.ones((rows, 2048), model.dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "is_chain"),
    [
        (lambda model: model, True),
        (lambda model: model.with_lora(4), False),
        (lambda model: model.quantize("fp8"), True),
    ],
    ids=["plain", "lora", "fp8"],
)
def test_xla_reads_nothing_of_a_chain_but_its_end(change, is_chain, own_traces):
    types = jax.eval_shape(lambda: decoding(4, change))
    with pretend(H100), as_on_a_gpu():
        lowered = jax.jit(decode_step).trace(*types).lower(lowering_platforms=("cuda",))
    found = list(filter(is_ours, operations(lowered.compiler_ir().operation)))
    assert ("end_of_chain" in lowered.as_text()) == is_chain
    # Outside a chain only attention releases its successor.
    assert sum(map(releases_early, found)) == (len(found) - 1 if is_chain else 1)


@pytest.mark.filterwarnings("ignore:paged_attention is using its slower XLA")
def test_a_model_in_float32_has_no_chain(own_traces):
    types = jax.eval_shape(lambda: decoding(4, lambda model: model.astype(jnp.float32)))
    assert kernels_in(decode_step, *types) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4, 32])
def test_a_chain_changes_no_bit(rows):
    model, cache, x = decoding(rows)
    alone = jax.jit(functools.partial(decode_step, may_chain=False))
    with kernel_backend("hopper"):
        for number, jit in enumerate(COMPILERS.values()):
            chained = jit(decode_step)
            for call in range(CALLS):
                [x] = new_inputs(number * CALLS + call, (x.shape,))
                assert (chained(model, cache, x) == alone(model, cache, x)).all()
