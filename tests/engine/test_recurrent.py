"""Recurrent layers in `LLM`: where prefixes are found, and that reusing them changes nothing."""

import collections
import functools
import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from pkvjax import LLM, Sampling
from pkvjax.cache import capacity
from pkvjax.cache.internals import usage
from pkvjax.engine import changes, sizing
from tests.decoding.recurrent_toy import VOCAB, recurrent_toy, text
from tests.engine.tiny_llm import check_idle
from tests.engine.toy_llm import drain
from tests.marks import exhaustive

SIZES = {"num_pages": 120, "max_seqs": 4, "max_batch_tokens": 120, "max_seq_len": 480}
SHARED = text(300)
DRAW = {"sampling": Sampling(1.0), "eos_ids": []}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
for_each_state = pytest.mark.parametrize("name", ["delta", slow("own")])


def engine(name="delta", **options):
    return LLM(recurrent_toy(name), **SIZES | options)


def hits(llm, prompts, max_new_tokens=3, **options):
    """The cached tokens of each result, once it is seen to be right."""
    results = llm.generate(prompts, max_new_tokens=max_new_tokens, **DRAW | options)
    for result in results:
        llm.model.check(result.prompt_tokens, result.tokens, result.logprobs)
    return [result.num_cached_tokens for result in results]


def kept(name, length):
    """The delta rule's tail serves every page. A state of one's own is kept once in 64 tokens."""
    return length - length % (16 if name == "delta" else 64)


def asking(count, shared=SHARED):
    return [[*shared, i, *text(90, seed=i + 1)] for i in range(count)]


@for_each_state
@pytest.mark.slow
def test_prompts_of_one_call_share_what_they_have_in_common(name):
    llm, hit = engine(name), kept(name, 300)
    assert hits(llm, asking(6)) == [0, *[hit] * 5]
    assert llm.stats.computed_tokens == 6 * (391 + 2) - 5 * hit
    check_idle(llm)


@pytest.mark.slow
@for_each_state
def test_prompts_that_part_twice(name):
    prompts = asking(2) + asking(2, SHARED[:130] + text(100, seed=9))
    assert hits(engine(name), prompts) == [0, kept(name, 300), 128, kept(name, 230)]


@pytest.mark.slow
@for_each_state
def test_prompts_that_come_one_at_a_time(name):
    """Far from a prompt's end, it takes a second prompt to show where they part."""
    llm = engine(name)
    assert [hits(llm, [prompt])[0] for prompt in asking(3)] == [0, *[kept(name, 300)] * 2]
    prompts = [[*text(200, seed=7), i, *text(200, seed=i)] for i in range(3)]
    assert [hits(llm, [prompt])[0] for prompt in prompts] == [0, kept(name, 191), 192]


@pytest.mark.slow
@for_each_state
@pytest.mark.parametrize("length", [64, 65, 128, 191, 300])
def test_a_prompt_is_found_again(name, length):
    llm, hit = engine(name), kept(name, length - 1) if length > 64 else 0
    assert hits(llm, [SHARED[:length]], max_new_tokens=70, n=3) == [0, hit, hit]
    assert hits(llm, [SHARED[:length]]) == [hit]


@pytest.mark.slow
def test_samples_that_wait_for_their_prompt_let_other_prompts_start():
    llm = engine(max_batch_tokens=256)
    assert hits(llm, [text(100), text(100, seed=1)], max_new_tokens=1, n=2) == [0, 96, 0, 96]
    assert llm.stats.steps == 2


@pytest.mark.slow
def test_without_prefix_caching_only_the_samples_of_one_prompt_share():
    llm = engine(prefix_caching=False)
    assert hits(llm, [SHARED] * 2, n=2) == [0, 288, 0, 288]
    assert hits(llm, [SHARED]) == [0]


