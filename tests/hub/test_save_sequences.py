"""Random runs of loading, training and saving, over a few folders that hold other files too.

Each load must give the model that was saved or a clear refusal. The test keeps its own account of
what every folder holds, from which it also knows the calls that must not be refused.
"""

import contextlib
import json
import os
import random
import shutil
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pkvjax import CausalLM
from pkvjax.hub import origin, pretrained
from tests.engine.tiny_llm import END, save_checkpoint
from tests.marks import quick_only

RUNS = [(seed, 60) for seed in range(1, 7)]
OTHERS = {
    "notes.txt": b"mine",
    "vocab.json": b"{}",
    "merges.txt": b"a b",
    "backup.safetensors": b"weights",
    "model-00001-of-00007.safetensors": b"weights",
    "logs/config.json": b"{}",
}
# For each source: its files besides those of the tiny checkpoint, and its end tokens.
SOURCES = {
    "plain": ({}, (END,)),
    "chat": (
        {"chat_template.jinja": "chat", "generation_config.json": '{"eos_token_id": 3}'},
        (3,),
    ),
}


class Facts(NamedTuple):
    """All that tells one model from another."""

    source: str
    weights: bytes
    lora: tuple | None


def facts(model, source):
    weights, lora = (
        b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(nnx.state(model, kind)))
        for kind in (nnx.Not(nnx.LoRAParam), nnx.LoRAParam)
    )
    alpha = lora and model.layers[0].attention.qkv.lora["q_proj"].alpha
    return Facts(source, weights, (alpha, lora) if lora else None)


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def scaled(model, kind, factor):
    state = nnx.state(model, kind)
    nnx.update(model, jax.tree.map(lambda x: jax.device_put(np.asarray(x) * factor + 0.01), state))


returning_step = jax.jit(lambda model: model)


@nnx.jit
def in_place_step(model):
    model.vocabulary.norm.weight[...] *= 1.0


