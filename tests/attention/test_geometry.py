"""Head counts, head sizes, page sizes and dtypes, in pairs rather than as a full product."""

import pytest

from tests.cases import BF16, DECODE, F32, FP16, RAGGED, Shape, make_case, typical_case
from tests.marks import quick_only

# kv_heads, group, head_dim, page_size, dtype, fp8
DECODE_GEOMETRIES = [
    (4, 1, 128, 8, BF16, False),
    (3, 3, 64, 256, FP16, False),
    (2, 4, 256, 16, BF16, False),
    (2, 5, 96, 32, FP16, False),
    (2, 7, 80, 64, BF16, False),
    (1, 8, 192, 128, FP16, False),
    (2, 32, 112, 16, BF16, False),
    (1, 64, 16, 32, BF16, False),
    (1, 71, 64, 8, FP16, False),
    (2, 4, 128, 16, BF16, True),
    (3, 1, 80, 8, FP16, True),
    (1, 7, 256, 128, BF16, True),
]
RAGGED_GEOMETRIES = [
    (3, 1, 256, 32, FP16, False),
    (2, 3, 112, 8, FP16, False),
    (2, 4, 128, 256, BF16, False),
    (2, 5, 192, 16, BF16, False),
    (1, 7, 96, 128, BF16, False),
    (1, 8, 80, 16, FP16, False),
    (1, 32, 16, 64, FP16, False),
    (1, 64, 128, 64, FP16, False),
    (1, 71, 64, 32, BF16, False),
    (2, 3, 128, 64, FP16, True),
    (2, 2, 96, 256, BF16, True),
]


def shapes(base, geometries):
    names = ("kv_heads", "group", "head_dim", "page_size", "dtype", "fp8")
    return [base.but(**dict(zip(names, geometry, strict=True))) for geometry in geometries]


SHAPES = shapes(DECODE, DECODE_GEOMETRIES) + shapes(RAGGED, RAGGED_GEOMETRIES)


@pytest.mark.parametrize("shape", quick_only(SHAPES[10::6], SHAPES), ids=str)
def test_matches_the_oracle(attend, shape):
    typical_case(shape, gain=2).verify(attend)


@pytest.mark.parametrize(
    "shape",
    [
        DECODE.but(dtype=F32, head_dim=100, page_size=1),
        DECODE.but(dtype=F32, fp8=True, head_dim=120, page_size=1000),
        RAGGED.but(dtype=F32),
        pytest.param(RAGGED.but(head_dim=7, page_size=5), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_xla_takes_what_the_kernels_do_not(attending, shape):
    with attending("xla") as attend:
        for gain in (1, 4):
            typical_case(shape, gain=gain).verify(attend)


def test_float32_queries_read_a_narrower_pool(attending):
    case = make_case(Shape(rows=2, tokens=2), [200, 9])
    case.q = case.q.astype(F32) * F32(1.001).item()
    with attending("xla") as attend:
        case.verify(attend)
