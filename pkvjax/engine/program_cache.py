"""Compiled programs, kept between runs in the user's cache folder.

JAX's own cache can only be turned on for the whole process. As there, a program is known by its
lowered code and by the machine, so no change to a model or to this library can find a stale one.
"""

import contextlib
import copyreg
import gzip
import hashlib
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.experimental.layout import Layout
from jaxlib import version as jaxlib_version
from jaxlib import xla_client

MAX_BYTES = 2**31  # beyond this, those that were used longest ago are removed

# JAX compares this by identity. With a copy of it in their types, the results of a loaded program
# would make `jit` compile again, and could not be carried through a loop.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))


def folder() -> Path | None:
    """None if JAX's settings turn caches off, or turn its own on."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return None
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return root / "pkvjax" / "programs" if root.is_absolute() else None


def path_of(lowered: jax.stages.Lowered, options: Any, device: jax.Device) -> Path | None:
    """Where the program belongs, once it is compiled with these options for this device."""
    if (parent := folder()) is None:
        return None
    machine = (
        jax.__version__,
        jaxlib_version.__version__,
        device.client.platform_version,
        device.id,
        xla_client.get_topology_for_devices([device]).fingerprint(),
        np.show_config("dicts")["SIMD Extensions"],  # a GPU's program has code for the host too
    )
    flags = [x for x in os.environ.items() if x[0] == "XLA_FLAGS" or x[0].startswith("MOSAIC_")]
    settings = options, sorted(flags), sorted(jax.config.values.items())
    return parent / hashlib.sha256(f"{machine}{settings}{lowered.as_text()}".encode()).hexdigest()


def load(path: Path, lowered: jax.stages.Lowered, device: jax.Device) -> jax.stages.Compiled | None:
    """None if the file is missing or damaged."""
    try:
        name, _, data = gzip.decompress(path.read_bytes()).partition(b"\n")
    except (OSError, EOFError, zlib.error):
        return None
    if name != path.name.encode():
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return serialize_executable.deserialize_and_load(
        data, lowered.in_tree, lowered.out_tree, device.client, [device]
    )


def store(path: Path, compiled: jax.stages.Compiled) -> None:
    """Does nothing if the folder cannot be written."""
    data = path.name.encode() + b"\n" + serialize_executable.serialize(compiled)[0]
    with contextlib.suppress(OSError):
        # Whoever can write here can run code in this process.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(gzip.compress(data, compresslevel=1))
        Path(file.name).replace(path)
        _trim(path.parent)


def _trim(parent: Path) -> None:
    """Other threads and processes may move or remove any of the files meanwhile."""
    found, total = {}, 0
    for path in parent.iterdir():
        with contextlib.suppress(FileNotFoundError):
            found[path] = path.stat()
    for path in sorted(found, key=lambda path: found[path].st_mtime, reverse=True):
        total += found[path].st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