@pytest.mark.slow
@for_each_state
@pytest.mark.parametrize("ends_by", ["max_new_tokens", "eos_ids", "stop"])
@pytest.mark.parametrize(
    "process", [None, exhaustive(lambda logits, *_: logits)], ids=["in-loops", "step-by-step"]
)
def test_the_next_turn_starts_from_the_end_of_a_sample(folder, name, ends_by, process):
    """The device runs ahead of the host, and the end is on either side of a chunk's."""

    llm = engine(name, tokenizer=folder)
    options = DRAW | {"sampling": Sampling(1.0, process_logits=process)}
    for fed in (126, 127, 128, 129, 150):
        prompt = SHARED[: fed - 7]
        for seed in itertools.count():  # until the last token is one that has not come before
            tokens = llm.generate([prompt], max_new_tokens=8, seed=seed, **options)[0].tokens
            if tokens[-1] not in tokens[:-1]:
                break
        llm.release_memory()
        ends = {"max_new_tokens": 8, "eos_ids": tokens[-1:], "stop": chr(33 + tokens[-1])}
        given = options | {"max_new_tokens": 99, ends_by: ends[ends_by]}
        assert llm.generate([prompt], seed=seed, **given)[0].tokens == tokens
        assert hits(llm, [prompt + tokens + text(20)])[0] >= fed // 64 * 64


def end_at(count, logits, tokens, lengths):
    """A `process_logits` that draws the last token of the vocabulary in that place alone."""
    is_end = (jnp.arange(VOCAB) == VOCAB - 1)[None]
    return jnp.where(is_end == (lengths + 1 == count)[:, None], logits, -jnp.inf)


@for_each_state
def test_the_step_after_an_end_token_leaves_the_state_as_it_is(name):
    llm, prompt = engine(name), SHARED[:50]
    for fed in (127, 128):
        llm.release_memory()
        sampling = Sampling(1.0, process_logits=Partial(end_at, jnp.int32(fed - 49)))
        (first,) = llm.generate([prompt], max_new_tokens=99, sampling=sampling, eos_ids=[VOCAB - 1])
        assert hits(llm, [prompt + first.tokens + [1]]) == [kept(name, fed)]


@for_each_state
def test_a_stop_string_far_into_a_sample_loses_no_more(folder, name):
    llm, prompt = engine(name, tokenizer=folder), SHARED[:10]
    (whole,) = llm.generate([prompt], max_new_tokens=260, seed=1, **DRAW)
    for count in range(170, 200, 3):
        llm.release_memory()
        stop = whole.text[count - 8 : count]
        (first,) = llm.generate([prompt], max_new_tokens=260, seed=1, stop=stop, **DRAW)
        assert usage(llm.cache, -1).cached.sum() == 1
        assert hits(llm, [prompt + first.tokens + [1]])[0] >= (count + 9) // 64 * 64


@pytest.mark.slow
@pytest.mark.exhaustive
def test_many_prompts_do_not_flush_the_state_that_they_share():
    llm = engine(num_states=7)
    assert hits(llm, asking(11)) == [0, *[288] * 10]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_with_no_state_to_spare_prompts_still_run():
    llm = engine(num_states=1, max_seqs=None)
    assert hits(llm, asking(2), n=2) == [0, 384, 0, 384]
    check_idle(llm)


def test_a_state_with_nan_is_not_left_for_others():
    model = recurrent_toy()
    by_token = model.by_token.copy()
    by_token[0, 11] = np.nan
    llm = LLM(type(model)(by_token, model.taps, model.head, model.kinds), **SIZES)
    clean = [token % 11 for token in SHARED[:150]]
    with pytest.raises(FloatingPointError):
        llm.generate([[*clean, 11]], max_new_tokens=2)
    assert not usage(llm.cache, -1).published.any()
    assert hits(llm, [clean], max_new_tokens=1) == [0]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_states_are_sized_from_free_memory(monkeypatch):
    state_bytes = recurrent_toy().spec.bytes_per_state(np.float32)
    assert usage(engine().cache, -1).used.size == 64
    monkeypatch.setattr(capacity, "free_bytes", lambda _: 8 * 3 * state_bytes + 7)
    llm = engine(num_pages=None, max_seq_len=100)
    assert (usage(llm.cache, -1).used.size, llm.cache.max_seqs) == (3, 3)
    assert hits(llm, [[1], [2], [3], [4]]) == [0] * 4

    gpu = type("Device", (), {"platform": "gpu"})
    monkeypatch.setattr(capacity, "free_bytes", lambda _: 60 * 10**9)
    for rows, count in {32: 128, 128: 240, 256: 288, 512: 360}.items():
        assert sizing.default_num_states(gpu, state_bytes=10**8, rows=rows) == count
    sizes = {"page_bytes": 10**6, "step_bytes": 10**9, "row_pages": 1, "most": 10**9}
    assert sizing.default_num_pages(gpu, **sizes, taken=24 * 10**9) == 24_000


