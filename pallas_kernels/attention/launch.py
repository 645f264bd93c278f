"""The entry point, which schedules the work, runs a kernel, and combines the splits."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from pallas_kernels.attention import tuning
from pallas_kernels.attention.problem import Inputs, Outputs, Problem
from pallas_kernels.attention.schedule.build import build
from pallas_kernels.common import target
from pallas_kernels.common.modes import default_dtypes
from pallas_kernels.common.shard_map import on_own_device


def paged_attention(
    q: Float[Array, "tokens q_heads head_dim"],
    pool: Float[Array, "pages 2 kv_heads page_size head_dim"],
    block_tables: Int32[Array, "rows width"],
    kv_lens: Int32[Array, "rows"],
    q_lens: Int32[Array, "rows"],
    *,
    max_q_len: int,
    scale: float | Float[Array, ""],
    window: int | None,
    soft_cap: float | None,
    alibi_slopes: Float[Array, "q_heads"] | None,
    sinks: Float[Array, "q_heads"] | None,
    k_scale: Float[Array, "kv_heads"] | None,
    v_scale: Float[Array, "kv_heads"] | None,
    return_lse: bool,
) -> tuple[Float[Array, "tokens q_heads head_dim"], Float[Array, "tokens q_heads"] | None]:
    """Attends over pages. The caller has checked the shapes and asked `why_unsupported`."""
    tokens, q_heads, head_dim = q.shape
    pages, _, kv_heads, page_size, _ = pool.shape
    width = block_tables.shape[1]
    static_scale = isinstance(scale, int | float) and k_scale is None
    problem = Problem(
        rows=len(block_tables),
        tokens=tokens,
        kv_heads=kv_heads,
        group=q_heads // kv_heads,
        head_dim=head_dim,
        pages=pages,
        page_size=page_size,
        width=width,
        max_q_len=max(min(max_q_len, tokens), 1),
        dtype=q.dtype,
        fp8=pool.dtype != q.dtype,
        scale=float(scale) if static_scale else None,
        window=None if window is None or window >= width * page_size else window,
        soft_cap=soft_cap,
        alibi=alibi_slopes is not None,
    )
    scales = None
    if not static_scale:
        scales = jnp.broadcast_to(scale if k_scale is None else scale * k_scale, (kv_heads,))
    per_head = jax.tree.map(lambda x: x.astype(jnp.float32), (scales, v_scale, alibi_slopes, sinks))
    gpu = target.current_target()
    if gpu is None:
        raise ValueError("The kernels need an NVIDIA GPU as the default device.")
    tiling = tuning.choose(problem, gpu)
    launch = functools.partial(_launch, problem, tiling, gpu.has_wgmma, return_lse)
    # The kernels address whole buffers, so `vmap` runs them once for each member.
    return jax.custom_batching.sequential_vmap(functools.partial(on_own_device, launch))(
        q, pool, block_tables, kv_lens, q_lens, per_head
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
@default_dtypes()
def _launch(
    problem: Problem,
    tiling: tuning.Tiling,
    has_wgmma: bool,
    return_lse: bool,
    q: Array,
    pool: Array,
    block_tables: Array,
    kv_lens: Array,
    q_lens: Array,
    per_head: tuple[Array | None, ...],
) -> tuple[Array, Array | None]:
    # Imported late: they name parts of Mosaic GPU that older versions of JAX lack.
    from pallas_kernels.attention import combine, hopper, portable

    work, partials = build(problem, tiling, block_tables, kv_lens, q_lens)
    queries, dim = problem.tokens * problem.q_heads, problem.head_dim
    inputs = Inputs(
        q.reshape(queries, dim),
        pool.reshape(-1, problem.page_size, dim),
        block_tables.reshape(-1),
        work,
        *per_head,
    )
    out_types = Outputs(
        out=jax.ShapeDtypeStruct((queries, dim), q.dtype),
        lse=jax.ShapeDtypeStruct((queries,), jnp.float32) if return_lse else None,
        partial_out=jax.ShapeDtypeStruct((partials, dim), jnp.float32),
        partial_lse=jax.ShapeDtypeStruct((partials,), jnp.float32),
    )
    outputs = (hopper if has_wgmma else portable).run(problem, tiling, inputs, out_types)
    out, lse = combine.run(problem, tiling, work, outputs)
    return out.reshape(q.shape), None if lse is None else lse.reshape(q.shape[:2])
