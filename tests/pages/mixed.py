"""Pools of every kind and of several sizes in one tuple, and moves within them."""

import jax
import jax.numpy as jnp
import numpy as np

from pkvjax import KVPages, LatentPages
from pkvjax.pages.move import Moves

PAGE_SIZE = 4
OLD_TABLES = np.array([[5, 2, 7], [1, 6, 3]], np.int32)
NEW_TABLES = np.array([[5, 2, -1], [4, 0, -1]], np.int32)
KEPT = np.array([7, 5], np.int32)
MOVES = Moves(OLD_TABLES, NEW_TABLES, np.array([12, 10], np.int32), 0 * KEPT, 0 * KEPT, KEPT)


def mixed_pools(seed, num_pages=8, dtype=jnp.bfloat16):
    rng = np.random.default_rng(seed)

    def draw(*shape):
        return rng.standard_normal((num_pages, *shape), np.float32).astype(dtype)

    return (
        LatentPages(draw(PAGE_SIZE, 12), latent_dim=8),
        None,
        KVPages(draw(2, 4, PAGE_SIZE, 8)),
        KVPages(draw(2, 2, PAGE_SIZE, 16)),
    )


def kept_indices(layers):
    """Increasing indices that differ by layer and by row."""
    rng = np.random.default_rng(0)
    rows = [np.sort(rng.choice(10, KEPT.max(), replace=False)) for _ in range(2 * layers)]
    return np.array(rows, np.int32)[:, None]


def assert_same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, np.asarray(a).tobytes()) == (b.shape, np.asarray(b).tobytes())
