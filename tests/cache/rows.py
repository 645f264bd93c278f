"""Small caches whose every token is one recognisable number."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np

from pkvjax import KVCache

SPEC = SimpleNamespace(num_layers=2, num_kv_heads=2, head_dim=2)
ROWS, PAGES, PAGE_SIZE, MAX_LEN, NUM_TOKENS = 4, 10, 4, 22, 48


def new_cache(**changes):
    sizes = dict(num_pages=PAGES, max_seqs=ROWS, max_seq_len=MAX_LEN, page_size=PAGE_SIZE)
    return KVCache.create(SPEC, **{"dtype": jnp.float32, **sizes, **changes})


def keys_of(values, layer):
    """K for each number. It differs by layer, head and place, and V is its negative."""
    offsets = np.arange(4, dtype=np.float32).reshape(1, 2, 2) / 8 + layer / 2
    return np.asarray(values, np.float32).reshape(-1, 1, 1) + offsets


def packed(rows):
    """The lengths of some rows of new numbers, and their K by layer."""
    values = [value for row in rows for value in row]
    values += [np.nan] * (NUM_TOKENS - len(values))
    q_lens = np.array([len(row) for row in rows] + [0] * (ROWS - len(rows)), np.int32)
    return q_lens, [keys_of(values, layer) for layer in range(SPEC.num_layers)]


def store(cache, q_lens, keys):
    cache, batch = cache.extend(q_lens, num_tokens=NUM_TOKENS, max_q_len=NUM_TOKENS)
    for layer, k in enumerate(keys):
        cache = cache.write(layer, k, -k, batch)
    return cache


def append(cache, *rows):
    return store(cache, *packed(rows))


def padded(*rows):
    """Rows of tokens as the arguments of `publish` and `attach`."""
    tokens, lengths = np.zeros((ROWS, MAX_LEN), np.int32), np.zeros(ROWS, np.int32)
    for i, row in enumerate(rows):
        tokens[i, : len(row)], lengths[i] = row, len(row)
    return tokens, lengths


def assert_holds(cache, *rows):
    """Every token reads back from the pools, and the other rows are empty."""
    rows = [list(row) for row in rows] + [[]] * (ROWS - len(rows))
    assert cache.lengths.tolist() == [len(row) for row in rows]
    for layer, pages in enumerate(cache.layers):
        data = np.asarray(pages.data)
        for values, table in zip(rows, np.asarray(cache.block_tables), strict=True):
            place = np.arange(len(values))
            assert (table >= 0).sum() == -(-len(values) // PAGE_SIZE)
            held = data[table[place // PAGE_SIZE], :, :, place % PAGE_SIZE]
            np.testing.assert_array_equal(held[:, 0], keys_of(values, layer))
            np.testing.assert_array_equal(held[:, 1], -keys_of(values, layer))


def shareable(array):
    """A copy on a 64-byte boundary, where JAX on a CPU uses NumPy's memory as its own."""
    memory = np.zeros(array.nbytes + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(array.dtype)
    copy[:] = array
    return copy
