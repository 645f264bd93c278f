"""Choosing which of a test's cases `make test` and CI run."""

import pytest


def exhaustive(*case):
    """A case, for `parametrize`, that only `make test-all` runs."""
    return pytest.param(*case, marks=[pytest.mark.slow, pytest.mark.exhaustive])


def quick_only(quick, cases):
    """`cases`, for `parametrize`, with all that are not in `quick` marked slow."""
    assert all(case in cases for case in quick)
    return [
        case
        if case in quick
        else pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow)
        for case in cases
    ]
