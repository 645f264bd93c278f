"""Tensor-parallel and data-parallel models give the tokens of one device."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file

from pkvjax import CausalLM, KVCache, beam_search, generate
from tests.marks import exhaustive
from tests.models import test_hybrids, tiny
from tests.sharding.meshes import (
    AUTO,
    CONFIG,
    EXPLICIT,
    KEYS,
    OPTIONS,
    PROMPT_LENS,
    PROMPTS,
    collectives,
    cpu_mesh,
    heads_per_device,
    put,
    rollouts,
)


@pytest.fixture
def expected(plain):
    out = rollouts(plain, PROMPTS, PROMPT_LENS, KEYS, 1.0)
    assert out.lengths.min() < out.lengths.max()
    return out


@pytest.mark.slow
def test_generate_sums_activations_and_moves_nothing_else(checkpoint, expected):
    model = CausalLM.from_pretrained(checkpoint, mesh=cpu_mesh(AUTO, model=8))
    compiled = rollouts.lower(model, PROMPTS, PROMPT_LENS, KEYS).compile()
    found = {(result.partition("{")[0], name) for result, name in collectives(compiled)}
    assert found == {("f32[16,24]", "all-reduce"), ("f32[8,24]", "all-reduce")}
    out = compiled(model, PROMPTS, PROMPT_LENS, KEYS)
    np.testing.assert_array_equal(out.tokens, expected.tokens)
    np.testing.assert_allclose(out.logprobs, expected.logprobs, atol=1e-4)
    assert heads_per_device(out.cache.layers[0]) == 1


@pytest.mark.slow
def test_data_parallel_rollouts_of_a_tensor_parallel_model(checkpoint, expected):
    mesh = cpu_mesh(EXPLICIT, data=2, model=4)
    model = CausalLM.from_pretrained(checkpoint, mesh=mesh)
    rows = P("data")
    mapped = jax.shard_map(
        lambda *args: rollouts(*args).tokens,
        mesh=mesh,
        in_specs=(P(), rows, rows, rows),
        out_specs=rows,
        axis_names={"data"},
    )
    tokens = jax.jit(mapped)(model, *put((PROMPTS, PROMPT_LENS, KEYS), mesh, "data"))
    np.testing.assert_array_equal(tokens, expected.tokens)


def test_beams_and_prefixes_can_be_traced_under_shard_map(plain):
    def local(model, prompts, lengths):
        out = beam_search(model, prompts, lengths, num_beams=1, **OPTIONS)
        cache = out.cache.publish(prompts, lengths).release([True]).attach(prompts, lengths)
        cache, saved = cache.swap_out(0)
        return cache.swap_in(saved, 0).lengths, model.score(prompts, lengths)

    rows = P("data")
    mesh = cpu_mesh(AUTO, data=4)
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(P(), rows, rows), out_specs=rows)
    lengths, scores = jax.eval_shape(mapped, plain, PROMPTS, PROMPT_LENS)
    assert (lengths.shape, scores.shape) == ((4,), (4, 18))


@pytest.mark.slow
def test_beam_search_under_set_mesh(checkpoint, plain):
    search = functools.partial(beam_search, num_beams=2, max_new_tokens=5, eos_ids=[1])
    want = search(plain, PROMPTS, PROMPT_LENS)
    mesh = cpu_mesh(EXPLICIT, data=2, model=4)
    with jax.set_mesh(mesh):
        model = CausalLM.from_pretrained(checkpoint, mesh=mesh)
        cache = KVCache.create(
            model.spec, num_pages=20, max_seqs=8, max_seq_len=24, dtype=model.dtype, mesh=mesh
        )
        got = search(model, PROMPTS, PROMPT_LENS, cache=cache)
    np.testing.assert_array_equal(got.tokens, want.tokens)
    np.testing.assert_allclose(got.scores, want.scores, atol=1e-4)


@jax.jit
@jax.value_and_grad
def score_and_gradient(model):
    return model.score(PROMPTS, PROMPT_LENS).sum()


@pytest.mark.slow
def test_score_and_its_gradient(checkpoint, plain):
    model = CausalLM.from_pretrained(checkpoint, mesh=cpu_mesh(EXPLICIT, model=8))
    got, want = score_and_gradient(model), score_and_gradient(plain)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-3)
    for gradient, weight in zip(jax.tree.leaves(got[1]), jax.tree.leaves(model), strict=True):
        assert gradient.sharding.is_equivalent_to(weight.sharding, weight.ndim)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("youtu", EXPLICIT),
        exhaustive("olmo3", EXPLICIT),
        exhaustive("gemma4-e", AUTO),
        exhaustive("qwen3.5", EXPLICIT),
        exhaustive("qwen3.5-moe", AUTO),
    ],
    ids=str,
)
def test_other_kinds_of_attention_with_lora(family, kind, tmp_path):
    tiny.save_adapter(tiny.save(tmp_path, family) / "adapter", family)
    models = [
        CausalLM.from_pretrained(tmp_path, adapter=tmp_path / "adapter", mesh=mesh)
        for mesh in (cpu_mesh(kind, model=2), None)
    ]
    got, want = (jax.tree.leaves(score_and_gradient(model)) for model in models)
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-3 * np.abs(b).max())
    out = generate(
        models[0], np.array(tiny.references()[family]["tokens"][:1]), [25], max_new_tokens=2
    )
    with np.load(tiny.DATA / "adapters.npz") as stored:
        np.testing.assert_allclose(
            out.logprobs[0, 0], jax.nn.log_softmax(stored[family][0]).max(), atol=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("gpt-oss", EXPLICIT),
        exhaustive("qwen3-moe", AUTO),
        exhaustive("deepseek-v3", AUTO),
        exhaustive("gemma4-moe", EXPLICIT),
    ],
    ids=str,
)
def test_each_expert_is_divided(family, kind, tmp_path):
    source = tiny.save(tmp_path / "source", family)
    model, whole = (
        CausalLM.from_pretrained(source, mesh=mesh) for mesh in (cpu_mesh(kind, model=2), None)
    )
    for stack in (x for x in jax.tree.leaves(model) if x.ndim == 3):
        shard = stack.addressable_shards[0].data
        assert (len(shard), 2 * shard.size) == (len(stack), stack.size)
    got, want = (jax.tree.leaves(score_and_gradient(each)) for each in (model, whole))
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-3 * np.abs(b).max())
    model.save_pretrained(tmp_path)
    np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), tiny.tensors(family))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "kind", "score"),
    [
        ("qwen3.5-moe", EXPLICIT, test_hybrids.score_samples),
        exhaustive("qwen3.5", AUTO, test_hybrids.score_rows),
        exhaustive("qwen3-next", AUTO, test_hybrids.score_samples),
    ],
)
def test_the_heads_of_the_delta_rule_are_divided(family, kind, score, tmp_path):
    mesh = cpu_mesh(kind, model=2)
    model = CausalLM.from_pretrained(tiny.save(tmp_path / "source", family), mesh=mesh)
    mixer = model.layers[0].attention
    for weight in jax.tree.leaves((mixer.qkvz, mixer.ba, mixer.conv, mixer.decay, mixer.out)):
        assert 2 * weight.addressable_shards[0].data.size == weight.size
    sizes = {"num_pages": 18, "max_seqs": 2, "max_seq_len": 144}
    cache = KVCache.create(model.spec, **sizes, dtype=model.dtype, mesh=mesh)
    test_hybrids.check_through_the_cache(model, family, cache, num_tokens=132)
    test_hybrids.check_scores_and_gradient(model, family, score, tmp_path)


@pytest.mark.slow
def test_random_weights_are_the_same_in_shards():
    model = CausalLM.from_config(CONFIG, seed=3, mesh=cpu_mesh(EXPLICIT, tp=8))
    whole = CausalLM.from_config(CONFIG, seed=3)
    for a, b in zip(jax.tree.leaves(model), jax.tree.leaves(whole), strict=True):
        np.testing.assert_array_equal(a, b)
    matrices = [weight for weight in jax.tree.leaves(model.layers) if weight.ndim == 2]
    assert [w.size // w.addressable_shards[0].data.size for w in matrices] == [8] * 4


def test_a_model_that_the_mesh_does_not_divide_is_refused():
    with pytest.raises(ValueError, match=r"intermediate_size is 36, .* 8 devices .* divides 4"):
        CausalLM.from_config(CONFIG | {"intermediate_size": 36}, mesh=cpu_mesh(AUTO, model=8))
    mixture = tiny.references()["qwen3-moe"]["config"] | {"moe_intermediate_size": 33}
    with pytest.raises(ValueError, match="an expert's width is 33"):
        CausalLM.from_config(mixture, mesh=cpu_mesh(AUTO, model=2))
    hybrid = tiny.HYBRID_CONFIG | {"linear_num_key_heads": 1}
    with pytest.raises(ValueError, match="linear_num_key_heads is 1"):
        CausalLM.from_config(hybrid, mesh=cpu_mesh(AUTO, model=2))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_a_cache_off_the_mesh_is_refused(kind, checkpoint):
    model = CausalLM.from_pretrained(checkpoint, mesh=cpu_mesh(kind, model=8))
    cache = KVCache.create(model.spec, num_pages=20, max_seqs=8, max_seq_len=24)
    with pytest.raises(ValueError, match=r"mesh=model\.mesh"):
        generate(model, PROMPTS, PROMPT_LENS, max_new_tokens=2, cache=cache)
