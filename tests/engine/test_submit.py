"""The open engine: `submit`, `step`, `cancel`, and what happens between steps."""

import gc
import inspect
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pkvjax import LLM, Sampling
from tests.decoding.toy import PROMPTS, SPEC, VOCAB, FlaxToy, toy
from tests.engine.tiny_llm import check_idle, tokens_of
from tests.engine.toy_llm import MODEL, drain, toy_llm

ENGINE = os.path.dirname(inspect.getfile(LLM))
LONG = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3, 2, 3, 8, 4, 6]


def greedy(count, prompts=PROMPTS):
    return [MODEL.greedy(prompt, count=count) for prompt in prompts]


def finish(llm, ids):
    """The tokens of `ids`, which must be all that is pending."""
    results = drain(llm)
    assert sorted(results) == ids
    check_idle(llm)
    return [results[id_].tokens for id_ in ids]


def started(llm, count=12, steps=2):
    ids = llm.submit(PROMPTS, max_new_tokens=count)
    assert [llm.step() for _ in range(steps)] == [[]] * steps
    return ids


def test_a_short_request_overtakes_a_long_one():
    llm = toy_llm()
    (long,) = llm.submit(PROMPTS[1], max_new_tokens=40)
    llm.step()
    (short,) = llm.submit(PROMPTS[2], max_new_tokens=1)
    assert llm.num_pending == 2
    assert list(drain(llm)) == [short, long]
    assert llm.stats.generated_tokens == 41
    assert llm.step() == llm.submit([], max_new_tokens=1) == []


def test_a_call_has_the_first_rows_in_order():
    """So that `page_map(llm.cache, labels=...)` can name them."""
    llm = toy_llm()
    llm.generate([[1], [2], [3], [4]], max_new_tokens=[2, 3, 1, 4])
    llm.submit([[1, 2, 3], [4], [5, 6]], max_new_tokens=2)
    llm.step()
    assert llm.cache.lengths.tolist() == [3, 1, 2, 0]


def two_rows_only(logits, tokens, lengths):
    return logits + jnp.ones((2, VOCAB))


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], [VOCAB]], {}, r"prompts\[1\] holds 12"),
        ([[1], [1] * 56], {}, "max_seq_len=56"),
        ([[1], [2]], {"sampling": Sampling(process_logits=two_rows_only)}, "process_logits"),
        ([[1]], {"sampling": Sampling(process_logits=lambda x, *_: x[:1])}, "process_logits"),
    ],
)
def test_a_bad_request_disturbs_no_other(prompts, options, message):
    ids = started(llm := toy_llm())
    with pytest.raises(ValueError, match=message):
        llm.submit(prompts, max_new_tokens=1, **options)
    assert finish(llm, ids) == greedy(12)


@pytest.mark.slow
@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("steps", range(5))
def test_cancelling_the_sample_whose_prompt_others_share(prefix_caching, steps):
    options = {"max_new_tokens": 6, "n": 3, "sampling": Sampling(1.5)}
    want = tokens_of(toy_llm().generate(LONG, **options))
    llm = toy_llm(prefix_caching=prefix_caching)
    first, *others = llm.submit(LONG, **options)
    assert [llm.step() for _ in range(steps)] == [[]] * steps
    llm.cancel(first)
    assert finish(llm, others) == want[1:]


def test_cancel_takes_any_ids_that_were_given_out():
    llm = toy_llm()
    ids = llm.submit(PROMPTS, max_new_tokens=2, n=2)
    llm.generate([[1]], max_new_tokens=2)  # which finishes them, though step has not said so
    for some in (np.array(ids[0]), jnp.array(ids[:2]), iter(ids[2:3]), {ids[3]}, []):
        llm.cancel(some)
    with pytest.raises(ValueError, match="ids holds 99"):
        llm.cancel([ids[4], 99])
    with pytest.raises(TypeError, match="ids"):
        llm.cancel(None)
    assert finish(llm, ids[4:]) == greedy(2)[2:] * 2
    llm.cancel(ids)
    assert llm.num_pending == 0


