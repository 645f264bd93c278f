"""The cache's share of a beam search step: reorder the beams, append a token, attend.

Paged beams are forked by page table. Dense beams each hold the whole prompt, and are gathered on
every step. The geometry is Llama 3 8B's; its matrix products, the same for both, are left out.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from pkvjax import CacheSpec, KVCache, paged_attention

BEAMS, NEW_TOKENS, Q_HEADS, KV_HEADS, HEAD_DIM = 8, 64, 32, 8, 128


def paged_cache(layers: int, prompt: int) -> KVCache:
    spec = CacheSpec(
        num_layers=layers, num_q_heads=Q_HEADS, num_kv_heads=KV_HEADS, head_dim=HEAD_DIM
    )
    pages = prompt // 16 + BEAMS * (NEW_TOKENS // 16 + 1)
    cache = KVCache.create(spec, num_pages=pages, max_seqs=BEAMS, max_seq_len=prompt + NEW_TOKENS)
    return cache.extend([prompt] + [0] * (BEAMS - 1))[0].fork([0] * BEAMS)


def paged_step(state: Any, parents: jax.Array, kv: jax.Array) -> Any:
    cache, q = state
    cache, batch = cache.fork(parents).extend([1] * BEAMS)
    for layer in range(len(cache.layers)):
        cache = cache.write(layer, kv, kv, batch)
        q = paged_attention(q, cache.layers[layer], batch)
    return cache, q


def dense_cache(layers: int, prompt: int) -> Any:
    shape = (BEAMS, KV_HEADS, prompt + NEW_TOKENS, HEAD_DIM)
    return [[jnp.zeros(shape, jnp.bfloat16) for _ in "kv"] for _ in range(layers)], jnp.int32(
        prompt
    )


def dense_step(state: Any, parents: jax.Array, kv: jax.Array) -> Any:
    (layers, length), q = state
    layers = jax.tree.map(lambda x: x[parents].at[:, :, length].set(kv), layers)
    for k, v in layers:
        groups = q.reshape(BEAMS, KV_HEADS, -1, HEAD_DIM)
        scores = jnp.einsum("bhgd,bhtd->bhgt", groups, k, preferred_element_type=jnp.float32)
        scores = jnp.where(jnp.arange(k.shape[2]) <= length, scores * HEAD_DIM**-0.5, -jnp.inf)
        q = (jax.nn.softmax(scores).astype(v.dtype) @ v).reshape(q.shape)
    return (layers, length + 1), q


def measure(step: Callable[..., Any], cache: Any) -> dict[str, float]:
    rng = np.random.default_rng(0)
    q, kv = (
        jnp.asarray(rng.standard_normal((BEAMS, heads, HEAD_DIM)), jnp.bfloat16)
        for heads in (Q_HEADS, KV_HEADS)
    )
    args = (cache, q), jnp.asarray(rng.integers(BEAMS, size=BEAMS), jnp.int32), kv
    run = jax.jit(step, donate_argnums=0).lower(*args).compile()
    return {
        "cache_mib": sum(leaf.nbytes for leaf in jax.tree.leaves(cache)) / 2**20,
        "temporary_mib": run.memory_analysis().temp_size_in_bytes / 2**20,
        "step_ms": 1e3 * timing.seconds_per_run(run, *args),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, help="folder for beams.json")
    parser.add_argument("--small", action="store_true", help="tiny sizes, for a CPU")
    args = parser.parse_args()
    layers, prompt = (1, 64) if args.small else (32, 4096)
    results = {
        "paged": measure(paged_step, paged_cache(layers, prompt)),
        "dense": measure(dense_step, dense_cache(layers, prompt)),
    }
    print(f"{BEAMS} beams, a prompt of {prompt} tokens, {layers} layers")
    print(f"{'':8}{'cache MiB':>12}{'temporary MiB':>16}{'step ms':>10}")
    for name, row in results.items():
        print(f"{name:8}{row['cache_mib']:12.0f}{row['temporary_mib']:16.0f}{row['step_ms']:10.2f}")
    timing.save(args.out, "beams", {"beams": BEAMS, "prompt": prompt, "layers": layers, **results})


if __name__ == "__main__":
    main()
