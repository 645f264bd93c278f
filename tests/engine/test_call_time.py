"""A call gets its arguments and the model as they are when it is made."""

import functools
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.tree_util import Partial

from pkvjax import LLM, Sampling, generate
from pkvjax.decoding.tracing import MAX_PROGRAMS, Traced
from tests.decoding.toy import PROMPTS, SPEC, VOCAB, FlaxToy, Opaque, toy
from tests.engine.tiny_llm import check_idle, compilations, tokens_of
from tests.engine.toy_llm import MODEL, SIZES, drain, toy_llm


def test_calls_without_a_seed_take_0_1_2_and_so_on():
    llm, options = toy_llm(), {"prompts": [[1]], "max_new_tokens": 8, "sampling": Sampling(1.5)}
    found = tokens_of(llm.generate(**options))
    llm.generate(**options, seed=7)
    with pytest.raises(ValueError, match="n must"):
        llm.generate(**options, n=0)
    found.append([chunk.token for chunk in llm.stream(**options)])
    ids = [llm.submit(**options)[0] for _ in range(6)]
    found += tokens_of(map(drain(llm).get, ids))
    assert found == [llm.generate(**options, seed=seed)[0].tokens for seed in range(8)]
    assert len(set(map(tuple, found))) == 8


def test_repeats_of_a_prompt_differ_whatever_their_sampling():
    llm, options, warm = toy_llm(), {"max_new_tokens": 8, "seed": 3}, Sampling(1.5)
    samplings = [Sampling(), warm, Sampling(1.50001)]
    _, *found = tokens_of(llm.generate([[1]] * 3, sampling=samplings, **options))
    assert found == tokens_of(llm.generate([1], sampling=warm, n=2, **options))
    assert found[0] != found[1]


def masked(allowed, logits, *_):
    return jnp.where(allowed[None], logits, -jnp.inf)


# Each makes a function that allows one token, from `state` as it is or as it will be.
HOOKS = {
    "an argument": lambda state: Partial(masked, state["mask"]),
    "a closure": lambda state: lambda *x: masked(state["mask"], *x),
    "an inner jit": lambda state: lambda *x: jax.jit(lambda *x: masked(state["mask"], *x))(*x),
    "a number": lambda state: lambda logits, *_: logits.at[:, state["token"]].add(1e3),
    "a large table": lambda state: lambda *x: masked(jnp.asarray(state["table"])[x[2][0]], *x),
}


def allowing(state, token):
    state["token"] = token
    state.setdefault("mask", np.zeros(VOCAB, bool))[:] = np.arange(VOCAB) == token
    state.setdefault("table", np.zeros((9, VOCAB), bool))[:] = state["mask"]
    return state


@pytest.mark.slow
@pytest.mark.parametrize("is_new", [False, True], ids=["one function", "a new one each time"])
@pytest.mark.parametrize(
    "kind", [*list(HOOKS)[:2], *(pytest.param(x, marks=pytest.mark.slow) for x in list(HOOKS)[2:])]
)
def test_each_submit_has_the_values_that_its_function_read_then(kind, is_new, caplog):
    llm, state = toy_llm(), allowing({}, 0)
    first = HOOKS[kind](state)

    def run(tokens):
        ids = []
        for token in tokens:
            hook = HOOKS[kind](allowing(state, token))
            sampling = Sampling(process_logits=hook if is_new else first)
            ids += llm.submit([[1]], max_new_tokens=2, sampling=sampling)
        allowing(state, 0)
        assert tokens_of(map(drain(llm).get, ids)) == [[token] * 2 for token in tokens]

    run([3, 4, 3])
    with compilations(caplog) as compiled:
        run([5, 6, 7])
    assert compiled == []


@pytest.mark.slow
def test_a_mask_in_a_jit_under_a_cond_is_read_at_the_call():
    llm, state = toy_llm(), allowing({}, 0)
    inner = jax.jit(lambda x: masked(state["mask"], x))
    sampling = Sampling(process_logits=lambda x, _, n: jax.lax.cond(n[0] >= 0, inner, abs, x))
    for token in (3, 4):
        allowing(state, token)
        llm.submit([[1]], max_new_tokens=1, sampling=sampling)
    allowing(state, 0)
    assert sorted(tokens_of(drain(llm).values())) == [[3], [4]]


def program_of(make_callback, call=lambda f, x: jax.pure_callback(f, x, x)):
    """What `jit` knows of a function that makes its callback anew in each trace."""
    hook = Partial(lambda x: call(make_callback(), x))
    return jax.tree.structure(Traced.of(hook, np.ones(2, np.float32)))


@pytest.mark.parametrize(
    "make",
    [
        lambda value: lambda x: value,
        lambda value: lambda x, y=value: y,
        lambda value: lambda x, *, y=value: y,
        lambda value: functools.partial(lambda x, y: y, y=(value, 1)),
        lambda value: (lambda inner: lambda x: inner())(lambda: value),
    ],
)
def test_callbacks_are_the_same_if_their_code_and_objects_are(make):
    values = [0, False, 0.0, -0.0, "0", [], [], np.zeros(2), np.zeros(2)]
    first, second = ([program_of(functools.partial(make, x)) for x in values] for _ in range(2))
    assert [[a == b for a in first] for b in second] == np.eye(len(values), dtype=bool).tolist()


