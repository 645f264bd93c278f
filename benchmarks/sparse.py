"""Attention over chosen blocks: four single calls against the card's limits, and a whole job.

A call has 32 query heads on 8 KV heads of 128, shuffled pages of 16, and a list in no order for
each token and KV head. Its time includes the schedule and the handling of the lists. The peer is
FlashAttention-3 from vLLM's wheel, which is spared both. It gets the blocks as its pages, and a
row for each list.

The job is 256 new tokens after each of four prompts of 32,768, through `LLM` on the shape of
Qwen3-0.6B with random weights. It runs with dense attention, and with the method of the notebook on
sparse attention at a budget of 2,048 keys. Only decoding is timed, with the choosing.
"""

import argparse
import gc
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pkvjax
from benchmarks import shapes, timing

Q_HEADS, KV_HEADS, HEAD_DIM, PAGE = 32, 8, 128, 16
NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "8_sparse_attention.ipynb"
WAYS = "dense", "quest"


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


def with_quest(model: pkvjax.CausalLM, budget: int) -> pkvjax.CausalLM:
    """The model with the notebook's method, for a budget in keys. Prompts stay dense."""
    cells, names = json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"], dict[str, Any]()
    (method,) = (cell for cell in cells if "method" in cell["metadata"].get("tags", ()))
    exec("".join(method["source"]), names)

    def attend(
        choose: Any, layer: int, q: Any, pages: Any, batch: Any, bounds: Any, **options: Any
    ) -> jax.Array:
        if batch.max_q_len > 1:
            return pkvjax.paged_attention(q, pages, batch, **options)
        return choose(layer, q, pages, batch, bounds=bounds, **options)

    function = jax.tree_util.Partial(attend, names["ChoosePages"](budget // PAGE))
    return model.with_attention(function, summaries={"bounds": names["key_bounds"]})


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
        model = model if way == "dense" else with_quest(model, self.budget)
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
