"""The one place that imports transformers, which is slow to load and talks about torch."""

import contextlib
import importlib
import logging
from collections.abc import Iterator
from types import ModuleType


def import_transformers(module: str = "transformers") -> ModuleType:
    """Import a module of transformers without its notice that PyTorch is missing."""

    def is_not_about_torch(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_not_about_torch)
    try:
        return importlib.import_module(module)
    finally:
        logger.removeFilter(is_not_about_torch)


@contextlib.contextmanager
def quiet_transformers() -> Iterator[ModuleType]:
    """Give transformers with its advice, which concerns its own models, turned off."""
    transformers = import_transformers()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        yield transformers
    finally:
        transformers.logging.set_verbosity(verbosity)
