"""The `pkvjax` command."""

from pkvjax.cli.main import main

__all__ = ["main"]
