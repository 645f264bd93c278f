"""What the package imports. import-linter checks the order of its own layers, in `make lint`."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

LIST_MODULES = """
import sys, pkvjax
print(*sys.modules)
from pkvjax import (
    Batch, KVCache, KVPages, OutOfPagesError, Sampling, beam_search, copy_blocks, generate,
    merge_attention, paged_attention, swap_blocks, write_kv,
)
print(*sys.modules)
"""


def test_neither_the_package_nor_its_lower_layers_load_model_libraries():
    command = [sys.executable, "-c", LIST_MODULES]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    package, lower_layers = (set(line.split()) for line in result.stdout.splitlines())
    assert "pkvjax" in package and "pkvjax.attention.api" in lower_layers
    assert not (package | lower_layers) & {"flax", "matplotlib", "torch", "transformers"}


def test_the_source_uses_nothing_private_of_jax():
    files = [*ROOT.glob("pkvjax/**/*.py"), *ROOT.glob("pallas_kernels/**/*.py")]
    private = re.compile(r"\bjax(lib)?(\.\w+)*\._[a-z]|from jax\S* import _[a-z]")
    assert files and private.search("from jax._src import core")
    assert [file for file in files if private.search(file.read_text(encoding="utf-8"))] == []
