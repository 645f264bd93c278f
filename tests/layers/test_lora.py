"""`with_lora`: training it, sampling from it, and dividing it over a mesh."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pkvjax import LLM, CausalLM
from tests.engine.tiny_llm import compilations
from tests.models import tiny
from tests.models.driving import feed, new_cache
from tests.sharding import meshes

TOKENS = np.random.default_rng(0).integers(61, size=(1, 12))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return meshes.save_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def base(checkpoint):
    return CausalLM.from_pretrained(checkpoint, implementation="xla")


def trained(model, seed=0, size=0.2, targets=None):
    """`model` with LoRA in which no factor is zero."""
    rng, model = np.random.default_rng(seed), model.with_lora(2, alpha=3, targets=targets)

    def draw(x):
        return jax.device_put(size * rng.standard_normal(x.shape, np.float32), x.sharding)

    nnx.update(model, jax.tree.map(draw, nnx.state(model, nnx.LoRAParam)))
    return model


def paths(model, *kinds):
    return {path for path, _ in nnx.to_flat_state(nnx.state(model, *kinds))}


@jax.jit
def lora_gradient(model):
    def loss(model):
        return model.score(TOKENS, [12]).sum()

    return nnx.value_and_grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)


def test_it_starts_as_no_change_and_keeps_the_models_paths(base):
    before, model = paths(base), base.with_lora(2)
    assert paths(model, nnx.Not(nnx.LoRAParam)) == before == paths(base)
    assert len(paths(model, nnx.LoRAParam)) == 2 * 7
    assert len(paths(base.with_lora(2, targets=["q_proj", "mlp.up_proj"]), nnx.LoRAParam)) == 2 * 2
    jax.tree.map(np.testing.assert_array_equal, model.merge_lora(), base)
    jax.tree.map(np.testing.assert_array_equal, base.merge_lora(), base)
    same, other = (jax.tree.leaves(base.with_lora(2, seed=seed)) for seed in (0, 1))
    assert all(map(np.array_equal, jax.tree.leaves(model), same))
    assert sum(not np.array_equal(a, b) for a, b in zip(same, other, strict=True)) == 7


@pytest.mark.slow
@pytest.mark.exhaustive
def test_gradients_on_a_mesh_are_those_through_the_merged_weights(checkpoint, base, tmp_path):
    @jax.jit
    def through_merge(model):
        loss, grads = jax.value_and_grad(lambda m: m.merge_lora().score(TOKENS, [12]).sum())(model)
        return loss, nnx.state(grads, nnx.LoRAParam)

    whole, mesh = trained(base), meshes.cpu_mesh(meshes.EXPLICIT, model=4)
    whole.save_adapter(tmp_path / "adapter")
    model = CausalLM.from_pretrained(tmp_path / "adapter", mesh=mesh, implementation="xla")
    got, want = lora_gradient(model), through_merge(whole)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4 * np.abs(b).max())
    factors = jax.tree.leaves(nnx.state(model, nnx.LoRAParam))
    assert sum(not x.is_fully_replicated for x in factors) == 7


@pytest.mark.parametrize("kind", [meshes.AUTO, meshes.EXPLICIT], ids=str)
@pytest.mark.slow
def test_a_mesh_makes_merges_and_saves_what_one_device_does(checkpoint, base, kind, tmp_path):
    mesh = meshes.cpu_mesh(kind, data=2, model=4)
    with jax.set_mesh(mesh if kind == meshes.EXPLICIT else None):
        model = trained(CausalLM.from_pretrained(checkpoint, mesh=mesh, implementation="xla"))
        model.save_pretrained(tmp_path / "merged")
        model.save_adapter(tmp_path / "adapter")
        merged = model.merge_lora()
    saved = CausalLM.from_pretrained(tmp_path / "merged", implementation="xla")
    adapted = CausalLM.from_pretrained(tmp_path / "adapter", implementation="xla")
    jax.tree.map(np.testing.assert_array_equal, adapted, trained(base))
    for arrays in zip(*map(jax.tree.leaves, (merged, saved, adapted.merge_lora())), strict=True):
        np.testing.assert_array_equal(arrays[0], arrays[1])
        np.testing.assert_allclose(arrays[0], arrays[2], atol=1e-6)


@pytest.mark.slow
def test_an_engines_prefixes_never_outlive_an_adapter(base, caplog):
    llm = LLM(base, num_pages=8, page_size=4, max_seqs=1, max_batch_tokens=1)

    def run(model=None):
        if model is not None:
            llm.model = model
        (result,) = llm.generate(TOKENS, max_new_tokens=1)
        return result.num_cached_tokens, result.logprobs

    plain, first = run(), run(trained(base))
    assert llm.stats.compile_seconds > 0
    with compilations(caplog) as compiled:
        assert run()[0] == 8
        second = run(trained(base, seed=1))
        nnx.update(llm.model, nnx.state(trained(base), nnx.LoRAParam))
        assert run() == first
    assert not compiled and plain != first != second and second[0] == 0
    assert run(trained(base).merge_lora()) == (0, pytest.approx(first[1], abs=1e-4))
    with pytest.raises(ValueError, match="Cast the weights"):
        llm.model = jax.tree.map(lambda x: np.asarray(x, np.float16), trained(base))


def test_an_engine_takes_any_checkpoint_of_its_architecture(checkpoint, base, caplog):
    config = json.loads((checkpoint / "config.json").read_text()) | {"eos_token_id": 5}
    template = jax.eval_shape(lambda: CausalLM.from_config(config, implementation="xla"))
    other = jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(base))
    assert jax.tree.structure(other) != jax.tree.structure(base)
    llm = LLM(base, num_pages=8, page_size=4, max_seqs=1, max_batch_tokens=1)
    want = llm.generate([1], max_new_tokens=1)
    for model in (other, other.with_lora(2).merge_lora(), base):
        llm.model = model
        with compilations(caplog) as compiled:
            assert llm.generate([1], max_new_tokens=1) == want
        assert (compiled, llm.stats.compile_seconds) == ([], 0)


def test_a_merge_that_would_round_the_update_away_is_refused(base, tmp_path):
    narrow = jax.tree.map(lambda x: jax.device_put(np.asarray(x, jnp.bfloat16)), base)
    small, large = (trained(narrow, size=size, targets="down_proj") for size in (0.003, 0.2))
    for merge in (small.merge_lora, lambda: small.save_pretrained(tmp_path)):
        with pytest.raises(ValueError, match=r"bfloat16 .* lose \d+% .*astype.*save_adapter"):
            merge()
    assert not list(tmp_path.iterdir())
    small.astype(jnp.float32).save_pretrained(tmp_path)
    untrained = narrow.with_lora(2, targets="down_proj")
    jax.tree.map(np.testing.assert_array_equal, untrained.merge_lora(), narrow)

    traced = jax.jit(lambda model: model.merge_lora().layers[0].mlp.down.weight[...])
    assert jnp.isnan(traced(small)).all()
    np.testing.assert_array_equal(traced(large), large.merge_lora().layers[0].mlp.down.weight[...])


@pytest.mark.gpu
def test_bfloat16_through_the_kernels():
    sizes = {"hidden_size": 2048, "intermediate_size": 2048, "num_attention_heads": 16}
    config = tiny.references()["qwen3"]["config"] | sizes
    exact, fast = (
        trained(CausalLM.from_config(config, dtype=jnp.bfloat16, implementation=each))
        for each in ("xla", "pallas")
    )
    for length in (1, 12):
        want, plain, got = (
            feed(model, new_cache(model, rows=1), TOKENS[:, :length].tolist())[0]
            for model in (exact.astype(jnp.float32), exact, fast)
        )
        assert np.abs(got - want).mean() <= 2 * np.abs(plain - want).mean() < 0.2 * want.std()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rank": 0}, ValueError, "rank must be"),
        ({"alpha": -1}, ValueError, "alpha must be above 0 and finite, got -1"),
        ({"alpha": "8"}, TypeError, "alpha must be one number"),
        ({"targets": ["q_proj", "c_attn"]}, ValueError, "holds 'c_attn', .* q_proj, k_proj"),
        ({"targets": []}, ValueError, "targets is empty"),
    ],
)
def test_mistakes_are_named(base, options, error, message):
    with pytest.raises(error, match=message):
        base.with_lora(**{"rank": 2} | options)


def test_one_adapter_at_a_time(base, tmp_path):
    with pytest.raises(ValueError, match="has LoRA already"):
        base.with_lora(2).with_lora(2)
    with pytest.raises(ValueError, match="no LoRA to save"):
        base.save_adapter(tmp_path)
