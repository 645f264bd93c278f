"""Free memory, from made-up system files and a made-up CUDA driver."""

import types

import jax
import pytest

from pkvjax.cache import free_memory
from pkvjax.cache.capacity import free_bytes

V1, V2 = "sys/fs/cgroup/memory/", "sys/fs/cgroup/"


@pytest.mark.parametrize(
    ("files", "want"),
    [
        ({}, 10240),
        ({V2 + "memory.max": "max"}, 10240),
        ({V2 + "memory.max": "99999", V2 + "memory.current": "1"}, 10240),
        ({V2 + "memory.max": "900", V2 + "memory.current": "950"}, 0),
        (
            {
                "proc/self/cgroup": "0::/job/step",
                V2 + "job/step/memory.max": "max",
                V2 + "job/memory.max": "900",
                V2 + "job/memory.current": "500",
                V2 + "job/memory.stat": "anon 200\ninactive_file 250\nactive_file 50",
            },
            700,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/other\n4:memory:/job",
                V1 + "memory.limit_in_bytes": "9223372036854771712",
                V1 + "job/memory.limit_in_bytes": "900",
                V1 + "job/memory.usage_in_bytes": "500",
                V1 + "job/memory.stat": "inactive_file 1\ntotal_inactive_file 100",
            },
            500,
        ),
    ],
)
def test_a_host_has_no_more_than_its_container(files, want, tmp_path, monkeypatch):
    for name, text in (files | {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable:  10 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(free_memory, "_ROOT", tmp_path)
    assert free_bytes(jax.devices("cpu")[0]) == want


class Driver:
    """A card with 100 bytes that no process holds."""

    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append(name)
            if name == "cuMemGetInfo_v2":
                arguments[0]._obj.value = 100
            return 0

        return call


@pytest.mark.parametrize(
    ("preallocate", "stats", "want", "asks_driver"),
    [
        ("", {"bytes_limit": 750, "bytes_in_use": 50}, 700, False),
        ("", {"bytes_limit": 750, "bytes_in_use": 50, "pool_bytes": 749}, 700, False),
        ("false", {"bytes_limit": 750, "bytes_in_use": 50}, 100, True),
        ("false", {"bytes_limit": 750, "bytes_in_use": 50, "pool_bytes": 80}, 130, True),
        ("false", {"bytes_limit": 750, "bytes_in_use": 50, "pool_bytes": 700}, 700, True),
        ("", None, 100, True),
    ],
)
def test_a_gpu_that_other_processes_share(preallocate, stats, want, asks_driver, monkeypatch):
    driver = Driver()
    monkeypatch.setattr(free_memory, "_driver", lambda: driver)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", preallocate)
    gpu = types.SimpleNamespace(platform="gpu", local_hardware_id=0, memory_stats=lambda: stats)
    assert free_bytes(gpu) == want
    undone = ["cuCtxPopCurrent_v2", "cuDevicePrimaryCtxRelease_v2"]
    assert driver.calls[-2:] == (undone if asks_driver else [])


@pytest.mark.gpu
def test_the_driver_knows_this_card():
    array = jax.block_until_ready(jax.numpy.zeros(2**20))
    assert 2**20 < free_memory._on_card(array.device) < 2**40
