"""Adapters beyond the linear layers: on both ends, routers and experts, and whole modules."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pkvjax import LLM, CausalLM
from tests.engine.tiny_llm import check_logprobs
from tests.marks import exhaustive
from tests.models import tiny
from tests.models.driving import feed, new_cache
from tests.sharding import meshes

TOKENS = np.random.default_rng(0).integers(61, size=(1, 12))
EVERYWHERE = ["embed_tokens", "lm_head", "gate", "experts.gate_up_proj", "experts.down_proj"]
PREFIX = "base_model.model."
OPTIONS = {"dtype": jnp.float32, "implementation": "xla"}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("tied"), "qwen3")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("mixture"), "qwen3-moe")


def trained(model, seed=0, **options):
    rng, model = np.random.default_rng(seed), model.with_lora(2, alpha=3, **options)

    def step(x):
        return x + jax.device_put(0.1 * rng.standard_normal(x.shape, np.float32), x.sharding)

    nnx.update(model, jax.tree.map(step, nnx.state(model, nnx.LoRAParam)))
    return model


def assert_same(a, b, atol=0):
    a, b = nnx.state(a), nnx.state(b)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=atol), a, b)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [exhaustive(None), 2])
def test_gradients_are_those_through_the_merged_weights(mixture, devices):
    def gradient(model, merge):
        def loss(model):
            return merge(model).score(TOKENS, [12]).sum()

        return nnx.value_and_grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)

    mesh = devices and meshes.cpu_mesh(meshes.EXPLICIT, model=devices)
    options = {"targets": EVERYWHERE, "modules_to_save": ["norm", "o_proj"]}
    model, whole = (
        trained(CausalLM.from_pretrained(mixture, mesh=each, **OPTIONS), **options)
        for each in (mesh, None)
    )
    got = jax.jit(gradient, static_argnums=1)(model, lambda model: model)
    want = jax.jit(gradient, static_argnums=1)(whole, CausalLM.merge_lora)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.abs(b).max() > 0
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-4 * np.abs(b).max())
    assert_same(model.merge_lora(), whole.merge_lora(), atol=1e-6)


def test_new_lora_changes_nothing_and_saves_what_was_trained(tied, tmp_path):
    base, options = CausalLM.from_pretrained(tied), {"modules_to_save": ["lm_head", "norm"]}
    fresh = base.with_lora(2, targets=["embed_tokens", "q_proj"], **options)
    untied = fresh.merge_lora()
    np.testing.assert_array_equal(untied.vocabulary.head[...], base.vocabulary.embedding[...])
    jax.tree.map(np.testing.assert_array_equal, untied.layers, base.layers)
    assert len(set(map(id, leaves := jax.tree.leaves(fresh)))) == len(leaves), "not donatable"
    model = trained(base, **options)
    model.save_adapter(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert config["modules_to_save"] == ["lm_head", "model.norm"]
    assert_same(CausalLM.from_pretrained(tmp_path), model)
    assert_same(base, CausalLM.from_pretrained(tied))


def test_a_copy_of_the_base_beside_the_factors_is_dropped(tied, tmp_path):
    factors = tiny.adapter_tensors(tiny.adapters()["qwen3+ends"]["shapes"])
    copy = tiny.tensors("qwen3")["model.embed_tokens.weight"].astype(jnp.bfloat16)
    copies = {f"{PREFIX}{x}.base_layer.weight": copy for x in ("model.embed_tokens", "lm_head")}
    plain = CausalLM.from_pretrained(tied, adapter=tiny.save_adapter(tmp_path, "qwen3+ends"))
    tiny.save_adapter(tmp_path, "qwen3+ends", factors | copies)
    assert_same(CausalLM.from_pretrained(tied, adapter=tmp_path), plain)

    # With tied weights, PEFT's config names the embedding alone.
    tying = {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}
    tiny.save_adapter(tmp_path, "qwen3+ends", **tying)
    assert_same(CausalLM.from_pretrained(tied, adapter=tmp_path), plain)

    # One that was trained takes the place of both.
    other = {f"{PREFIX}lm_head.base_layer.weight": -copy}
    tiny.save_adapter(tmp_path, "qwen3+ends", factors | other)
    model = CausalLM.from_pretrained(tied, adapter=tmp_path, **OPTIONS)
    for variable in (model.vocabulary.embedding, model.vocabulary.head):
        np.testing.assert_array_equal(variable[...], -copy.astype(np.float32))
    model.save_adapter(tmp_path / "again")
    assert_same(CausalLM.from_pretrained(tmp_path / "again", **OPTIONS), model)


def test_an_adapter_may_add_tokens(tied, tmp_path):
    size, hidden = tiny.tensors("qwen3")["model.embed_tokens.weight"].shape
    ends = {f"{PREFIX}{x}.weight": (size + 3, hidden) for x in ("model.embed_tokens", "lm_head")}
    tensors = tiny.adapter_tensors(tiny.adapters()["qwen3"]["shapes"] | ends)
    tiny.save_adapter(tmp_path, "qwen3", tensors, modules_to_save=["embed_tokens", "lm_head"])
    model = CausalLM.from_pretrained(tied, adapter=tmp_path, **OPTIONS)
    assert model.vocab_size == size + 3
    model.save_adapter(tmp_path / "adapter")
    model.save_pretrained(tmp_path / "merged")
    assert_same(CausalLM.from_pretrained(tmp_path / "adapter", **OPTIONS), model)
    merged = CausalLM.from_pretrained(tmp_path / "merged", **OPTIONS)
    assert_same(merged, model.merge_lora())
    np.testing.assert_array_equal(merged.vocabulary.head[...], tensors[f"{PREFIX}lm_head.weight"])
    with pytest.raises(ValueError, match=f"vocab_size is {size + 3}, .* Make a new LLM"):
        LLM(CausalLM.from_pretrained(tied, **OPTIONS), num_pages=4).update(model)


@pytest.mark.parametrize(
    ("family", "mlp", "parts"),
    [
        ("qwen3-moe", "mlp", {"up_proj": 2, "down_proj": 3}),
        ("mixtral", "block_sparse_moe", {"w1": 3, "w3": 2}),
    ],
)
def test_an_adapter_from_before_experts_were_stacked(family, mlp, parts, tmp_path):
    weights, factors = dict(tiny.tensors(family)), {}
    for part, rank in parts.items():
        for expert in (0, 2):
            x = f"model.layers.1.{mlp}.experts.{expert}.{part}"
            outputs, inputs = weights[f"{x}.weight"].shape
            shapes = {f"{PREFIX}{x}.lora_A.weight": (rank, inputs)}
            pair = tiny.adapter_tensors(shapes | {f"{PREFIX}{x}.lora_B.weight": (outputs, rank)})
            a, b = pair.values()
            weights[f"{x}.weight"] = weights[f"{x}.weight"] + 6 / rank * b @ a
            factors |= pair
    config = {"target_modules": list(parts), "rank_pattern": parts, "lora_alpha": 6}
    adapter = tiny.save_adapter(tmp_path / "adapter", "qwen3", factors, use_rslora=False, **config)
    model = CausalLM.from_pretrained(tiny.save(tmp_path / "base", family), adapter=adapter)
    want = CausalLM.from_pretrained(tiny.save(tmp_path / "merged", family, weights))
    assert_same(model.merge_lora(), want, atol=1e-6)


@pytest.mark.slow
def test_requests_choose_lora_on_the_ends_and_the_router(mixture):
    base = CausalLM.from_pretrained(mixture, **OPTIONS)
    models = {None: trained(base, targets=EVERYWHERE), False: base}
    models["a"] = trained(base, seed=1, targets=EVERYWHERE[:3])
    llm = LLM(models[None], num_pages=16, max_seqs=3, max_batch_tokens=16)
    llm.add_adapter("a", models["a"])
    results = llm.generate(TOKENS.tolist() * 3, adapter=list(models), max_new_tokens=3, eos_ids=())
    scores = llm.score(TOKENS.tolist() * 3, adapter=list(models))
    for model, result, score in zip(models.values(), results, scores, strict=True):
        check_logprobs(model, [result])
        np.testing.assert_allclose(score.logprobs, model.score(TOKENS, [12])[0], atol=1e-4)


def test_what_requests_cannot_choose_is_refused(mixture):
    base = CausalLM.from_pretrained(mixture, **OPTIONS)
    llm, whole = LLM(base, num_pages=4), base.with_lora(2, modules_to_save="norm")
    with pytest.raises(ValueError, match=r"source has LoRA on routed experts, .* update"):
        llm.add_adapter("a", base.with_lora(2, targets="experts.down_proj"))
    with pytest.raises(ValueError, match="source has modules_to_save"):
        llm.add_adapter("a", whole)
    llm.add_adapter("a", base.with_lora(2))
    llm.update(whole)
    for adapter in (False, "a"):
        with pytest.raises(ValueError, match=f"adapter={adapter!r} needs the base model's weights"):
            llm.generate([1], adapter=adapter)


def test_mistakes_in_modules_to_save_are_named(tied):
    base = CausalLM.from_pretrained(tied)
    with pytest.raises(ValueError, match=r"modules_to_save holds 'score', .* lm_head"):
        base.with_lora(2, modules_to_save=["score"])
    with pytest.raises(
        ValueError, match=r"has .*q_proj.weight but not .*k_proj.weight.* List both"
    ):
        base.with_lora(2, modules_to_save=["q_proj"])


@pytest.mark.gpu
def test_bfloat16_through_the_kernels():
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128}
    config = tiny.references()["qwen3-moe"]["config"] | sizes
    exact, fast = (
        trained(
            CausalLM.from_config(config, dtype="bfloat16", implementation=each),
            targets=EVERYWHERE[:2] + EVERYWHERE[3:],
        )
        for each in ("xla", "pallas")
    )
    models = exact.astype(jnp.float32), exact, fast

    def logits(length):
        return lambda model: feed(model, new_cache(model, rows=1), TOKENS[:, :length].tolist())[0]

    @jax.jit
    def gradient(model):
        grads = nnx.grad(
            lambda m: m.score(TOKENS, [12]).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam)
        )(model)
        return jnp.concatenate([x.ravel() for x in jax.tree.leaves(grads)])

    for function in (logits(1), logits(12), gradient):
        want, plain, got = map(function, models)
        assert np.abs(got - want).mean() <= 2 * np.abs(plain - want).mean() < 0.5 * want.std()
