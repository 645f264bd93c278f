"""The back ends that attention tests run on."""

import pytest

BACKENDS = [
    "xla",
    pytest.param("hopper", marks=pytest.mark.gpu),
    pytest.param("portable", marks=pytest.mark.gpu),
]

# The interpreter takes ten seconds a shape, so `make test` runs it only for tests marked with this.
always_interpreted = pytest.mark.parametrize("attend_tiny", [*BACKENDS, "interpret"], indirect=True)
