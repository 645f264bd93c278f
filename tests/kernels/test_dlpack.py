"""A pool crosses to FlashInfer's XQA kernel as it is."""

import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import Batch, KVPages, paged_attention, write_kv


@pytest.mark.gpu
def test_xqa_gives_our_result_on_our_pool():
    torch, flashinfer = pytest.importorskip("torch"), pytest.importorskip("flashinfer")
    rng, lengths = np.random.default_rng(0), np.int32([250, 13, 129])
    tables = rng.permutation(48).reshape(3, 16).astype(np.int32)
    q = jnp.asarray(rng.standard_normal((3, 32, 128)), jnp.bfloat16)
    k, v = jnp.asarray(rng.standard_normal((2, lengths.sum(), 8, 128)), jnp.bfloat16)
    pages = KVPages.create(
        num_pages=48, page_size=16, num_kv_heads=8, head_dim=128, dtype=jnp.bfloat16
    )
    pages = write_kv(pages, k, v, Batch.create(tables, lengths, lengths))
    batch = Batch.create(tables, lengths)
    ours = np.asarray(paged_attention(q, pages, batch, implementation="pallas"), np.float32)

    q, pool, tables, lengths = map(
        torch.from_dlpack, (q, pages.data, batch.block_tables, batch.kv_lens)
    )
    assert pool.data_ptr() == pages.data.unsafe_buffer_pointer()
    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")
    theirs = flashinfer.decode.xqa_batch_decode_with_kv_cache(
        q, pool, workspace, tables, lengths, 256, 128**-0.5, 1.0, kv_layout="HND"
    )
    # Each side rounds its weights and its output to bfloat16, which keeps 8 bits.
    np.testing.assert_allclose(theirs.float().cpu().numpy(), ours, rtol=2**-7, atol=2**-7)
