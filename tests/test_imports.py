"""What the package imports. import-linter checks the order of its own layers, in `make lint`."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from tests.kernels.backends import needs_kernels

ROOT = Path(__file__).parents[1]
MOSAIC = "jax.experimental.mosaic.gpu."
MOSAIC_PRIVATE = ROOT / "pallas_kernels" / "common" / "mosaic_private.py"

USE_THE_LOWER_LAYERS = """
import sys
import jax
import jax.numpy as jnp
from pkvjax import (
    Batch, CacheSpec, KVCache, KVPages, LatentPages, OutOfPagesError, Sampling, beam_search,
    copy_blocks, generate, merge_attention, paged_attention, swap_blocks, write_kv,
)

def model(tokens, cache, batch):
    x = jnp.eye(4)[tokens][:, None]
    cache = cache.write(0, x, x, batch)
    return jnp.resize(paged_attention(x, *cache.view(0, batch)), (2, 4)), cache

def decode(prompts, lengths):
    cache = KVCache.create(CacheSpec(1, 1, 1, 4), num_pages=4, max_seqs=2, max_seq_len=8)
    options = {"max_new_tokens": 2, "cache": cache}
    return (
        generate(model, prompts, lengths, **options),
        beam_search(model, prompts, lengths, num_beams=2, **options),
    )

# Tracing runs all of our code, and spares the time to compile it.
jax.eval_shape(decode, jnp.ones((1, 2), int), jnp.full(1, 2))
print(*sys.modules)
"""


def test_the_lower_layers_work_without_loading_model_libraries():
    command = [sys.executable, "-c", USE_THE_LOWER_LAYERS]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    loaded = set(result.stdout.split())
    assert "pkvjax.attention.api" in loaded
    assert not loaded & {"flax", "huggingface_hub", "matplotlib", "torch", "transformers"}


READ_A_CONFIG = """
import importlib.util, sys
from pkvjax import CacheSpec

for _ in range(2):
    assert CacheSpec.from_config({"model_type": "qwen3"}).num_layers == 32
assert not {"torch", "transformers"} & sys.modules.keys()
assert importlib.util.find_spec("torch")
"""


@pytest.mark.slow
def test_an_installed_torch_is_not_imported_and_the_program_can_still_have_it(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    (tmp_path / "read.py").write_text(READ_A_CONFIG)
    result = subprocess.run([sys.executable, tmp_path / "read.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def private_uses(source):
    """The private names of JAX in some code: dotted paths, and keywords of JAX's functions."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    paths = set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported[alias.asname or alias.name] = prefix + alias.name
            paths.add(prefix + alias.name)

    def path_of(node):
        if isinstance(node, ast.Attribute):
            return f"{path_of(node.value)}.{node.attr}"
        if isinstance(node, ast.Call):
            return path_of(node.func)
        return imported.get(node.id, node.id) if isinstance(node, ast.Name) else ""

    def is_jax(path):
        return path.split(".")[0] in ("jax", "jaxlib")

    paths |= {path_of(node) for node in nodes if isinstance(node, ast.Attribute)}
    # Mosaic GPU exports what is public of its `utils` under its own name.
    private = re.compile(rf"\._[a-z]|^{MOSAIC}utils\.")
    calls = [node for node in nodes if isinstance(node, ast.Call) and is_jax(path_of(node))]
    keywords = {keyword.arg or "" for call in calls for keyword in call.keywords}
    return {path for path in paths if is_jax(path) and private.search(path)} | {
        keyword for keyword in keywords if keyword.startswith("_")
    }


@pytest.mark.parametrize(
    "source",
    [
        "from jax._src import core",
        "from jax.numpy import _private",
        "import jax.numpy as jnp; jnp.zeros(1)._value",
        "from jax.experimental.mosaic import gpu as mgpu; mgpu.utils.memref_ptr(x)",
        "from jax.experimental.mosaic import gpu as mgpu; mgpu.FragmentedArray(_registers=x)",
    ],
)
def test_private_uses_are_found(source):
    assert private_uses(source)


def test_only_one_file_uses_private_names_of_jax():
    files = [*ROOT.glob("pkvjax/**/*.py"), *ROOT.glob("pallas_kernels/**/*.py")]
    users = [file for file in files if private_uses(file.read_text(encoding="utf-8"))]
    assert users == [MOSAIC_PRIVATE]


@needs_kernels
def test_that_file_checks_for_each_of_them():
    from pallas_kernels.common.mosaic_private import NEEDED

    checked = {MOSAIC + path for path in NEEDED}.union(*NEEDED.values())
    assert private_uses(MOSAIC_PRIVATE.read_text(encoding="utf-8")) <= checked


@needs_kernels
def test_that_file_checks_for_the_members_of_mosaics_arrays_and_layouts():
    """They have no underscore, and the source does not show an object's type. So go by name."""
    from pallas_kernels.common.mosaic_private import NEEDED, mgpu

    classes = mgpu.FragmentedArray, mgpu.TiledLayout, mgpu.fragmented_array.Tiling
    members = {name for each in classes for name in (*dir(each), *each.__dataclass_fields__)}
    members -= {*dir(jax.Array), *dir(jax.lax), *dir(jax.numpy), "bitcast", "select"}  # MLIR's
    sources = (file.read_text(encoding="utf-8") for file in ROOT.glob("pallas_kernels/**/*.py"))
    trees = [ast.parse(source) for source in sources if "mgpu." in source]
    used = {x.attr for tree in trees for x in ast.walk(tree) if isinstance(x, ast.Attribute)}
    checked = {path.split(".")[-1] for path in NEEDED}.union(*NEEDED.values())
    assert "thread_idxs" in used & members and used & members <= checked
