"""Allocation, page copies and swaps, for 8 KV heads, head_dim 128 and 16-token pages."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from pkvjax import CacheSpec, KVCache, KVPages, copy_blocks, swap_blocks

PAGE_SHAPE = (2, 8, 16, 128)
PAGE_BYTES = 2 * int(np.prod(PAGE_SHAPE))


def new_cache(num_layers: int, **sizes: Any) -> KVCache:
    spec = CacheSpec(num_layers=num_layers, num_q_heads=32, num_kv_heads=8, head_dim=128)
    return KVCache.create(spec, **sizes)


def numbered_pool(num_pages: int) -> KVPages:
    numbers = (1 + jnp.arange(num_pages) % 251).astype(jnp.bfloat16)
    return KVPages(jnp.broadcast_to(numbers.reshape(-1, 1, 1, 1, 1), (num_pages, *PAGE_SHAPE)))


def check_moved(source: KVPages, target: KVPages, src: np.ndarray, dst: np.ndarray) -> None:
    if not (source.data[src] == target.data[dst]).all():
        raise AssertionError("The pages did not arrive intact.")


def extend_us(rows: int, num_pages: int, width: int) -> float:
    """One decode step's allocation, in a pool about half full."""
    cache = new_cache(1, num_pages=num_pages, max_seqs=rows, max_seq_len=16 * width)
    cache, _ = cache.extend(np.random.default_rng(0).integers(1, 16 * num_pages // rows, rows))

    def step(cache: KVCache, q_lens: jax.Array) -> KVCache:
        return cache.extend(q_lens, num_tokens=rows, max_q_len=1)[0]

    return 1e6 * timing.seconds_per_call(step, cache, jnp.ones(rows, jnp.int32))


def copy_us(count: int) -> float:
    src, dst = np.random.default_rng(0).permutation(16 * count)[: 2 * count].reshape(2, -1)
    pool = numbered_pool(16 * count)
    check_moved(pool, copy_blocks(pool, src, dst), src, dst)
    return 1e6 * timing.seconds_per_call(copy_blocks, pool, jnp.array(src), jnp.array(dst))


def rate(
    move: Callable[[Any], Any],
    state: Any,
    num_pages: int,
    reset: Callable[[Any], Any] | None = None,
) -> tuple[float, Any]:
    """GB/s of `state = move(state)` by the wall clock, dispatch included, and the last state."""
    seconds = []
    for _ in range(6):
        state = jax.block_until_ready(reset(state)) if reset else state
        start = time.perf_counter()
        state = jax.block_until_ready(move(state))
        seconds.append(time.perf_counter() - start)
    return num_pages * PAGE_BYTES / statistics.median(seconds[1:]) / 1e9, state


def row_swap_rates(count: int, num_layers: int) -> tuple[float, float]:
    length = 16 * count // num_layers
    cache = new_cache(num_layers, num_pages=length // 4, max_seqs=2, max_seq_len=length)
    cache, _ = cache.extend([length, 0])
    out, saved = rate(lambda _: cache.swap_out(0)[1], None, count)
    second = np.array([False, True])
    back, _ = rate(
        lambda c: c.swap_in(saved, 1, donate=True), cache, count, lambda c: c.release(second)
    )
    return out, back


def pool_swap_rates(count: int, *, shuffle_host: bool) -> tuple[float, float]:
    """Between pools twice the size of the move. The device's pages are always shuffled."""
    rng = np.random.default_rng(0)
    on_device = rng.permutation(2 * count)[:count]
    on_host = rng.permutation(2 * count)[:count] if shuffle_host else np.arange(count)
    source = numbered_pool(2 * count)
    target = KVPages(jnp.zeros_like(source.data))
    host = jax.device_put(target, target.data.sharding.with_memory_kind("pinned_host"))
    out, host = rate(lambda h: swap_blocks(source, h, on_device, on_host, donate=True), host, count)
    back, target = rate(
        lambda t: swap_blocks(host, t, on_host, on_device, donate=True), target, count
    )
    check_moved(source, target, on_device, on_device)
    return out, back


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, help="folder for cache_ops.json")
    parser.add_argument("--small", action="store_true", help="tiny sizes, for a CPU")
    args = parser.parse_args()
    rows, pages, width = (2, 128, 128) if args.small else (256, 32768, 512)
    copied, swapped, layers = (4, 8, 2) if args.small else (512, 4096, 32)

    results = {}

    def report(name: str, value: float) -> None:
        results[name] = value
        print(f"{name:<64}{value:8.1f}", flush=True)

    report(f"extend, {rows} rows over {pages} pages (us)", extend_us(rows, pages, width))
    report(f"copy_blocks, {copied} pages (us)", copy_us(copied))
    size = f"{swapped * PAGE_BYTES / 2**20:g} MiB"
    for name, measure in {
        f"a row of {layers} layers": lambda: row_swap_rates(swapped, layers),
        "swap_blocks, consecutive host pages": lambda: pool_swap_rates(swapped, shuffle_host=False),
        "swap_blocks, shuffled host pages": lambda: pool_swap_rates(swapped, shuffle_host=True),
    }.items():
        for way, value in zip(("to host", "to device"), measure(), strict=True):
            report(f"{name}, {size} {way} (GB/s)", value)
    timing.save(args.out, "cache_ops", results)


if __name__ == "__main__":
    main()
