"""`save_pretrained`: what it writes, and what it leaves when it fails."""

import errno
import json
import resource
import signal
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from pkvjax import CausalLM
from pkvjax.engine.loading import load
from pkvjax.hub import writing
from pkvjax.models import saving
from tests.engine.tiny_llm import CONFIG, save_checkpoint
from tests.marks import quick_only
from tests.models import tiny

WHOLE, SHARDED = 10**9, 40_000


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def bits(model):
    return [(x.dtype, np.asarray(x).tobytes()) for x in jax.tree.leaves(model)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def old(source):
    return CausalLM.from_pretrained(source)


@pytest.fixture(scope="module")
def new(old):
    return jax.tree.map(lambda x: -np.asarray(x), old)


@pytest.mark.parametrize("family", quick_only(["llama2", "phi3"], list(tiny.references())))
def test_every_family_is_saved_as_transformers_saved_it(family, tmp_path):
    model = CausalLM.from_pretrained(tiny.save(tmp_path / "source", family))
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config == tiny.references()[family]["config"]
    np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), tiny.tensors(family))
    assert bits(CausalLM.from_pretrained(tmp_path)) == bits(model)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_every_bit_pattern_survives_in_shards(old, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_CHUNK_ELEMENTS", 6000)
    rng = np.random.default_rng(0)
    model = jax.tree.map(
        lambda x: jax.device_put(rng.integers(2**16, size=x.shape, dtype=np.uint16).view(dtype)),
        old,
    )
    model.save_pretrained(str(tmp_path / "a" / "b"), max_shard_bytes=20_000)
    saved = files(tmp_path / "a" / "b")
    assert "model-00003-of-00004.safetensors" in saved
    assert json.loads(saved["config.json"])["dtype"] == jnp.dtype(dtype).name
    assert bits(CausalLM.from_pretrained(tmp_path / "a" / "b", dtype=dtype)) == bits(model)


def test_a_trained_model_keeps_the_tokenizer_of_a_source_that_is_gone(tmp_path):
    source = save_checkpoint(tmp_path)
    (source / "generation_config.json").write_text('{"eos_token_id": 7}')
    before, model = files(source), CausalLM.from_pretrained(source)
    for name in before:
        (source / name).unlink()
    jax.jit(lambda model: model)(nnx.clone(model)).save_pretrained(tmp_path)
    after = files(tmp_path)
    assert after.keys() == before.keys()
    assert all(after[name] == before[name] for name in before if "token" in name)
    assert load(tmp_path).eos_ids == {7}


def test_a_model_from_a_config_can_be_given_a_tokenizer(source, new, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("another model's")
    template = jax.eval_shape(lambda: CausalLM.from_config(CONFIG))
    model = jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(new))
    model.save_pretrained(tmp_path, tokenizer=source)
    assert files(tmp_path).keys() == files(source).keys()


def test_a_multimodal_gemma3_is_saved_as_its_text_model(tmp_path):
    weights = {f"language_model.{name}": x for name, x in tiny.tensors("gemma3").items()}
    outer = {"model_type": "gemma3", "text_config": tiny.references()["gemma3"]["config"]}
    model = CausalLM.from_pretrained(tiny.save(tmp_path, "gemma3", weights, **outer))
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "gemma3_text"
    again = CausalLM.from_pretrained(tmp_path)
    assert (jax.tree.structure(again), bits(again)) == (jax.tree.structure(model), bits(model))


def test_host_memory_holds_a_chunk_at_a_time(tmp_path):
    model = jax.eval_shape(lambda: CausalLM.from_config(CONFIG | {"vocab_size": 2**18}))
    model = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), model)
    tracemalloc.start()
    model.save_pretrained(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.3 * (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.parametrize("size", [WHOLE, SHARDED])
def test_a_full_disk_changes_nothing(old, new, size, tmp_path):
    old.save_pretrained(tmp_path, max_shard_bytes=size)
    before, limits = files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"Nothing in the folder has changed.*safetensors") as caught:
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
            new.save_pretrained(tmp_path, max_shard_bytes=size)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, files(tmp_path)) == (errno.EFBIG, before)


@pytest.mark.parametrize("first", [WHOLE, SHARDED])
@pytest.mark.parametrize("second", [WHOLE, SHARDED])
def test_a_kill_at_any_moment_leaves_one_save_whole(old, new, first, second, tmp_path, monkeypatch):
    """A process that is killed leaves the folder as it is after some rename or removal."""
    old.save_pretrained(tmp_path, max_shard_bytes=first)
    (tmp_path / ".unfinished-save-of-a-killed-process").mkdir()
    seen = []

    def watched(real):
        def call(*args, **options):
            real(*args, **options)
            seen.append([bits(old), bits(new)].index(bits(CausalLM.from_pretrained(tmp_path))))

        return call

    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, watched(getattr(Path, name)))
    new.save_pretrained(tmp_path, max_shard_bytes=second)
    assert (seen[0], seen[-1]) == (0, 1) and seen == sorted(seen)
    monkeypatch.undo()
    count = len(files(tmp_path))
    new.save_pretrained(tmp_path / "fresh", max_shard_bytes=second)
    assert count == len(files(tmp_path / "fresh"))


@pytest.mark.parametrize(("owner", "name"), [(writing.os, "fsync"), (Path, "replace")])
def test_an_interrupt_undoes_a_save_or_completes_it(old, new, owner, name, tmp_path, monkeypatch):
    old.save_pretrained(tmp_path)
    names, real = files(tmp_path).keys(), getattr(owner, name)

    def interrupted(*args):
        real(*args)
        monkeypatch.undo()
        signal.default_int_handler(signal.SIGINT, None)

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        new.save_pretrained(tmp_path)
    assert files(tmp_path).keys() == names
    assert bits(CausalLM.from_pretrained(tmp_path)) == bits(old if name == "fsync" else new)


def test_mistakes_are_named(old, source, tmp_path):
    with pytest.raises(NotADirectoryError, match=r"config\.json, which is a file"):
        old.save_pretrained(source / "config.json")
    with pytest.raises(TypeError, match="folder must be a path, got None"):
        old.save_pretrained(None)
    with pytest.raises(TypeError, match="max_shard_bytes must be an int"):
        old.save_pretrained(tmp_path, max_shard_bytes="5GB")
    with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json"):
        old.save_pretrained(tmp_path, tokenizer=tmp_path)
    with pytest.raises(TypeError, match="cannot be saved under jit"):
        jax.jit(lambda model: model.save_pretrained(tmp_path))(old)
    changed = nnx.clone(old)
    changed.value_head = nnx.Param(np.zeros(3))
    with pytest.raises(ValueError, match=r"model\.value_head has been added"):
        changed.save_pretrained(tmp_path)
    assert not files(tmp_path)
