"""However a request is scheduled, its result is the same."""

import sys
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import CausalLM, Sampling, generate
from pkvjax.cache.internals import usage
from pkvjax.cache.sizes import TableSizes
from pkvjax.engine import feeds
from pkvjax.engine.buckets import Buckets
from pkvjax.engine.cost import Cost, Load
from pkvjax.engine.scheduler import Scheduler
from pkvjax.engine.sequence import Request, Sequence
from tests.engine.insides import after_each_call, after_each_loop
from tests.engine.tiny_llm import (
    CONFIG,
    check_idle,
    check_logprobs,
    engine,
    random_prompts,
    scored,
    tokens_of,
)

PROMPTS = random_prompts([13, 1, 40, 4, 8, 17, 5, 33])
NEW = 48
WARM = Sampling(0.9)


@pytest.fixture(scope="module")
def greedy(model):
    """What the jitted `generate` makes of PROMPTS."""
    padded = [prompt + [0] * (40 - len(prompt)) for prompt in PROMPTS]
    return generate(model, padded, list(map(len, PROMPTS)), max_new_tokens=NEW).tokens.tolist()


def run(llm, prompts, new=NEW, **options):
    results = llm.generate(prompts, max_new_tokens=new, eos_ids=(), **options)
    check_idle(llm)
    return results


@pytest.mark.slow
def test_alone_and_then_from_a_cached_prefix(llm, greedy):
    for prompt, want in zip(PROMPTS, greedy, strict=True):
        (first,), (second,) = run(llm, [prompt]), run(llm, [prompt])
        assert first.tokens == second.tokens == want
        assert (first.num_cached_tokens, second.num_cached_tokens) == (
            0,
            (len(prompt) - 1) // 4 * 4,
        )
        assert llm.stats.computed_tokens == len(prompt) - second.num_cached_tokens + NEW - 1


def test_in_a_crowd(llm, greedy):
    limits = [9, 3, 1, 12, 7, 2, 10, 5]
    results = run(llm, PROMPTS, limits)
    assert tokens_of(results) == [want[:n] for want, n in zip(greedy, limits, strict=True)]
    assert llm.stats.preemptions == 0
    assert llm.stats.steps < sum(limits) / 2
    assert llm.stats.computed_tokens == sum(map(len, PROMPTS)) + sum(limits) - len(limits)


@pytest.mark.slow
def test_a_token_at_a_time(model, greedy):
    llm = engine(model, max_batch_tokens=1, prefix_caching=False)
    assert tokens_of(run(llm, PROMPTS[:2])) == greedy[:2]
    assert llm.stats.steps == llm.stats.computed_tokens


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_under_preemption(model, greedy, prefix_caching):
    llm = engine(model, prefix_caching=prefix_caching)
    results = run(llm, PROMPTS)
    assert llm.stats.preemptions > 0
    assert tokens_of(results) == greedy
    assert [result.num_cached_tokens for result in results] == [0] * len(PROMPTS)


@pytest.mark.slow
def test_a_sample_does_not_depend_on_its_neighbours(llm, model):
    crowd = run(llm, PROMPTS, sampling=WARM, n=2, seed=7)
    assert llm.stats.preemptions > 0
    check_logprobs(model, crowd)
    assert len({tuple(result.tokens) for result in crowd}) == len(crowd)
    for i in (2, 5):
        alone = run(llm, [PROMPTS[i]], sampling=WARM, n=2, seed=7)
        assert tokens_of(alone) == tokens_of(crowd[2 * i : 2 * i + 2])
    assert run(llm, [PROMPTS[5]], sampling=WARM, seed=8)[0].tokens != alone[0].tokens


@pytest.mark.gpu
@pytest.mark.parametrize(
    "process_logits", [None, lambda logits, *_: logits], ids=["in a loop", "step by step"]
)
def test_a_lone_sample_with_top_p(llm, process_logits):
    """With one row, the sampler's loop is closest to one that XLA would misplace in a graph."""
    sampling = Sampling(1.5, top_p=0.6, process_logits=process_logits)
    crowd = run(llm, PROMPTS[:3], 24, sampling=sampling, seed=0)
    for prompt, result in zip(PROMPTS[:3], crowd, strict=True):
        assert run(llm, [prompt], 24, sampling=sampling, seed=0)[0].tokens == result.tokens


def test_repeats_of_a_prompt_are_further_samples(llm):
    repeated = run(llm, [PROMPTS[0]] * 6, 8, sampling=WARM, seed=0)
    assert tokens_of(repeated) == tokens_of(run(llm, [PROMPTS[0]], 8, sampling=WARM, n=6, seed=0))


