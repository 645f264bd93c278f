"""The one place that imports transformers, which is slow to load and talks about torch."""

import contextlib
import importlib
import importlib.util
import logging
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_lock = threading.RLock()
_own_copy: dict[str, ModuleType] = {}


@contextlib.contextmanager
def quiet_transformers(module: str = "transformers") -> Iterator[ModuleType]:
    """Gives a module of transformers, with its advice, which concerns its own models, turned off.

    Whatever imports more of it lazily belongs inside the block.
    """

    def is_not_about_torch(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()

    with _lock, _without_torch():
        logger = logging.getLogger("transformers")
        logger.addFilter(is_not_about_torch)
        try:
            settings = importlib.import_module("transformers").logging
        finally:
            logger.removeFilter(is_not_about_torch)
        verbosity = settings.get_verbosity()
        settings.set_verbosity(logging.CRITICAL)
        try:
            yield importlib.import_module(module)
        finally:
            settings.set_verbosity(verbosity)


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """Where torch is installed transformers imports it, which takes longer than all our start.

    Configs and tokenizers do not need it. So unless the program has imported one of the two, we use
    a copy of transformers that cannot see torch. A later import by the program gets a new copy.
    """
    modules: Any = sys.modules
    if "torch" in modules or "transformers" in modules or not importlib.util.find_spec("torch"):
        yield
        return
    logger = logging.getLogger("transformers")
    handlers = logger.handlers.copy()
    modules.update(_own_copy, torch=None)
    try:
        yield
    finally:
        del modules["torch"]
        ours = [name for name in list(modules) if name.partition(".")[0] == "transformers"]
        _own_copy.update({name: modules.pop(name) for name in ours})
        logger.handlers = handlers
