import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import CacheSpec, KVCache, OutOfPagesError
from pkvjax.cache.internals import usage
from tests.cache.rows import (
    MAX_LEN,
    PAGES,
    ROWS,
    SPEC,
    append,
    assert_holds,
    keys_of,
    new_cache,
    packed,
    padded,
    shareable,
    store,
)

A, B = list(range(100, 110)), list(range(200, 206))
EVERY_ROW = [True] * ROWS


@pytest.fixture
def cache():
    return append(new_cache(), A, B)


def test_extend_describes_the_new_tokens(cache):
    after, batch = cache.extend([1, 0, 3, 0])
    assert batch.kv_lens.tolist() == after.lengths.tolist() == [11, 6, 3, 0]
    assert batch.positions.tolist() == [10, 0, 1, 2]
    assert after.num_free_pages == PAGES - 6
    assert_holds(cache, A, B)


def test_a_mask_may_be_reused_before_the_device_has_read_it(cache):
    mask, big = shareable(np.array([False, True, False, False])), jnp.ones((1000, 1000))
    jax.block_until_ready(cache.release(mask))
    big @ big  # keeps the device busy
    after = cache.release(mask)
    mask[:] = ~mask
    assert_holds(after, A)


def test_gather_is_dense(cache):
    k, v = cache.gather(1, 0)
    np.testing.assert_array_equal(k, keys_of(A, 1))
    np.testing.assert_array_equal(v, -keys_of(A, 1))
    assert cache.gather(0, 3)[0].shape == (0, 2, 2)


def test_fp8_has_scales_by_layer_and_head():
    cache = new_cache(dtype=jnp.float8_e4m3fn, k_scale=[[1, 2], [4, 8]], v_scale=0.5)
    cache, batch = cache.extend([1, 0, 0, 0])
    big = np.full((1, 2, 2), 2048, np.float32)
    k, v = cache.write(1, big, big, batch).gather(1, 0)
    assert k[0, :, 0].tolist() == [448 * 4, 2048]
    assert v[0, :, 0].tolist() == [224, 224]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1], [], [2] * 12, [3] * 9], "6 needed and 5 free"),
        ([[1] * 13, [2]], "23.*max_seq_len=22"),
    ],
)
def test_running_out_changes_nothing(cache, rows, message):
    with pytest.raises(OutOfPagesError, match=message):
        append(cache, *rows)
    after = jax.jit(store)(cache, *packed(rows))
    jax.tree.map(np.testing.assert_array_equal, after.layers, cache.layers)
    assert_holds(after, A, B)
    # The flag stays set through later operations, and does not stop them.
    after = append(after.release([False, True, False, False]), [7])
    assert_holds(after, [*A, 7])
    with pytest.raises(OutOfPagesError, match=message):
        after.check()


def test_traced_lengths_that_the_batch_cannot_carry_are_refused(cache):
    extend = jax.jit(lambda q_lens: cache.extend(q_lens, num_tokens=4, max_q_len=2))
    for q_lens, message in [
        ([2, 2, 1, 0], "num_tokens=4"),
        ([3, 0, 0, 0], "max_q_len=2"),
        ([2**31 - 1, 2**31 - 1, 2, 0], "max_q_len=2"),
    ]:
        after, batch = extend(np.array(q_lens))
        assert_holds(after, A, B)
        assert not batch.q_lens.any()
        with pytest.raises(ValueError, match=message):
            after.check()
    assert extend(np.array([-5, 1, 0, 0]))[0].lengths.tolist() == [10, 7, 0, 0]


def test_fork_shares_full_pages_and_keeps_later_writes_apart(cache):
    forked = cache.fork([0, 1, 0, 0])
    np.testing.assert_array_equal(forked.block_tables[:2], cache.block_tables[:2])
    assert forked.num_free_pages == cache.num_free_pages - 2
    assert_holds(append(forked, [1], [], [2], [3]), [*A, 1], B, [*A, 2], [*A, 3])


def test_rows_can_change_places_in_a_full_pool(cache):
    full = append(cache, [], [], [5] * 19)
    assert full.num_free_pages == 0
    assert_holds(full.fork([1, 2, 0, 3]), B, [5] * 19, A)


@pytest.mark.parametrize(
    ("method", "argument"), [(KVCache.fork, [0, 1, 2, 1]), (KVCache.truncate, [8, 22, 22, 7])]
)
def test_no_page_for_the_copy_changes_nothing(method, argument):
    rows = A[:8], B, [5] * 22, A[:8]
    full = append(new_cache(), *rows[:3]).fork([0, 1, 2, 0])
    with pytest.raises(OutOfPagesError, match="1 needed and 0 free"):
        method(full, argument)
    after = jax.jit(method)(full, np.array(argument))
    assert_holds(after, *rows)
    with pytest.raises(OutOfPagesError):
        after.check()


def test_traced_parents_out_of_range_keep_their_rows(cache):
    assert_holds(jax.jit(KVCache.fork)(cache, np.array([-1, 99, 1, -4])), A, B, B)


def test_releasing_a_fork_and_its_parent_frees_every_page_once(cache):
    cache = cache.fork([0, 0, 2, 3]).release([True, False, False, False])
    assert_holds(cache.release([True, False, False, False]), [], A)
    assert cache.release(EVERY_ROW).release(EVERY_ROW).num_free_pages == PAGES


