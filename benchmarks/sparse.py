"""Attention over chosen blocks: four single calls against the card's limits, and a whole job.

A call has 32 query heads on 8 KV heads of 128, shuffled pages of 16, and a list in no order for
each token and KV head. Its time includes the schedule and the handling of the lists. The peer is
FlashAttention-3 from vLLM's wheel, which is spared both. It gets the blocks as its pages, and a
row for each list.

The job is 256 new tokens after each of four prompts of 32,768, through `LLM` on the shape of
Qwen3-0.6B with random weights. It runs with dense attention, and with the method of the notebook on
sparse attention at a budget of 2,048 keys. Only decoding is timed, with the choosing. That takes
the best pages by `top_k`, as the notebook does, or by searching for a threshold, which is faster.
"""

import argparse
import dataclasses
import gc
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pkvjax
from benchmarks import shapes, timing

Q_HEADS, KV_HEADS, HEAD_DIM, PAGE = 32, 8, 128, 16


class Case(NamedTuple):
    rows: int
    q_len: int
    kv_len: int
    block_size: int
    blocks: int
    run: int = 1  # of tokens that have the same lists

    def limit(self) -> float:
        """The seconds that memory or arithmetic needs, whichever is more."""
        pairs = self.rows * self.q_len * self.blocks * self.block_size
        read = pairs // self.run * 2 * KV_HEADS * HEAD_DIM * 2
        operations = 4 * pairs * Q_HEADS * HEAD_DIM
        return max(read / timing.memory_bandwidth(), operations / timing.matmul_rate())

    def lists(self) -> np.ndarray:
        """For each run of tokens and each KV head."""
        runs = self.rows * self.q_len // self.run
        earlier = (self.kv_len - self.q_len) // self.block_size
        ranks = np.random.default_rng(0).random((runs, KV_HEADS, earlier))
        return ranks.argsort()[..., : self.blocks]

    def arguments(self) -> tuple[jax.Array, pkvjax.KVPages, pkvjax.Batch, jax.Array]:
        rng, tokens = np.random.default_rng(0), self.rows * self.q_len
        tables = rng.permutation(self.rows * self.kv_len // PAGE).reshape(self.rows, -1)
        batch = pkvjax.Batch.create(tables, [self.kv_len] * self.rows, [self.q_len] * self.rows)
        q, pool = (
            jax.random.normal(jax.random.key(0), (*shape, HEAD_DIM), jnp.bfloat16)
            for shape in ((tokens, Q_HEADS), (tables.size, 2, KV_HEADS, PAGE))
        )
        return q, pkvjax.KVPages(pool), batch, jnp.int32(self.lists().repeat(self.run, axis=0))

    def attend(self, q: jax.Array, pages: Any, batch: Any, blocks: jax.Array) -> jax.Array:
        return pkvjax.paged_attention(q, pages, batch, blocks=blocks, block_size=self.block_size)

    def seconds_of_flash_attention(self, calls: int = 16) -> float:
        import torch
        from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

        from benchmarks.contenders.in_torch import ints, noise, starts

        lists, group = self.lists(), Q_HEADS // KV_HEADS
        per_head, keys = self.kv_len // self.block_size, self.blocks * self.block_size
        pages = np.random.default_rng(0).permutation(self.rows * KV_HEADS * per_head)
        own = pages.reshape(self.rows, KV_HEADS, -1).repeat(len(lists) // self.rows, axis=0)
        table = ints(np.take_along_axis(own, lists, 2).swapaxes(0, 1).reshape(-1, self.blocks))
        q_starts, kv_lens = starts([self.run] * len(table)), ints([keys] * len(table))
        q = noise((len(table) * self.run, group, HEAD_DIM))
        k, v = noise((2, len(pages), self.block_size, 1, HEAD_DIM))
        schedule = get_scheduler_metadata(
            len(table), self.run, keys, group, 1, HEAD_DIM, kv_lens,
            cu_seqlens_q=q_starts, page_size=self.block_size,
        )  # fmt: skip

        def call() -> Any:
            return flash_attn_varlen_func(
                q, k, v, self.run, q_starts, keys, seqused_k=kv_lens, block_table=table,
                out=torch.empty_like(q), scheduler_metadata=schedule, fa_version=3,
            )  # fmt: skip

        last_k, last_v = (x[table[-1]].reshape(keys, -1).float() for x in (k, v))
        wanted = (q[-1].float() @ last_k.T * HEAD_DIM**-0.5).softmax(1) @ last_v
        torch.testing.assert_close(call()[-1].float(), wanted, atol=2e-3, rtol=2e-2)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(calls):
                call()
        return timing.seconds_per_launch(graph.replay, torch.cuda.synchronize) / calls


CASES = {
    "sparse-32x32k-32of64": Case(32, 1, 32768, 64, 32),
    "sparse-32x32k-128of16": Case(32, 1, 32768, 16, 128),
    "sparse-32x32k-512of4": Case(32, 1, 32768, 4, 512),
    "sparse-8k-of-64k-32of128": Case(1, 8192, 65536, 128, 32, run=128),
}


def key_bounds(k: jax.Array, v: jax.Array, is_held: jax.Array) -> jax.Array:
    held: Any = {"axis": 0, "where": is_held[:, None]}
    return jnp.stack([k.min(**held, initial=jnp.inf), k.max(**held, initial=-jnp.inf)])


def by_top_k(priority: jax.Array, count: int) -> jax.Array:
    priority, blocks = jax.lax.top_k(priority, count)
    return jnp.where(priority > -jnp.inf, blocks, -1)


def by_threshold(priority: jax.Array, count: int) -> jax.Array:
    """The same pages, and any within 1/4,096 of the range of the last. Lists have gaps."""
    finite: Any = {"axis": 2, "keepdims": True, "where": jnp.isfinite(priority)}
    least = priority.min(**finite, initial=1e30)
    step = priority.max(**finite, initial=-1e30) - least
    for _ in range(2):
        step /= 64
        tried = least + step * jnp.arange(1, 65, dtype=jnp.float32)[None, None]
        is_enough = (priority[:, :, None] >= tried[..., None]).sum(axis=3) >= count
        least += step * is_enough.sum(axis=2, keepdims=True)
    return jnp.where(priority >= least, jnp.arange(priority.shape[2])[None, None], -1)


WAYS = {"dense": None, "top_k": by_top_k, "threshold": by_threshold}


@dataclasses.dataclass(frozen=True)
class ChoosePages:
    """As in Quest, prompts and the first two layers have dense attention."""

    budget: int  # in keys
    select: Callable[[jax.Array, int], jax.Array]

    def __call__(
        self, layer: int, q: jax.Array, pages: Any, batch: Any, *, bounds: jax.Array, **options: Any
    ) -> jax.Array:
        if layer >= 2 and batch.max_q_len == 1:
            blocks = self.select(self.priority(q, bounds, batch), self.budget // PAGE)
            options |= {"blocks": blocks, "block_size": PAGE}
        return pkvjax.paged_attention(q, pages, batch, **options)

    def priority(self, q: jax.Array, bounds: jax.Array, batch: Any) -> jax.Array:
        heads = bounds.shape[1]
        grouped = batch.unpack(q.astype(jnp.float32).reshape(len(q), heads, -1, q.shape[2]), 1)
        # XLA reads the bounds once for these sums, where for a matmul it would copy them first.
        low, high = jnp.unstack(bounds.at[batch.block_tables].get(mode="clip"), axis=3)
        each = [jnp.maximum(x * low, x * high).sum(axis=3) for x in jnp.unstack(grouped, axis=3)]
        best = batch.pack(jnp.stack(each).max(axis=0).swapaxes(1, 2)[:, None])

        page, own = jnp.arange(best.shape[2]), batch.positions[:, None, None] // PAGE
        priority = jnp.where((page == 0) | (page == own), jnp.inf, best)
        return jnp.where(page > own, -jnp.inf, priority)


class Job(NamedTuple):
    config: dict[str, Any]
    prompt: int
    new: int
    budget: int
    rows: int = 4

    def engine(self, way: str) -> pkvjax.LLM:
        length = self.prompt + self.new
        config = self.config | {"max_position_embeddings": length}
        model = pkvjax.CausalLM.from_config(config, dtype=jnp.bfloat16)
        if select := WAYS[way]:
            choose = ChoosePages(self.budget, select)
            model = model.with_attention(choose, summaries={"bounds": key_bounds})
        pages = self.rows * (length // PAGE + 2)
        # Prompts are not timed, and with so few tokens in a step they compile only one shape.
        return pkvjax.LLM(
            model, num_pages=pages, max_seqs=self.rows, max_batch_tokens=256, progress=False
        )

    def seconds(self, llm: pkvjax.LLM, new: int) -> float:
        """After the first call, the engine finds these prompts in its pages."""
        prompts = np.random.default_rng(0).integers(100, 256, (self.rows, self.prompt)).tolist()
        start = time.perf_counter()
        llm.generate(prompts, max_new_tokens=new, eos_ids=())
        return time.perf_counter() - start - llm.stats.compile_seconds

    def tokens_a_second(self, llm: pkvjax.LLM) -> float:
        _, _, short, whole = (self.seconds(llm, new) for new in (4, 4, 4, self.new))
        return self.rows * (self.new - 4) / (whole - short)


LONG = Job(shapes.QWEN3_600M, 32768, 256, 2048)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", default="results")
    parser.add_argument(
        "--parts", nargs="+", choices=("calls", "peer", *WAYS), default=("calls", *WAYS)
    )
    parser.add_argument("--small", action="store_true", help="a dry run that suits a CPU")
    args = parser.parse_args()
    cases, job = CASES, LONG
    if args.small:
        cases = {"small": Case(2, 4, 256, 4, 8, run=2)}
        job = Job(shapes.SMALL | {"num_hidden_layers": 3}, 256, 32, 64)

    results: dict[str, Any] = {}
    for name, case in cases.items() if "calls" in args.parts else ():
        seconds, limit = timing.seconds_per_call(case.attend, *case.arguments()), case.limit()
        results[name] = {"seconds": seconds, "limit": limit}
        print(f"{name:<26}{seconds * 1e6:8.1f} us, {seconds / limit:.2f} of the limit", flush=True)
        if "peer" in args.parts:
            seconds = results[name]["peer"] = case.seconds_of_flash_attention()
            print(f"{'  FlashAttention-3':<26}{seconds * 1e6:8.1f} us", flush=True)
    for way in (way for way in WAYS if way in args.parts):
        rate = results[f"long-{way}"] = job.tokens_a_second(job.engine(way))
        ratio = f", {rate / results['long-dense']:.2f} of dense" if "dense" in args.parts else ""
        print(f"long-{way:<21}{rate:8,.0f} tokens/s{ratio}", flush=True)
        gc.collect()  # the next engine needs this one's memory
    timing.save(args.out, "sparse", results)


if __name__ == "__main__":
    main()
