"""The benchmarks' cases, checks, processes and reports. Nothing here is timed."""

import dataclasses
import json
import os
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pkvjax
from benchmarks import attention, attention_report, jobs, timing, workloads
from benchmarks.contenders import CONTENDERS, in_jax
from benchmarks.workers import Worker, Workers

GROUPS = workloads.SHARED["groups-16x16-4k+256"]
KEY_BYTES = 2 * 8 * 128 * 2


def test_forked_rows_share_their_prompt_and_nothing_else():
    table = GROUPS.table.reshape(16, 16, -1)
    prompts, own = table[:, :, :256], table[:, :, 256:]
    assert (prompts == prompts[:, :1]).all()
    assert sorted([*prompts[:, 0].flat, *own.flat]) == list(range(GROUPS.pool_shape[0]))


@pytest.mark.parametrize(
    ("window", "seen_of_prompt"), [(None, 4096), (8192, 4096), (4200, 3944), (256, 0)]
)
def test_a_shared_key_counts_once(window, seen_of_prompt):
    case = dataclasses.replace(GROUPS, window=window)
    assert case.kv_bytes == (16 * seen_of_prompt + 256 * 256) * KEY_BYTES
    assert case.operations == 4 * 32 * 128 * 256 * (seen_of_prompt + 256)


def test_a_latent_is_read_once_for_keys_and_values():
    case = workloads.LATENT["mla16-128x4k"]
    assert case.kv_bytes == 128 * 4096 * 576 * 2
    assert case.operations == 2 * 16 * (576 + 512) * 128 * 4096


def test_neighbouring_layers_have_different_pools():
    for case in (*workloads.MAIN.values(), *workloads.SHARED.values()):
        layers = case.for_each_layer(list(range(case.num_pools)))
        assert len(layers) == 32 and layers[-1] == 0 and np.diff(layers).all()


@pytest.fixture
def untimed():
    def launch_once(launch, wait):
        launch()
        wait()
        return 1.0

    # The default generator takes seconds to compile for a CPU.
    with mock.patch.object(timing, "seconds_per_launch", launch_once), jax.default_prng_impl("rbg"):
        yield


SHARED_WITH_OPTIONS = dataclasses.replace(
    workloads.beside_prefill(workloads.SMALL["small-shared"], 7, 20),
    window=35,
    alibi=True,
    fp8=True,
)


