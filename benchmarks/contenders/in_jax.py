"""The contenders that run in JAX: pkvjax, and cuDNN's paged attention. A launch is one `jit`."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import pkvjax
from benchmarks import timing
from benchmarks.contenders import Measure, check
from benchmarks.workloads import Case, logarithmic_bias
from pallas_kernels.common import target

_SHORT_CALL = 15e-6  # below this the host's jitter is as long as the call


class Step(NamedTuple):
    """What all layers are given. It is traced, as in a model."""

    q: Any
    d_out: Any
    table: Any
    kv_lens: Any
    q_lens: Any
    mask: dict[str, Any]


# One layer's call on its pool. Returns the results by the names of `check.take_sample`.
Layer = Callable[[Step, Any], dict[str, Any]]


def default(case: Case) -> Measure:
    with contextlib.ExitStack() as stack:
        if case.portable:
            gpu = dataclasses.replace(target.current_target(), has_wgmma=False)
            stack.enter_context(mock.patch.object(target, "current_target", lambda: gpu))
        kernel = "paged_attention" if jax.default_backend() == "gpu" else None
        return _prepare(case, _pkvjax_layer(case), kernel=kernel)


def rescheduled(case: Case) -> Measure:
    """Every layer builds the schedule anew, which shows what that costs. It is slow to compile."""
    case = dataclasses.replace(case, layers=min(case.layers, 8))
    return _prepare(case, _pkvjax_layer(case), hidden=Step._fields)


def xla(case: Case) -> Measure:
    """The XLA implementation, which is slow enough to need one layer only."""
    case = dataclasses.replace(case, layers=1)
    return _prepare(case, _pkvjax_layer(case, implementation="xla"))


def cudnn(case: Case) -> Measure:
    from jax._src.cudnn import fused_attention_stablehlo as fused

    rows = len(case.q_lens)
    mask = fused.MaskType.PADDING if case.is_decode else fused.MaskType.PADDING_CAUSAL

    def layer(step: Step, pool: tuple[Any, Any]) -> dict[str, Any]:
        q, table = step.q.reshape(rows, -1, *case.q_shape[1:]), step.table[:, None, :, None]
        out = fused.paged_attention(
            q, *pool, step.q_lens, step.kv_lens, table, table,
            scale=case.scale, mask_type=mask,
        )  # fmt: skip
        return {"out": out.reshape(case.q_shape)}

    return _prepare(case, layer, layout=lambda pool: tuple(pool.transpose(1, 0, 3, 2, 4)))


def limits() -> Callable[[], dict[str, Any]]:
    """Compiles the measurement of the card's limits, by making it once."""

    def measure() -> dict[str, Any]:
        timing.memory_bandwidth.cache_clear()
        timing.matmul_rate.cache_clear()
        rates = {"bytes": timing.memory_bandwidth(), "operations": timing.matmul_rate()}
        return {**timing.environment(), "limits": rates}

    measure()
    return measure


def probe() -> None:
    """Raises if this process can no longer use the device."""
    np.asarray(jax.device_put(np.ones(1)) + 1)


def _noise(key: Any, shape: tuple[int, ...]) -> Any:
    """Rounded from float32, as torch's is. Drawn in bfloat16, it would have only 128 values."""
    return jax.random.normal(key, shape).astype(jnp.bfloat16)


def _pkvjax_layer(case: Case, implementation: str | None = None) -> Layer:
    if implementation is None and jax.default_backend() == "gpu":
        implementation = "pallas"  # which raises where the default would fall back

    def attend(step: Step, q: Any, pool: Any) -> Any:
        batch = pkvjax.Batch.create(
            step.table,
            step.kv_lens,
            step.q_lens,
            num_tokens=len(q),
            max_q_len=max(case.q_lens) if case.bounded else None,
        )
        if case.tree:
            batch = batch.as_tree(step.mask["parents"])
        elif case.documents:
            batch = batch.with_key_range(*step.mask["key_range"])
        return pkvjax.paged_attention(
            q,
            pkvjax.LatentPages(pool, latent_dim=case.latent_dim)
            if case.latent_dim
            else pkvjax.KVPages(pool),
            batch,
            scale=case.scale,
            window=case.window,
            soft_cap=case.soft_cap,
            alibi_slopes=case.alibi_slopes,
            score_fn=functools.partial(logarithmic_bias, jnp) if case.log_bias else None,
            implementation=implementation,
        )

    def layer(step: Step, pool: Any) -> dict[str, Any]:
        if not case.backward:
            return {"out": attend(step, step.q, pool)}
        _, pullback = jax.vjp(functools.partial(attend, step), step.q, pool)
        return dict(zip(("d_q", "d_pool"), pullback(step.d_out), strict=True))

    return layer


