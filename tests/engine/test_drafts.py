"""Drafts change how long a sample takes, and nothing else."""

import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from pkvjax import LLM, CausalLM, Grammar, Sampling, paged_attention
from pkvjax.engine.cost import Cost, Load
from pkvjax.engine.drafts.briefing import Briefing, EarlierSamples
from pkvjax.engine.drafts.ledger import Ledger, Terms
from pkvjax.engine.drafts.loading import load_draft
from pkvjax.engine.sequence import Request, Sequence
from tests.engine.test_state_machine import assert_same
from tests.engine.tiny_llm import CONFIG, check_idle, engine, random_prompts, tokens_of, trained
from tests.engine.toy_llm import add_bias, toy_llm
from tests.models import tiny

PROMPTS = random_prompts([9, 20, 5])
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.5}
SAMPLINGS = [Sampling(), Sampling(0.9, top_k=40, top_p=0.8, min_p=0.01), Sampling(0.3, **PENALTIES)]
OPTIONS = {"max_new_tokens": 30, "sampling": SAMPLINGS, "seed": 1, "eos_ids": (), "top_logprobs": 2}


def check_same(llm, plain, prompts=PROMPTS, **options):
    """Returns the share of the drafts that were accepted."""
    want = plain.generate(prompts, **OPTIONS | options)
    for pair in zip(llm.generate(prompts, **OPTIONS | options), want, strict=True):
        assert_same(*pair)
    check_idle(llm)
    assert llm.stats.generated_tokens == plain.stats.generated_tokens
    return llm.stats.accepted_tokens / max(llm.stats.drafted_tokens, 1)


@pytest.fixture
def looking(model, folder):
    """It has seen the samples of `OPTIONS` once."""
    llm = engine(model, tokenizer=folder, draft="ngram")
    llm.generate(PROMPTS, **OPTIONS)
    return llm


def test_lookup_finds_an_earlier_sample_of_the_prompt(looking, llm):
    assert check_same(looking, llm) > 0.9
    assert looking.stats.steps < llm.stats.steps / 2
    assert looking.stats.computed_tokens <= llm.stats.computed_tokens + 9


def test_a_sample_ends_inside_accepted_drafts(looking, llm):
    results = llm.generate(PROMPTS, **OPTIONS)
    for place in range(10, 14):
        ends = [result.tokens[place] for result in results]
        assert check_same(looking, llm, eos_ids=ends) > 0.5
        assert check_same(looking, llm, max_new_tokens=place) > 0.5
        letters = [x for x in results[1].text[place:] if x.isascii() and x.isprintable()]
        assert check_same(looking, llm, stop=letters[0]) > 0.5
    # What was drawn past those ends must not be found as a prefix of another continuation.
    longer = [x.prompt_tokens + x.tokens[:14] + [7] * 9 for x in results]
    check_same(looking, llm, longer)


def test_lookup_finds_the_prompt_and_its_own_repeats(model, llm):
    own, options = engine(model, draft="ngram"), {"sampling": Sampling(), "max_new_tokens": 40}
    forced = Sampling(presence_penalty=-50, frequency_penalty=-50)  # one token, again and again
    want = llm.generate(PROMPTS, **OPTIONS | options | {"sampling": forced})
    assert tokens_of(
        own.generate(PROMPTS, **OPTIONS | options | {"sampling": forced})
    ) == tokens_of(want)
    assert own.stats.accepted_tokens == own.stats.drafted_tokens > 70


@pytest.mark.slow
def test_grammars_and_processors_see_the_drafts(looking, llm):
    grammars = [Grammar.regex("[a-z]{9}-[0-9]{9}"), None, Grammar.choice(["é" * 9, "none of them"])]
    biased = Sampling(0.8, process_logits=Partial(add_bias, jnp.linspace(0, 3, 258)))
    for ends in ((), None):
        options = {"grammar": grammars, "sampling": [SAMPLINGS[2], biased, biased], "eos_ids": ends}
        check_same(looking, llm, **options)
        assert check_same(looking, llm, **options) > 0.6 and looking.stats.accepted_tokens > 20


