"""`LLM` runs whatever `generate` runs, wherever its weights are and in any of JAX's modes."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from pkvjax import LLM, OutOfPagesError, Sampling, generate
from tests.decoding.toy import NEW, PROMPTS, SPEC, VOCAB, FlaxToy, Toy, padded, toy
from tests.engine.insides import first_step
from tests.engine.tiny_llm import check_idle, check_logprobs, engine, tokens_of
from tests.engine.toy_llm import MODEL, SIZES, add_bias
from tests.models import tiny
from tests.modes import in_each_mode

GREEDY = [MODEL.greedy(prompt) for prompt in PROMPTS]


class EquinoxToy(eqx.Module):
    weights: Toy
    # Leaves that are no arrays, and that would not work if they were traced.
    finish: Callable = jnp.negative
    negations: int = 2
    name: str = "toy"
    vocab_size: int = VOCAB

    @property
    def spec(self):
        return SPEC

    def __call__(self, tokens, cache, batch):
        logits, cache = self.weights(tokens, cache, batch)
        for _ in range(self.negations):
            logits = self.finish(logits)
        return logits, cache


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        EquinoxToy,
        FlaxToy,
    ],
    ids=["plain", "Equinox", "Flax"],
)
@pytest.mark.slow
def test_llm_equals_generate(make):
    model = make(jax.device_put(MODEL))
    llm = LLM(model, **SIZES)
    out = generate(model, *padded(PROMPTS), max_new_tokens=NEW)
    for _ in range(2):
        results = llm.generate(PROMPTS, max_new_tokens=NEW)
        assert tokens_of(results) == out.tokens.tolist() == GREEDY
        np.testing.assert_allclose([r.logprobs for r in results], out.logprobs, atol=1e-4)
    assert results[0].num_cached_tokens > 0
    llm.model = make(jax.device_put(new := toy(1)))
    assert tokens_of(llm.generate(PROMPTS, max_new_tokens=NEW)) == list(map(new.greedy, PROMPTS))


def halved_until_small(logits, *_):
    """Its loop's condition is a flag in the carry, which needs no kernel."""

    def halve(carry):
        return jnp.abs(carry[1]).max() > 0.1, carry[1] / 2

    return jax.lax.while_loop(lambda carry: carry[0], halve, halve((True, logits)))[1]


class Halving(Toy):
    def __call__(self, tokens, cache, batch):
        logits, cache = super().__call__(tokens, cache, batch)
        return halved_until_small(jnp.nan_to_num(logits)), cache


@pytest.mark.gpu
def test_a_users_loop_on_a_bare_flag(model):
    llm = LLM(Halving(*MODEL), **SIZES)
    assert tokens_of(llm.generate(PROMPTS, max_new_tokens=NEW)) == GREEDY
    llm, halving = engine(model), Sampling(process_logits=halved_until_small)
    want, found = (
        tokens_of(llm.generate(PROMPTS, max_new_tokens=NEW, sampling=each))
        for each in (Sampling(), halving)
    )
    assert found == want


@pytest.mark.slow
def test_numpy_weights_may_change_in_place_between_calls():
    llm = LLM(model := toy(), **SIZES)
    assert tokens_of(llm.generate(PROMPTS, max_new_tokens=NEW)) == GREEDY
    model.by_token[:] = toy(1).by_token
    assert tokens_of(llm.generate(PROMPTS, max_new_tokens=NEW)) == list(map(model.greedy, PROMPTS))


def loop_conditions(jaxpr):
    """The names of the operations in the condition of each loop."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "while":
            yield {each.primitive.name for each in equation.params["cond_jaxpr"].jaxpr.eqns}
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from loop_conditions(inner)


def test_our_own_loops_compute_their_conditions(llm):
    """Merely to reduce one row's flag takes no kernel, but to compare two numbers does."""
    sampling = Sampling(1.0, top_p=0.9)
    step, _ = first_step(lambda: llm.generate([[1]], max_new_tokens=4, sampling=sampling))
    conditions = list(loop_conditions(step))
    # The steps, attention in XLA, and the sampler.
    assert len(conditions) >= 3 and all(names & {"lt", "le", "gt"} for names in conditions)


def test_what_an_own_model_lacks_is_named():
    with pytest.raises(ValueError, match=r"Toy, has no max_context\. Pass max_seq_len"):
        LLM(MODEL)
    with pytest.raises(TypeError, match="has spec and vocab_size, got function"):
        LLM(lambda tokens, cache, batch: None, max_seq_len=8)
    with pytest.raises(ValueError, match="max_seq_len=64"):
        LLM(FlaxToy(MODEL)).submit([1] * 60, max_new_tokens=5)
    with pytest.raises(ValueError, match="architecture"):
        LLM(EquinoxToy(MODEL), **SIZES).model = EquinoxToy(MODEL, negations=4)


@pytest.mark.slow
def test_a_model_that_was_fetched_to_the_host(model):
    llm = engine(jax.device_get(model))
    check_logprobs(model, llm.generate(PROMPTS, max_new_tokens=4))
    check_idle(llm)


def use_everything(make):
    bias = jax.device_put(np.linspace(0, 1, make().model.vocab_size, dtype=np.float32))
    rich = Sampling(
        1.5, 5, 0.9, 0.1, repetition_penalty=1.2, process_logits=Partial(add_bias, bias)
    )
    llm = make()
    results = llm.generate(PROMPTS, max_new_tokens=4, sampling=Sampling(1.0), eos_ids=[3])
    llm.release_memory()
    llm.model = make().model
    results += llm.generate(PROMPTS, max_new_tokens=4, sampling=rich, top_logprobs=2)
    repr(llm.cache)
    return [(result.tokens, result.top_tokens) for result in results]


@in_each_mode
@pytest.mark.parametrize("kind", ["toy", "llama"])
@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_modes_of_jax_change_nothing(mode, kind, model):
    own = FlaxToy(MODEL)

    def make():
        return LLM(own, **SIZES) if kind == "toy" else engine(model)

    want = use_everything(make)
    with mode(), jax.transfer_guard("disallow"):
        assert use_everything(make) == want


def test_an_fp8_cache_with_large_key_biases_warns_at_once(tmp_path):
    weights = tiny.tensors("qwen2")
    weights["model.layers.0.self_attn.k_proj.bias"][0] = 168
    with pytest.warns(UserWarning, match="biases of up to 168.*fp8"):
        LLM(tiny.save(tmp_path, "qwen2", weights), num_pages=4, cache_dtype=jnp.float8_e4m3fn)


class Overreaching(Toy):
    """Asks its cache for more than a row may hold, in the step that feeds position 6."""

    def __call__(self, tokens, cache, batch):
        logits, cache = super().__call__(tokens, cache, batch)
        more = jnp.where((batch.positions == 6).any(), 99, 0) + 0 * batch.q_lens
        return logits, cache.extend(more, num_tokens=999, max_q_len=99)[0]


@pytest.mark.parametrize("length", [20, 2], ids=["in a chunk of a prompt", "in the loop"])
@pytest.mark.slow
def test_a_failure_in_the_models_cache_is_raised(length):
    llm = LLM(Overreaching(*MODEL), **SIZES)
    with pytest.raises(OutOfPagesError, match=r"(?s)past max_seq_len=56.*samples \[0\]"):
        llm.generate([1] * length, max_new_tokens=NEW)
    check_idle(llm)
    assert llm.generate([1], max_new_tokens=3)[0].tokens == MODEL.greedy([1], count=3)
