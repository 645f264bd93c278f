"""`LLM` on a mesh, in one process and across two."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from pkvjax import LLM, CausalLM
from tests.engine.tiny_llm import check_idle, compilations, tokens_of
from tests.marks import exhaustive
from tests.sharding.meshes import (
    AUTO,
    EXPLICIT,
    KEYS,
    PROMPT_LENS,
    PROMPTS,
    cpu_mesh,
    heads_per_device,
    rollouts,
)
from tests.sharding.two_processes import ENDS, SIZES, TEXTS


@pytest.fixture
def expected(plain):
    """Each prompt's greedy tokens on one device."""
    out = rollouts(plain, PROMPTS, PROMPT_LENS, KEYS, 0.0)
    return [row[:n] for row, n in zip(out.tokens.tolist(), out.lengths.tolist(), strict=True)][::2]


@pytest.mark.slow
def test_llm_reuses_prefixes_and_compiles_once(checkpoint, expected, caplog):
    llm = LLM(checkpoint, mesh=cpu_mesh(EXPLICIT, model=8), **SIZES | {"prefix_caching": True})
    for _ in range(2):
        assert tokens_of(llm.generate(TEXTS, **ENDS)) == expected
    with compilations(caplog) as compiled:
        results = llm.generate(TEXTS, **ENDS)
    assert compiled == [] and results[0].num_cached_tokens == 16
    assert heads_per_device(llm.cache.layers[0]) == 1
    check_idle(llm)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_model_on_the_host_is_divided_again(checkpoint, expected, kind):
    model = CausalLM.from_pretrained(checkpoint, mesh=cpu_mesh(kind, model=2))
    with jax.transfer_guard("disallow"):
        llm = LLM(jax.device_get(model), **SIZES)
        assert tokens_of(llm.generate(TEXTS, **ENDS)) == expected
        llm.release_memory()
        llm.model = model
        assert tokens_of(llm.generate(TEXTS, **ENDS)) == expected
    assert heads_per_device(llm.cache.layers[0]) == 4


def test_a_loaded_model_keeps_its_mesh(plain):
    with pytest.raises(ValueError, match="already loaded with mesh=None"):
        LLM(plain, mesh=cpu_mesh(AUTO, model=2))


@pytest.mark.slow
def test_two_processes(checkpoint, expected, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    command = [sys.executable, "-m", "tests.sharding.two_processes", str(port)]
    workers = [
        subprocess.Popen(
            [*command, rank, checkpoint, tmp_path],
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[2],
            env=environment | {"JAX_PLATFORMS": "cpu"},
        )
        for rank in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=150)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    for output in outputs:
        assert json.loads(output.splitlines()[-1]) == {
            "tokens": expected,
            "heads held here": 4,
            "heads gathered": 8,
            "both learn of a failed save": True,
        }
    np.testing.assert_equal(*(load_file(f / "model.safetensors") for f in (tmp_path, checkpoint)))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "draft"), [(EXPLICIT, "model"), exhaustive(AUTO, "ngram")])
def test_drafts_on_a_mesh(checkpoint, expected, kind, draft):
    drafts = {"draft": checkpoint if draft == "model" else draft, "num_draft_tokens": 2}
    llm = LLM(
        checkpoint, mesh=cpu_mesh(kind, model=2), **SIZES | {"max_batch_tokens": 32}, **drafts
    )
    for _ in range(2):
        assert tokens_of(llm.generate(TEXTS, **ENDS)) == expected
    assert llm.stats.accepted_tokens > 0
    check_idle(llm)