@pytest.mark.slow
def test_a_draft_that_gives_the_model_nan_is_not_the_samples_fault(model, folder, looking, llm):
    """The new weights never draw the token that an earlier sample has, and embed it as NaN."""
    options = {"sampling": Sampling(), "max_new_tokens": 12}
    (old,) = looking.generate(PROMPTS[:1], **OPTIONS | options)
    broken = jax.tree.map(jnp.copy, model)
    token = next(x for x in old.tokens[3:] if x not in PROMPTS[0] + old.tokens[:3])
    broken.vocabulary.embedding[token], broken.vocabulary.head[token] = jnp.nan, 0
    looking.update(broken)
    check_same(looking, engine(broken, tokenizer=folder), PROMPTS[:1], **options)
    assert looking.stats.drafted_tokens > 0


@pytest.mark.slow
def test_a_model_that_shares_the_noise_and_the_weights_is_always_right(model, folder, llm):
    own = engine(model, tokenizer=folder, draft=folder, num_draft_tokens=3)
    assert check_same(own, llm) == 1 and own.stats.accepted_tokens > 50
    # From cached prefixes, for more samples than rows, and with preemption.
    assert check_same(own, llm, n=3, max_new_tokens=60) == 1 and own.stats.preemptions > 0


@pytest.mark.slow
@pytest.mark.parametrize("change", [lambda x: x * jnp.nan, lambda x: x[::-1]], ids=["NaN", "other"])
def test_a_bad_drafter_is_soon_left_out(model, folder, llm, change):
    own = engine(model, tokenizer=folder, draft=jax.tree.map(change, model), num_draft_tokens=3)
    check_same(own, llm)
    assert own.stats.drafted_tokens <= 3 * 3 * 5


@pytest.mark.slow
def test_requests_keep_their_adapters(model, folder, llm):
    own = engine(model, tokenizer=folder, draft="ngram")
    for each in (own, llm):
        each.add_adapter("mine", trained(model, 2, seed=0))
    check_same(own, llm, adapter=["mine", None, "mine"])
    assert check_same(own, llm, adapter=["mine", None, "mine"]) > 0.9


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gemma3", "qwen3.5-moe"])
def test_freed_windows_and_recurrent_layers_in_both_models(family, tmp_path):
    model = CausalLM.from_pretrained(tiny.save(tmp_path, family))
    sizes = {"max_seq_len": 200, "num_pages": 150, "free_windows": True, "tokenizer": None}
    own, plain = engine(model, draft=model, num_draft_tokens=3, **sizes), engine(model, **sizes)
    greedy = {"sampling": Sampling()}
    prompts = [[token % 96 for token in prompt] for prompt in random_prompts([50, 59, 3])]
    assert check_same(own, plain, prompts, max_new_tokens=90) == 1
    assert own.stats.accepted_tokens > 170
    turns = [
        x.prompt_tokens + x.tokens + [5] for x in own.generate(prompts[:2], **OPTIONS | greedy)
    ]
    for ours, theirs in zip(
        *(x.generate(turns, **OPTIONS | greedy) for x in (own, plain)), strict=True
    ):
        assert_same(ours, theirs)
        assert ours.num_cached_tokens >= 76
    assert own.stats.accepted_tokens > 0


def test_what_cannot_draft_is_refused_by_name(model, folder, tmp_path):
    def refused(message, target=model, error=ValueError, **options):
        with pytest.raises(error, match=message):
            engine(target, **options)

    refused("draft is 'mtp', but this LlamaForCausalLM has no head", draft="mtp")
    refused("draft must be", error=TypeError, draft=3)
    refused("num_draft_tokens is 2, but draft is None", num_draft_tokens=2)
    refused("num_draft_tokens is 16", draft="ngram", num_draft_tokens=16)
    refused("num_draft_tokens", draft="ngram", num_draft_tokens=0)
    refused("max_batch_tokens is 1", draft="ngram", max_batch_tokens=1)
    refused("Did you mean 'ngram'", error=OSError, draft=tmp_path / "n-gram")
    refused("draft needs a CausalLM", toy_llm().model, draft="ngram", max_seq_len=9)
    custom = model.with_attention(lambda _, *args, **options: paged_attention(*args, **options))
    refused("attention of your own", custom, draft="ngram")
    with pytest.raises(ValueError, match="attention of your own"):
        engine(model, draft="ngram").update(custom)

    wider = CausalLM.from_config(CONFIG | {"vocab_size": 300})
    refused("another vocabulary .* vocab_size is 300, and not 258", draft=wider)
    shutil.copytree(folder, other := tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"!": 1, '"': 0}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    refused("other, has another vocabulary .* token 0 is '\"', and not '!'", draft=other)
    wider.save_pretrained(tmp_path / "padded", tokenizer=folder)
    assert load_draft(tmp_path / "padded", model).vocab_size == 300


