"""Attention over a `LatentPages` on XLA, against the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import Batch, LatentPages, paged_attention, write_kv
from tests.attention.test_gradients import check_gradients, paged_gradients
from tests.attention.test_masks import with_ranges, with_tree
from tests.attention.test_score_fn import logarithmic
from tests.attention.test_shared_prefixes import random_sharing
from tests.cases import BF16, F32, FP16, LatentCase, Shape, every_option, make_case, random_case
from tests.marks import quick_only

xla = functools.partial(paged_attention, implementation="xla")

DECODE = Shape(kv_heads=1, group=20, head_dim=48)
VERIFY = DECODE.but(rows=12, tokens=36, max_q_len=3, group=5)
PREFILL = DECODE.but(rows=4, tokens=70, max_q_len=70, max_kv_len=320, group=7, dtype=F32)
TINY = DECODE.but(rows=2, tokens=7, max_q_len=4, max_kv_len=32, page_size=8, dtype=F32)
SCALE = {"scale": 0.2}


def masked(mask):
    return lambda shape, seed, **options: mask(random_case(shape, seed, **options), seed)


# How cases are drawn, their shape, latent_dim and the options.
CALLS = {
    "decode": (random_sharing, DECODE, 32, SCALE),
    "prefill-options": (random_case, PREFILL, 40, every_option(PREFILL)),
    "verify-trees": (masked(with_tree), VERIFY, 32, every_option(VERIFY, window=400)),
    "ranges-score_fn": (masked(with_ranges), PREFILL, 32, SCALE | {"score_fn": logarithmic}),
    "no-rope": (random_sharing, VERIFY.but(dtype=FP16, page_size=24), 48, SCALE),
    "deepseek": (
        random_case,
        DECODE.but(rows=3, tokens=3, max_kv_len=256, group=128, head_dim=576, page_size=64),
        512,
        {"scale": 192**-0.5},
    ),
}


def draw(call, seed):
    make, shape, latent_dim, options = CALLS[call]
    return LatentCase.of(make(shape, seed, **options), latent_dim)


@pytest.mark.parametrize("call", quick_only(["decode", "prefill-options"], CALLS))
def test_matches_the_oracle(call):
    for seed in range(3):
        draw(call, seed).verify(xla)


@pytest.mark.parametrize("call", quick_only(["prefill-options"], ["prefill-options", "no-rope"]))
def test_gradients_match_the_oracle(call):
    case = draw(call, seed=1)
    check_gradients(case, paged_gradients(xla, case))


@pytest.mark.slow
def test_gradients_reach_the_latent_and_the_rope_through_a_write():
    rng = np.random.default_rng(0)
    q, latent, rope = (rng.standard_normal(s, np.float32) for s in ((9, 3, 12), (9, 8), (9, 4)))
    pages = LatentPages(jnp.full((4, 4, 12), jnp.nan), latent_dim=8)
    batch = Batch.create([[2, 3, 1]], [9], [9])

    def paged(q, latent, rope):
        return jnp.sin(xla(q, write_kv(pages, latent, rope, batch), batch, scale=0.4)).sum()

    def dense(q, latent, rope):
        scores = 0.4 * q @ jnp.concatenate([latent, rope], axis=1).T
        return jnp.sin(jax.nn.softmax(scores, where=np.tri(9, dtype=bool)[:, None]) @ latent).sum()

    with jax.default_matmul_precision("highest"):
        got, want = (jax.jit(jax.grad(f, (0, 1, 2)))(q, latent, rope) for f in (paged, dense))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), got, want)


def tiny_case():
    return LatentCase.of(make_case(TINY, [19, 3], [4, 3], **SCALE), 32)


def test_a_latent_is_gathered_once():
    case = tiny_case()
    lowered = jax.jit(functools.partial(xla, **SCALE)).lower(case.q, case.pages, case.batch)
    pool = "(tensor<{}x{}x{}xf32>".format(*case.pages.data.shape)
    lines = lowered.as_text().splitlines()
    assert sum("stablehlo.gather" in line and pool in line for line in lines) == 1


def test_a_donated_pool_is_never_copied_in_a_loop():
    def decode(q, pages, batch):
        def step(i, carry):
            q, pages = carry
            now = Batch.create(batch.block_tables, batch.kv_lens + i)
            out = xla(q, pages, batch, **SCALE)
            pages = write_kv(pages, out[:, 0], out[:, 1, :64], now)
            return q.at[..., :512].set(xla(q, pages, now, **SCALE)), pages

        return jax.lax.fori_loop(0, batch.kv_lens[0], step, (q, pages))

    pages = LatentPages(jax.ShapeDtypeStruct((2**14, 64, 576), BF16), latent_dim=512)
    q, batch = jax.ShapeDtypeStruct((2, 20, 576), BF16), Batch.create([[0], [1]], [1, 1])
    memory = jax.jit(decode, donate_argnums=1).lower(q, pages, batch).compile().memory_analysis()
    assert memory.temp_size_in_bytes < pages.data.size / 4


def test_no_tokens_give_an_empty_output_of_the_latents_size():
    batch = Batch.create([[0]], [0], [0])
    assert xla(np.zeros((0, 20, 48), F32), tiny_case().pages, batch, **SCALE).shape == (0, 20, 32)


def test_bad_calls_are_refused():
    case = tiny_case()
    with pytest.raises(ValueError, match="scale is None, but a LatentPages needs one"):
        paged_attention(case.q, case.pages, case.batch)
    with pytest.raises(ValueError, match=r"q has head_dim 32.* 48: latent_dim 32 \+ rope_dim 16"):
        paged_attention(case.q[..., :32], case.pages, case.batch, **SCALE)
