"""How large a cache may be, and how its pages are being used."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Bool, Int

from pkvjax._checks import INT32_MAX, is_concrete
from pkvjax._sharding import num_shards
from pkvjax.cache import free_memory
from pkvjax.cache.table import PageTable, pages_for

MAX_SEQ_LEN = 2**28
MAX_TABLE_ENTRIES = 2**28
MAX_PAGES = 2**28


def check_limits(*, num_pages: int, max_seqs: int, max_seq_len: int, page_size: int) -> None:
    """Refuses sizes at which an int32 slot, length or index into the table would overflow."""
    entries = max_seqs * pages_for(max_seq_len, page_size)
    for what, value, limit in (
        ("num_pages", num_pages, MAX_PAGES),
        ("num_pages * page_size", num_pages * page_size, INT32_MAX),
        ("max_seq_len", max_seq_len, MAX_SEQ_LEN),
        ("max_seqs * max_seq_len / page_size", entries, MAX_TABLE_ENTRIES),
    ):
        if value > limit:
            raise ValueError(f"{what} is {value}, past the limit of {limit}. Make it smaller.")


def page_bytes(
    num_layers: int, num_kv_heads: int, head_dim: int, dtype: DTypeLike, page_size: int
) -> int:
    """The size of one page over all layers."""
    return num_layers * 2 * num_kv_heads * page_size * head_dim * jnp.dtype(dtype).itemsize


def check_memory(num_pages: int, page_bytes: int, fix: str, mesh: Mesh | None = None) -> None:
    """Refuses a cache that its devices cannot hold. A trace allocates nothing."""
    probe = jax.device_put(0)
    if not is_concrete(probe):
        return
    device = min(probe.devices() if mesh is None else mesh.local_devices, key=lambda d: d.id)
    page_bytes //= num_shards(mesh)
    available = free_bytes(device)
    if available is not None and num_pages * page_bytes > available:
        raise MemoryError(
            f"The cache needs {format_bytes(num_pages * page_bytes)} ({num_pages} pages of "
            f"{format_bytes(page_bytes)}){'' if mesh is None else ' on each device'}, but "
            f"{device} has {format_bytes(available)} available, "
            f"enough for {available // page_bytes} pages. {fix}"
        )


def free_bytes(device: jax.Device) -> int | None:
    """What this process can still allocate on `device`, or None if there is no telling."""
    return free_memory.on_host() if device.platform == "cpu" else free_memory.on_accelerator(device)


def format_bytes(count: int) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min(max(count.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{count / 1024**power:.1f}".removesuffix(".0") + f" {units[power]}"


class Usage(NamedTuple):
    """The state of every page. A page is exactly one of used, cached and empty."""

    holders: Int[np.ndarray, " pages"]  # how many rows list it
    published: Bool[np.ndarray, " pages"]

    @classmethod
    def of(cls, table: PageTable) -> "Usage":
        listed, published = jax.device_get((table.block_tables, table.published))
        holders = np.bincount(listed[listed >= 0], minlength=table.num_pages)
        return cls(holders, published)

    @property
    def used(self) -> Bool[np.ndarray, " pages"]:
        return self.holders > 0

    @property
    def shared(self) -> Bool[np.ndarray, " pages"]:
        return self.holders > 1

    @property
    def cached(self) -> Bool[np.ndarray, " pages"]:
        """Listed by no row, but holding a published prefix until the page is needed."""
        return self.published & ~self.used

    @property
    def empty(self) -> Bool[np.ndarray, " pages"]:
        return ~self.published & ~self.used

    def __str__(self) -> str:
        return (
            f"{self.used.sum()} used ({self.shared.sum()} shared), "
            f"{(~self.used).sum()} free ({self.cached.sum()} cached)"
        )
