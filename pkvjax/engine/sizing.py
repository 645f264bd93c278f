"""Making an engine whose steps and pool suit the model and the device."""

import functools
from dataclasses import replace
from typing import Any

import jax
from jax.typing import DTypeLike

from pkvjax._sharding import least_of_all_processes
from pkvjax.attention.dispatch import default_implementation
from pkvjax.cache import capacity
from pkvjax.cache.kv_cache import KVCache
from pkvjax.cache.layout import Layout
from pkvjax.cache.sizes import TableSizes
from pkvjax.cache.spec import CacheSpec
from pkvjax.decoding.model import CacheNeeds
from pkvjax.engine.buckets import Buckets
from pkvjax.engine.core import Engine
from pkvjax.engine.cost import MAX_LOOP_STEPS, Cost, Load
from pkvjax.engine.drafts.loading import Draft
from pkvjax.engine.drafts.setup import Setup
from pkvjax.engine.replicas import Replicas
from pkvjax.engine.runner import Runner
from pkvjax.engine.scheduler import Scheduler
from pkvjax.engine.steps import CacheShape
from pkvjax.engine.weights import Weights
from pkvjax.hub.generation_config import Suppressed
from pkvjax.layers.moe.router import RouterSettings
from pkvjax.models.causal_lm import CausalLM

# At most. The rest is for activations and for the user's own arrays.
_SHARE_OF_ACCELERATOR = 0.8
# A CPU's memory belongs to other programs too.
_SHARE_OF_HOST = 0.25
_USUAL_HOST_BYTES = 2**30
# A row's own, those of its prompt and of its end, and one for a prefix that it shares.
_STATES_FOR_A_ROW, _FEWEST_STATES = 4, 64
# Float32 arrays that a step may hold at once: of a row's logits, and of a token's widest result.
_LOGITS_AT_ONCE, _ACTIVATIONS_AT_ONCE = 7, 2


