"""Checkpoints that are wrong, and a hub that says no."""

import functools
import hashlib
import http.server
import json
import resource
import threading
import time
import types

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import CausalLM
from pkvjax.engine.loading import load
from pkvjax.hub import files
from pkvjax.hub.checkpoint import Checkpoint
from pkvjax.hub.config import end_tokens
from tests.engine.tiny_llm import byte_tokenizer
from tests.models import tiny

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"head_dim": 32}, r"misshapen.*\[64\] instead of \[32\]"),
        ({"num_key_value_heads": 4}, "misshapen.*k_proj"),
        ({"num_hidden_layers": 1, "layer_types": None}, r"unused: model\.layers\.1"),
        ({"tie_word_embeddings": False}, r"missing: lm_head\.weight"),
        ({"model_type": "gpt2"}, "gpt2"),
        ({"architectures": ["Qwen3ForTokenClassification"]}, "Qwen3ForTokenClassification"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized.*awq"),
        ({"hidden_act": "sigmoid"}, "sigmoid"),
    ],
)
def test_a_config_that_cannot_run_these_weights(changes, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        CausalLM.from_pretrained(tiny.save(tmp_path, "qwen3", **changes))


def test_weights_that_cannot_be_opened_give_the_real_reason(tmp_path):
    """Permissions do not stop root, so this runs out of file descriptors."""
    tiny.save(tmp_path, "qwen3")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(OSError, match=r"Too many open files.*model\.safetensors"):
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            Checkpoint(tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("name", "tensor", "named"),
    [
        (UP, np.zeros((80, 96), np.int8), f"{UP}.*I8"),
        ("lm_head.weight", np.zeros((96, 96), np.float32), "lm_head.weight differs"),
    ],
)
def test_a_tensor_that_cannot_be_used(name, tensor, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        CausalLM.from_pretrained(
            tiny.save(tmp_path, "qwen3", tiny.tensors("qwen3") | {name: tensor})
        )


def test_shards_in_bfloat16_with_harmless_extras_load_the_same(tmp_path):
    weights = tiny.tensors("qwen3")
    whole = CausalLM.from_pretrained(tiny.save(tmp_path, "qwen3"))
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(32)
    (tmp_path / "model.safetensors").unlink()
    shards = {name: f"{i}.safetensors" for i, name in enumerate(weights)}
    for name, shard in shards.items():
        tiny.save_file({name: weights[name].astype(jnp.bfloat16)}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    sharded = CausalLM.from_pretrained(tmp_path)
    assert sharded.dtype == (jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16)
    for a, b in zip(jax.tree.leaves(whole), jax.tree.leaves(sharded), strict=True):
        np.testing.assert_array_equal(a, np.asarray(b, np.float32))

    (tmp_path / "3.safetensors").write_text("version 1")
    with pytest.raises(ValueError, match=r"3\.safetensors is not a valid"):
        CausalLM.from_pretrained(tmp_path)
    (tmp_path / "3.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"3\.safetensors"):
        CausalLM.from_pretrained(tmp_path)


def test_a_multimodal_gemma3_is_untied_by_its_outer_config(tmp_path):
    weights = tiny.tensors("gemma3")
    weights["lm_head.weight"] = -weights["model.embed_tokens.weight"]
    outer = {"model_type": "gemma3", "text_config": tiny.references()["gemma3"]["config"]}
    tiny.save(tmp_path, "gemma3", weights, tie_word_embeddings=False, **outer)
    head = CausalLM.from_pretrained(tmp_path).vocabulary.head
    np.testing.assert_array_equal(head[...], weights["lm_head.weight"])


def test_end_tokens_prefer_the_generation_config(tmp_path):
    assert end_tokens(tiny.save(tmp_path, "qwen3")) == ()
    assert end_tokens(tiny.save(tmp_path, "qwen3", eos_token_id=0)) == (0,)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [4, 5]}')
    assert end_tokens(tmp_path) == (4, 5)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback with the models a/whole, a/pickled and a/gated.

    It lists the files that it was `asked` for. It answers 503 for those that are `busy`, and hangs
    up on downloads of those that are `cut`.
    """
    state = types.SimpleNamespace(asked=[], busy=set(), cut=set())
    tiny.save(tmp_path / "whole", "qwen3")
    (tiny.save(tmp_path / "pickled", "qwen3") / "model.safetensors").unlink()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, model, *_, filename = self.path.split("/")
            path, body, error = tmp_path / model / filename, b"", None
            state.asked.append(filename)
            if filename in state.busy:
                error = "Busy"
            elif path.is_file():
                body = path.read_bytes()
            elif model == "gated":
                error = "GatedRepo"
            else:
                error = "EntryNotFound" if path.parent.exists() else "RepoNotFound"
            self.send_response({None: 200, "GatedRepo": 401, "Busy": 503}.get(error, 404))
            self.send_header("X-Error-Code", error or "")
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", len(body))
            self.end_headers()
            return body

        def do_GET(self):
            body = self.do_HEAD()
            if state.asked[-1] not in state.cut:
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        download = functools.partial(
            huggingface_hub.hf_hub_download,
            endpoint=f"http://127.0.0.1:{server.server_port}",
            token=False,
        )
        monkeypatch.setattr(files, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(time, "sleep", lambda _: None)  # between retries
        yield state
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "kind", "named"),
    [
        ("a/gated", PermissionError, "gated.*HF_TOKEN"),
        ("a/absent", FileNotFoundError, "a/absent"),
        ("a/pickled", FileNotFoundError, "Only safetensors"),
        ("./no/such/folder", FileNotFoundError, "existing folder"),
    ],
)
def test_what_the_hub_refuses(hub, name, kind, named):
    with pytest.raises(kind, match=named):
        CausalLM.from_pretrained(name)


def test_a_download_shows_progress_and_then_works_offline(hub, monkeypatch, capsys):
    spec = CausalLM.from_pretrained("a/whole").spec
    assert "model.safetensors" in capsys.readouterr().err
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert CausalLM.from_pretrained("a/whole").spec == spec
    with pytest.raises(ConnectionError, match="offline"):
        CausalLM.from_pretrained("a/pickled")


def test_a_cached_model_asks_the_hub_only_for_its_commit(hub):
    files.locate_checkpoint("a/whole")
    hub.asked.clear()
    files.locate_checkpoint("a/whole")
    assert hub.asked == ["config.json"]


@pytest.mark.parametrize(
    ("fault", "filename"), [("busy", "generation_config.json"), ("cut", "model.safetensors")]
)
def test_a_file_that_the_hub_fails_to_send(hub, fault, filename):
    getattr(hub, fault).add(filename)
    with pytest.raises(ConnectionError, match=filename):
        files.locate_checkpoint("a/whole")


def test_a_single_file_wins_over_a_stale_index(hub, tmp_path):
    index = tmp_path / "whole" / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"lm_head.weight": "gone.safetensors"}}')
    (found,) = files.weight_files(files.locate_checkpoint("a/whole"))
    assert found.name == "model.safetensors"


def test_a_tokenizer_needs_no_weights_beside_it(hub, tmp_path):
    model = tiny.save(tmp_path / "model", "qwen3", eos_token_id=3)
    (tmp_path / "words").mkdir()
    for name in ("whole", "words"):
        byte_tokenizer().save(str(tmp_path / name / "tokenizer.json"))
    for source in ("a/whole", "a/words", tmp_path / "words"):
        _, tokenizer, ends = load(model, tokenizer=source)
        assert (len(tokenizer.encode("abc")), ends) == (3, {3})
    assert "model.safetensors" not in hub.asked
