"""Fixtures that run one test against every implementation."""

import contextlib
import dataclasses

import pytest

from pkvjax import paged_attention
from tests.attention.backends import BACKENDS
from tests.kernels.backends import kernel_backend


@dataclasses.dataclass(frozen=True)
class Attend:
    """`paged_attention` on one back end. As a static argument, it keeps compilations apart."""

    backend: str

    def __call__(self, *args, **kwargs):
        implementation = "xla" if self.backend == "xla" else "pallas"
        return paged_attention(*args, implementation=implementation, **kwargs)


@contextlib.contextmanager
def _attending(backend):
    if backend == "xla":
        yield Attend(backend)
        return
    with kernel_backend(backend):
        yield Attend(backend)


@pytest.fixture
def attending():
    """`with attending(backend) as attend`, for a test that goes through back ends itself."""
    return _attending


@pytest.fixture(params=BACKENDS)
def attend(request):
    with _attending(request.param) as attend:
        yield attend


@pytest.fixture(params=[*BACKENDS, pytest.param("interpret", marks=pytest.mark.slow)])
def attend_tiny(request):
    """Like `attend`, and also runs the kernels in the interpreter, which is slow."""
    with _attending(request.param) as attend:
        yield attend