def make_engines(
    model: Any,
    needs: CacheNeeds,
    *,
    num_pages: int | None,
    num_states: int | None,
    page_size: int,
    max_seq_len: int,
    max_seqs: int | None,
    max_batch_tokens: int | None,
    cache_dtype: DTypeLike,
    prefix_caching: bool,
    free_windows: bool | None,
    suppressed: Suppressed,
    max_adapters: int,
    devices: list[jax.Device] | None,
    draft: Draft,
    num_draft_tokens: int | None,
) -> Replicas:
    """The arguments are those of `LLM`. Each that is None gets its default."""
    mesh, weights = needs.mesh, Weights(model, needs, suppressed, devices, draft is not None)
    for replica in range(len(weights.devices)):
        weights.on(replica)  # so that they take their memory before the pools are sized
    device = min(weights.devices, key=lambda each: capacity.free_bytes(each) or 0)
    shards = weights.shards
    if free_windows is None:
        # Another model may read `cache.layers`, or have windows that differ from its spec's.
        is_ours = isinstance(model, CausalLM) and num_pages is None
        free_windows = is_ours and any(w and w < max_seq_len for w in needs.spec.windows)
    layout = Layout.of(needs.spec, free_windows=free_windows)
    token_bytes = capacity.token_bytes(layout, page_size, cache_dtype, mesh)
    state_bytes = capacity.state_bytes(layout, cache_dtype, mesh)
    router = model._architecture.router if isinstance(model, CausalLM) else None
    stacks = [shard for shard in shards if router and shard.ndim == 3]  # of experts' matrices
    cost_of = functools.partial(_cost, device, needs, page_size, cache_dtype)
    cost = cost_of(needs.spec, shards, router)

    # Our models make logits for each row. Another might make them for each token.
    widths = {size for shard in shards for size in shard.shape}
    if isinstance(model, CausalLM) and len(widths) > 1:
        widths.discard(model.vocab_size)
    if router:
        widths |= {router.top_k * size for stack in stacks for size in stack.shape[1:]}
    activation_bytes = 4 * _ACTIVATIONS_AT_ONCE * max(widths, default=1)
    free, step_tokens = capacity.free_bytes(device), cost.step_tokens
    while free and step_tokens > 1 and step_tokens * activation_bytes > free // 8:
        step_tokens //= 2
    step_tokens = least_of_all_processes(step_tokens, mesh)
    tokens = max_batch_tokens, step_tokens, cost.negligible_tokens
    buckets = Buckets.create(device, max_seqs, *tokens)
    if state_bytes and None in (num_states, max_seqs):
        # Each row needs a state, so memory may allow fewer rows, as pages may.
        if num_states is None:
            fitting = default_num_states(device, state_bytes=state_bytes, rows=buckets.max_seqs)
            num_states = least_of_all_processes(fitting, mesh)
        rows = min(buckets.max_seqs, num_states)
        buckets = Buckets.create(device, rows, *tokens)

    setup, logits_rows, row_bytes = None, buckets.max_seqs, 0
    if draft is not None:
        setup = Setup.of(draft, model, buckets, cost, cost_of, num_draft_tokens, weights.devices)
        own_bytes, row_bytes = setup.bytes_for(max_seq_len, page_size, cache_dtype, mesh)
        token_bytes[0] += own_bytes
        logits_rows = max(rows * (setup.terms.most(rows) + 1) for rows in buckets.rows)

    # Each table as large as it could ever be filled. A row lets pages go two dispatches late.
    tables = [TableSizes(0, buckets.max_seqs, max_seq_len, page_size, w) for w in layout.windows]
    most = [each.pages_for_all_rows(2 * MAX_LOOP_STEPS, buckets.tokens[-1]) for each in tables]
    if num_pages is None:
        logits_bytes = 4 * _LOGITS_AT_ONCE * logits_rows * model.vocab_size
        num_pages = default_num_pages(
            device,
            page_bytes=max(page_size * sum(token_bytes), 1),
            step_bytes=buckets.tokens[-1] * activation_bytes + logits_bytes,
            row_pages=tables[0].pages_to_hold(max_seq_len),
            most=most[0],
            taken=(num_states or 0) * state_bytes + buckets.max_seqs * row_bytes,
        )
        num_pages = least_of_all_processes(num_pages, mesh)
        num_pages, window_pages = _divided(num_pages, tables, most, token_bytes)
    else:
        window_pages = min(most[1], num_pages) if len(tables) > 1 else None
    if tables[0].pages_to_hold(max_seq_len) > num_pages:
        max_seq_len = num_pages * page_size
    first = replace(tables[0], num_pages=num_pages, max_seq_len=max_seq_len)
    sizes = tuple(capacity.table_sizes(layout, first, window_pages, num_states))
    pool: Any = {"num_pages": num_pages, "max_seqs": buckets.max_seqs, "max_seq_len": max_seq_len}
    pool |= {"page_size": page_size, "dtype": cache_dtype, "mesh": mesh}
    new_cache = functools.partial(
        KVCache.create,
        needs.spec,
        **pool,
        free_windows=free_windows,
        num_window_pages=window_pages,
        num_states=num_states,
    )
    cache_shape = CacheShape(layout, sizes, model.vocab_size)
    options: Any = {"prefix_caching": prefix_caching, "max_adapters": max_adapters}
    options["scores_every_token"] = type(model) is CausalLM
    if isinstance(model, CausalLM):
        options["original_context"] = model._architecture.original_context
    options |= setup.for_schedulers() if setup else {}
    # A GPU's engine compiles every option ahead, however slow its steps, so that none stalls it.
    is_one_step = device.platform == "cpu" and not setup and cost.loop_steps(1, Load(1, 0, 0)) == 1
    engines = []
    for each in weights.devices:
        drafting = setup and setup.for_runner(each, **pool)
        own_cache = jax.default_device(each)(new_cache)
        runner = Runner(cache_shape, own_cache, max_adapters, drafting, is_one_step=is_one_step)
        runner.allocate()
        engines.append(
            Engine(runner, functools.partial(Scheduler, sizes, buckets, cost, **options))
        )
    weights.unload()
    return Replicas(weights, engines, prefix_caching=prefix_caching)