def test_generate_and_stream_beside_pending_samples():
    ids = started(llm := toy_llm(), 30)
    assert tokens_of(llm.generate([LONG], max_new_tokens=5)) == greedy(5, [LONG])
    for _ in llm.stream([LONG], max_new_tokens=30):
        break
    chunks, tokens, results = llm.stream([[7]], max_new_tokens=40), [], {}
    for chunk in chunks:
        tokens.append(chunk.token)
        results.update(llm.step())
    assert [tokens] == greedy(40, [[7]])
    assert [results[id_].tokens for id_ in ids] == greedy(30)
    check_idle(llm)


@pytest.mark.parametrize("in_place", [False, True])
def test_pending_samples_go_on_with_new_weights(in_place):
    llm, new, prompt = toy_llm(), toy(1), PROMPTS[0]
    (id_,) = llm.submit(prompt, max_new_tokens=45)
    while (before := llm.stats.generated_tokens) < 2:
        llm.step()
    if in_place:
        nnx.update(llm.model, nnx.state(FlaxToy(new)))
    else:
        llm.model = FlaxToy(new)
    start = MODEL.greedy(prompt, count=before)
    want = start + new.greedy(prompt + start, count=45 - before)
    assert finish(llm, [id_]) == [want] != greedy(45, [prompt])


@pytest.mark.parametrize("in_place", [False, True])
def test_a_stream_goes_on_with_new_weights_and_says_which_made_a_token(in_place):
    llm, new = toy_llm(), toy(1)
    stream = llm.stream(PROMPTS[0], max_new_tokens=45)
    chunks = [next(stream)]
    if in_place:
        nnx.update(llm.model, nnx.state(FlaxToy(new)))
    else:
        llm.model = FlaxToy(new)
    assert llm.weight_version == 1
    chunks += stream
    old, later = ([x.token for x in chunks if x.weight_version == version] for version in (0, 1))
    assert old == MODEL.greedy(PROMPTS[0], count=len(old))
    assert later == new.greedy(PROMPTS[0] + old, count=45 - len(old)) != []
    check_idle(llm)


@pytest.mark.slow
def test_keep_cache_recomputes_nothing_and_lends_later_requests_no_old_prefix():
    llm, new = toy_llm(max_seqs=2), toy(1)
    stepwise = Sampling(process_logits=lambda logits, *_: logits)
    ids = llm.submit(LONG[:9], max_new_tokens=20, n=3, sampling=stepwise)
    for _ in range(3):
        llm.step()
    llm.update(FlaxToy(new), keep_cache=True)
    results = drain(llm)
    *running, waiting = (results[each] for each in ids)
    assert llm.stats.computed_tokens == 3 * (9 + 19) - 8
    for result in running:
        count = result.weight_versions.index(1)
        assert result.weight_versions == [0] * count + [1] * (20 - count)
        assert result.tokens[:count] == MODEL.greedy(LONG[:9], count=count) != []
    assert (waiting.tokens, waiting.num_cached_tokens) == (new.greedy(LONG[:9], count=20), 0)
    check_idle(llm)


def test_peek_and_cancel_give_the_tokens_so_far():
    llm = toy_llm()
    first, second = llm.submit(PROMPTS[:2], max_new_tokens=[2, 45])
    assert [(x.tokens, x.finish_reason) for x in llm.peek([first, second])] == [([], None)] * 2
    while not llm.step():
        pass
    gone, early = llm.peek([first, second])
    count = len(early.tokens)
    llm.step()
    assert gone is None and early.tokens == MODEL.greedy(PROMPTS[1], count=count) != []
    assert llm.peek(second) == llm.cancel(second) != [early]
    assert llm.cancel(second) == [None] and len(early.logprobs) == count
    check_idle(llm)