def test_callbacks_with_variables_that_change():
    def reader(value):
        def assign(new):
            nonlocal value
            value = new

        return lambda: lambda x: value, assign

    (first, assign), (second, other_assign) = reader(1), reader(1)
    compiled = program_of(first)
    assert compiled == program_of(second)
    assign(2)
    assert program_of(first) == compiled != program_of(second)

    def notify(callback, x):
        return jax.debug.callback(callback, x) or x

    other_assign(2)
    a, again, b = (program_of(lambda f=f: f, notify) for f in (assign, assign, other_assign))
    assert a == again != b


@pytest.mark.slow
def test_a_function_that_calls_the_host_gets_only_its_own_rows():
    llm, seen = toy_llm(), []

    def forcing(token):
        def on_host(logits):
            seen.append(token)
            return np.broadcast_to(np.float32(np.arange(VOCAB) == token), logits.shape)

        return Sampling(process_logits=lambda x, *_: jax.pure_callback(on_host, x, x))

    samplings = [forcing(3), Sampling(), forcing(4)]
    results = llm.generate([[1]] * 3, max_new_tokens=2, sampling=samplings)
    assert tokens_of(results) == [[3, 3], MODEL.greedy([1], count=2), [4, 4]]
    assert sorted(seen) == [3, 3, 4, 4]


@pytest.mark.slow
def test_a_new_lambda_for_the_host_in_each_trace_is_compiled_once(caplog):
    def hook(logits, *_):
        shape = logits.shape
        return jax.pure_callback(lambda x: -np.reshape(x, shape), logits, logits)

    llm, options = toy_llm(), {"max_new_tokens": 1, "sampling": Sampling(process_logits=hook)}
    for is_first in (True, False):
        with compilations(caplog) as compiled:
            (result,) = llm.generate([1], **options)
            out = generate(llm.model, [[1]], [1], **options)
        assert result.tokens == out.tokens[0].tolist() == [MODEL.logits([1]).argmin()]
        assert bool(compiled) == is_first


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_functions_that_all_differ_do_not_pile_up():
    llm = toy_llm()

    def mappings_after(powers):
        for power in powers:
            sampling = Sampling(process_logits=lambda x, *_, n=power: jax.lax.integer_pow(0 * x, n))
            llm.generate([[1]], max_new_tokens=1, sampling=sampling)
        gc.collect()
        return Path("/proc/self/maps").read_text().count("\n")

    before = mappings_after(range(2, 2 + MAX_PROGRAMS))
    assert mappings_after(range(100, 108)) - before < 80  # of some 100 for each


class Outer(nnx.Module):
    spec, vocab_size = SPEC, VOCAB

    def __init__(self, weights):
        self.parts = nnx.List([FlaxToy(weights)])

    def __call__(self, tokens, cache, batch):
        return self.parts[0](tokens, cache, batch)


def replace_submodule(model, new):
    model.parts[0] = FlaxToy(new)


def replace_variables(model, new):
    model.by_token, model.by_position, model.head = (nnx.Param(jnp.array(x)) for x in new)


def refill(model, new):
    for array, values in zip(model, new, strict=True):
        array[:] = values


def set_attribute(model, new):
    model.weights = new


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (FlaxToy, replace_variables),
        pytest.param(Outer, replace_submodule, marks=pytest.mark.slow),
        pytest.param(lambda weights: weights, refill, marks=pytest.mark.slow),
        pytest.param(Opaque, set_attribute, marks=pytest.mark.slow),
    ],
)
def test_a_model_that_is_changed_while_samples_are_pending(make, change):
    llm, new, prompt = LLM(make(toy()), **SIZES), toy(1), PROMPTS[0]
    llm.generate(PROMPTS[2], max_new_tokens=1)
    llm.submit(prompt, max_new_tokens=45)
    llm.step()
    # An engine that took the model for changed would forget the earlier call's prefix.
    results = llm.generate([prompt, PROMPTS[2]], max_new_tokens=1)
    assert [result.num_cached_tokens for result in results] == [8, 4]
    assert llm.cache.lengths.any()  # the submitted sample is still under way
    change(llm.model, new)
    (result,) = llm.generate(prompt, max_new_tokens=8)
    assert result.tokens == new.greedy(prompt) != MODEL.greedy(prompt)


def test_a_replaced_part_is_noticed_without_a_new_request():
    llm = toy_llm()
    chunks = llm.stream(PROMPTS[0], max_new_tokens=45)
    next(chunks)
    replace_variables(llm.model, toy(1))
    assert list(chunks)[-1].weight_version == 1
    check_idle(llm)


def test_a_call_from_another_thread_does_not_end_a_stream():
    llm = toy_llm()
    chunks = llm.stream([[1]], max_new_tokens=40)
    first = next(chunks)
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(llm.generate, [[2]], max_new_tokens=8).result()
    assert tokens_of(results) == [MODEL.greedy([2])]
    assert [chunk.token for chunk in (first, *chunks)] == MODEL.greedy([1], count=40)
    check_idle(llm)
