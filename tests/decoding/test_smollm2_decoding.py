"""SmolLM2 in float32 against transformers. tests/data/make_smollm2_decoding.py makes the data."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkvjax import CausalLM, beam_search, generate
from tests.decoding.toy import padded, unpadded

pytestmark = [pytest.mark.hub, pytest.mark.slow]

DATA = json.loads((Path(__file__).parents[1] / "data" / "smollm2_decoding.json").read_text())


@pytest.fixture(scope="module")
def model(smollm2):
    return CausalLM.from_pretrained(smollm2, dtype=jnp.float32)


greedy = jax.jit(
    functools.partial(generate, max_new_tokens=len(DATA["greedy"][0]["tokens"])),
    static_argnames="max_batch_tokens",
)


# Sixteen tokens hold any one prompt. Of all three, one shares a chunk and is cut in two.
@pytest.mark.parametrize(
    ("rows", "max_batch_tokens"),
    [
        pytest.param([0], 16, id="first alone"),
        pytest.param([1], 16, id="second alone"),
        pytest.param([2], 16, id="third alone"),
        pytest.param([0, 1, 2], 16, id="merged and chunked"),
        pytest.param([0, 1, 2], 2048, id="merged whole"),
    ],
)
def test_greedy_tokens_equal_transformers(model, rows, max_batch_tokens):
    # The other rows are idle rather than absent, which saves a compilation.
    prompts = [prompt if row in rows else [] for row, prompt in enumerate(DATA["prompts"])]
    out = greedy(model, *padded(prompts, width=16), max_batch_tokens=max_batch_tokens)
    for row in rows:
        assert out.tokens[row].tolist() == DATA["greedy"][row]["tokens"]
        np.testing.assert_allclose(out.logprobs[row], DATA["greedy"][row]["logprobs"], atol=1e-3)


@pytest.mark.parametrize(
    "case", DATA["beam_search"], ids=lambda case: f"{case['eos_ids']}-{case['length_penalty']}"
)
def test_beams_and_scores_equal_transformers(model, case):
    options = {name: value for name, value in case.items() if name != "rows"}
    # Two control tokens that no beam comes near stand for none, which saves a compilation.
    options["eos_ids"] = options["eos_ids"] or [15, 16]
    out = beam_search(model, *padded(DATA["prompts"], width=16), **options)
    for want, tokens, lengths, scores in zip(case["rows"], *jax.device_get(out[:3]), strict=True):
        assert unpadded(tokens, lengths) == want["tokens"]
        np.testing.assert_allclose(scores, want["scores"], rtol=1e-4, atol=2e-5)
