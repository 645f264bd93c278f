"""A latent pool is repeated on every device, and the query heads are divided."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from pkvjax import LatentPages, copy_blocks, paged_attention, swap_blocks, write_kv
from pkvjax._sharding import Split
from pkvjax.pages.move import move_tokens
from tests.attention.test_gradients import check_gradients, cotangents
from tests.cases import F32, LatentCase, Shape, every_option, make_case
from tests.marks import quick_only
from tests.pages.mixed import MOVES, assert_same, kept_indices, mixed_pools
from tests.sharding.meshes import AUTO, EXPLICIT, collectives, cpu_mesh, put, split_pool

SHAPE = Shape(3, 9, 8, max_kv_len=32, kv_heads=1, group=20, head_dim=24, page_size=8, dtype=F32)
SRC, DST = np.array([1, 2, -1]), np.array([2, 5, 0])


def latent_case():
    options = every_option(SHAPE, window=20)
    return LatentCase.of(make_case(SHAPE, [29, 0, 11], [7, 0, 1], **options), 16)


def heads_per_device(out):
    return out.addressable_shards[0].data.shape[1]


def test_a_pool_is_created_whole_on_each_device():
    mesh = cpu_mesh(AUTO, model=8)
    pages = LatentPages.create(num_pages=3, page_size=4, latent_dim=8, rope_dim=2, mesh=mesh)
    assert [shard.data.shape for shard in pages.data.addressable_shards] == [(3, 4, 10)] * 8


@pytest.mark.parametrize("kind", quick_only([EXPLICIT], [EXPLICIT, AUTO]), ids=str)
def test_in_a_jit_of_the_users(kind):
    case, mesh = latent_case(), cpu_mesh(kind, a=2, b=4)
    new = case.q[:, 0]

    def step(q, pages, new, batch):
        out = paged_attention(q, pages, batch, return_lse=True, **case.options)
        return out, write_kv(pages, new[:, :16], new[:, 16:], batch)

    args = put(case.q, mesh, None, "b"), put(case.pages, mesh), new, case.batch
    compiled = jax.jit(step).lower(*args).compile()
    assert collectives(compiled) == []
    (out, lse), written = compiled(*args)
    case.check(out, lse)
    assert heads_per_device(out) == 5 and written.data.is_fully_replicated
    assert_same(written, write_kv(case.pages, new[:, :16], new[:, 16:], case.batch))


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "heads"), [(4, 5), (8, 20)])
def test_eagerly_the_model_axis_divides_the_heads_if_it_can(devices, heads):
    case = latent_case()
    pages = put(case.pages, cpu_mesh(AUTO, model=devices))
    out = paged_attention(case.q, pages, case.batch, **case.options)
    case.check(out)
    assert heads_per_device(out) == heads


@pytest.mark.parametrize("call", quick_only(["shard_map"], ["shard_map", "direct"]))
def test_the_pools_gradient_is_summed_over_the_devices(call):
    case, mesh = latent_case(), cpu_mesh(EXPLICIT, model=4)
    case.options = {"scale": 0.3, "window": 20}

    def attend(q, pages):
        return paged_attention(q, pages, case.batch, return_lse=True, **case.options)

    def as_a_model_does(*args):
        split = Split.of_mesh(mesh)
        return split.run(attend, args, split.head_specs(args), split.spec(1))

    @jax.jit
    def gradients(q, pages, d_results):
        return jax.vjp(attend if call == "direct" else as_a_model_does, q, pages)[1](d_results)

    q, d_results = put((case.q, cotangents(case)), mesh, None, "model")
    d_q, d_pages = gradients(q, put(case.pages, mesh), d_results)
    check_gradients(case, {"q": d_q, "pool": d_pages.data})
    assert heads_per_device(d_q) == 5 and d_pages.data.is_fully_replicated


def on_mesh(pools, mesh):
    return put(pools[0], mesh), *split_pool(pools[1:], mesh, "model")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [EXPLICIT, AUTO], ids=str)
def test_pools_of_every_kind_move_together_with_no_collective(kind):
    def moves(pools, others):
        pools = swap_blocks(others, copy_blocks(pools, SRC, DST), DST, SRC)
        return move_tokens(pools, MOVES, kept_indices(3))

    plain = mixed_pools(0), mixed_pools(1)
    args = [on_mesh(pools, cpu_mesh(kind, model=2)) for pools in plain]
    compiled = jax.jit(moves).lower(*args).compile()
    assert collectives(compiled) == []
    got = compiled(*args)
    assert_same(got, moves(*plain))
    assert [data.is_fully_replicated for data in jax.tree.leaves(got)] == [True, False, False]


def test_pools_of_every_kind_swap_to_the_host_and_back():
    plain = mixed_pools(0)
    pools = on_mesh(plain, cpu_mesh(AUTO, model=2))
    pinned = jax.tree.map(lambda x: x.sharding.with_memory_kind("pinned_host"), pools)
    host, want = jax.device_put(pools, pinned), copy_blocks(plain, SRC, DST)
    for source, target in ((pools, host), (host, pools)):
        got = swap_blocks(source, target, SRC, DST)
        assert_same(got, want)
        for new, old in zip(jax.tree.leaves(got), jax.tree.leaves(target), strict=True):
            assert new.sharding.is_equivalent_to(old.sharding, old.ndim)


@pytest.mark.parametrize("spec", [P("x"), P(None, None, "x")], ids=str)
def test_a_divided_latent_pool_is_refused(spec):
    pages = put(mixed_pools(0)[0], cpu_mesh(AUTO, x=2), *spec)
    with pytest.raises(ValueError, match="latent pool, so it must be repeated"):
        copy_blocks(pages, [0], [1])
