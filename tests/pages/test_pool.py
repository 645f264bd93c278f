"""KVPages."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import KVPages
from tests.cache.rows import shareable

FP8 = jnp.float8_e4m3fn
SIZES = {"num_pages": 5, "page_size": 8, "num_kv_heads": 3, "head_dim": 16}


def test_create_gives_zeros_in_the_xqa_layout():
    pages = KVPages.create(**SIZES, dtype="float16")
    np.testing.assert_array_equal(pages.data, np.zeros((5, 2, 3, 8, 16), np.float16), strict=True)
    assert {name: getattr(pages, name) for name in SIZES} == SIZES
    assert repr(pages) == (
        "KVPages(num_pages=5, page_size=8, num_kv_heads=3, head_dim=16, dtype=float16)"
    )


def test_wrapping_does_not_copy():
    data = jnp.ones((5, 2, 3, 8, 16))
    assert KVPages(data).data is data


def test_it_is_an_immutable_pytree_of_anything():
    pages = KVPages.create(**SIZES, dtype=jnp.float32)
    assert len(jax.tree.leaves(pages)) == 1
    assert repr(jax.tree.map(lambda _: "leaf", pages)) == "KVPages('leaf')"
    with pytest.raises(dataclasses.FrozenInstanceError):
        pages.data = None


def test_fp8_scales_are_per_head_and_default_to_one():
    pages = KVPages.create(**SIZES, dtype=FP8, v_scale=[1, 2, 3])
    np.testing.assert_array_equal(pages.k_scale, np.float32([1, 1, 1]), strict=True)
    np.testing.assert_array_equal(pages.v_scale, np.float32([1, 2, 3]), strict=True)


def test_pools_made_from_one_scale_can_be_donated():
    scale = jnp.full(3, 0.5, jnp.float32)
    pools = [KVPages.create(**SIZES, dtype=FP8, k_scale=scale, v_scale=scale) for _ in range(2)]
    pools = jax.jit(lambda x: x, donate_argnums=0)(pools)
    np.testing.assert_array_equal(pools[1].v_scale, scale)


def test_scales_do_not_follow_the_array_they_came_from():
    scale = shareable(np.float32([1, 2, 3]))
    pages = KVPages.create(**SIZES, dtype=FP8, k_scale=scale)
    scale[:] = 7
    np.testing.assert_array_equal(pages.k_scale, [1, 2, 3])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"num_pages": 0}, ValueError, "num_pages must be at least 1, got 0"),
        ({"head_dim": 64.0}, TypeError, "head_dim must be an int, got 64.0"),
        ({"page_size": None}, TypeError, "page_size must be an int, got None"),
        ({"dtype": jnp.int8}, ValueError, "bfloat16.*got int8"),
        ({"dtype": jnp.float8_e5m2}, ValueError, "got float8_e5m2"),
        ({"k_scale": 2.0}, ValueError, "k_scale is only for float8_e4m3fn.*bfloat16"),
        ({"dtype": FP8, "v_scale": [1, 2]}, ValueError, r"v_scale.*3 KV heads.*\(2,\)"),
        ({"dtype": FP8, "k_scale": 0}, ValueError, "k_scale must be positive"),
        ({"dtype": FP8, "k_scale": [1, np.nan, 1]}, ValueError, "positive and finite"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        KVPages.create(**(SIZES | changes))


@pytest.mark.parametrize("shape", [(5, 3, 8, 16), (2, 5, 3, 8, 16), (0, 2, 3, 8, 16)])
def test_other_layouts_are_refused(shape):
    with pytest.raises(ValueError, match=r"\[num_pages, 2, num_kv_heads, page_size, head_dim\]"):
        KVPages(np.zeros(shape, np.float32))
