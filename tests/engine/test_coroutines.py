"""`agenerate` and `astream`."""

import asyncio
import itertools
import threading
import time

import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import Sampling
from pkvjax.engine.runner import Runner
from tests.decoding.toy import PROMPTS, VOCAB, FlaxToy, toy
from tests.engine.insides import after_each_call
from tests.engine.tiny_llm import check_idle, tokens_of
from tests.engine.toy_llm import MODEL, drain, toy_llm

WARM = {"max_new_tokens": 9, "sampling": Sampling(1.5)}


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 120))


def test_coroutines_share_steps_and_take_their_seeds_in_order():
    llm, alone, prompts = toy_llm(num_pages=40), toy_llm(), [PROMPTS[0]] * 4

    async def main():
        return await asyncio.gather(*(llm.agenerate(prompt, **WARM) for prompt in prompts))

    got, want = run(main()), [alone.generate(prompt, **WARM) for prompt in prompts]
    assert list(map(tokens_of, got)) == list(map(tokens_of, want))
    assert llm.stats.generated_tokens == 36 and llm.stats.steps < 18
    check_idle(llm)


def test_the_event_loop_goes_on_while_the_engine_is_held_up(monkeypatch):
    llm, has_begun, may_go_on = toy_llm(), threading.Event(), threading.Event()
    after_each_call(monkeypatch, Runner, "_run", lambda *_: has_begun.set() or may_go_on.wait(60))

    async def main():
        first = asyncio.create_task(llm.agenerate(PROMPTS[0], max_new_tokens=4))
        await asyncio.to_thread(has_begun.wait)
        # Neither starting a call nor leaving one may wait for the step.
        second, left = (
            asyncio.create_task(llm.agenerate(x, max_new_tokens=4)) for x in PROMPTS[1:]
        )
        start = time.monotonic()
        await asyncio.sleep(0.01)
        left.cancel()
        await asyncio.wait([left])
        assert time.monotonic() - start < 50 and not first.done()
        may_go_on.set()
        return await first + await second

    assert tokens_of(run(main())) == [MODEL.greedy(prompt, count=4) for prompt in PROMPTS[:2]]
    check_idle(llm)


def test_leaving_a_stream_or_cancelling_a_task_frees_its_pages(monkeypatch):
    llm = toy_llm()
    after_each_call(monkeypatch, Runner, "_run", lambda *_: time.sleep(0.02))

    async def main():
        task = asyncio.create_task(llm.agenerate(PROMPTS[0], max_new_tokens=None))
        chunks = llm.astream(PROMPTS[1], max_new_tokens=None)
        assert (await anext(chunks)).token == MODEL.greedy(PROMPTS[1])[0]
        await chunks.aclose()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        check_idle(llm)

    run(main())


def test_a_refused_call_disturbs_no_other_and_takes_no_seed():
    llm = toy_llm()

    async def main():
        calls = [llm.agenerate(x, **WARM) for x in ([VOCAB], PROMPTS[0])]
        return await asyncio.gather(*calls, llm.agenerate([1], top_p=0.5), return_exceptions=True)

    bad_token, results, bad_option = run(main())
    assert isinstance(bad_token, ValueError) and "prompts[0] holds" in str(bad_token)
    assert isinstance(bad_option, TypeError) and "Sampling(top_p=0.5)" in str(bad_option)
    assert results == toy_llm().generate(PROMPTS[0], **WARM)


def test_a_call_keeps_what_it_was_given_when_it_began():
    llm, prompt, bias = toy_llm(), [1, 2], np.zeros(VOCAB, np.float32)
    forced = Sampling(process_logits=lambda logits, *_: logits + jnp.asarray(bias)[None])

    async def ask(token):
        prompt[0], bias[:] = token, 1e4 * np.eye(VOCAB)[token]
        (result,) = await llm.agenerate(prompt, max_new_tokens=2, sampling=forced)
        return result.prompt_tokens[0], result.tokens

    async def main():
        return await asyncio.gather(ask(3), ask(4))

    assert run(main()) == [(3, [3, 3]), (4, [4, 4])]


def test_coroutines_threads_streams_and_submit_end_none_of_each_other():
    llm = toy_llm()
    want = [MODEL.greedy(prompt, count=20) for prompt in PROMPTS]
    (id_,) = llm.submit(PROMPTS[0], max_new_tokens=20)
    chunks = llm.stream(PROMPTS[1], max_new_tokens=20)
    first = next(chunks)

    async def streamed():
        return [chunk.token async for chunk in llm.astream(PROMPTS[2], max_new_tokens=20)]

    async def main():
        in_a_thread = asyncio.to_thread(llm.generate, PROMPTS[0], max_new_tokens=20)
        return await asyncio.gather(streamed(), in_a_thread)

    for _ in range(2):  # each has an event loop of its own
        tokens, (result,) = run(main())
        assert (tokens, result.tokens) == (want[2], want[0])
    assert [chunk.token for chunk in itertools.chain([first], chunks)] == want[1]
    assert drain(llm)[id_].tokens == want[0]
    check_idle(llm)


def test_an_error_in_a_step_reaches_every_call_with_its_tokens_so_far(monkeypatch):
    llm, steps = toy_llm(), itertools.count()

    def fail_later(*_):
        if next(steps) == 6:
            raise MemoryError("no room")

    async def main():
        calls = (llm.agenerate(prompt, max_new_tokens=40) for prompt in PROMPTS[:2])
        return await asyncio.gather(*calls, return_exceptions=True)

    after_each_call(monkeypatch, Runner, "_run", fail_later)
    for error, prompt in zip(run(main()), PROMPTS, strict=False):
        (result,) = error.results
        assert isinstance(error, MemoryError) and result.finish_reason is None
        assert result.tokens and result.tokens == MODEL.greedy(prompt, count=len(result.tokens))
    check_idle(llm)
    assert [len(result.tokens) for (result,) in run(main())] == [40, 40]


@pytest.mark.slow
@pytest.mark.parametrize("keep_cache", [False, True])
def test_new_weights_reach_a_running_coroutine(keep_cache, monkeypatch):
    llm, versions = toy_llm(), []
    after_each_call(monkeypatch, Runner, "_run", lambda *_: time.sleep(0.02))
    stepwise = Sampling(process_logits=lambda logits, *_: logits)

    async def main():
        async for chunk in llm.astream(PROMPTS[0], max_new_tokens=30, sampling=stepwise):
            if not versions:
                await asyncio.to_thread(llm.update, FlaxToy(toy(1)), keep_cache=keep_cache)
            versions.append(chunk.weight_version)

    run(main())
    assert versions == sorted(versions) and set(versions) == {0, 1} and len(versions) == 30
