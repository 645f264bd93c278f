"""All that the tests of `LLM` need of its insides, for what no public name shows."""

from unittest import mock

import jax
import pytest

from pkvjax.decoding.model import FlatModel
from pkvjax.engine.buckets import Shape
from pkvjax.engine.programs import Program
from pkvjax.engine.runner import Runner


def engines_of(llm):
    return llm._desk.use(lambda replicas: replicas.engines)


def page_tables(llm):
    """Of every replica."""
    caches = llm._desk.use(lambda replicas: [engine.cache for engine in replicas.engines])
    return [table for cache in caches for table in cache._tables]


def after_each_call(monkeypatch, owner, name, hook):
    """Makes a function, which may be jitted, call `hook` with its arguments before it returns."""
    real = getattr(owner, name)

    def watched(*args):
        result = real(*args)
        hook(*args)
        return result

    monkeypatch.setattr(owner, name, watched)


def after_each_loop(monkeypatch, hook):
    def note(_, name, *__):
        if isinstance(name, Shape) and name.is_decode:
            hook()

    after_each_call(monkeypatch, Runner, "_run", note)


def models_in_steps(monkeypatch):
    """Gives a list that grows by the model which each step is run with."""
    models = []

    def note(*args):
        models.extend(each for each in args if isinstance(each, FlatModel))

    after_each_call(monkeypatch, Runner, "_run", note)
    return models


def first_step(run):
    """The jaxpr of the first step that `run` would compile, and its options. It stops there."""
    real, traces = Program.trace, []

    def trace(*args):
        traces.append(real(*args))
        raise KeyboardInterrupt

    with mock.patch.object(Program, "trace", trace), pytest.raises(KeyboardInterrupt):
        run()
    _, options, traced = traces[0]
    return traced.jaxpr.jaxpr, options


def compiling_by(function):
    """A context in which `function` is called in the place of XLA, in the thread that compiles."""
    return mock.patch.object(jax.stages.Lowered, "compile", lambda _: function())
