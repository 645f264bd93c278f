"""Whatever else an open engine is asked to do, a request gets the result that it gets alone."""

import asyncio
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.tree_util import Partial

from pkvjax import LLM, CacheSpec, CausalLM, Grammar, Sampling
from pkvjax.engine.drafts import ledger
from tests.decoding.deep_toy import HYBRID, deep_toy, unstacked
from tests.decoding.toy import DIM, VOCAB, FlaxToy
from tests.engine.tiny_llm import check_idle, engine, trained
from tests.engine.toy_llm import MODEL, SIZES, add_bias, drain
from tests.marks import exhaustive
from tests.models.tiny import HYBRID_CONFIG

ACTIONS = {
    "submit": 14,
    "step": 72,
    "cancel": 4,
    "generate": 2,
    "assign": 2,
    "update": 2,
    "release": 2,
    "look": 2,
}
SLIDING = CacheSpec(2, 1, 1, DIM, windows=[17, 17], stacked=True)
STARTS = [[], [3, 1, 4, 1, 5], [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]]


def random_request(rng, mixes):
    """Each mix of options compiles a sampler, so `mixes` is "none", "a few" or "all"."""
    rich, penalised = rng.random(2) < (0 if mixes == "none" else [0.5, 0.3])

    def has(usually):
        return rng.random() < 0.3 if mixes == "all" else usually

    sampling = Sampling(
        rng.choice([0, 0.7, 1.5]),
        top_k=rng.integers(2, VOCAB) if has(rich or penalised) else None,
        top_p=rng.uniform(0.6, 1) if has(rich or penalised) else None,
        min_p=rng.uniform(0, 0.2) if has(rich) else None,
        repetition_penalty=rng.uniform(1, 2) if has(penalised) else None,
        presence_penalty=rng.uniform(-1, 1) if has(penalised) else None,
        frequency_penalty=rng.uniform(0, 1) if has(penalised) else None,
        process_logits=Partial(add_bias, jnp.float32(rng.normal(size=VOCAB)))
        if has(penalised)
        else None,
    )
    return {
        "prompts": [
            STARTS[rng.integers(3)] + rng.integers(VOCAB, size=rng.integers(1, 7)).tolist()
        ],
        "max_new_tokens": rng.choice([1, 3, 12, 40]),
        "sampling": sampling,
        "n": rng.choice([1, 1, 3]),
        "seed": rng.integers(3),
        "eos_ids": rng.integers(VOCAB, size=rng.choice([0, 0, 1])),
        # The tokenizer's first tokens are the characters from "!" on.
        "stop": ["".join(map(chr, 33 + rng.integers(VOCAB, size=2)))] * rng.integers(2),
        "top_logprobs": rng.integers(1, 5) if has(rich or penalised) else 0,
    }


def assert_same(got, want):
    for field in ("prompt_tokens", "tokens", "text", "finish_reason", "top_tokens"):
        assert getattr(got, field) == getattr(want, field), field
    np.testing.assert_allclose(got.logprobs, want.logprobs, atol=1e-4)
    np.testing.assert_allclose(got.sampling_logprobs, want.sampling_logprobs, atol=1e-4)
    np.testing.assert_allclose(got.top_logprobs or 0, want.top_logprobs or 0, atol=1e-4)


@pytest.mark.parametrize(
    ("seed", "mixes", "spec", "num_actions"),
    [
        (6, "none", None, 250),
        pytest.param(0, "a few", HYBRID, 800, marks=pytest.mark.slow),
        exhaustive(1, "a few", None, 800),
        exhaustive(2, "all", None, 800),
        exhaustive(3, "all", None, 400),
        exhaustive(4, "a few", SLIDING, 800),
    ],
)
def test_each_request_gets_what_it_gets_alone(folder, seed, mixes, spec, num_actions):
    def new_model():
        return deep_toy(spec) if spec else FlaxToy(MODEL)

    rng, options = np.random.default_rng(seed), SIZES | {"tokenizer": folder}
    alone = LLM(deep_toy(unstacked(spec)) if spec else new_model(), **options, prefix_caching=False)
    if spec is SLIDING:  # A row then holds five pages at most.
        options["num_pages"] = 10
    llm = LLM(new_model(), **options, prefix_caching=seed % 2 == 0, free_windows=True)
    wanted, seen, all_stats = {}, Counter(), {}

    def check(finished):
        for id_, result in finished:
            assert_same(result, wanted.pop(id_))
            seen.update([result.finish_reason, "reused" if result.num_cached_tokens else "new"])

    for action in rng.choice(list(ACTIONS), num_actions, p=np.array([*ACTIONS.values()]) / 100):
        seen[action] += bool(wanted)
        if action == "submit" and len(wanted) < 8:
            request = random_request(rng, mixes)
            wanted.update(zip(llm.submit(**request), alone.generate(**request), strict=True))
        elif action == "step":
            check(llm.step())
        elif action == "cancel" and wanted:
            llm.cancel(id_ := rng.choice(list(wanted)))
            del wanted[id_]
        elif action == "generate":
            request = random_request(rng, mixes)
            for pair in zip(llm.generate(**request), alone.generate(**request), strict=True):
                assert_same(*pair)
        elif action == "assign":
            llm.model = new_model()
        elif action == "update" and spec is None:
            nnx.update(llm.model, nnx.state(FlaxToy(MODEL)))
        elif action == "release":
            llm.release_memory()
        elif action == "look":
            cache = llm.cache
            listed = set(np.ravel(cache.block_tables).tolist()) - {-1}
            assert len(listed) + int(cache.num_free_pages) == cache.num_pages
        assert llm.num_pending == len(wanted)
        all_stats[id(llm.stats)] = llm.stats
    check(drain(llm).items())
    assert not wanted
    check_idle(llm)
    assert all(seen[event] for event in (*ACTIONS, "stop", "length", "reused"))
    assert sum(stats.preemptions for stats in all_stats.values()) > 0


