"""Choosing which of a test's cases `make test` and CI run."""

import pytest


def exhaustive(*case):
    """A case, for `parametrize`, that only `make test-all` runs."""
    return pytest.param(*case, marks=[pytest.mark.slow, pytest.mark.exhaustive])


def quick_only(quick, cases, rare=()):
    """`cases`, for `parametrize`. All but the `quick` are slow, and the `rare` exhaustive too."""
    assert all(case in cases for case in (*quick, *rare))

    def marked(case):
        values = case if isinstance(case, tuple) else [case]
        return (
            exhaustive(*values) if case in rare else pytest.param(*values, marks=pytest.mark.slow)
        )

    return [case if case in quick else marked(case) for case in cases]
