"""Making an engine whose steps and pool suit the model and the device."""

import functools
from typing import Any

import jax
from jax.typing import DTypeLike

from pkvjax._sharding import least_of_all_processes, num_shards
from pkvjax.attention.dispatch import default_implementation
from pkvjax.cache import capacity
from pkvjax.cache.host_table import TableSizes
from pkvjax.cache.kv_cache import KVCache
from pkvjax.cache.table import pages_for
from pkvjax.decoding.model import CacheNeeds
from pkvjax.engine.buckets import Buckets
from pkvjax.engine.core import Engine
from pkvjax.engine.cost import Cost
from pkvjax.engine.runner import Runner
from pkvjax.engine.scheduler import Scheduler
from pkvjax.engine.weights import Weights
from pkvjax.models.causal_lm import CausalLM

# At most. The rest is for activations and for the user's own arrays.
_SHARE_OF_ACCELERATOR = 0.8
# A CPU's memory belongs to other programs too.
_SHARE_OF_HOST = 0.25
_USUAL_HOST_BYTES = 2**30
# Float32 arrays that a step may hold at once: of a row's logits, and of a token's widest result.
_LOGITS_AT_ONCE, _ACTIVATIONS_AT_ONCE = 6, 2


def make_engine(
    model: Any,
    needs: CacheNeeds,
    *,
    num_pages: int | None,
    page_size: int,
    max_seq_len: int,
    max_seqs: int | None,
    max_batch_tokens: int | None,
    cache_dtype: DTypeLike,
    prefix_caching: bool,
) -> Engine:
    """The arguments are those of `LLM`. Each that is None gets its default."""
    mesh, weights = needs.mesh, Weights(model, needs.mesh)
    weights.refresh()  # so that weights from the host take their memory before the pool is sized
    device, shards = weights.device, weights.shards
    token_bytes = capacity.page_bytes(*needs[:3], cache_dtype, 1) // num_shards(mesh)
    implementation, _ = default_implementation(
        q_dtype=needs.dtype, pool_dtype=cache_dtype, head_dim=needs.head_dim, page_size=page_size
    )
    cost = Cost.estimate(
        device,
        mesh,
        num_layers=needs.num_layers,
        num_weights=sum(shard.size for shard in shards),
        weight_bytes=sum(shard.size * shard.dtype.itemsize for shard in shards),
        token_bytes=token_bytes,
        has_kernels=implementation == "pallas",
    )

    # Our models make logits for each row. Another might make them for each token.
    widths = {size for shard in shards for size in shard.shape}
    if isinstance(model, CausalLM) and len(widths) > 1:
        widths.discard(model.vocab_size)
    activation_bytes = 4 * _ACTIVATIONS_AT_ONCE * max(widths, default=1)
    free, step_tokens = capacity.free_bytes(device), cost.step_tokens
    while free and step_tokens > 1 and step_tokens * activation_bytes > free // 8:
        step_tokens //= 2
    buckets = Buckets.create(
        device, max_seqs, max_batch_tokens, least_of_all_processes(step_tokens, mesh)
    )

    if num_pages is None:
        logits_bytes = 4 * _LOGITS_AT_ONCE * buckets.max_seqs * model.vocab_size
        num_pages = default_num_pages(
            device,
            page_bytes=page_size * token_bytes,
            step_bytes=buckets.tokens[-1] * activation_bytes + logits_bytes,
            max_seqs=buckets.max_seqs,
            row_pages=pages_for(max_seq_len, page_size),
        )
        num_pages = least_of_all_processes(num_pages, mesh)
    sizes = TableSizes(
        num_pages, buckets.max_seqs, min(max_seq_len, num_pages * page_size), page_size
    )
    new_cache = functools.partial(
        KVCache.create, needs, **vars(sizes), dtype=cache_dtype, mesh=mesh
    )
    runner = Runner(sizes, model.vocab_size, jax.default_device(device)(new_cache))
    runner.allocate()
    weights.unload()
    scheduler = functools.partial(Scheduler, sizes, buckets, cost, prefix_caching=prefix_caching)
    return Engine(weights, runner, scheduler)


def default_num_pages(
    device: jax.Device, *, page_bytes: int, step_bytes: int, max_seqs: int, row_pages: int
) -> int:
    """A share of the device's free memory, but no more than all rows together can fill.

    `step_bytes` is what the largest step needs beside the pool.
    """
    free = capacity.free_bytes(device)
    if device.platform == "cpu" or free is None:
        pages = max(_USUAL_HOST_BYTES // page_bytes, row_pages)
        if free is not None:
            pages = min(pages, int(_SHARE_OF_HOST * free) // page_bytes)
    elif free - step_bytes < page_bytes:
        raise MemoryError(
            f"{device} has {capacity.format_bytes(free)} free beside the weights, and a step needs "
            f"about {capacity.format_bytes(step_bytes)}, which leaves nothing for the cache. "
            "Lower max_seqs or max_batch_tokens."
        )
    else:
        pages = min(int(_SHARE_OF_ACCELERATOR * free), free - step_bytes) // page_bytes
    return max(min(pages, max_seqs * row_pages), 1)
