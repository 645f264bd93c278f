"""`HostTable` beside a shadow that knows which tokens each row and each page holds."""

import numpy as np
import pytest

from pkvjax.cache.host_table import HostTable, chained_keys
from pkvjax.cache.sizes import TableSizes

SIZES = TableSizes(num_pages=10, max_seqs=4, max_seq_len=12, page_size=2)


def keys_of(tokens):
    return chained_keys(np.array(tokens, np.int32), 2, b"")


@pytest.mark.parametrize("keep_prefixes", [True, False])
def test_random_operations(keep_prefixes):
    rng, table = np.random.default_rng(0), HostTable(SIZES, keep_prefixes=keep_prefixes)
    rows = [[] for _ in range(4)]
    contents = {}  # for each page, the tokens from the start of a row to the page's end
    on_device, hits = np.full(4 * SIZES.width, -1), 0

    def pages_of(row):
        return on_device.reshape(4, -1)[row, : -(-len(rows[row]) // 2)].tolist()

    for _ in range(1500):
        row, free = rng.integers(4), table.num_free
        tokens = (rows[row] + rng.integers(2, size=rng.integers(1, 8)).tolist())[:12]
        start = len(rows[row])
        if rng.random() < 0.35:
            if rng.random() < 0.2:
                dropped = set(pages_of(row))
                table.unpublish(row)
                assert not dropped & set(table.find(keys_of(rows[row])))
            table.release(row)
            rows[row], start = [], 0
        else:
            found = [] if rows[row] else table.find(keys_of(tokens))
            assert [contents[page] for page in found] == [
                tokens[: 2 * i + 2] for i in range(len(found))
            ]
            if rows[row]:
                cost = table.pages_to_grow(row, len(tokens))
            else:
                cost = table.pages_to_start(found, len(tokens))
            if cost > free:
                continue
            table.attach(row, found)
            table.grow(row, len(tokens))
            table.publish(row, 0, keys_of(tokens))
            assert table.num_free == free - cost
            assert len(table.find(keys_of(tokens))) == len(tokens) // 2
            rows[row], start, hits = tokens, start + 2 * len(found), hits + len(found)

        entries, pages = table.take_changes()
        on_device[entries] = pages
        for i, page in list(enumerate(pages_of(row)))[start // 2 :]:
            contents[page] = rows[row][: 2 * i + 2]
        snapshot, used = table.snapshot(), set()
        for each, held in enumerate(rows):
            pages = pages_of(each)
            assert [contents[p] for p in pages] == [held[: 2 * i + 2] for i in range(len(pages))]
            assert snapshot.block_tables[each].tolist() == pages + [-1] * (6 - len(pages))
            assert snapshot.lengths[each] == len(held)
            used.update(pages)
        assert sorted([*used, *snapshot.free[: table.num_free]]) == list(range(10))
    assert hits > 50


@pytest.mark.parametrize(("keep_prefixes", "left"), [(True, [2, 3]), (False, [0, 0])])
def test_the_end_of_the_oldest_prefix_is_evicted_first(keep_prefixes, left):
    table, texts = HostTable(SIZES, keep_prefixes=keep_prefixes), [[0] * 6, [1] * 6]
    for tokens in texts:
        table.grow(0, 6)
        table.publish(0, 0, keys_of(tokens))
        table.release(0)
    table.grow(1, 10)
    assert [len(table.find(keys_of(tokens))) for tokens in texts] == left