class Run:
    def __init__(self, root, seed):
        self.root, self.random, self.kills = root, random.Random(seed), 0
        self.folders = [root / name for name in (*SOURCES, "a", "b", "c")]
        self.checkpoints, self.adapters, self.bases = {}, {}, {}
        for folder in self.folders:
            (folder / "logs").mkdir(parents=True)
            for name, content in OTHERS.items():
                (folder / name).write_bytes(content)
        for source, (files, _) in SOURCES.items():
            folder = save_checkpoint(root / source)
            for name, text in files.items():
                (folder / name).write_text(text)
            self.model, self.source = self.loaded(folder)
            self.checkpoints[folder] = facts(self.model, source)

    def loaded(self, folder):
        model, files = (
            CausalLM.from_pretrained(folder, dtype=jnp.float32),
            pretrained.Pretrained(folder),
        )
        source = "chat" if "chat_template.jinja" in files.text_files() else "plain"
        assert files.end_tokens() == SOURCES[source][1]
        return model, source

    def expected(self, folder):
        """What loading must give, or None if there is nothing that it could."""
        adapter = self.adapters.get(folder)
        if adapter is None:
            return self.checkpoints.get(folder)
        base = self.checkpoints.get(folder) or self.checkpoints.get(self.bases[folder])
        has_two = folder not in self.checkpoints and self.bases[folder] in self.adapters
        if base is None or base.weights != adapter.weights or has_two:
            return None
        return adapter._replace(source=base.source)  # an adapter holds no tokenizer

    def found(self, folder):
        try:
            return facts(*self.loaded(folder))
        except (ValueError, FileNotFoundError) as error:
            assert str(self.root) in str(error)
            return None

    def load(self):
        folder = self.random.choice(self.folders)
        assert self.found(folder) == self.expected(folder)
        if self.expected(folder):
            self.model, self.source = self.loaded(folder)

    def train(self):
        kind = nnx.LoRAParam if facts(self.model, "").lora and self.random.random() < 0.7 else ...
        scaled(self.model, kind, np.float32(self.random.uniform(0.9, 1.1)))

    def lora(self):
        alpha = self.random.choice([2, 8])
        self.model = self.model.merge_lora().with_lora(2, alpha=alpha, targets="q_proj")
        scaled(self.model, nnx.LoRAParam, np.float32(self.random.uniform(0.9, 1.1)))

    def merge(self):
        self.model = self.model.merge_lora()

    def jitted_step(self):
        if self.random.random() < 0.5:
            self.model = returning_step(self.model)
        else:
            in_place_step(self.model)

    def save(self, watcher=contextlib.nullcontext):
        is_adapter = bool(facts(self.model, "").lora) and self.random.random() < 0.7
        # Each kind of save has its usual folders, and strays into the others now and then.
        weights = [1, 1, 1, 6, 6] if is_adapter else [4, 4, 8, 1, 0]
        (folder,) = self.random.choices(self.folders, weights)
        self.save_into(folder, is_adapter, watcher)
        return folder

    def bases_of(self, now):
        """The checkpoints that hold the weights under the model's LoRA."""
        return {x for x, held in self.checkpoints.items() if held == now._replace(lora=None)}

    def save_into(self, folder, is_adapter, watcher=contextlib.nullcontext):
        now = facts(self.model, self.source)
        before, old = contents(folder), self.checkpoints.get(folder)
        refusal = pytest.raises(FileExistsError, match=str(folder))
        if is_adapter:
            must_fail = old is not None and old != now._replace(lora=None)
            if old is None and (bases := self.bases_of(now)) <= self.adapters.keys():
                reason = "holds another adapter" if bases else "would lose them"
                must_fail, refusal = True, pytest.raises(ValueError, match=reason)
        else:
            # The template in that folder came from no save, so none may remove it.
            must_fail = folder in self.adapters or (folder.name, self.source) == ("chat", "plain")
        with refusal if must_fail else watcher(folder):
            if is_adapter:
                self.model.save_adapter(folder)
            else:
                size = self.random.choice([40_000, 10**9])
                self.model.save_pretrained(folder, max_shard_bytes=size)
        if must_fail:
            assert contents(folder) == before
        elif is_adapter:
            name = json.loads((folder / "adapter_config.json").read_text())[
                "base_model_name_or_path"
            ]
            self.adapters[folder], self.bases[folder] = now, Path(name)
            assert self.checkpoints[Path(name)].weights == now.weights
        else:
            self.checkpoints[folder] = facts(self.model.merge_lora(), self.source)
        assert self.found(folder) == self.expected(folder)

    def interrupted_save(self):
        """Copies the folder as a kill would leave it, at one of the save's renames or removals."""
        copy, old = self.root / "killed", {folder: self.expected(folder) for folder in self.folders}
        moments = iter(range(self.random.randrange(8), -1, -1))
        is_interrupt = self.random.random() < 0.5

        @contextlib.contextmanager
        def watcher(folder):
            def watched(real):
                def call(path, *args, **options):
                    real(path, *args, **options)
                    if next(moments, None) == 0:
                        shutil.copytree(folder, copy)
                        if is_interrupt:
                            raise KeyboardInterrupt

                return call

            with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
                for name in ("replace", "rename", "unlink"):
                    patch.setattr(Path, name, watched(getattr(Path, name)))
                yield

        folder = self.save(watcher)
        if not copy.exists():
            return
        whole = folder.rename(self.root / "whole")
        copy.rename(folder)
        assert OTHERS.items() <= contents(folder).items()
        assert self.found(folder) in (old[folder], self.expected(folder), None)
        shutil.rmtree(folder)
        whole.rename(folder)
        self.kills += 1


@pytest.mark.parametrize(("seed", "steps"), quick_only([(0, 15)], [(0, 15), *RUNS], RUNS[2:]))
def test_every_load_gives_the_model_that_was_saved(seed, steps, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: None)
    monkeypatch.setattr(origin, "_PLACES", {})  # other tests have folders of the same weights
    run = Run(tmp_path, seed)
    for name, is_adapter in (("b", True), ("a", False)):
        run.lora()
        run.jitted_step()
        run.save_into(tmp_path / name, is_adapter)
        assert run.found(tmp_path / name) is not None
    actions = [run.load, run.load, run.train, run.lora, run.lora, run.merge, run.jitted_step]
    actions += [run.save, run.save, run.interrupted_save, run.interrupted_save]
    for _ in range(steps):
        run.random.choice(actions)()
        assert all(OTHERS.items() <= contents(folder).items() for folder in run.folders)
    assert all(run.found(folder) == run.expected(folder) for folder in run.folders)
    assert run.kills
