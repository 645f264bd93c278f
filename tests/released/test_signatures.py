"""Every way of passing arguments that version 0.1.0 accepted still means the same."""

import inspect
import json
import pkgutil

import pytest

from tests.data.make_released import FOLDER

SIGNATURES = json.loads((FOLDER / "signatures.json").read_text())


def call_shapes(parameters):
    """Each is the names passed by position, and those passed by keyword."""
    positional = [p["name"] for p in parameters if p["kind"] == "POSITIONAL_OR_KEYWORD"]
    for count in range(len(positional) + 1):
        rest = parameters[count:]
        yield positional[:count], [p["name"] for p in rest]
        yield positional[:count], [p["name"] for p in rest if "default" not in p]


def check(function, parameters):
    for args, keywords in call_shapes(parameters):
        # Each argument's value is the name of the parameter that it was meant for.
        bound = inspect.signature(function).bind(*args, **{name: name for name in keywords})
        assert bound.arguments == {name: name for name in args + keywords}


@pytest.mark.parametrize("name", SIGNATURES)
def test_released_calls_still_bind(name):
    check(pkgutil.resolve_name(f"pkvjax.{name}"), SIGNATURES[name])


@pytest.mark.parametrize(
    "changed",
    [
        lambda pages, dst, src: None,
        lambda pages, src, destination: None,
        lambda pages, src, *, dst: None,
        lambda pages, /, src, dst: None,
        lambda pages, src, dst, required: None,
    ],
    ids=["reordered", "renamed", "keyword-only", "positional-only", "one-more"],
)
def test_a_breaking_change_is_noticed(changed):
    with pytest.raises((AssertionError, TypeError)):
        check(changed, SIGNATURES["copy_blocks"])
