"""Recurrent layers in a `KVCache`, and under `generate` and `beam_search`."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import (
    CacheSpec,
    CausalLM,
    KVCache,
    Sampling,
    StateSpec,
    beam_search,
    generate,
    paged_attention,
)
from pkvjax.cache.internals import usage
from pkvjax.cache.model_checks import check_model
from tests import modes
from tests.decoding.recurrent_toy import (
    MAX_LEN,
    ROWS,
    STATES,
    assert_holds,
    feed,
    new_cache,
    padded,
    recurrent_toy,
    text,
)
from tests.marks import exhaustive
from tests.models.tiny import HYBRID_CONFIG

TOY, OWN = recurrent_toy(), recurrent_toy("own")
A, B = text(150), text(150, seed=1)
ALL = np.ones(ROWS, bool)


def holding(model, *rows, **sizes):
    return feed(model, new_cache(model, **sizes), *rows)[1]


def test_a_spec_tells_of_its_states():
    spec = CacheSpec(3, 4, [1, 2, 1], 8, states=[STATES["own"], None, STATES["own"]])
    assert (spec.recurrent_layers, spec.num_kv_heads) == ((0, 2), 2)
    assert (spec.bytes_per_token(jnp.float16), spec.bytes_per_state()) == (64, 2 * (32 + 4))
    assert "recurrent state on 2 layers" in repr(spec)
    assert CacheSpec(1, 1, 1, 8, states=[None]) == CacheSpec(1, 1, 1, 8)
    for fault in {"windows": [4, None]}, {"stacked": True}, {"borrows": [None, 0]}:
        with pytest.raises(ValueError, match=r"Layer 0 is recurrent|that has keys of its own"):
            CacheSpec(2, 1, 1, 8, states=[STATES["own"], None], **fault)


@pytest.mark.slow
def test_sizes_and_dtypes():
    cache = new_cache(TOY, dtype=jnp.float8_e4m3fn)
    assert cache.layers[0].num_slots == 2 * ROWS
    size = sum(x.nbytes for x in jax.tree.leaves(cache.layers[0]))
    assert size == 2 * ROWS * TOY.spec.bytes_per_state(jnp.bfloat16)
    assert "8 states: 2 used (0 shared), 6 free (0 cached)" in repr(holding(TOY, A, [1]))
    with pytest.raises(ValueError, match="num_states is 3, but each of the max_seqs=4"):
        new_cache(TOY, num_states=3)
    with pytest.raises(MemoryError, match=r"100000000 states of .*Lower num_pages, num_states"):
        new_cache(TOY, num_states=10**8)
    with pytest.raises(ValueError, match="num_states is 4, but no layer is recurrent"):
        KVCache.create(CacheSpec(1, 1, 1, 8), num_pages=1, max_seqs=1, max_seq_len=1, num_states=4)


@pytest.mark.slow
def test_a_reused_row_has_no_trace_of_its_earlier_state():
    cache = holding(OWN, A, B).release(ALL)
    layers = jax.tree.map(lambda x: jnp.full_like(x, np.nan if x.ndim > 1 else 7), cache.layers)
    cache = dataclasses.replace(cache, layers=layers)
    assert_holds(OWN, feed(OWN, cache, [], B[:2], [1], B[:70])[1], [], B[:2], [1], B[:70])


def test_an_array_that_a_new_row_does_not_write_is_zeros():
    spec = CacheSpec(1, 1, 1, 1, states=[StateSpec.array("seen", (), bool)])
    cache, batch = KVCache.create(
        spec, num_pages=2, max_seqs=1, max_seq_len=9, num_states=1
    ).extend([1])
    state, own = cache.view(0, batch)
    state = state.write("seen", ~state.read("seen", own), own)
    assert state.read("seen", own).tolist() == [True]
    cache = cache.write_state(0, state, batch).release([True])
    for _ in range(2):
        cache, batch = cache.extend([1])
        state, own = cache.view(0, batch)
        assert (~state.read("seen", own)).tolist() == [True]


def test_forks_go_their_own_ways():
    cache = holding(OWN, A, B[:64], B[:3]).fork([1, 0, 0, 2])
    cache = feed(OWN, cache, A[:70], B[:50], [], [2])[1]
    assert_holds(OWN, cache, B[:64] + A[:70], A + B[:50], A, [*B[:3], 2])


@pytest.mark.slow
def test_a_row_is_cut_back_as_far_as_its_checkpoint():
    cache = holding(TOY, A, B[:127], B[:40])
    assert_holds(TOY, cache.truncate([128, 70, 1, 0]), A[:128], B[:70], B[:1])
    assert_holds(TOY, cache.truncate([0, 64, 99, 0]), [], B[:64], B[:40])
    with pytest.raises(ValueError, match="row 0 can be cut back only to 128 tokens"):
        cache.truncate([127, 70, 1, 0])
    after = jax.jit(KVCache.truncate)(cache, np.array([149, 63, 1, 0]))
    assert after.lengths.tolist() == cache.lengths.tolist()
    with pytest.raises(ValueError, match="row 1 can be cut back only to 64 tokens"):
        after.check()
    with pytest.raises(ValueError, match="row 0 can be cut back only to 150 tokens"):
        holding(OWN, A).truncate([149, 0, 0, 0])


def test_drafts_are_accepted_within_a_chunk():
    _, cache, batch = feed(TOY, holding(TOY, A[:70], B[:62]), A[70:74], B[62:66])
    first_two = np.isin(np.arange(MAX_LEN), [0, 1, 4, 5])
    assert_holds(TOY, cache.accept(batch, first_two), A[:72], B[:64])
    with pytest.raises(ValueError, match="row 1 can be cut back only to 64 tokens"):
        cache.accept(batch, np.isin(np.arange(MAX_LEN), [0, 4]))


def test_a_swapped_row_comes_back_with_its_state():
    cache, saved = holding(OWN, A, B[:9]).swap_out(0)
    cache = feed(OWN, cache, B[:70])[1]
    assert_holds(OWN, cache.swap_in(saved, 3, donate=True), B[:70], B[:9], [], A)


def test_a_prefix_is_found_at_the_checkpoint_before_its_end():
    cache = holding(TOY, A, B[:100], A[:63]).publish(*padded(A, B[:100], A[:63])).release(ALL)
    cache = cache.attach(*padded(A[:130] + B, B[:65], A[:128], A))
    assert_holds(TOY, cache, A[:128], B[:64], [], A[:128])
    cache = feed(TOY, cache, B, [], [], A[128:])[1]
    assert_holds(TOY, cache, A[:128] + B, B[:64], [], A)
    assert not cache.release(ALL).clear_prefixes().attach(*padded(A)).lengths.any()
    assert not cache.release(ALL).attach(*padded(A), salt=1).lengths.any()


def test_a_state_of_ones_own_is_found_where_it_was_published():
    cache = holding(OWN, A[:80], B[:81]).publish(*padded(A[:80], B[:81])).release(ALL)
    assert_holds(OWN, cache.attach(*padded(A, B)), A[:80])


def test_a_state_that_is_not_yet_written_is_not_published():
    cache = holding(TOY, A[:70]).extend([70, 0, 0, 0])[0].publish(*padded(A[:140]))
    assert not usage(cache, -1).published.any()


def test_what_a_state_cannot_do_is_refused_before_a_write():
    cache, batch = new_cache(TOY).extend([3, 0, 0, 0])
    (state, own), (pages, other) = cache.view(0, batch), cache.view(1, batch)
    k = jnp.zeros((3, 2, 4))
    for call, message in [
        (lambda: cache.retain([[0]] * ROWS, [1, 0, 0, 0]), "cannot evict from the recurrent"),
        (lambda: cache.write(0, k, k, batch), "is recurrent.*Use cache.write_state"),
        (lambda: cache.gather(0, 0), "is recurrent"),
        (lambda: cache.write_state(1, state, batch), "attends.*Use cache.write"),
        (lambda: cache.write_state(0, new_cache(OWN).layers[1], batch), "this layer of the cache"),
        (lambda: paged_attention(k, pages, own), "Take the pool and the batch from cache.view"),
        (lambda: check_model(cache, OWN.spec), "num_layers 2, but the model has 3"),
        (lambda: check_model(cache, CacheSpec(2, 2, 2, 4)), "has state StateSpec.*layer 0"),
        (lambda: check_model(cache, recurrent_toy("pure").spec), "has state None.*layer 1"),
        (lambda: new_cache(OWN).layers[1].read("sum", other), "batch lists pages"),
        (lambda: new_cache(OWN).layers[1].read("sum", batch), "batch lists pages"),
        (lambda: new_cache(OWN).layers[1].write("sum", k, own), r"needs \(4, 2, 4\)"),
        (lambda: new_cache(OWN).swap_in(cache.swap_out(0)[1], 0), "the same layers"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_batch_cannot_run_twice_through_one_state():
    _, cache, batch = feed(TOY, new_cache(TOY), [], A[:70])
    with pytest.raises(ValueError, match=r"row 1 have already taken its tokens from position 0"):
        cache.write_state(0, cache.layers[0], batch)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["own", exhaustive("pure")])
def test_generate_forks_each_prompt(name):
    model, prompts = recurrent_toy(name), [A[:100], B[:2]]
    tokens, lengths = (x[:2] for x in padded(*prompts))
    options = {"sampling": Sampling(1.0), "key": jax.random.key(0), "max_batch_tokens": 48}
    out = generate(model, tokens[:, :100], lengths, max_new_tokens=70, n=2, **options)
    for row in range(4):
        model.check(prompts[row // 2], out.tokens[row].tolist(), out.logprobs[row])
    assert out.cache.layers[1].num_slots == 4


@pytest.mark.slow
def test_beams_carry_their_states_and_leave_the_prompts_in_the_cache():
    prompts = [A[:60], B[:100]]
    tokens, lengths = (x[:2] for x in padded(*prompts))
    options = {"max_new_tokens": 40, "num_beams": 2, "eos_ids": [3], "cache": new_cache(OWN)}
    beams = beam_search(OWN, tokens[:, :100], lengths, **options, length_penalty=1.5)
    assert beams.lengths.max() > 4
    for row, beam in np.ndindex(2, 2):
        new = beams.tokens[row, beam, : beams.lengths[row, beam]].tolist()
        logprobs = OWN.logprobs(prompts[row] + new)[len(prompts[row]) - 1 : -1]
        total = logprobs[np.arange(len(new)), new].sum()
        np.testing.assert_allclose(beams.scores[row, beam], total / len(new) ** 1.5, atol=1e-4)
    assert_holds(OWN, beams.cache, prompts[0], [], prompts[1])


@pytest.mark.slow
def test_under_x64_and_strict_promotion():
    with modes.both():
        model = CausalLM.from_config(HYBRID_CONFIG, dtype=jnp.bfloat16)
        assert (
            jax.eval_shape(model.score, np.ones((1, 9), np.int32), np.int32([9])).dtype == "float32"
        )
        cache = holding(TOY, A).publish(*padded(A)).fork([0, 0, 2, 3]).truncate([150, 130, 0, 0])
        cache, saved = cache.attach(*padded([], [], A)).swap_out(0)
        cache = feed(TOY, cache.swap_in(saved, 3))[1]
    assert_holds(TOY, cache, [], A[:130], A[:128], A)


def swapped(cache, source, target):
    cache, saved = cache.swap_out(source)
    return cache.release(jnp.arange(ROWS) == target).swap_in(saved, target)


OPERATIONS = {
    name: getattr(KVCache, name) for name in ("fork", "truncate", "release", "publish", "attach")
} | {"swap": swapped}
JITTED = {name: jax.jit(operation) for name, operation in OPERATIONS.items()}
TEXTS = [text(MAX_LEN), text(70) + text(MAX_LEN - 70, seed=1), text(MAX_LEN, seed=2)]


@pytest.mark.parametrize(
    ("name", "operations", "sizes", "num_actions"),
    [
        pytest.param("delta", JITTED, {}, 200, marks=pytest.mark.slow),
        exhaustive("own", OPERATIONS, {}, 150),
        exhaustive("pure", JITTED, {"num_states": ROWS}, 300),
        exhaustive("delta", JITTED, {"page_size": 48}, 300),
        exhaustive("windowed", JITTED, {"free_windows": True}, 300),
    ],
)
def test_random_operations_keep_every_rows_state(name, operations, sizes, num_actions):
    model, rng, seen = recurrent_toy(name), np.random.default_rng(0), collections.Counter()
    cache, rows = new_cache(model, **sizes), [[] for _ in range(ROWS)]
    for action in rng.choice(["feed", "feed", *operations], num_actions):
        run, before = operations.get(action), rows
        if action == "feed":
            counts = rng.choice([0, 16, 64, 80] if name == "own" else [0, 1, 1, 5, 64, 75], ROWS)
            texts = [
                next(t for t in rng.permutation(TEXTS).tolist() if t[: len(r)] == r) for r in rows
            ]
            new = [
                t[len(r) : min(len(r) + n, MAX_LEN - 1)]
                for t, r, n in zip(texts, rows, counts, strict=True)
            ]
            cache = feed(model, cache, *new)[1]
            rows = [row + more for row, more in zip(rows, new, strict=True)]
        elif action == "fork":
            cache = run(cache, parents := rng.integers(ROWS, size=ROWS))
            rows = [rows[parent] for parent in parents]
        elif action == "truncate":
            most = {"own": 0, "windowed": 4}.get(name, 63)
            cuts = [min(rng.integers(most + 1), len(row) % 64) for row in rows]
            if name == "windowed":  # the pages of a window are spared for one cut
                cuts = [min(cut, len(row) % 16) for cut, row in zip(cuts, rows, strict=True)]
            rows = [row[: len(row) - cut] for row, cut in zip(rows, cuts, strict=True)]
            cache = run(cache, np.array(list(map(len, rows))))
        elif action == "release":
            cache = run(cache, mask := rng.random(ROWS) < 0.6)
            rows = [[] if gone else row for row, gone in zip(rows, mask, strict=True)]
        elif action == "publish":
            cache = run(cache, *padded(*rows))
        elif action == "attach":
            texts = [[] if row else TEXTS[rng.integers(3)] for row in rows]
            cache = run(cache, *padded(*texts))
            rows = [r or t[:n] for r, t, n in zip(rows, texts, cache.lengths.tolist(), strict=True)]
        else:
            source, target = rng.integers(ROWS, size=2)
            cache, rows = run(cache, source, target), list(rows)
            rows[source], rows[target] = [], rows[source]
        seen[action] += rows != before
        assert_holds(model, cache, *rows)
        slots = usage(cache, -1)
        assert slots.used.sum() == sum(map(bool, rows)) and not slots.shared.any()
        assert not (slots.used & slots.published).any()
        assert cache._tables[-1].num_free == (~slots.used).sum()
    assert set(+seen) >= {"feed", "fork", "release", "attach", "swap"}