def h100_cost(billions, layers):
    h100 = type("Device", (), {"platform": "gpu", "compute_capability": "9.0", "core_count": 132})
    sizes = {"num_weights": billions * 1e9, "weight_bytes": billions * 2e9, "token_bytes": 2**17}
    return Cost.estimate(
        h100, None, num_layers=layers, has_kernels=True, expert_weights=0, chosen=1, **sizes
    )


def simulate(drafter, chance_at, rows=1, length=2000, billions=8, sign_at=lambda _: False):
    """A job's time over that without drafts, by the cost model, and its drafts in a step."""
    model, load = h100_cost(billions, 32), Load(rows, 500 * rows, 500 * rows)
    ledger, rng = Ledger(Terms(model, drafter, False, None, 8192)), np.random.default_rng(0)
    plain = model.decode_seconds(rows, load)
    done, seconds, counts = 0, 0.0, []
    while done < length:
        sign = functools.partial(sign_at, done)
        if offer := ledger.offer(rows, load, missed=0, remaining=length, has_sign=sign):
            ledger.take(offer)
            accepted = np.minimum(rng.geometric(1 - chance_at(done), offer.steps) - 1, offer.drafts)
            ledger.settle(rows * accepted.sum(), rows * (accepted < offer.drafts).sum())
            done += offer.steps + accepted.sum()
            seconds += offer.steps * (plain + offer.price)
            counts += [offer.drafts] * offer.steps
        else:
            ledger.save(5)
            done, seconds = done + 5, seconds + 5 * plain
    return seconds / (done * plain), np.mean(counts or 0)


@pytest.mark.parametrize("drafter", [None, h100_cost(0.6, 28)], ids=["lookup", "model"])
def test_the_engine_drafts_as_much_as_pays(drafter):
    assert 1 < simulate(drafter, lambda _: 0.0, length=500)[0] < 1.025
    good, many = simulate(drafter, lambda _: 0.9)
    assert good < 0.5 and many > 2.8
    # It notices when drafts become good again, and when they stop being so.
    assert simulate(drafter, lambda done: 0.9 * (500 < done < 1500))[0] < 0.8
    assert simulate(drafter, lambda _: 0.9, rows=256) == (pytest.approx(1), 0)
    if drafter:
        middling, few = simulate(drafter, lambda _: 0.4)
        assert middling < 0.95 and few < 1.7


def test_a_sign_of_copying_brings_drafts_back_at_once_and_false_ones_cost_little():
    def copies(done):
        return 0.9 * (done > 20)

    small = functools.partial(simulate, None, length=250, billions=0.6)
    assert small(copies, sign_at=copies)[0] < 0.4 < 0.7 < small(copies)[0]
    assert small(lambda _: 0.0, sign_at=lambda _: True, length=500)[0] < 1.02


def test_the_host_sees_when_a_sample_copies():
    def are_copying(tokens):
        request = Request("", np.arange(20, dtype=np.int32), 30, Sampling(), frozenset(), 0)
        briefing = Briefing(None, EarlierSamples(), shares_pages=False)
        return briefing.are_copying([Sequence(0, request, b"", tokens=tokens)])

    assert are_copying([40, *range(3, 10)]) and are_copying([40] * 8)
    assert not any(map(are_copying, ([], [40, *range(3, 9)], [*range(3, 10), 40])))


@pytest.mark.gpu
@pytest.mark.parametrize("draft", ["ngram", "model"])
def test_bfloat16_drafts_through_the_kernels(draft):
    """These widths make a chain. Rounding may differ, so each sample is checked by its scores."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    sizes |= {"num_key_value_heads": 8, "head_dim": 128}
    model = CausalLM.from_config(CONFIG | sizes, dtype=jnp.bfloat16)
    llm = LLM(model, num_pages=64, draft=model if draft == "model" else draft, num_draft_tokens=3)
    for prompts in (PROMPTS, PROMPTS[:1]):
        for _ in range(2):
            results = llm.generate(prompts, **OPTIONS | {"sampling": Sampling(1.0)})
        assert llm.stats.accepted_tokens > 10 * len(prompts)
        scored = llm.score(prompts, tokens_of(results))
        for ours, theirs in zip(results, scored, strict=True):
            np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=0.1)