def test_batches_of_copies_give_what_the_copies_give_in_order():
    rng, sizes = np.random.default_rng(0), set()
    for slots in (4, 40, 400):
        copies = [tuple(rng.choice(slots, 2, replace=False).tolist()) for _ in range(100)]
        found, wanted = np.arange(slots), np.arange(slots)
        for source, target in copies:
            wanted[target] = wanted[source]
        for pairs in changes.in_batches(copies):
            sources, targets = pairs[:, pairs[0] >= 0]
            found[targets] = found[sources]
            sizes.add(pairs.shape)
        np.testing.assert_array_equal(found, wanted)
    assert sizes == {(2, 1), (2, 8)}


ACTIONS = {"submit": 18, "step": 72, "cancel": 5, "release": 1, "look": 4}


@pytest.mark.parametrize(
    ("name", "options", "num_actions"),
    [
        slow("delta", {}, 400),
        exhaustive("own", {"num_states": 6}, 400),
        exhaustive("pure", {"num_states": 4}, 700),
        exhaustive("windowed", {"free_windows": True}, 700),
        exhaustive("delta", {"prefix_caching": False}, 500),
        exhaustive("delta", {"page_size": 48, "num_pages": 12}, 700),
        exhaustive("delta", {"page_size": 128, "num_pages": 6}, 700),
    ],
)
def test_whatever_else_happens_a_sample_is_right(folder, name, options, num_actions):
    llm = engine(name, tokenizer=folder, **{"num_pages": 30, "max_batch_tokens": 100} | options)
    rng, seen, pending, stats = np.random.default_rng(0), collections.Counter(), set(), {}
    starts = [SHARED[:3], SHARED[:70], SHARED[:128], SHARED[:200]]

    def check(finished):
        for id_, result in finished:
            pending.remove(id_)
            llm.model.check(result.prompt_tokens, result.tokens, result.logprobs)
            seen.update([result.finish_reason, "reused" if result.num_cached_tokens else "new"])
            if len(turn := result.prompt_tokens + result.tokens) < 280:
                starts.append(turn)

    for action in rng.choice(list(ACTIONS), num_actions, p=np.array([*ACTIONS.values()]) / 100):
        if action == "submit" and len(pending) < 8:
            start = starts[rng.integers(len(starts))]
            ids = llm.submit(
                [start + rng.integers(VOCAB, size=rng.choice([0, 1, 30])).tolist()],
                max_new_tokens=rng.choice([1, 20, 150]),
                sampling=Sampling(1.0, presence_penalty=rng.choice([None, None, 0.1])),
                n=rng.choice([1, 1, 3]),
                eos_ids=rng.integers(VOCAB, size=rng.choice([0, 0, 1])),
                stop=["".join(map(chr, 33 + rng.integers(VOCAB, size=2)))] * rng.integers(2),
            )
            pending.update(ids)
        elif action == "step":
            for _ in range(rng.choice([1, 1, 12])):
                check(llm.step())
        elif action == "cancel" and pending:
            llm.cancel(id_ := rng.choice(sorted(pending)))
            pending.remove(id_)
        elif action == "release":
            llm.release_memory()
        elif action == "look":
            slots = usage(cache := llm.cache, -1)
            assert slots.used.sum() == np.count_nonzero(cache.lengths)
            assert slots.used.sum() + cache._tables[-1].num_free == slots.used.size
        stats[id(llm.stats)] = llm.stats
    check(drain(llm).items())
    check_idle(llm)
    assert all(seen[event] for event in ("stop", "length", "reused", "new"))
    assert sum(each.preemptions for each in stats.values()) > 0
