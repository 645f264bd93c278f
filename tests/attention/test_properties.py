"""Seeded random shapes, lengths, tables and options against the oracle."""

import jax
import numpy as np
import pytest

from tests.cases import BF16, DECODE, FP16, RAGGED, Shape, every_option, random_case, typical_case
from tests.marks import quick_only


def random_shape_and_options(seed):
    rng = np.random.default_rng(seed)
    rows, max_q_len = int(rng.integers(1, 12)), int(rng.choice([1, 3, 20, 150]))
    shape = Shape(
        rows=rows,
        tokens=int(rng.integers(max_q_len, min(rows, 3) * max_q_len + rows)),
        max_q_len=max_q_len,
        max_kv_len=int(rng.integers(20, 700)),
        kv_heads=int(rng.integers(1, 4)),
        group=int(rng.integers(1, 10)),
        head_dim=16 * int(rng.integers(1, 17)),
        page_size=2 ** int(rng.integers(3, 9)),
        dtype=(BF16, FP16)[rng.integers(2)],
        fp8=bool(rng.random() < 0.3),
        spare_width=int(rng.integers(0, 9)),
    )
    options = every_option(shape, window=int(rng.integers(1, 300)))
    return shape, {name: value for name, value in options.items() if rng.random() < 0.4}


@pytest.mark.parametrize(
    "seed",
    [
        *quick_only([3], range(5)),
        *(pytest.param(seed, marks=pytest.mark.gpu) for seed in range(5, 8)),
    ],
)
def test_random_shapes_and_options(attend, seed):
    shape, options = random_shape_and_options(seed)
    for draw in range(4):
        random_case(shape, 100 * seed + draw, **options).verify(attend)


@pytest.mark.parametrize("count", [5, pytest.param(75, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("with_options", [False, True])
@pytest.mark.parametrize("shape", [DECODE, RAGGED], ids=str)
def test_random_batches(attend, shape, with_options, count):
    """With a GPU, 320 batches on each back end."""
    options = every_option(shape) if with_options else {}
    for seed in range(count):
        random_case(shape, 1000 * count + 100 * with_options + seed, **options).verify(attend)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [DECODE, RAGGED], ids=str)
def test_the_same_input_gives_the_same_bits(attend, shape):
    case = typical_case(shape)
    args = jax.device_put((case.q, case.pages, case.batch))
    results = [attend(*args, return_lse=True) for _ in range(100)]
    case.check(*results[0])
    assert len({tuple(np.asarray(x).tobytes() for x in result) for result in results}) == 1
