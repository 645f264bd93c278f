"""Recurrent layers on a mesh, whose devices each have some heads of every state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import (
    LLM,
    Batch,
    CacheSpec,
    CausalLM,
    KVCache,
    RowState,
    Sampling,
    StateSpec,
    gated_delta_rule,
)
from tests.decoding.recurrent_toy import (
    assert_holds,
    feed,
    new_cache,
    padded,
    recurrent_toy,
    text,
)
from tests.kernels.backends import kernels_in, needs_kernels
from tests.marks import exhaustive
from tests.models.tiny import HYBRID_CONFIG, KERNELS_HEADS
from tests.ops import recurrences
from tests.sharding.meshes import AUTO, EXPLICIT, collectives, cpu_mesh, put

A = text(150)


@pytest.mark.parametrize("kind", [EXPLICIT, pytest.param(AUTO, marks=pytest.mark.slow)], ids=str)
def test_the_delta_rule_needs_no_collective(kind):
    mesh, row = cpu_mesh(kind, model=2), recurrences.random_row(np.random.default_rng(0), 70)
    state = RowState.create(recurrences.DELTA, num_slots=2, dtype=np.float32, mesh=mesh)
    arguments = *put(row, mesh, None, "model"), state, Batch.create([[1]], [70], [70])
    rule = jax.jit(gated_delta_rule, static_argnames="normalize_qk")
    compiled = rule.lower(*arguments, normalize_qk=True).compile()
    out, state = compiled(*arguments)
    np.testing.assert_allclose(out, recurrences.delta_rule(*row), atol=2e-6)
    assert not collectives(compiled)
    divided = [x for x in jax.tree.leaves(state) if x.ndim > 1]
    assert all(2 * x.addressable_shards[0].data.size == x.size for x in divided)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_rows_fork_swap_and_share_prefixes():
    model = recurrent_toy("own")
    cache = feed(model, new_cache(model, mesh=cpu_mesh(AUTO, model=2)), A[:128])[1]
    cache = feed(model, cache.publish(*padded(A[:128])), A[128:])[1]
    cache, saved = cache.fork([0, 0, 2, 3]).attach(*padded([], [], A)).swap_out(1)
    assert_holds(model, cache.swap_in(saved, 3, donate=True), A, [], A[:128], A)


@pytest.mark.slow
def test_arrays_of_ones_own_on_explicit_axes():
    spec = CacheSpec(1, 2, 2, 4, states=[StateSpec.array("h", (3, 2), split_axis=1)])
    cache = KVCache.create(
        spec, num_pages=4, max_seqs=2, max_seq_len=9, mesh=cpu_mesh(EXPLICIT, model=2)
    )

    @jax.jit
    def add(cache, values):
        cache, batch = cache.extend(np.array([1, 1]))
        state, own = cache.view(0, batch)
        state = state.write("h", total := state.read("h", own) + values, own)
        return cache.write_state(0, state, batch).fork(np.array([1, 0])), total

    values = np.arange(12.0, dtype=np.float32).reshape(2, 3, 2)
    cache, saved = add(cache, values)[0].swap_out(0)
    np.testing.assert_array_equal(add(cache.swap_in(saved, 0), values)[1], values + values[::-1])


@pytest.mark.slow
def test_the_engine_copies_each_devices_part():
    model, sizes = recurrent_toy("own"), {"max_seq_len": 200, "max_seqs": 2, "max_batch_tokens": 64}
    llm = LLM(model, mesh=cpu_mesh(AUTO, model=2), **sizes)
    results = llm.generate([A], max_new_tokens=3, n=2, sampling=Sampling(1.0))
    assert [result.num_cached_tokens for result in results] == [0, 128]
    for result in results:
        model.check(A, result.tokens, result.logprobs)
    assert jax.tree.leaves(llm.cache.layers[2])[0].addressable_shards[0].data.shape[2] == 12


@needs_kernels
@pytest.mark.slow
@pytest.mark.parametrize("kind", [EXPLICIT, exhaustive(AUTO)], ids=str)
def test_the_kernels_lower_on_a_mesh(kind):
    config = (
        HYBRID_CONFIG
        | KERNELS_HEADS
        | {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    )
    mesh = cpu_mesh(kind, data=2, model=2)
    model = CausalLM.from_config(config, dtype=jnp.bfloat16, mesh=mesh)
    cache = KVCache.create(model.spec, num_pages=4, max_seqs=2, max_seq_len=32, mesh=mesh)

    def loss(model):
        return model.score_samples([[1, 2]], [2], [[3, 4], [5, 6]], [2, 2]).sum()

    assert kernels_in(lambda model, *x: model([1] * 21, *x), model, *cache.extend([20, 1])) == 4
    assert kernels_in(jax.grad(loss), model) >= 5


def test_heads_that_the_mesh_cannot_share_are_refused():
    with pytest.raises(ValueError, match="Axis 0 of the state's delta_keys is 2, which the 4"):
        RowState.create(recurrences.DELTA, num_slots=1, mesh=cpu_mesh(AUTO, model=4))
