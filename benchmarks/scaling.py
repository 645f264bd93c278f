"""Time and memory at a usual size, and with one quantity at ten times that."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from pkvjax import CacheSpec, KVCache, paged_attention

SPEC = CacheSpec(num_layers=1, num_q_heads=8, num_kv_heads=2, head_dim=64)
PAGE_SIZE = 16


def step(cache: KVCache, q: jax.Array, q_lens: jax.Array, max_q_len: int) -> tuple[KVCache, Any]:
    """Allocates, writes and attends. A prompt starts its row anew, so calls do the same work."""
    cache, kv = cache.release(q_lens > 1), q[:, : SPEC.num_kv_heads]
    cache, batch = cache.extend(q_lens, num_tokens=len(q), max_q_len=max_q_len)
    cache = cache.write(0, kv, kv, batch)
    return cache, paged_attention(q, cache.layers[0], batch)


def best_seconds(call: Callable[[], Any], runs: int = 5) -> float:
    """On a CPU this is processor time over all threads, which other programs hardly disturb."""
    clock = time.process_time if jax.default_backend() == "cpu" else time.perf_counter
    seconds = []
    for _ in range(runs):
        start = clock()
        jax.block_until_ready(call())
        seconds.append(clock() - start)
    return min(seconds)


def measure(
    rows: int, context: int, new: int, num_pages: int, max_seq_len: int
) -> dict[str, float]:
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    sizes = {"num_pages": num_pages, "max_seqs": rows, "max_seq_len": max_seq_len}
    cache = KVCache.create(SPEC, **sizes, page_size=PAGE_SIZE, dtype=dtype)
    cache, _ = cache.extend(np.full(rows, context))
    q = jax.random.normal(jax.random.key(0), (rows * new, SPEC.num_q_heads, SPEC.head_dim), dtype)
    q_lens = jnp.full(rows, new)
    jitted = jax.jit(functools.partial(step, max_q_len=new), donate_argnums=0)
    compiled = jitted.lower(cache, q, q_lens).compile()

    def call() -> jax.Array:
        nonlocal cache
        cache, out = compiled(cache, q, q_lens)
        return out

    seconds = best_seconds(call)
    cache.check()
    return {
        "step_ms": 1e3 * seconds,
        "cache_mib": sum(leaf.nbytes for leaf in jax.tree.leaves(cache)) / 2**20,
        "workspace_mib": compiled.memory_analysis().temp_size_in_bytes / 2**20,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, help="folder for scaling.json")
    parser.add_argument("--small", action="store_true", help="tiny sizes, for a dry run")
    args = parser.parse_args()
    unit = 32 if args.small else 1024
    # The pool and the table have room for the larger cases, so that only one thing changes.
    room = {"num_pages": 12 * unit, "max_seq_len": 16 * unit}
    decode = {"rows": 16, "context": unit, "new": 1, **room}
    prefill = decode | {"rows": 1, "context": 0, "new": unit // 2}

    results = {}
    print(f"{'':<30}{'step, ms':>12}{'cache, MiB':>12}{'workspace, MiB':>16}")
    for name, usual, larger in (
        ("decode", decode, ("rows", "context", "num_pages", "max_seq_len")),
        ("prefill", prefill, ("new",)),
    ):
        cases = {f"{name}, 10 x {key}": usual | {key: 10 * usual[key]} for key in larger}
        for label, sizes in {name: usual, **cases}.items():
            result = results[label] = sizes | measure(**sizes)
            row = "{step_ms:12.1f}{cache_mib:12.0f}{workspace_mib:16.1f}".format(**result)
            print(f"{label:<30}{row}", flush=True)
    timing.save(args.out, "scaling", results)


if __name__ == "__main__":
    main()
