"""Noticing when the values that a user's function reads from outside itself have changed.

`jit` knows a function by its identity, and would go on with the globals and the closure that it
first saw at each shape. Tracing a whole model at every call would take seconds, so this follows the
names in the function's code instead.
"""

import contextlib
import dis
import functools
import hashlib
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
from flax import nnx

_LIBRARIES = {"flax", "jax", "numpy", "pallas_kernels", "pkvjax", *sys.stdlib_module_names}
_VALUES = bool, int, float, complex, str, bytes, np.generic


class Watch:
    """Counts the changes that were not made by the functions themselves."""

    def __init__(self, functions: Any) -> None:
        self._functions, self._count, self._seen = functions, 0, _captured(functions)

    def count(self) -> int:
        if (now := _captured(self._functions)).keys() != self._seen.keys():
            self._count, self._seen = self._count + 1, now
        return self._count

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A function may keep notes of its calls, which are no reason to compile it again."""
        self.count()
        try:
            yield
        finally:
            self._seen = _captured(self._functions)


def _captured(root: Any) -> dict[Any, Any]:
    """A description of each value that can be reached. The values keep their ids from reuse."""
    found: dict[Any, Any] = {}
    visited: set[tuple[int, frozenset[str]]] = set()

    def visit(x: Any, names: frozenset[str]) -> None:
        if isinstance(x, _VALUES):
            found[len(found), type(x), repr(x)] = x
        elif isinstance(x, np.ndarray):
            found[len(found), x.shape, hashlib.sha256(x.tobytes()).digest()] = x
        else:
            found[len(found), id(x)] = x
            if (id(x), names) not in visited:
                visited.add((id(x), names))
                parts, inner = _parts(x, names)
                for part in parts:
                    visit(part, inner)

    visit(root, frozenset())
    return found


def _parts(x: Any, names: frozenset[str]) -> tuple[list[Any], frozenset[str]]:
    """What `x` leads to, where code with those `names` uses it, and the names that use that."""
    if isinstance(x, dict | list | tuple | set):
        return [*x, *x.values()] if isinstance(x, dict) else [*x], names
    if isinstance(x, functools.partial):
        return [x.func, *x.args, *x.keywords.values()], names | _names_of(x.func)
    if isinstance(x, MethodType):
        return [x.__func__, x.__self__], names | _names_of(x.__func__)
    if isinstance(x, FunctionType):
        if _is_library(x.__module__):
            return [], names
        own, free = _names_of(x), _globals_of(x.__code__)
        cells = [cell.cell_contents for cell in x.__closure__ or () if cell != CellType()]
        read = [x.__globals__[name] for name in sorted(free) if name in x.__globals__]
        return [*cells, *read, x.__defaults__, x.__kwdefaults__], names | own
    if isinstance(x, nnx.Variable):
        return [x.get_raw_value()], names
    attributes = getattr(x, "__dict__", {})
    if isinstance(x, nnx.Module) and type(x).__module__.startswith("flax."):
        return [*attributes.values()], names
    if _is_library(attributes.get("__name__")):  # a module
        return [], names
    if not _is_library(type(x).__module__):
        attributes = {**vars(type(x)), **attributes}
        names |= {"__call__"} | _names_of(attributes.get("__call__"))
    return [attributes[name] for name in sorted(names) if name in attributes], names


def _names_of(function: Any) -> frozenset[str]:
    """The globals and the attributes that a function's code, or code inside it, mentions."""
    codes = _with_inner(function.__code__) if isinstance(function, FunctionType) else ()
    return frozenset(name for code in codes for name in code.co_names)


@functools.lru_cache(1024)
def _globals_of(code: CodeType) -> frozenset[str]:
    """Without attributes, or `self.size` would follow a notebook's variable `size`."""
    steps = (step for each in _with_inner(code) for step in dis.get_instructions(each))
    return frozenset(x.argval for x in steps if "GLOBAL" in x.opname or x.opname == "LOAD_NAME")


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _is_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES
