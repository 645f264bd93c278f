"""The schedule covers every query's keys exactly once, and shares the work out evenly."""

import collections
import dataclasses

import jax
import numpy as np
import pytest

from pallas_kernels.attention import schedule, tuning
from pallas_kernels.attention.items import Item
from pallas_kernels.attention.problem import Problem
from tests.kernels.backends import H100

DECODE = Problem(
    tokens=24, kv_heads=2, group=5, head_dim=128, pages=1, page_size=16, width=4096, max_q_len=1,
    dtype=np.dtype("float16"), fp8=False, scale=1.0, window=None, soft_cap=None,
)  # fmt: skip
RAGGED = dataclasses.replace(DECODE, tokens=900, max_q_len=900)
PROBLEMS = {
    "decode": DECODE,
    "verify-window": dataclasses.replace(DECODE, tokens=100, max_q_len=4, window=1000),
    "ragged": RAGGED,
    "ragged-window": dataclasses.replace(RAGGED, window=3000),
}
_build = jax.jit(schedule.build, static_argnums=(0, 1))


def runs(problem, kv_lens, q_lens):
    """The items that each worker, or each draw from the queue, gets; and the schedule."""
    tiling = tuning.choose(problem, H100)
    work, slots = jax.device_get(_build(problem, tiling, np.int32(kv_lens), np.int32(q_lens)))
    items = [Item(*map(int, line)) for line in work.items]
    assert items[-1].queries == 0
    result = []
    for line in range(tiling.workers if tiling.one_query_tile else len(items)):
        result.append([])
        while items[line].queries:
            result[-1].append(items[line])
            line = items[line].successor
    if not tiling.one_query_tile:
        live = [bool(run) for run in result]
        assert live == sorted(live, reverse=True), "a gap would end the queue early"
    return result, items, work, slots, tiling


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("seed", range(12))
def test_every_query_meets_its_keys_once(name, seed):
    problem, rng = PROBLEMS[name], np.random.default_rng(seed)
    longest = min(problem.max_q_len, 2 ** rng.integers(0, 9))
    q_lens = rng.integers(1, longest + 1, 24) * (rng.random(24) < rng.random())
    q_lens = np.where(np.cumsum(q_lens) <= problem.tokens, q_lens, 0)
    kv_lens = q_lens + (2 ** rng.uniform(0, 15.9, 24)).astype(int) - 1
    by_worker, _, work, num_slots, _ = runs(problem, kv_lens, q_lens)

    tiles = collections.defaultdict(list)
    for item in (item for run in by_worker for item in run):
        tiles[item.row, item.kv_head, item.first_query].append(item)
    combines = {
        (m.row, m.kv_head, m.first_query): m for m in map(Item._make, work.combines) if m.split
    }
    covered, slots = np.zeros((24, problem.kv_heads), int), []
    for key, splits in tiles.items():
        splits.sort(key=lambda item: item.split)
        tile = splits[0]
        assert tile.first_token == q_lens[: tile.row].sum()
        covered[key[:2]] += tile.queries
        assert [item.split for item in splits] == list(range(len(splits)))
        first, last = (
            kv_lens[tile.row] - q_lens[tile.row] + query // problem.group
            for query in (tile.first_query, tile.first_query + tile.queries - 1)
        )
        window = problem.window or 2**30
        keys = np.concatenate([np.arange(item.key_start, item.key_stop) for item in splits])
        assert (np.diff(keys) == 1).all()
        assert max(tile.prefix - window + 1, 0) <= keys[0] <= max(first - window + 1, 0)
        assert last <= keys[-1] < kv_lens[tile.row]
        if len(splits) == 1:
            assert tile.slot == -1
        else:
            slots += [item.slot for item in splits]
            combine = combines.pop(key)
            assert (combine.slot, combine.split) == (tile.slot, len(splits))
            assert (combine.first_token, combine.queries) == (tile.first_token, tile.queries)
            assert [item.slot - tile.slot for item in splits] == list(range(len(splits)))
    assert not combines
    assert len(set(slots)) == len(slots) and all(0 <= slot < num_slots for slot in slots)
    assert (covered == (q_lens * problem.group)[:, None]).all()
    assert work.real_tokens == q_lens.sum()


def steps(run, tiling):
    return sum(-(-(item.key_stop - item.origin) // tiling.keys) for item in run)


def test_skewed_decode_is_shared_equally():
    by_worker, *_, tiling = runs(DECODE, [65000, 9000] + [300] * 22, [1] * 24)
    work = [steps(run, tiling) for run in by_worker]
    assert max(work) == -(-sum(work) // tiling.workers)


@pytest.mark.parametrize("q_len", [1, 40])
def test_one_long_row_fills_the_card_without_a_bound_on_q_lens(q_len):
    by_worker, *_, tiling = runs(RAGGED, [65000] + [0] * 23, [q_len] + [0] * 23)
    work = [steps(run, tiling) for run in by_worker]
    assert max(work) <= 1.2 * sum(work) / tiling.workers


def test_work_follows_the_window():
    by_worker, *_, tiling = runs(PROBLEMS["verify-window"], [60000] * 24, [1] * 24)
    assert sum(steps(run, tiling) for run in by_worker) == 24 * 2 * 8


@pytest.mark.parametrize("problem", [DECODE, RAGGED], ids=["decode", "ragged"])
def test_workspace_does_not_grow_with_the_pool_or_the_table(problem):
    def sizes(problem):
        lens = np.zeros(24, np.int32)
        work, slots = _build(problem, tuning.choose(problem, H100), lens, lens)
        return [array.shape for array in work], int(slots)

    assert sizes(problem) == sizes(dataclasses.replace(problem, pages=10**6, width=10**5))
