"""With `batch_invariant=True`, a token's result has the same bits however it is batched."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from pallas_kernels.common import target
from pkvjax import paged_attention
from tests.attention.test_bad_traced_values import run
from tests.attention.test_shared_prefixes import MANY, MIXED, VERIFY, random_sharing
from tests.cases import DECODE, FP16, LatentCase, every_option, lay_out, make_case, typical_case
from tests.kernels.backends import H100, HOPPER, kernels_in, needs_kernels, pretend

INTERPRETED = pytest.param("interpret", marks=pytest.mark.slow)
ALONE = DECODE.but(rows=1, tokens=1, kv_heads=1, max_kv_len=512)
CROWD = ALONE.but(rows=5, tokens=5)
CHUNK = ALONE.but(rows=2, tokens=48, max_q_len=48, page_size=32)
OPTIONS = {"plain": {}, "every-option": every_option(ALONE, window=430) | {"soft_cap": 40.0}}


def bits(results, tokens=slice(None)):
    out, lse = (np.asarray(x)[tokens] for x in results)
    return np.concatenate([out.view(np.uint16), lse.view(np.int32)[..., None]], axis=-1)


def relaid(case, shape, spans, **layout):
    """A batch with a row for each (row, start, stop) of the case's tokens, on other pages."""
    tokens, dense = [], []
    for row, start, stop in spans:
        old = case.kv_lens[row] - case.q_lens[row]
        tokens += list(case.tokens_of(row)[start:stop])
        dense.append(np.stack([case.keys[row], case.values[row]], axis=1)[: old + stop])
    spare = shape.rows - len(spans)
    q = np.resize(case.q[tokens], (shape.tokens, *case.q.shape[1:]))
    q_lens = [stop - start for _, start, stop in spans] + [0] * spare
    dense += [dense[0][:0]] * spare
    scales = np.ones((2, shape.kv_heads))
    return tokens, lay_out(shape, q, dense, q_lens, scales, seed=1, **layout, **case.options)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("attend_tiny", [HOPPER, INTERPRETED], indirect=True)
@pytest.mark.parametrize("options", OPTIONS)
def test_alone_in_a_chunk_and_behind_two_shared_prefixes(attend_tiny, options):
    attend = functools.partial(attend_tiny, batch_invariant=True)
    # Scores so far apart that some queries move their reference in a tile, and others do not.
    crowd = make_case(
        CROWD,
        [470, 470, 0, 470, 470],
        [1, 1, 0, 1, 1],
        gain=9.0,
        shared=[(1, 0, 27), (3, 0, 18), (4, 0, 18)],
        **OPTIONS[options],
    )
    results = crowd.run(attend)
    crowd.check(*results)
    for row in (1, 4):
        (token,), alone = relaid(crowd, ALONE, [(row, 0, 1)])
        np.testing.assert_array_equal(bits(alone.run(attend), 0), bits(results, token))

    chunk = make_case(CHUNK, [90, 465], [7, 40], gain=9.0, **OPTIONS[options])
    results = chunk.run(attend)
    chunk.check(*results)
    tokens, stepped = relaid(chunk, CROWD, [(1, i, i + 1) for i in (39, 0, 17, 28)] + [(0, 3, 4)])
    np.testing.assert_array_equal(bits(stepped.run(attend)), bits(results, tokens))


CALLS = {
    "decode": (MANY.but(head_dim=128), {}),
    "verify": (VERIFY, every_option(VERIFY, window=400)),
    "mixed": (MIXED.but(group=3, head_dim=256), {}),
    "mixed-options": (MIXED.but(head_dim=80), every_option(MIXED, window=400)),
    "traced-scale": (MIXED, {"scale": np.float32(0.3)}),
}