FEATURES = {"submit": 10, "coroutine": 6, "step": 60, "cancel": 4, "score": 5, "update": 5}
FEATURES |= {"add_adapter": 5, "release": 2, "yield": 3}
GRAMMARS = [None, None, Grammar.regex("[a-z]{2,12}"), Grammar.choice(["é", "no", "none"])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "replicas", "draft"),
    [(0, 2, None), exhaustive(2, 1, "ngram"), exhaustive(3, 1, "mtp"), exhaustive(1, 1, "model")],
)
def test_so_it_does_with_coroutines_adapters_grammars_replicas_and_drafts(
    folder, model, monkeypatch, seed, replicas, draft
):
    jax.clear_caches()  # it compiles nearly as much as a process can map
    monkeypatch.setattr(ledger, "_SHARE", 2)  # so that steps with and without drafts take turns
    if draft == "mtp":
        model = CausalLM.from_config(
            HYBRID_CONFIG | {"vocab_size": 258, "mtp_num_hidden_layers": 1}
        )
    rng, policy = np.random.default_rng(seed), trained(model, 2, seed=0)
    sources = [trained(model, 2 + i % 2, seed=1 + i) for i in range(4)]
    sizes = {"tokenizer": folder, "max_adapters": 2, "num_pages": 16, "max_seq_len": 60}
    alone = engine(policy, **sizes, prefix_caching=False)
    drafts = {"draft": model if draft == "model" else draft, "num_draft_tokens": draft and 3}
    llm = engine(policy, **sizes, **drafts, devices=jax.devices()[:replicas])
    submitted, tasks, seen = {}, {}, Counter()

    def add_adapter(name):
        source = sources[rng.integers(4)]
        for each in (llm, alone):
            each.add_adapter(name, source)

    def new_request():
        request = random_request(rng, "none") | {"stop": (), "eos_ids": None}
        request["adapter"] = [None, False, *"abc"][rng.integers(5)]
        return request | {"grammar": GRAMMARS[rng.integers(4)]}

    async def act(action):
        if action == "submit" and len(submitted) < 12:
            request = new_request()
            submitted.update(zip(llm.submit(**request), alone.generate(**request), strict=True))
        elif action == "coroutine":
            request = new_request()
            tasks[asyncio.create_task(llm.agenerate(**request))] = alone.generate(**request)
            await asyncio.sleep(0)  # for it to take its adapter
        elif action == "step":
            for id_, result in llm.step():
                assert_same(result, submitted.pop(id_))
        elif action == "cancel":
            for id_ in list(submitted)[-1:]:
                (part,) = llm.cancel(id_)
                assert part.tokens == submitted.pop(id_).tokens[: len(part.tokens)]
            for task in list(tasks)[-1:]:
                task.cancel()
        elif action == "score":
            prompts, adapter = (new_request()[name] for name in ("prompts", "adapter"))
            given = prompts, [[5, 6, 7] * 4]
            assert_same(*(x.score(*given, adapter=adapter)[0] for x in (llm, alone)))
        elif action == "update":
            llm.update(jax.tree.map(jnp.copy, policy), keep_cache=bool(rng.integers(2)))
        elif action == "add_adapter":
            add_adapter(rng.choice([*"abc"]).item())
        elif action == "release":
            llm.release_memory()
        elif action == "yield":
            await asyncio.sleep(0.02)

    async def main():
        for name in "abc":
            add_adapter(name)
        for action in rng.choice(list(FEATURES), 250, p=np.array([*FEATURES.values()]) / 100):
            seen[action] += bool(submitted)
            await act(action)
            seen["accepted"] += llm.stats.accepted_tokens
        await asyncio.wait(tasks)

    asyncio.run(main())
    finished = [task for task in tasks if not task.cancelled()]
    for task in finished:
        for pair in zip(task.result(), tasks[task], strict=True):
            assert_same(*pair)
    for id_, result in drain(llm).items():
        assert_same(result, submitted.pop(id_))
    check_idle(llm)
    assert not submitted and len(finished) > 0 and all(map(seen.get, FEATURES))
    assert seen["accepted"] > 0 or draft is None
