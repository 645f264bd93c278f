"""An adapter for each request."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from pkvjax import CausalLM, Grammar, Sampling
from tests.engine.tiny_llm import (
    CONFIG,
    check_idle,
    check_logprobs,
    compilations,
    engine,
    random_prompts,
    tokens_of,
    trained,
)
from tests.engine.toy_llm import drain, toy_llm
from tests.kernels.backends import kernel_backend
from tests.marks import exhaustive
from tests.models import tiny

(PROMPT,) = random_prompts([13])
WARM = {"max_new_tokens": 6, "sampling": Sampling(1.0), "eos_ids": ()}


@pytest.fixture(scope="module")
def models(model):
    """What each `adapter` stands for."""
    return {
        None: trained(model, 4, seed=1),
        False: model,
        "a": trained(model, 2, seed=2, targets=["q_proj", "down_proj"], alpha=7),
        "b": trained(model, 5, seed=3),
    }


@pytest.fixture
def llm(models):
    llm = engine(models[None], max_adapters=2)
    for name in "ab":
        llm.add_adapter(name, models[name])
    return llm


@pytest.mark.slow
def test_one_step_has_any_mix_and_each_has_prefixes_of_its_own(llm, models):
    for hit in (0, 12):
        results = llm.generate([PROMPT] * 4, adapter=list(models), **WARM)
        assert [result.num_cached_tokens for result in results] == [hit] * 4
        for model, result in zip(models.values(), results, strict=True):
            check_logprobs(model, [result])
    assert llm.stats.steps == 6
    with pytest.raises(AssertionError):
        check_logprobs(models["a"], results[3:])
    check_idle(llm)


@pytest.mark.slow
def test_more_adapters_than_slots_and_replaced_ones_compile_nothing(llm, models, caplog, tmp_path):
    names = ["a", "b", "c", "a"]
    new = {name: trained(models[False], 5, seed=ord(name), alpha=3) for name in "bc"}
    llm.add_adapter("c", models["a"])
    llm.generate([PROMPT] * 4, adapter=names, **WARM)
    (pending,) = llm.submit(PROMPT, adapter="b", **WARM)
    with compilations(caplog) as lines:
        for name, source in new.items():
            llm.add_adapter(name, source)
        results = llm.generate([PROMPT] * 4, adapter=names, **WARM)
    assert not lines
    assert [result.num_cached_tokens for result in results] == [12, 0, 0, 12]
    for name, result in zip(names, results, strict=True):
        check_logprobs((models | new)[name], [result])
    check_logprobs(models["b"], [drain(llm)[pending]])

    new["c"].save_adapter(tmp_path)
    llm.add_adapter("a", tmp_path)
    check_logprobs(new["c"], llm.generate(PROMPT, adapter="a", **WARM))
    check_idle(llm)


@pytest.mark.slow
def test_the_reference_policy_draws_no_token_of_pending_rollouts(llm, models):
    ids = llm.submit(PROMPT, n=3, **WARM | {"max_new_tokens": 40})
    llm.step()
    reference = llm.score([PROMPT], adapter=False) + llm.generate(PROMPT, adapter=False, **WARM)
    check_logprobs(models[False], reference)
    rollouts = drain(llm)
    check_logprobs(models[None], [rollouts[each] for each in ids])
    assert llm.weight_version == 0


@pytest.mark.slow
def test_donated_lora_is_named_and_loses_no_sample(models):
    policy, source = (trained(models[False], 4, seed=1) for _ in range(2))
    llm = engine(policy, max_adapters=2)
    llm.add_adapter("a", source)
    ids = llm.submit([PROMPT] * 2, adapter=[None, "a"], **WARM)
    llm.step()
    donate = jax.jit(lambda lora: jax.tree.map(jnp.negative, lora), donate_argnums=0)
    for each in (source, policy):
        donate(nnx.state(each, nnx.LoRAParam))
    with pytest.raises(RuntimeError, match=r"donated.*with update"):
        llm.step()
    llm.update(models[None])
    results = drain(llm)
    check_logprobs(models[None], [results[each] for each in ids])


def test_mistakes_are_refused_by_name(llm, models):
    base = models[False]
    with pytest.raises(ValueError, match=r"adapter\[1\] is 'z', but the adapters are \['a', 'b'\]"):
        llm.generate([[1], [2]], adapter=["a", "z"])
    llm.remove_adapter("a")
    with pytest.raises(ValueError, match="name is 'a'"):
        llm.remove_adapter("a")
    with pytest.raises(ValueError, match="adapter is True"):
        llm.generate([1], adapter=True)
    with pytest.raises(ValueError, match="without LoRA"):
        llm.add_adapter("c", base)
    with pytest.raises(ValueError, match="other weights"):
        llm.add_adapter("c", jax.tree.map(lambda x: 2 * x, models["a"]))
    with pytest.raises(ValueError, match="NaN"):
        llm.add_adapter("c", trained(base, 2, seed=0, size=np.nan))
    with pytest.raises(TypeError, match="source must be"):
        llm.add_adapter("c", {})
    with pytest.raises(TypeError, match="adapter=False needs a CausalLM"):
        toy_llm().generate([1], adapter=False)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("deepseek-v3", marks=pytest.mark.slow),
        *(exhaustive(name) for name in ("gemma4", "qwen3.5-moe")),
    ],
)
def test_every_kind_of_linear_layer_chooses_by_token(name, tmp_path):
    base = CausalLM.from_pretrained(tiny.save(tmp_path, name))
    models = {None: trained(base, 2, seed=1), False: base, "a": trained(base, 3, seed=2)}
    llm = engine(models[None], max_seq_len=32, max_adapters=1)
    llm.add_adapter("a", models["a"])
    prompt = [token % base.vocab_size for token in PROMPT]
    for model, result in zip(
        models.values(), llm.score([prompt] * 3, adapter=list(models)), strict=True
    ):
        np.testing.assert_allclose(result.logprobs, model.score([prompt], [13])[0], atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, exhaustive(AxisType.Explicit)])
def test_on_a_mesh(axis_type):
    mesh = jax.make_mesh((2,), ("model",), (axis_type,), devices=jax.devices("cpu")[:2])
    config = CONFIG | {"num_key_value_heads": 2}
    base = CausalLM.from_config(config, mesh=mesh)
    llm = engine(trained(base, 2, seed=1), max_adapters=2)
    llm.add_adapter("a", trained(base, 3, seed=2))
    plain = CausalLM.from_config(config)
    models = {None: trained(plain, 2, seed=1), False: plain, "a": trained(plain, 3, seed=2)}
    drawn = llm.generate([PROMPT] * 3, adapter=list(models), **WARM)
    scored = llm.score([PROMPT] * 3, adapter=list(models), top_logprobs=2)
    for model, *results in zip(models.values(), drawn, scored, strict=True):
        check_logprobs(model, results)


@pytest.mark.gpu
def test_each_has_the_bits_of_its_own_batch_invariant_model(folder):
    config = CONFIG | {"head_dim": 64, "hidden_size": 128, "intermediate_size": 256}
    with kernel_backend("hopper"):
        base = CausalLM.from_config(config, dtype=jnp.bfloat16, batch_invariant=True)
        models = {False: base, "a": trained(base, 3, seed=2, targets=["q_proj", "down_proj"])}
        llm = engine(base, tokenizer=folder, page_size=16, max_adapters=2)
        llm.add_adapter("b", trained(base, 5, seed=3))
        llm.add_adapter("a", models["a"])
        grammars, adapters = [None, Grammar.regex("[a-z]*"), None], [False, "a", "b"]
        options = WARM | {"sampling": Sampling(1.0, 100, 0.8), "seed": 0}
        drawn = llm.generate([PROMPT] * 3, adapter=adapters, grammar=grammars, **options)
        scored = llm.score([PROMPT] * 3, tokens_of(drawn), adapter=adapters)
        assert [x.logprobs for x in scored] == [x.logprobs for x in drawn]
        (alone,) = llm.generate(PROMPT, adapter=False, **options)
        assert (alone.tokens, alone.sampling_logprobs) == (
            drawn[0].tokens,
            drawn[0].sampling_logprobs,
        )
        for model, result in zip(models.values(), drawn, strict=False):
            assert model.score([PROMPT + result.tokens], [19])[0, 12:].tolist() == result.logprobs
