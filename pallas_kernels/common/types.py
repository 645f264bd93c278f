"""Names for what Pallas gives no public type."""

from typing import Any

# A Pallas reference: to global memory, shared memory, barriers or an accumulator.
Ref = Any