@pytest.mark.slow
def test_without_a_limit_a_sample_fills_the_context():
    results = toy_llm().generate([LONG, LONG], max_new_tokens=[None, 2])
    assert [(len(x.tokens), x.finish_reason) for x in results] == [(35, "length"), (2, "length")]
    assert len(toy_llm(num_pages=7).generate(LONG)[0].tokens) == 7
    with pytest.raises(TypeError, match=r"Pass sampling=Sampling\(temperature=0\.7\)"):
        toy_llm().generate(LONG, temperature=0.7)
    with pytest.raises(TypeError, match=r"no option 'max_tokens'.*max_new_tokens"):
        toy_llm().submit(LONG, max_tokens=3)


def test_release_memory_frees_the_pools():
    llm = toy_llm()
    shape = llm.cache.layers[0].data.shape

    def pools():
        return sum(array.shape == shape for array in jax.live_arrays())

    gc.collect()
    ids, before = started(llm), pools()
    for _ in range(2):
        llm.release_memory()
        assert pools() == before - 1
    llm.cancel(ids.pop())
    llm.model = FlaxToy(MODEL)
    assert pools() == before - 1
    assert finish(llm, ids) == greedy(12)[:2]
    assert pools() == before


def traced_lines(function, interrupt_at=None):
    """The engine's lines that `function` runs. Before one of them the process gets a SIGINT."""
    lines = []

    def trace(frame, *_):
        path, reached = frame.f_code.co_filename, -1

        def trace_line(frame, event, _):
            nonlocal reached
            # At a jump within a line, what a trace function raises bypasses the frame's handlers.
            if event == "line" and frame.f_lineno != reached:
                lines.append((os.path.basename(path), frame.f_lineno))
                if len(lines) - 1 == interrupt_at:
                    signal.raise_signal(signal.SIGINT)
            reached = frame.f_lineno
            return trace_line

        return trace_line if path.startswith(ENGINE) else None

    previous, handler = sys.gettrace(), signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
        signal.signal(signal.SIGINT, handler)
    return lines


@pytest.mark.parametrize(
    "files", [("llm", "delivery", "core"), pytest.param(("",), marks=pytest.mark.slow)]
)
def test_ctrl_c_at_any_line_loses_no_sample(files):
    llm, want = toy_llm(prefix_caching=False), greedy(4)

    def run(interrupt_at=None):
        ids, results = [], []

        def loop():
            ids.extend(llm.submit(PROMPTS, max_new_tokens=4))
            while llm.num_pending:
                results.extend(llm.step())

        if interrupt_at is None:
            return traced_lines(loop)
        with pytest.raises(KeyboardInterrupt):
            traced_lines(loop, interrupt_at)
        results.extend(drain(llm).items())
        got = sorted((id_, result.tokens) for id_, result in results)
        assert got == list(zip(ids, want, strict=False)), lines[interrupt_at]
        check_idle(llm)

    run()
    lines = run()
    last_visits = {line: index for index, line in enumerate(lines) if line[0].startswith(files)}
    assert len(last_visits) > 50
    for index in last_visits.values():
        run(index)


class Counting:
    """Next to no model: the next token is the row's length."""

    spec, vocab_size, max_context = SPEC, VOCAB, 32

    def __call__(self, tokens, cache, batch):
        return jax.nn.one_hot(batch.kv_lens % VOCAB, VOCAB), cache


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_hundred_thousand_requests_leave_memory_flat():
    llm = LLM(Counting(), num_pages=256, page_size=4, max_seqs=64, max_batch_tokens=512)
    rng = np.random.default_rng(0)

    def memory_after(count):
        """The engine is never idle, so nothing can wait for that to be cleared."""
        for _ in range(count // 100):
            samplings = [Sampling(t) for t in rng.random(100)]
            prompts = rng.integers(VOCAB, size=(100, 9))
            ids = llm.submit(prompts, max_new_tokens=2, sampling=samplings, seed=range(100))
            llm.cancel(ids[::10])
            while llm.num_pending > 100:
                llm.step()
        gc.collect()
        return sys.getallocatedblocks(), len(jax.live_arrays())

    before, after = memory_after(20_000), memory_after(80_000)
    assert after[0] - before[0] < 80_000 // 20
    assert after[1] - before[1] < 4
    assert len(drain(llm)) > 0
    check_idle(llm)