def test_samples_follow_the_models_distribution(llm):
    results = run(llm, [[5]], 1, sampling=Sampling(0.5), n=1200)
    logprobs = {result.tokens[0]: result.logprobs[0] for result in results}
    drawn = [result.tokens[0] for result in results]
    best = sorted(logprobs, key=logprobs.get)[-4:]
    counts = np.array([drawn.count(token) for token in best])
    weights = np.exp([2 * logprobs[token] for token in best])
    expected = counts.sum() * weights / weights.sum()
    assert counts.sum() > 150
    assert ((counts - expected) ** 2 / expected).sum() < 16.3  # 99.9% with 3 degrees of freedom


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.slow
def test_samples_share_their_prompt(model, prefix_caching):
    llm = engine(model, prefix_caching=prefix_caching)
    chunks = llm.stream([PROMPTS[7]], max_new_tokens=6, n=4, sampling=WARM, eos_ids=())
    assert max(usage(llm.cache).shared.sum() for _ in chunks) == 32 // 4
    assert llm.stats.computed_tokens == 32 + 4 * 6
    assert llm.stats.preemptions == 0


def test_two_requests_of_one_step_share_a_new_prefix(llm, model):
    # Both fit in one step, and the pool holds other keys and values from the call before.
    run(llm, PROMPTS)
    results = run(llm, [[9, 8, 7, 6, 5, 1], [9, 8, 7, 6, 5, 2]], 4)
    assert [result.num_cached_tokens for result in results] == [0, 4]
    check_logprobs(model, results)


def test_prompts_that_begin_alike_compute_that_once(llm, model):
    shared = PROMPTS[2]
    results = run(llm, [[*shared, token] for token in range(3)], 4)
    assert [result.num_cached_tokens for result in results] == [0, 40, 40]
    assert llm.stats.computed_tokens == 40 + 3 * 4
    check_logprobs(model, results)


def test_a_next_turn_reuses_the_answer(llm, model):
    (first,) = run(llm, [PROMPTS[0]], 12)
    second = run(llm, [PROMPTS[0] + first.tokens + [1, 2]], 4)
    assert second[0].num_cached_tokens == 24
    check_logprobs(model, second)


@pytest.mark.slow
def test_process_logits_sees_each_rows_own_output(llm):
    def no_repeats(logits, tokens, lengths):
        seen = jnp.where(jnp.arange(tokens.shape[1])[None] < lengths[:, None], tokens, 258)
        return logits.at[jnp.arange(len(seen))[:, None], seen].set(-jnp.inf, mode="drop")

    results = run(llm, PROMPTS, sampling=Sampling(process_logits=no_repeats))
    assert llm.stats.preemptions > 0
    assert [len(set(result.tokens)) for result in results] == [NEW] * len(PROMPTS)


def mixed_requests(count):
    rng = np.random.default_rng(count)
    starts = random_prompts([0, 9, 30])
    tails = random_prompts(rng.integers(1, 14, count), seed=1)
    prompts = [starts[rng.integers(3)] + tail for tail in tails]
    return prompts, rng.choice([1, 2, 5, 40], count, p=[0.3, 0.3, 0.25, 0.15])


@pytest.mark.slow
def test_a_thousand_requests_through_a_small_pool(llm, model):
    prompts, limits = mixed_requests(500)
    ends = [3, 30, 100, 200]
    results = llm.generate(prompts, max_new_tokens=limits, n=2, sampling=WARM, eos_ids=ends)
    check_idle(llm)
    assert llm.stats.preemptions > 0
    assert [result.prompt_tokens for result in results[::2]] == prompts
    for result, limit in zip(results, np.repeat(limits, 2), strict=True):
        assert not set(result.tokens[:-1]) & set(ends)
        assert result.finish_reason == ("stop" if result.tokens[-1] in ends else "length")
        assert len(result.tokens) == limit or result.finish_reason == "stop"
    check_logprobs(model, results)


@pytest.mark.slow
def test_host_work_is_linear(llm):
    def lines_run(count):
        prompts, lines = random_prompts([5] * count, seed=count), 0

        def count_line(frame, event, _):
            nonlocal lines
            lines += 1
            return count_line if "engine" in frame.f_code.co_filename else None

        previous = sys.gettrace()
        sys.settrace(count_line)
        try:
            llm.generate(prompts, max_new_tokens=2)
        finally:
            sys.settrace(previous)
        return lines

    run(llm, PROMPTS, 2)
    run(llm, PROMPTS, 2)
    assert lines_run(400) < 10.5 * lines_run(40)


