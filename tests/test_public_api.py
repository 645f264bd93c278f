"""Whatever is public is kept for ever, so a change to it must show in tests/public_api.txt.

After a deliberate change, run `python -m tests.test_public_api` and commit the difference.
"""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import pkvjax
from pkvjax.decoding.beam import Beams
from pkvjax.decoding.generate import Generation
from pkvjax.engine.progress import Stats
from pkvjax.engine.results import Chunk, Completion
from pkvjax.plot import page_map

PINNED = Path(__file__).with_name("public_api.txt")
MANUAL = Path(__file__).parents[1] / "docs" / "api.md"
EXPORTS = {name: getattr(pkvjax, name) for name in sorted(pkvjax.__all__)}
RESULTS = (Beams, Chunk, Completion, Generation, Stats)


class Shown(str):
    __repr__ = str.__str__


def signature(function):
    """Names, kinds and defaults. Annotations may be improved without breaking a caller."""

    def bare(parameter):
        default = parameter.default
        if isinstance(default, type) and default is not parameter.empty:
            default = Shown(default.__name__)
        elif isinstance(default, pkvjax.Sampling) and default == pkvjax.Sampling():
            default = Shown("Sampling()")
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([bare(p) for p in parameters if p.name != "self"]))


def fields(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls) if field.name[0] != "_"]
    return list(getattr(cls, "_fields", ()))


def describe(name, thing):
    if not isinstance(thing, type):
        yield name + signature(thing)
    elif issubclass(thing, Exception):
        yield f"class {name}({thing.__base__.__name__})"
    else:
        # Some classes are made only by their class methods.
        if name not in ("Batch", "CausalLM", "Grammar", "KVCache", "RowState", "StateSpec"):
            yield name + signature(thing.__init__)
        yield from (f"{name}.{field}" for field in fields(thing))
        ours = [cls for cls in reversed(thing.__mro__) if cls.__module__.startswith("pkvjax")]
        members = {member: value for cls in ours for member, value in vars(cls).items()}
        for member, value in sorted(members.items()):
            # The tree_ methods are JAX's pytree protocol.
            private = member.startswith(("_", "tree_")) and member != "__call__"
            if private or member in fields(thing):
                continue
            method = callable(value) or isinstance(value, classmethod)
            yield f"{name}.{member}" + (signature(getattr(thing, member)) if method else "")


def public_api():
    lines = [line for name, thing in EXPORTS.items() for line in describe(name, thing)]
    lines += describe("plot.page_map", page_map)
    return lines + [f"result {cls.__name__}: {', '.join(fields(cls))}" for cls in RESULTS]


def test_nothing_has_changed():
    assert public_api() == PINNED.read_text().splitlines()


def test_the_manual_has_every_signature():
    manual, like_generate = MANUAL.read_text(), signature(pkvjax.LLM.generate)
    for line in public_api():
        if "(" in line and not line.startswith("class "):
            call = re.sub(r"^\w+\.(__call__)?", "", line)
            if line.endswith(like_generate) and not line.startswith("LLM.generate"):
                call = f"`llm.{call.removesuffix(like_generate)}`"
            assert call in manual, f"{MANUAL.name} lacks {line}"


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_have_docstrings(name):
    # From the source, because a dataclass that has no docstring makes a `__doc__` of its own.
    [definition] = ast.parse(inspect.getsource(EXPORTS[name])).body
    assert ast.get_docstring(definition)


def test_other_names_are_not_exported():
    assert dir(pkvjax) == list(EXPORTS)
    with pytest.raises(AttributeError, match="no attribute 'PageTable'"):
        pkvjax.PageTable  # noqa: B018


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