def _prepare(
    case: Case,
    layer: Layer,
    *,
    layout: Callable[[Any], Any] = lambda pool: pool,
    hidden: tuple[str, ...] = ("q",),
    kernel: str | None = None,
) -> Measure:
    """Compiles all that a measurement runs, and puts nothing large on the device yet.

    `layout` converts a pool outside the timing. XLA cannot share work on the `hidden` fields of the
    step between layers. A very short call is timed by the profiler, from its `kernel`.
    """
    lengths = (np.int32(case.kv_lens), np.int32(case.q_lens))
    layer = jax.jit(layer)  # so that it is traced once

    def draw(seed: Any) -> tuple[Step, Any, dict[str, Any]]:
        keys = jax.random.split(jax.random.key(seed), 3)
        q, d_out, pool = map(_noise, keys, (case.q_shape, case.q_shape, case.pool_shape))
        pool = pool.astype(jnp.float8_e4m3fn) if case.fp8 else pool
        # The sample must come from the rounded arrays, whatever precision a fusion could keep.
        q, d_out, pool = jax.lax.optimization_barrier((q, d_out if case.backward else None, pool))
        inputs = {"q": q, "pool": pool} | ({"d_out": d_out} if case.backward else {})
        step = Step(q, d_out, *jax.tree.map(jnp.asarray, (case.table, *lengths, case.mask())))
        return step, layout(pool), check.take_sample(case, inputs)

    def launch(_: Any, step: Step, pools: list[Any]) -> list[Any]:
        results = [layer(step, pools[0])]
        for pool in pools[1:]:
            # The barrier makes each call wait for the one before, and costs nothing.
            own = {name: getattr(step, name) for name in hidden}
            results[-1], own = jax.lax.optimization_barrier((results[-1], own))
            results.append(layer(step._replace(**own), pool))
        return results

    draw = jax.jit(draw).lower(0).compile()
    step, pool, _ = draw.out_info
    start = time.perf_counter()
    result = jax.eval_shape(layer, step, pool)
    shapes = ([result] * case.layers, step, [pool] * case.layers)
    # A launch writes over the last one's results, so it allocates nothing.
    run = jax.jit(launch, donate_argnums=0, keep_unused=True).lower(*shapes).compile()
    compile_seconds = time.perf_counter() - start
    blank = jax.jit(lambda: {k: jnp.full_like(x, jnp.nan) for k, x in result.items()})
    blank = blank.lower().compile()
    take_sample = jax.jit(functools.partial(check.take_sample, case)).lower(result).compile()

    def measure() -> dict[str, float]:
        step, first_pool, sample = draw(0)
        pools = [first_pool, *(draw(seed)[1] for seed in range(1, case.num_pools))]
        pools, results = case.for_each_layer(pools), [blank() for _ in range(case.layers)]

        def launch() -> None:
            nonlocal results
            results = run(results, step, pools)

        def seconds_per_call() -> float:
            seconds = timing.seconds_per_launch(launch, lambda: jax.block_until_ready(results))
            return seconds / case.layers

        figures = {"microseconds": seconds_per_call() * 1e6, "compile_seconds": compile_seconds}
        if kernel and figures["microseconds"] < 2e6 * _SHORT_CALL:
            period = timing.kernel_period(kernel, seconds_per_call)
            if period < _SHORT_CALL:
                figures |= {"microseconds": period * 1e6, "by_wall_clock": figures["microseconds"]}
        sample = jax.device_get(sample | take_sample(results[-1]))
        return figures | {"error": check.checked_error(case, sample)}

    return measure
