"""An `nnx.state` that version 0.1.0 stored still loads, and gives the same results."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.data.make_released import FOLDER, modules


@pytest.mark.parametrize("name", modules())
def test_a_stored_state_gives_the_stored_result(name):
    with np.load(FOLDER / f"{name}.npz") as file:
        stored = dict(file)
    want = stored.pop("result")
    make, result_of = modules()[name]
    module = make()

    shapes = {
        "/".join(map(str, path)): variable.shape
        for path, variable in nnx.to_flat_state(nnx.state(module))
    }
    assert shapes == {path: array.shape for path, array in stored.items()}
    flat = {
        tuple(int(key) if key.isdigit() else key for key in path.split("/")): jnp.asarray(array)
        for path, array in stored.items()
    }
    nnx.update(module, nnx.traversals.unflatten_mapping(flat))
    np.testing.assert_allclose(result_of(module), want, rtol=0, atol=2e-5)
