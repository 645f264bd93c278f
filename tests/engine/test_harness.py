"""The model class for lm-evaluation-harness, under the real harness."""

import json

import numpy as np
import pytest

from tests.data.make_harness import MAX_LENGTH, PATH, responses
from tests.engine.tiny_llm import SIZES, save_checkpoint


@pytest.mark.slow
def test_the_harness_gets_what_it_gets_from_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    registry = pytest.importorskip("lm_eval.api.registry")
    import pkvjax.harness  # noqa: F401

    folder = save_checkpoint(tmp_path)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    options = {"pretrained": str(folder), "max_length": MAX_LENGTH, **SIZES}
    ours = registry.get_model("pkvjax").create_from_arg_obj(options, {"batch_size": 4})
    got, want = responses(ours, tmp_path), json.loads(PATH.read_text())
    for task in ("choice", "perplexity"):
        np.testing.assert_allclose(np.concatenate(got[task]), np.concatenate(want[task]), atol=2e-3)
    assert got["generation"] == want["generation"]
