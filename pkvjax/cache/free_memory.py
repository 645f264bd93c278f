"""How much memory a device can still give this process."""

import ctypes
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import jax

_ROOT = Path("/")
_UNLIMITED = 2**62
# For each version of cgroups: a line of /proc/self/cgroup, the mount, and a group's limit and use.
_CGROUPS = (
    (r"^0::/(.*)", "sys/fs/cgroup", "memory.max", "memory.current"),
    (
        r"\bmemory\b.*?:/(.*)",
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
    ),
)


def on_accelerator(device: jax.Device) -> int | None:
    """What JAX's allocator may still take, less whatever of that other processes hold."""
    stats = device.memory_stats() or {}
    if not stats.get("bytes_limit"):
        return _on_card(device)
    limit, used = stats["bytes_limit"], stats["bytes_in_use"]
    preallocates = os.getenv("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower() not in ("false", "0")
    reserved = max(stats.get("pool_bytes") or (limit if preallocates else 0), used)
    if reserved >= 0.99 * limit or (unreserved := _on_card(device)) is None:
        return limit - used
    return min(limit, reserved + unreserved) - used


def on_host() -> int | None:
    """What the system could free without swapping, within any container's limit."""
    amounts = list(_within_cgroups())
    if available := re.search(r"MemAvailable:\s*(\d+) kB", _read(_ROOT / "proc/meminfo")):
        amounts.append(1024 * int(available[1]))
    elif hasattr(os, "sysconf"):
        amounts.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(amounts, default=None)


def _within_cgroups() -> Iterator[int]:
    """The room in this process's group and in each one above it. Cached files can be evicted."""
    membership = _read(_ROOT / "proc/self/cgroup")
    for line, mount, limit_file, usage_file in _CGROUPS:
        found = re.search(line, membership, re.MULTILINE)
        group = PurePosixPath(found[1] if found else "")
        for folder in (_ROOT / mount / path for path in (group, *group.parents)):
            if (limit := _read(folder / limit_file)).isdigit() and int(limit) < _UNLIMITED:
                stat = dict(re.findall(r"(\w+) (\d+)", _read(folder / "memory.stat")))
                cached = sum(
                    int(stat.get(f"total_{name}", stat.get(name, 0)))
                    for name in ("active_file", "inactive_file")
                )
                used = max(int(_read(folder / usage_file) or 0) - cached, 0)
                yield max(int(limit) - used, 0)


def _read(path: Path) -> str:
    """The text of a file that only some systems have, or show to this user."""
    return path.read_text().strip() if os.access(path, os.R_OK) else ""


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _on_card(device: jax.Device) -> int | None:
    """What no process holds, from the CUDA driver, in the context that XLA has already made."""
    ordinal = getattr(device, "local_hardware_id", None)
    if device.platform != "gpu" or ordinal is None or (cuda := _driver()) is None:
        return None
    card, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    # Each call returns 0 when it succeeds.
    if cuda.cuDeviceGet(ctypes.byref(card), ordinal):
        return None
    if cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), card):
        return None
    if not (failed := cuda.cuCtxPushCurrent_v2(context)):
        failed = cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
    cuda.cuDevicePrimaryCtxRelease_v2(card)
    return None if failed else free.value