def _cost(
    device: jax.Device,
    needs: CacheNeeds,
    page_size: int,
    cache_dtype: DTypeLike,
    spec: CacheSpec,
    shards: list[Any],
    router: RouterSettings | None,
) -> Cost:
    """Of a network with these layers, and with this share of its weights on each device."""
    layout, choices = (
        Layout.of(spec),
        implementation_by_layer(spec, needs.dtype, cache_dtype, page_size),
    )
    return Cost.estimate(
        device,
        needs.mesh,
        num_layers=spec.num_layers,
        num_weights=sum(shard.size for shard in shards),
        weight_bytes=sum(shard.size * shard.dtype.itemsize for shard in shards),
        expert_weights=sum(shard.size for shard in shards if router and shard.ndim == 3),
        chosen=router.top_k / router.num_experts if router else 1.0,
        token_bytes=sum(capacity.token_bytes(layout, page_size, cache_dtype, needs.mesh)),
        has_kernels=all(name == "pallas" for name, _ in choices),
        state_bytes=capacity.state_bytes(layout, cache_dtype, needs.mesh),
    )


def implementation_by_layer(
    spec: CacheSpec, q_dtype: DTypeLike, pool_dtype: DTypeLike, page_size: int
) -> list[tuple[str, str]]:
    """What will run each layer that attends, and why."""
    return [
        default_implementation(
            q_dtype=q_dtype,
            pool_dtype=pool_dtype,
            head_dim=layer.head_dim,
            page_size=page_size,
            latent_dim=layer.latent_dim,
            value_dim=layer.value_dim,
        )
        for layer in spec.layers
        if not layer.state
    ]


def _divided(
    pages: int, tables: list[TableSizes], most: list[int], token_bytes: list[int]
) -> tuple[int, int | None]:
    """Shares the memory of `pages` in every layer between the first table and the others.

    Short rows fill all tables alike and long ones mostly the first, and either may come. So the
    first gets what the others can never use, and where memory is short, up to a quarter of theirs.
    """
    if len(tables) == 1:
        return pages, None
    ratio = sum(token_bytes[1:]) / token_bytes[0]
    given_up = min(pages // 4, int((most[0] - pages) / ratio))
    one_row = tables[1].pages_to_hold(tables[1].max_seq_len)
    window_pages = min(most[1], pages, max(pages - given_up, one_row))
    return min(most[0], pages + int((pages - window_pages) * ratio)), window_pages


def default_num_states(device: jax.Device, *, state_bytes: int, rows: int) -> int:
    """Up to half of the cache's share of free memory, for the rows and for their prefixes.

    On a GPU they get up to three quarters, if every row and a few prefixes need that to have one.
    """
    free, count = capacity.free_bytes(device), max(_STATES_FOR_A_ROW * rows, _FEWEST_STATES)
    if is_host := device.platform == "cpu" or free is None:
        count = min(count, max(_USUAL_HOST_BYTES // state_bytes, 2 * rows))
    if free is not None:
        share = _SHARE_OF_HOST if is_host else _SHARE_OF_ACCELERATOR
        room = int(share * free) // state_bytes
        needed = 0 if is_host else min(rows + rows // 8, room * 3 // 4)
        count = min(count, max(room // 2, needed))
    return max(count, 1)


def default_num_pages(
    device: jax.Device,
    *,
    page_bytes: int,
    step_bytes: int,
    row_pages: int,
    most: int,
    taken: int = 0,
) -> int:
    """A share of the device's free memory, but no more than the `most` that the rows can fill.

    `step_bytes` is what the largest step needs beside the pool, and states have `taken` a part.
    """
    free = capacity.free_bytes(device)
    if device.platform == "cpu" or free is None:
        pages = max(_USUAL_HOST_BYTES // page_bytes, row_pages)
        if free is not None:
            pages = min(pages, int(_SHARE_OF_HOST * free - taken) // page_bytes)
    elif free - step_bytes - taken < page_bytes:
        raise MemoryError(
            f"{device} has {capacity.format_bytes(max(free - taken, 0))} free beside the weights"
            f"{' and the states' * bool(taken)}, and a step needs "
            f"about {capacity.format_bytes(step_bytes)}, which leaves nothing for the cache. "
            "Lower max_seqs or max_batch_tokens."
        )
    else:
        pages = (min(int(_SHARE_OF_ACCELERATOR * free), free - step_bytes) - taken) // page_bytes
    return max(min(pages, most), 1)
