"""Under longrope a row past the original context has the long factors throughout."""

import jax
import numpy as np
import pytest

from pkvjax import LLM, CausalLM, KVCache, generate

ORIGINAL = 16
SHORT, LONG = [1 + i / 50 for i in range(8)], [1.0 + 3 * i for i in range(8)]
TEXT = np.random.default_rng(0).integers(64, size=40).tolist()


def model_with(short, long):
    rope = {"rope_type": "longrope", "short_factor": short, "long_factor": long}
    config = {"model_type": "phi3", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 64}
    config |= {"original_max_position_embeddings": ORIGINAL, "rope_parameters": rope}
    return CausalLM.from_config(config | {"pad_token_id": None, "eos_token_id": None})


@pytest.fixture(scope="module")
def model():
    return model_with(SHORT, LONG)


@pytest.fixture(scope="module")
def scores():
    """Of a row, from a model that has the one list of factors that is right for it."""
    models = model_with(SHORT, SHORT), model_with(LONG, LONG)

    def of(row, is_long):
        return np.asarray(models[is_long].score([row], [len(row)]))[0]

    assert np.abs(of(TEXT, True) - of(TEXT, False)).max() > 0.1
    return of


def check_drawn(scores, prompt, tokens, logprobs):
    """Each token is drawn as if the row ended before it."""
    row, count = [*prompt, *tokens], max(ORIGINAL + 1 - len(prompt), 0)
    short, long = (scores(row, is_long)[len(prompt) - 1 :] for is_long in (False, True))
    np.testing.assert_allclose(logprobs, [*short[:count], *long[count:]], atol=1e-4)


@pytest.mark.slow
def test_a_row_is_scored_by_its_own_length(model, scores):
    lengths = [ORIGINAL, ORIGINAL + 1, 40]
    for found, n in zip(model.score([TEXT] * 3, lengths), lengths, strict=True):
        np.testing.assert_allclose(found[: n - 1], scores(TEXT[:n], n > ORIGINAL), atol=1e-4)
    forked = jax.jit(
        lambda n: model.score_samples([TEXT[:9]], [9], [TEXT[9:]] * 3, n, num_tokens=55)
    )
    for found, n in zip(forked(np.array(lengths) - 9), lengths, strict=True):
        np.testing.assert_allclose(found[: n - 9], scores(TEXT[:n], n > ORIGINAL)[8:], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("draft", [None, "ngram"])
def test_the_engine_computes_a_row_again_when_it_grows_long(model, scores, draft):
    llm = LLM(model, page_size=4, max_seqs=4, max_batch_tokens=16, num_pages=64, draft=draft)
    prompts = [TEXT[:n] for n in (3, 14, ORIGINAL, ORIGINAL + 1, 30)]
    for _ in range(2):
        for result in llm.generate(prompts, max_new_tokens=12):
            check_drawn(scores, result.prompt_tokens, result.tokens, result.logprobs)
    assert result.num_cached_tokens == 28 and bool(llm.stats.accepted_tokens) == bool(draft)
    if draft is None:
        for result, n in zip(llm.score([TEXT[:16], TEXT[:17]]), (16, 17), strict=True):
            np.testing.assert_allclose(result.logprobs, scores(TEXT[:n], n > ORIGINAL), atol=1e-4)


@pytest.mark.slow
def test_generate_takes_short_and_long_rows_but_none_that_changes(model, scores):
    options = {"max_new_tokens": 4, "max_batch_tokens": 8}
    out = generate(model, [TEXT[:30]] * 2, [13, 30], **options)
    for row, n in enumerate((13, 30)):
        check_drawn(scores, TEXT[:n], out.tokens[row].tolist(), out.logprobs[row])
    with pytest.raises(ValueError, match=r"grown to 17 tokens.* original context of 16"):
        generate(model, [TEXT[:30]] * 2, [14, 30], **options)


@pytest.mark.slow
def test_a_long_row_stays_long_and_shares_no_prefix(model):
    cache = KVCache.create(
        model.spec, num_pages=32, max_seqs=2, max_seq_len=40, page_size=4, dtype="float32"
    )
    step = jax.jit(lambda cache, tokens, n: model(tokens, *cache.extend(n, num_tokens=20)))
    want, cache = step(cache, np.array(TEXT[:20]), np.array([20, 0]))
    tokens, cut = np.array([TEXT] * 2), cache.truncate([10, 0])
    found, cache = step(cut, np.array(TEXT[10:30]), np.array([10, 0]))
    np.testing.assert_allclose(found[0], want[0], atol=1e-4)
    assert not cache.publish(tokens, [20, 0], salt=1).attach(tokens, [0, 12], salt=1).lengths[1]
