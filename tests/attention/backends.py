"""The back ends that attention tests run on."""

import pytest

from tests.kernels.backends import HOPPER

BACKENDS = [
    "xla",
    HOPPER,
    pytest.param("portable", marks=pytest.mark.gpu),
]

# The interpreter takes ten seconds a shape, so `make test` runs it only for tests marked with this.
always_interpreted = pytest.mark.parametrize("attend_tiny", [*BACKENDS, "interpret"], indirect=True)