@pytest.mark.parametrize("attend", [HOPPER], indirect=True)
@pytest.mark.parametrize("call", CALLS)
def test_random_batches_equal_their_tokens_one_at_a_time(attend, call):
    shape, options = CALLS[call]
    options = {k: jax.device_put(x) if isinstance(x, np.float32) else x for k, x in options.items()}
    attend = functools.partial(attend, batch_invariant=True)
    alone = shape.but(rows=1, tokens=1, max_q_len=1, page_size=8)
    for seed in range(6):
        case = random_sharing(shape, seed, **options)
        case.q *= case.q.dtype.type(1 + seed % 3)
        results, rng = case.run(attend), np.random.default_rng(seed)
        case.check(*results)
        for row in np.nonzero(case.q_lens)[0]:
            index = rng.integers(case.q_lens[row])
            (token,), single = relaid(case, alone, [(row, index, index + 1)])
            np.testing.assert_array_equal(bits(single.run(attend), 0), bits(results, token))


@pytest.mark.parametrize("attend", [HOPPER], indirect=True)
def test_key_ranges_and_grad_leave_the_bits_alone(attend):
    attend = functools.partial(attend, batch_invariant=True)
    case = typical_case(DECODE.but(tokens=320, max_q_len=320), window=200, gain=9.0)
    want = bits(case.run(attend))
    positions = np.asarray(case.batch.positions)
    ranged = dataclasses.replace(
        case, options={}, mask={"key_range": (positions - 199, positions + 1)}
    )
    np.testing.assert_array_equal(bits(ranged.run(attend)), want)
    under_vjp, _ = jax.vjp(lambda q: dataclasses.replace(case, q=q).run(attend), case.q)
    np.testing.assert_array_equal(bits(under_vjp), want)


@pytest.mark.parametrize("attend", [HOPPER], indirect=True)
@pytest.mark.parametrize("shape", [MANY, MIXED], ids=str)
def test_bad_traced_values_change_no_bit_of_the_rows_that_share_with_them(attend, shape):
    case = make_case(shape, [700] * 40, shared=[(row, 0, 40) for row in range(1, 40)])
    attend, big = functools.partial(attend, batch_invariant=True), 2**31 - 1
    damage = {"tables": {7: big, 9: -1}, "kv_lens": {3: big, 20: -big}, "q_lens": {39: big}}
    case.options["window"] = None
    clean, spoilt = (run(attend, case, **each) for each in ({}, damage))
    tokens = case.tokens_of(*set(range(39)) - {3, 7, 9, 20})
    np.testing.assert_array_equal(bits(spoilt, tokens), bits(clean, tokens))


@needs_kernels
@pytest.mark.parametrize(
    ("shape", "launches"), [(ALONE, 1), pytest.param(MIXED, 3, marks=pytest.mark.slow)], ids=str
)
def test_lowers_to_a_launch_for_each_level_and_no_combine(shape, launches):
    case = make_case(shape, [9], **every_option(shape))
    attend = functools.partial(paged_attention, batch_invariant=True, **case.options)
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"):
        assert kernels_in(attend, case.q, case.pages, case.batch) == launches


@needs_kernels
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"gpu": None}, "not an NVIDIA GPU"),
        ({"gpu": target.Target((8, 0), 108, False)}, "Hopper GPU.* has 8.0"),
        ({"shape": ALONE.but(dtype=FP16)}, "q is float16"),
        ({"shape": ALONE.but(fp8=True)}, "the pool is float8_e4m3fn"),
        ({"shape": ALONE.but(head_dim=512)}, "at most 256, not 512"),
        ({"shape": ALONE.but(page_size=4)}, "page_size .* not 4"),
        ({"case": lambda case: LatentCase.of(case, 32)}, "latent"),
        ({"case": lambda case: case.masked(parents=np.array([-1]))}, "is a tree"),
        ({"options": {"implementation": "xla"}}, "implementation is 'xla'"),
        ({"options": {"score_fn": lambda score, *_: 2 * score}}, "score_fn"),
    ],
)
def test_what_cannot_keep_the_promise_says_why(change, reason):
    case = make_case(change.get("shape", ALONE), [9], scale=0.1, **change.get("options", {}))
    case = change.get("case", lambda case: case)(case)
    with (
        pretend(change.get("gpu", H100)),
        pytest.raises(ValueError, match=f"batch_invariant=True cannot be promised: .*{reason}"),
    ):
        case.run(functools.partial(paged_attention, batch_invariant=True))
