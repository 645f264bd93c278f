"""Caches with layers of other kinds, on a mesh."""

import jax
import numpy as np
import pytest

from pkvjax import CacheSpec
from tests.cache.rows import STACKED, append, assert_holds, new_cache
from tests.sharding.meshes import AUTO, EXPLICIT, cpu_mesh, heads_per_device

# A layer with a window, a latent one, and one that borrows.
HYBRID = CacheSpec(
    3,
    2,
    [2, 1, 2],
    [2, 8, 2],
    windows=[4, None, 4],
    latent_dim=[None, 4, None],
    borrows=[None, None, 0],
)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
@pytest.mark.parametrize("spec", [STACKED, HYBRID], ids=["stacked", "hybrid"])
def test_rows_grow_fork_and_swap(spec, kind):
    cache = new_cache(spec, mesh=cpu_mesh(kind, model=2), free_windows=True)
    cache = jax.jit(lambda cache: append(append(cache, range(16)), [16]))(cache)
    cache, saved = cache.fork(np.array([0, 0, 2, 3])).swap_out(1)
    cache = cache.swap_in(saved, 2, donate=True)
    assert_holds(cache, range(17), [], range(17))
    assert heads_per_device(cache.layers[0]) == 1