def test_truncate_into_a_shared_page_copies_it(cache):
    cache = cache.fork([0, 1, 0, 3]).truncate([MAX_LEN, 0, 5, 0])
    assert_holds(append(cache, [], [], [1, 2]), A, [], [*A[:5], 1, 2])


def test_the_batch_survives_donation_of_its_cache(cache):
    cache, batch = cache.extend([1, 0, 0, 0])
    write = jax.jit(lambda c, k, batch: c.write(0, k, k, batch), donate_argnums=0)
    assert write(cache, keys_of([7], 0), batch).gather(0, 0)[0][-1, 0, 0] == 7
    assert batch.kv_lens[0] == 11
    assert repr(cache) == "KVCache(donated)"


@pytest.mark.parametrize("x64", [False, True])
def test_a_loop_of_every_operation_never_copies_a_pool(x64):
    # One token is the hard case, as XLA fuses its write into the fork. Older JAX cannot be stopped.
    count = 1 if jax.__version_info__ >= (0, 11, 2) else 2

    def step(cache, inputs):
        numbers, tokens, k = inputs
        cache, batch = cache.attach(tokens, numbers).extend(numbers, num_tokens=count)
        cache = cache.write(0, k, k, batch).write(1, k, k, batch).publish(tokens, numbers)
        return cache.fork(numbers).truncate(numbers).release(numbers > 1).clear_prefixes(), None

    with jax.enable_x64(x64):
        cache = jax.eval_shape(lambda: new_cache(num_pages=512, page_size=256))
        inputs = np.zeros((3, ROWS), int), np.zeros((3, ROWS, 8), int), np.zeros((3, count, 2, 2))
        loop = jax.jit(lambda cache, inputs: jax.lax.scan(step, cache, inputs), donate_argnums=0)
        lowered = loop.lower(cache, inputs)
    assert "callback" not in lowered.as_text()
    if not x64:
        assert lowered.compile().memory_analysis().temp_size_in_bytes < cache.layers[0].data.size


def test_repr_counts_pages(cache):
    cache = cache.publish(*padded([], B)).fork([0, 0, 2, 3])
    assert repr(cache) == (
        "KVCache(10 pages of 4 tokens: 4 used (2 shared), 6 free (1 cached); "
        "2 of 4 rows; 2.5 KiB of float32)"
    )
    assert (~usage(cache).used & ~usage(cache).cached).sum() == 5
    seen = []
    jax.eval_shape(lambda cache: seen.append(repr(cache)), cache)
    assert seen == ["KVCache(10 pages of 4 tokens; 2.5 KiB of float32)"]
    assert "placeholders" in repr(jax.tree.map(lambda _: 0, cache))


def test_a_cache_too_large_for_the_device_says_what_it_needs():
    spec = CacheSpec(num_layers=32, num_q_heads=8, num_kv_heads=8, head_dim=128)

    def create():
        return KVCache.create(spec, num_pages=2**23, max_seqs=1, max_seq_len=16)

    with pytest.raises(MemoryError, match=r"needs 16 TiB .* available"):
        create()
    assert jax.eval_shape(create).num_pages == 2**23


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_pages": 0}, "num_pages must be at least 1"),
        ({"num_pages": 2**27, "page_size": 16}, r"num_pages \* page_size is 2147483648"),
        ({"max_seq_len": 2**30}, "max_seq_len is 1073741824"),
        ({"max_seqs": 2**20, "max_seq_len": 2**20}, "max_seqs"),
        ({"dtype": jnp.int8}, "int8"),
        ({"k_scale": 2.0}, "k_scale is only for"),
        ({"dtype": jnp.float8_e4m3fn, "v_scale": [1, 2, 3]}, r"v_scale must broadcast.*\[2, 2\]"),
    ],
)
def test_create_refuses(changes, message):
    with pytest.raises(ValueError, match=message):
        new_cache(**changes)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.extend([1, 1]), ValueError, "max_seqs=4"),
        (lambda c: c.extend([1, -1, 0, 0]), ValueError, r"q_lens\[1\] is -1"),
        (lambda c: c.extend([1.0, 0, 0, 0]), ValueError, "integers"),
        (lambda c: c.extend([3, 0, 0, 0], num_tokens=2), ValueError, "num_tokens is 2"),
        (lambda c: jax.jit(c.extend)(np.ones(4, int)), ValueError, "Pass num_tokens"),
        (lambda c: c.fork([0, 1, 2, 4]), ValueError, r"parents\[3\] is 4"),
        (lambda c: c.truncate([0, 0, -1, 0]), ValueError, r"lengths\[2\] is -1"),
        (lambda c: c.release([0, 1, 2, 3]), ValueError, "booleans"),
        (lambda c: c.release(True), ValueError, r"mask has shape \(\), but there are 4 rows"),
        (lambda c: c.gather(2, 0), ValueError, "layer is 2"),
        (lambda c: c.gather(0, 4), ValueError, "row is 4"),
        (lambda c: jax.jit(KVCache.check)(c), TypeError, "under jit"),
        (lambda c: new_cache(SPEC.layers[0]), TypeError, "spec must be a CacheSpec, got LayerSpec"),
        (
            lambda c: c.write(0, *np.ones((2, 1, 2, 128)), c.extend([1, 0, 0, 0])[1]),
            ValueError,
            "head_dim 128.*head_dim 2",
        ),
    ],
)
def test_bad_arguments_are_named(cache, call, error, message):
    with pytest.raises(error, match=message):
        call(cache)