@pytest.mark.parametrize(
    "case",
    [
        SHARED_WITH_OPTIONS,
        workloads.SMALL["small-train"],
        pytest.param(
            dataclasses.replace(workloads.SMALL["small"], tree=True, log_bias=True),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            dataclasses.replace(workloads.SMALL["small"], documents=38, soft_cap=2),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            dataclasses.replace(workloads.SMALL["small"], kv_heads=1, latent_dim=48),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["options", "gradient", "tree", "documents", "latent"],
)
def test_our_results_pass_the_check(case, untimed):
    figures = in_jax.xla(case)()
    assert figures["microseconds"] == 1e6 and 0 < figures["error"] < 1e-2


@pytest.mark.parametrize("factor", [1.02, np.nan])
def test_a_wrong_result_gets_no_time(factor, untimed):
    def wrong(q, *args, right=pkvjax.paged_attention, **options):
        return (right(q, *args, **options).astype(jnp.float32) * factor).astype(q.dtype)

    with mock.patch.object(pkvjax, "paged_attention", wrong):
        measure = in_jax.default(workloads.SMALL["small"])
    with pytest.raises(ArithmeticError, match="out is wrong"):
        measure()


def test_a_worker_outlives_an_error_and_is_replaced_after_a_crash():
    worker = Worker(probe="os:getpid")
    try:
        first = worker.measure("functools:partial", os.getpid)
        assert "ValueError" in worker.measure("functools:partial", int, "x")["failure"]
        assert worker.measure("functools:partial", os.getpid) == first
        assert "BrokenProcessPool" in worker.measure("functools:partial", os._exit, 1)["failure"]
        second = worker.measure("functools:partial", os.getpid)
        assert isinstance(second, int) and second != first
    finally:
        worker.close()


TIMES = {
    "decode-8x4k": {
        "pkvjax": 50,
        "pkvjax-xla": 1,
        "flashattention-3": 100,
        "flashinfer-decode": 150,
    },
    "prefill-4x4k": {
        "pkvjax": 800,
        "flashattention-3": None,
        "flashinfer-prefill": 500,
        "flashinfer-prefill-hopper": 400,
    },
}


def run_with_given_times(self, entries):
    self.environment = {"device": "A card", "jax": "1", "limits": {"bytes": 1e9, "operations": 1e9}}
    for case, contenders in entries.items():
        for name in TIMES[case.name].keys() & {contender.name for contender in contenders}:
            time = TIMES[case.name][name]
            yield case, name, {"microseconds": time} if time else {"failure": "it crashed"}


def command(*args, installed=("vllm", "flashinfer-python")):
    with (
        mock.patch.object(sys, "argv", ["attention", *map(str, args)]),
        mock.patch.dict(os.environ),
        mock.patch.object(Workers, "run", run_with_given_times),
        mock.patch.object(attention, "version_of", lambda name: name in installed and "1.0"),
    ):
        attention.main()


def test_the_ratio_is_against_the_best_peer_and_a_failure_loses_nothing_else(tmp_path):
    with pytest.raises(SystemExit, match="Failed measurements: 1"):
        command("--out", tmp_path, "--cases", *TIMES)
    record = json.loads((tmp_path / "attention.json").read_text())
    assert [attention_report.ratio(result) for result in record["results"]["main"]] == [2, 0.5]
    text = (tmp_path / "attention.md").read_text()
    assert "| failed | 400.0 (prefill-hopper) | 0.50 |" in text
    assert "flashattention-3 failed on prefill-4x4k: it crashed" in text
    assert "geometric mean 1.00, lowest 0.50, over 2 of 2 cases" in text


def test_a_missing_peer_is_named_and_the_report_can_be_made_again(tmp_path):
    command("--out", tmp_path, "--cases", *TIMES, installed=["flashinfer-python"])
    text = (tmp_path / "attention.md").read_text()
    assert "FlashAttention-3 is left out, because vllm is not installed." in text
    command("--out", tmp_path / "again", "--from-json", tmp_path / "attention.json", installed=[])
    assert (tmp_path / "again/attention.md").read_text() == text
    assert (tmp_path / "again/attention.png").read_bytes().startswith(b"\x89PNG")


def test_no_peers_runs_ours_alone(tmp_path):
    command("--out", tmp_path, "--cases", "decode-8?4k", "--no-peers")
    (result,) = json.loads((tmp_path / "attention.json").read_text())["results"]["main"]
    assert list(result["contenders"]) == ["pkvjax"]


def test_an_unknown_case_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        command("--out", tmp_path, "--cases", "decode-3x3")
    assert "--cases 'decode-3x3' matches no case" in capsys.readouterr().err


def test_every_compared_case_has_a_peer():
    for group in ("main", "shared", "training", "sweep"):
        for case in workloads.GROUPS[group].values():
            assert any(c.is_peer and c.takes(group, case) for c in CONTENDERS.values()), case.name


def test_every_job_is_reported_with_its_compiling(monkeypatch, capsys):
    def run(prompts, new, n, **options):
        return [[100] * count for count in new for _ in range(n)], 0.5

    monkeypatch.setitem(jobs.ENGINES, "pkvjax", lambda config: run)
    with mock.patch.dict(os.environ):
        figures = jobs.measure("pkvjax", "small", list(jobs.JOBS))
    assert figures["single compiling"] == 1 and figures["turns compiling"] == 6
    assert capsys.readouterr().out.count("s compiling)") == len(jobs.JOBS)
