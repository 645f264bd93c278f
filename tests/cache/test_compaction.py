"""`retain` and `accept`. The state machine has them among all the other operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import KVCache, OutOfPagesError, beam_search, generate
from pkvjax.cache.internals import with_position_limit
from tests.cache.rows import (
    MAX_LEN,
    NUM_TOKENS,
    PAGES,
    ROWS,
    append,
    assert_holds,
    flags,
    keys_of,
    new_cache,
    next_positions,
    packed,
    padded,
    store_tree,
)
from tests.modes import both
from tests.sharding.meshes import AUTO, EXPLICIT, collectives, cpu_mesh, heads_per_device, put

A, B = list(range(100, 110)), list(range(200, 206))
KEPT = [0, 1, 2, 3, 4, 7, 9]
ALL_OF_B = range(len(B))
# Two branches below token 0, and a second root.
TREE, PARENTS = [10, 11, 12, 13, 14, 15], [-1, 0, 0, 1, 2, -1]
retain, accept = jax.jit(KVCache.retain), jax.jit(KVCache.accept)


@pytest.fixture(scope="module")
def cache():
    return append(new_cache(), A, B)


def picked(row, indices):
    return [row[i] for i in indices]


def hits(cache, tokens):
    """The tokens that a new row finds, in the last row."""
    return int(cache.attach(*padded([], [], [], [*tokens, 0])).lengths[-1])


def by_head(layers=2, kv_heads=2):
    """Indices that keep 5 tokens of A and 3 of B, and other ones in each layer and head."""
    rng, indices = np.random.default_rng(0), np.full((layers, ROWS, kv_heads, 5), -7, np.int32)
    for layer, head in np.ndindex(layers, kv_heads):
        indices[layer, 0, head] = np.sort(rng.choice(len(A), 5, replace=False))
        indices[layer, 1, head, :3] = np.sort(rng.choice(len(B), 3, replace=False))
    return indices, np.array([5, 3, 0, 0], np.int32)


def assert_retained(after, before, indices, lengths):
    for layer, row in np.ndindex(2, 2):
        chosen = indices[layer, row, :, : lengths[row]].T[None, :, :, None]
        want = np.take_along_axis(np.float32(before.gather(layer, row)), chosen, axis=1)
        np.testing.assert_array_equal(np.float32(after.gather(layer, row)), want)


def test_retain_closes_up_frees_pages_and_goes_on_counting(cache):
    after = cache.retain(*padded(KEPT, [5]))
    assert_holds(append(after, [1], [2]), [*picked(A, KEPT), 1], [B[5], 2])
    assert after.num_free_pages == PAGES - 3
    assert next_positions(after) == [10, 6, 0, 0]
    assert jax.tree.structure(after) == jax.tree.structure(cache)
    assert_holds(cache, A, B)


def test_a_row_that_keeps_nothing_counts_on_until_it_starts_again(cache):
    after = cache.retain(np.zeros((ROWS, 0), int), [0] * ROWS)
    assert after.num_free_pages == PAGES
    assert next_positions(after) == [10, 6, 0, 0]
    assert next_positions(after.attach(*padded(A)).truncate([1, 0, 0, 0])) == [0] * ROWS


def test_each_layer_and_head_of_an_fp8_cache_keeps_its_own_tokens():
    cache = new_cache(dtype=jnp.float8_e4m3fn, k_scale=[[1, 3], [5, 7]], v_scale=0.3)
    cache, batch = cache.extend([10, 6, 0, 0])
    for layer, (k, v) in enumerate(np.random.default_rng(0).normal(size=(2, 2, 16, 2, 2))):
        cache = cache.write(layer, k, v, batch)
    assert_retained(cache.retain(*by_head()), cache, *by_head())


def test_shared_pages_are_copied_or_nothing_changes(cache):
    forked = cache.fork([0, 1, 0, 3])
    arguments = padded([1, 5, 6, 7, 8], ALL_OF_B, range(len(A)))
    assert_holds(forked.retain(*arguments), picked(A, [1, 5, 6, 7, 8]), B, A)
    full = append(forked, [], [], [], [5] * 12)
    arguments = padded([1, 5, 6, 7, 8], ALL_OF_B, range(len(A)), range(12))
    with pytest.raises(OutOfPagesError, match="2 needed and 1 free"):
        full.retain(*arguments)
    after = retain(full, *arguments)
    assert_holds(after, A, B, A, [5] * 12)
    assert next_positions(after) == [10, 6, 10, 12]
    with pytest.raises(OutOfPagesError):
        after.check()


def test_of_rows_that_all_change_a_page_one_needs_no_copy(cache):
    full = append(cache.fork([0, 1, 0, 3]), [], [], [], [5] * 8)
    first, second = [0, 2, 3, 4, 5, 8], [1, 4, 6, 7, 9]
    after = full.retain(*padded(first, ALL_OF_B, second, range(8)))
    assert_holds(after, picked(A, first), B, picked(A, second), [5] * 8)


@pytest.mark.parametrize(("filler", "found"), [(0, 8), (20, 4)])
def test_a_published_page_survives_unless_the_pool_is_full(cache, filler, found):
    cache = append(cache.publish(*padded(A)), [], [], [5] * filler)
    after = cache.retain(*padded(KEPT, ALL_OF_B, range(filler))).attach(*padded([], [], [], A))
    assert_holds(after, picked(A, KEPT), B, [5] * filler, A[:found])


@pytest.mark.parametrize("kept", [KEPT, range(4)], ids=["gaps", "only the end"])
def test_nothing_after_an_eviction_is_published(cache, kept):
    tokens = [*picked(A, kept), *range(9)]
    after = append(cache.retain(*padded(kept)), range(9)).publish(*padded(tokens))
    assert hits(after, tokens) == 4


def test_bad_traced_indices_harm_no_other_row(cache):
    forked = cache.fork([0, 1, 0, 3])
    indices, lengths = padded([9, -5, 2**31 - 1, 3, 3, 0], [0, 2], range(len(A)))
    for length in (6, 99, -1):
        after = retain(forked, indices, np.array([length, *lengths[1:]], np.int32))
        own = np.asarray(after.gather(0, 0)[0])[:, 0, 0].tolist()
        assert set(own) <= set(A)
        assert_holds(after, own, picked(B, [0, 2]), A)


def drafted(cache):
    """Row 0 with the tree as its new tokens, and row 1 with a chain of two."""
    parents = np.resize([*PARENTS, -1, 0], NUM_TOKENS)
    return store_tree(cache, *packed([TREE, [20, 21]]), parents)


@pytest.mark.parametrize("path", [[], [0, 1, 3], [0, 2, 4], [5]], ids=str)
def test_accept_keeps_a_path_that_can_be_published(cache, path):
    cache, batch = drafted(cache)
    assert hits(cache.publish(*padded(A + TREE)), A + TREE) == 8
    after, row = cache.accept(batch, flags([*path, 6, 40])), A + picked(TREE, path)
    assert_holds(after, row, [*B, 20])
    assert next_positions(after) == [len(row), 7, 0, 0]
    row += [1, 2, 3, 4]
    assert hits(append(after, row[-4:]).publish(*padded(row)), row) == len(row) // 4 * 4


def test_a_batch_without_a_tree_is_a_chain(cache):
    batch = cache.extend([3, 2, 0, 0], num_tokens=NUM_TOKENS, max_q_len=NUM_TOKENS)[1]
    cache = append(cache, [1, 2, 3], [4, 5])
    assert_holds(cache.accept(batch, flags([0, 1])), [*A, 1, 2], B)
    with pytest.raises(ValueError, match=r"accepted\[4\] is true, but accepted\[3\], its parent"):
        cache.accept(batch, flags([4]))


def test_keys_that_causal_attention_did_not_make_are_not_published(cache):
    extended, batch = cache.extend([6, 2, 0, 0], num_tokens=NUM_TOKENS, max_q_len=NUM_TOKENS)
    written, tree = drafted(cache)
    k, zeros = packed([TREE])[1][1], np.zeros(NUM_TOKENS, int)
    for after in (
        extended.accept(tree, flags([0, 1, 3])),  # never written
        accept(written, tree, flags([0, 1, 4])),  # no path
        extended.write(1, k, k, batch.with_key_range(zeros, zeros + 16)),
    ):
        assert hits(after.publish(*padded(A + TREE)), A + TREE) == 8


def test_bad_traced_paths_and_stale_batches_harm_no_other_row(cache):
    cache, batch = drafted(cache)
    after = accept(cache, batch, flags([1, 2, 5, 6, 7]))
    assert_holds(after, A + picked(TREE, [1, 2, 5]), [*B, 20, 21])
    assert_holds(accept(after, batch, flags([6])), A + picked(TREE, [1, 2, 5]), [*B, 20])


@pytest.mark.parametrize(
    ("indices", "lengths", "message"),
    [
        (*padded([0, 2, 2]), r"indices\[0, 2\] is 2, but the index before it is 2"),
        (*padded([], [1, 6]), r"indices\[1, 1\] is 6, but row 1 holds 6 tokens"),
        (*padded([-1]), r"indices\[0, 0\] is -1"),
        (*padded([], range(7)), r"lengths\[1\] is 7, but row 1 holds only 6"),
        (by_head()[0], [5, 4, 0, 0], r"indices\[0, 1, 0, 3\] is -7, but row 1 holds"),
        (by_head()[0], [6, 0, 0, 0], r"lengths\[0\] is 6, but indices is only 5 wide"),
        (*by_head(layers=3), r"shape \(3, 4, 2, 5\).* begins \[2, 4, 2\]"),
        (np.zeros((4, 2, 5), int), [0] * 4, r"indices must have shape \[layers, rows"),
        ([[0, 1], [0], [], []], [0] * 4, "indices is not a rectangular"),
        (np.zeros((4, 2)), [0] * 4, "indices must hold integers"),
    ],
)
def test_bad_indices_are_named(cache, indices, lengths, message):
    with pytest.raises(ValueError, match=message):
        cache.retain(indices, lengths)


@pytest.mark.parametrize(
    ("accepted", "message"),
    [
        (flags([0, 4]), r"accepted\[4\] is true, but accepted\[2\], its parent, is not"),
        (flags([0, 1, 2]), r"accepted\[2\] is true, but so is accepted\[1\]"),
        (flags([0, 5]), r"accepted\[5\] is true, but so is accepted\[0\]"),
        (flags([0, 7]), r"accepted\[7\] is true, but accepted\[6\].* row 1"),
        (flags([])[:8], r"shape \(8,\), but there are 48 tokens"),
        ([0, 1], "accepted must hold booleans"),
    ],
)
def test_bad_paths_are_named(cache, accepted, message):
    cache, batch = drafted(cache)
    with pytest.raises(ValueError, match=message):
        cache.accept(batch, accepted)


def test_a_batch_is_accepted_once(cache):
    cache, batch = drafted(cache)
    with pytest.raises(ValueError, match=r"batch.kv_lens\[0\] is 16, but row 0 holds 11"):
        cache.accept(batch, flags([0])).accept(batch, flags([0]))


def test_positions_past_a_limit_are_refused(cache):
    after = cache.retain(*padded([9]))
    with_position_limit(after, 10).check()
    with pytest.raises(ValueError, match=r"has had 10 tokens, counting those evicted.* up to 9"):
        jax.jit(with_position_limit, static_argnums=1)(after, 9).check()


def step(cache, k, indices):
    """Feeds row 0 a tree of three, accepts its first and last token, and keeps four in all."""
    cache, batch = cache.extend([3, 0, 0, 0])
    batch = batch.as_tree([-1, 0, 0])
    cache = cache.write(0, k, k, batch).write(1, k, -k, batch).accept(batch, [True, False, True])
    return cache.retain(indices, jnp.minimum(cache.lengths, 4)), batch.positions


def steps(cache, keys, indices):
    return jax.lax.scan(lambda cache, k: step(cache, k, indices), cache, keys)


STEP_KEYS = keys_of(range(36), 0).reshape(12, 3, 2, 2)
SINKS_AND_WINDOW = np.tile([0, 1, 4, 5], (ROWS, 1))


def test_a_scan_runs_in_place_and_past_max_seq_len_under_x64_and_strict_promotion():
    start = new_cache(num_pages=512, page_size=256, dtype=jnp.bfloat16).extend([4, 0, 0, 0])[0]
    arguments = start, STEP_KEYS, SINKS_AND_WINDOW
    with both():
        compiled = jax.jit(steps, donate_argnums=0).lower(*arguments).compile()
        after, positions = compiled(*arguments)
    assert compiled.memory_analysis().temp_size_in_bytes < after.layers[0].data.size / 4
    assert positions.tolist() == [[p, p + 1, p + 1] for p in range(4, 28, 2)]
    assert positions.max() > MAX_LEN
    assert np.asarray(after.gather(0, 0)[0])[:, 0, 0].tolist() == [0, 0, 33, 35]


def test_gradients_reach_just_the_tokens_that_are_kept():
    start = new_cache(dtype=jnp.bfloat16).extend([4, 0, 0, 0])[0]
    indices = np.tile(SINKS_AND_WINDOW[None, :, None], (2, 1, 2, 1))
    indices[0, 0, 1] = [0, 1, 2, 4]

    def loss(k):
        cache = step(start, k, indices)[0]
        held = cache.layers[0].data[cache.block_tables[0, 0], 0]
        return (held * np.float32([1, 2, 3, 4])[None, :, None]).sum()

    gradient = jax.jit(jax.grad(loss))(STEP_KEYS[0])
    assert gradient[:, :, 0].T.tolist() == [[3, 0, 4], [4, 0, 0]]


@pytest.mark.parametrize("kind", [AUTO, pytest.param(EXPLICIT, marks=pytest.mark.slow)], ids=str)
def test_on_a_mesh_no_keys_cross_between_devices(cache, kind):
    mesh = cpu_mesh(kind, model=2)
    table = put(cache._tables, mesh)
    split = KVCache(put(cache.layers, mesh, None, None, "model"), table, cache._layout)
    indices, lengths = by_head()

    def evict_twice(cache, indices):
        cache = cache.retain(indices, lengths)
        return cache, cache.retain(*padded([1, 4]))

    arguments = split, put(indices, mesh, None, None, "model")
    compiled = jax.jit(evict_twice).lower(*arguments).compile()
    # Heads agree on where a row first changes.
    assert [kind[:3] for kind, _ in collectives(compiled)] == ["s32"]
    after, again = compiled(*arguments)
    assert heads_per_device(after.layers[1]) == heads_per_device(again.layers[1]) == 1
    assert_retained(after, cache, indices, lengths)
    np.testing.assert_array_equal(again.gather(1, 0)[0], np.asarray(after.gather(1, 0)[0])[[1, 4]])


def test_generate_and_beam_search_go_on_from_an_evicted_row(cache):
    def model(tokens, cache, batch):
        """Its next token is the position of the last."""
        positions = batch.positions[jnp.cumsum(batch.q_lens) - 1]
        return 9 * jax.nn.one_hot(positions, 16), cache

    cache = append(cache, [], [], [1, 2]).retain(*padded([0, 9]))
    out = generate(model, [[7]], [1], max_new_tokens=1, n=2, cache=cache)
    assert out.tokens.tolist() == [[10], [10]]
    beams = beam_search(model, [[7]], [1], max_new_tokens=2, num_beams=2, cache=cache)
    assert beams.tokens[0, 0].tolist() == [10, 11]
    assert (beams.cache.lengths.tolist(), next_positions(beams.cache)) == (
        [3, 0, 0, 0],
        [11, 0, 2, 0],
    )