def test_steady_decode_takes_several_steps_a_dispatch_and_runs_ahead(llm, monkeypatch):
    events = []
    after_each_loop(monkeypatch, lambda: events.append("decode_loop"))
    after_each_call(monkeypatch, feeds, "read", lambda *_: events.append("read"))
    run(llm, [[1, 2, 3, 4, 5], [6]], 56)
    assert llm.stats.steps == 56
    assert events == ["decode_loop", "read", "decode_loop", "read", "read"]


@pytest.mark.parametrize(
    ("billions", "in_experts", "layers", "loop_steps", "step_tokens"),
    [
        (0.6, 0, 28, range(16, 33), 16_384),
        (8, 0, 32, range(2, 9), 8192),
        (30, 0, 64, [1], 2048),
        (30, 29, 48, range(8, 17), 16_384),
    ],
)
def test_steps_suit_the_model(billions, in_experts, layers, loop_steps, step_tokens):
    h100 = type("Device", (), {"platform": "gpu", "compute_capability": "9.0", "core_count": 132})
    sizes = {"num_weights": billions * 1e9, "weight_bytes": billions * 2e9, "token_bytes": 2**17}
    sizes |= {"expert_weights": in_experts * 1e9, "chosen": 8 / 128}
    cost = Cost.estimate(h100, None, num_layers=layers, has_kernels=True, **sizes)
    assert cost.loop_steps(1, Load(1, 500, 512)) in loop_steps and cost.step_tokens == step_tokens
    assert cost.loop_steps(256, Load(256, 256 * 4096, 256 * 4096)) == 1


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_shapes_are_few_and_hold_their_rows(platform):
    buckets = Buckets.create(
        type("Device", (), {"platform": platform}), None, None, 16_384 if platform == "gpu" else 256
    )
    rows = range(1, buckets.max_seqs + 1)
    decodes = {count: buckets.decode(count, count) for count in rows}
    assert decodes[1][:3] == (1, 1, 1)
    assert all(shape.rows >= count and shape.max_q_len == 1 for count, shape in decodes.items())
    assert len({buckets.decode(count, 1000) for count in rows}) == {"cpu": 2, "gpu": 5}[platform]
    prefills = {
        buckets.prefill(buckets.budget(count + more, count))
        for count in rows
        for more in range(2, 20_000, 47)
    }
    assert all(shape.tokens >= shape.rows == buckets.max_seqs for shape in prefills)
    assert len(prefills | set(decodes.values())) == {"cpu": 7, "gpu": 9}[platform]


@pytest.mark.slow
def test_an_fp8_cache_is_close(model):
    llm = engine(model, cache_dtype=jnp.float8_e4m3fn, max_batch_tokens=1, prefix_caching=False)
    results = run(llm, PROMPTS[:1])
    assert llm.cache.layers[0].dtype == jnp.float8_e4m3fn
    errors = np.abs(results[0].logprobs - scored(model, results)[0])
    assert 1e-3 < errors.mean() < 2**-3  # the spacing of numbers with three bits of mantissa


@pytest.mark.gpu
def test_bfloat16_through_the_kernels():
    config = CONFIG | {"head_dim": 64}
    model = CausalLM.from_config(config, dtype=jnp.bfloat16, implementation="pallas")
    llm = engine(model, page_size=16, num_pages=8)
    check_logprobs(model, run(llm, PROMPTS, n=2), atol=0.2)
    assert llm.stats.preemptions > 0


@pytest.mark.parametrize(
    ("earlier", "question", "hits"),
    [([200], 12, [0, 16, 16]), ([9] * 30, 12, [0, 16, 16]), ([200], 150, [0, 0, 16])],
    ids=["after a long prompt", "after many short ones", "with questions longer than the pool"],
)
def test_a_system_prompt_stays_in_a_full_pool_for_windows(earlier, question, hits):
    sizes = TableSizes(200, 1, 256, 4), TableSizes(20, 1, 256, 4, window=5)
    buckets, cost = Buckets((1,), (8,), 1), SimpleNamespace(loop_steps=lambda *_: 1)
    scheduler = Scheduler(sizes, buckets, cost, prefix_caching=True)

    def cached_tokens(prompt):
        request = Request("", np.array(prompt), 1, Sampling(), frozenset(), 0)
        scheduler.add(sequence := Sequence(0, request, b""))
        while scheduler.plan():
            pass
        scheduler.remove(sequence)
        return sequence.num_cached_tokens

    system, *questions = random_prompts([16, question, question, question], seed=1)
    assert not any(map(cached_tokens, random_prompts(earlier)))
    assert [cached_tokens(system + each) for each in questions] == hits
