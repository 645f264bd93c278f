"""Compiling the engine's programs."""

import shutil
import signal
import threading
import time
from unittest import mock

import jax
import pytest

from pkvjax import Sampling
from pkvjax.engine import cost, program_cache, programs
from tests.engine import insides
from tests.engine.insides import compiling_by
from tests.engine.tiny_llm import compilations, engine, random_prompts
from tests.engine.toy_llm import toy_llm

GRAPHS = "xla_gpu_enable_command_buffer"
PROMPTS = random_prompts([9, 3])


def options_under(flags, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", flags)  # after the import, as in a notebook
    return programs.compiler_options(has_loops_in_graph=True)


@pytest.mark.parametrize("flag", [f"{GRAPHS}=", "xla_gpu_autotune_level=4"])
def test_an_option_in_xla_flags_wins(flag, monkeypatch):
    usual = options_under(f"--{GRAPHS}_update=true", monkeypatch)
    assert "WHILE" in usual[GRAPHS]
    options = options_under(f"--xla_dump_to=x --{flag}", monkeypatch)
    assert usual.keys() - options.keys() == {flag.partition("=")[0]}


def test_no_sampling_option_compiles_the_model_again(llm, caplog):
    llm.generate(PROMPTS, max_new_tokens=3, sampling=Sampling(presence_penalty=1.0))
    every = Sampling(1.0, 200, 0.9, 0.1, repetition_penalty=1.1, frequency_penalty=0.1)
    with compilations(caplog) as lines:
        llm.generate(PROMPTS, max_new_tokens=3, sampling=every, top_logprobs=20)
    assert not lines
    with compilations(caplog) as lines:
        own = Sampling(process_logits=lambda logits, *_: -logits)
        llm.generate(PROMPTS, max_new_tokens=3, sampling=own, top_logprobs=100)
    assert lines and all("_draw" in line for line in lines)


def test_a_slow_model_on_a_cpu_compiles_options_when_they_are_asked_for(model, monkeypatch, caplog):
    every = Sampling(1.0, 20, 0.9, presence_penalty=1.0)
    calls = [{"sampling": Sampling(1.0)}, {"sampling": every, "top_logprobs": 3}]
    calls += [{"sampling": Sampling(1.0), "eos_ids": range(0, 256, 37)}]

    def generate(llm, options):
        results = llm.generate(PROMPTS, max_new_tokens=40, seed=0, **options)
        return [(result.tokens, result.top_tokens) for result in results]

    expected = [generate(engine(model), options) for options in calls]
    monkeypatch.setattr(cost, "_LOOP_SECONDS", 0)
    llm = engine(model)
    assert generate(llm, calls[0]) == expected[0]
    with compilations(caplog) as lines:
        assert generate(llm, calls[1]) == expected[1]
    assert all("_draw" in line for line in lines)
    assert bool(lines) == (jax.default_backend() == "cpu")
    assert generate(llm, calls[2]) == expected[2] != expected[0]


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """The folder of an empty cache that takes every program."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    settings = {"enable_compilation_cache": True, "persistent_cache_min_compile_time_secs": 0}
    before = jax.config.values
    for name, value in settings.items():
        jax.config.update(f"jax_{name}", value)
    yield tmp_path / "pkvjax" / "programs"
    for name in settings:
        jax.config.update(f"jax_{name}", before[f"jax_{name}"])


def as_a_new_process(model):
    """What it generates, and how many programs XLA is given."""
    programs._compiled.clear()
    real = jax.stages.Lowered.compile
    with mock.patch.object(jax.stages.Lowered, "compile", autospec=True, side_effect=real) as xla:
        results = engine(model).generate(PROMPTS, max_new_tokens=3)
        for thread in threading.enumerate():
            if thread.name.startswith(programs.THREAD_NAME):
                thread.join()
    return results, xla.call_count


def test_programs_are_kept_between_runs_and_damage_costs_only_time(model, kept, monkeypatch):
    results, count = as_a_new_process(model)
    assert count == 3 and as_a_new_process(model) == (results, 0)
    cut_short, flipped, swapped = kept.iterdir()
    shutil.copy(cut_short, swapped)
    cut_short.write_bytes(cut_short.read_bytes()[:-9])
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    assert as_a_new_process(model) == (results, 3)
    assert as_a_new_process(model) == (results, 0)

    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
    monkeypatch.setattr(program_cache, "MAX_BYTES", 0)
    (gone := kept / "gone").symlink_to("nothing")  # as if another process had just removed it
    assert as_a_new_process(model) == (results, 3) and list(kept.iterdir()) == [gone]
    shutil.rmtree(kept)
    kept.write_text("no folder can be made here")
    assert as_a_new_process(model) == (results, 3)


def test_a_kept_program_gives_arrays_that_the_next_can_be_traced_with(model, kept):
    as_a_new_process(model)
    programs._compiled.clear()
    llm = engine(model)
    arrays = insides.engines_of(llm)[0].runner._arrays
    types = list(map(jax.typeof, arrays()))
    llm.generate(PROMPTS, max_new_tokens=3)
    assert list(map(jax.typeof, arrays())) == types


def test_ctrl_c_does_not_wait_for_a_compilation():
    """The system may give a process's signal to any of its threads."""
    llm, heard, compiled = toy_llm(), threading.Event(), threading.Event()

    def compile_until_heard():
        time.sleep(0.2)  # for the main thread to fall asleep
        signal.raise_signal(signal.SIGINT)
        heard.wait(timeout=20)
        compiled.set()

    # A shell's background job inherits a SIGINT that is ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with compiling_by(compile_until_heard), pytest.raises(KeyboardInterrupt):
            llm.generate([[1]], max_new_tokens=1)
        assert not compiled.is_set()
    finally:
        heard.set()
        signal.signal(signal.SIGINT, handler)
