"""Samples that fit a grammar."""

import json
import re

import jax.numpy as jnp
import pytest

from pkvjax import CausalLM, Grammar, Sampling
from tests.engine.tiny_llm import CONFIG, END, check_idle, check_logprobs, engine, tokens_of
from tests.engine.toy_llm import drain, toy_llm

HOT = {"sampling": Sampling(5.0), "seed": 0}
SCHEMA = {
    "type": "object",
    "properties": {
        "ok": {"type": "boolean"},
        "n": {"type": "integer", "minimum": 3, "maximum": 99},
    },
    "required": ["ok", "n"],
    "additionalProperties": False,
}


def test_each_kind_of_grammar_beside_a_request_without_one(llm, model):
    pattern, choices = r"[a-c]{2,5}-\d", ["yes", "yes.", 'n"o']
    grammars = [Grammar.json_schema(SCHEMA), Grammar.regex(pattern), Grammar.choice(choices), None]
    results = llm.generate(["Go"] * 3 + ["On"], grammar=grammars, n=6, max_new_tokens=30, **HOT)
    objects, matches, chosen = ([x.text for x in results[i : i + 6]] for i in (0, 6, 12))
    assert all(type(x["ok"]) is bool and 3 <= x["n"] <= 99 for x in map(json.loads, objects))
    assert all(re.fullmatch(pattern, text) for text in matches) and len(set(matches)) > 1
    assert len(set(chosen)) > 1 and set(chosen) <= set(choices)
    assert all((x.tokens[-1], x.finish_reason) == (END, "stop") for x in results[:18])
    # The model's own probabilities stay, and a token that was forced had no chance to differ.
    check_logprobs(model, results)
    assert results[0].sampling_logprobs[0] == 0 > results[0].logprobs[0]
    assert tokens_of(results[18:]) == tokens_of(llm.generate("On", n=6, max_new_tokens=30, **HOT))
    check_idle(llm)


def test_a_text_ends_only_where_it_is_whole(llm):
    grammar, (comma,) = Grammar.regex("é,[aä]{3}"), llm.encode(",")
    (result,) = llm.generate("Go", grammar=grammar, eos_ids=(), **HOT)
    assert result.finish_reason == "stop" and len(result.text) == 5 and END not in result.tokens
    assert "".join(x.text for x in llm.stream("Go", grammar=grammar, **HOT)) == result.text
    (result,) = llm.generate("Go", grammar=grammar, max_new_tokens=3)
    assert (result.text, result.finish_reason) == ("é,", "length")
    with pytest.raises(FloatingPointError, match="its grammar leaves no token"):
        llm.generate("Go", grammar=grammar, eos_ids=[comma])


@pytest.mark.slow
def test_padding_ids_and_parts_of_characters_even_where_a_processor_wants_them(folder):
    llm = engine(CausalLM.from_config(CONFIG | {"vocab_size": 320}), tokenizer=folder)
    wants_padding = Sampling(1.0, process_logits=lambda x, *_: x.at[:, 257:].set(jnp.inf))
    options = {"grammar": Grammar.regex(r"[^\x00-\x7f]{4}"), "sampling": wants_padding, "n": 8}
    for result in llm.generate("Go", **options):
        assert max(result.tokens) == END and len(result.text) == 4
        assert len(result.text.encode()) == len(result.tokens) - 1 >= 8


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (Grammar.regex("("), "unclosed group"),
        (Grammar.regex(r"[^\s\S]"), "cannot be compiled"),
        (Grammar.json_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (Grammar.json_schema("{"), "cannot be compiled"),
    ],
)
def test_a_grammar_that_cannot_compile_is_refused_and_disturbs_no_other(llm, grammar, cause):
    good = Grammar.choice(["one"])
    (id_,) = llm.submit("Go", grammar=good)
    with pytest.raises(ValueError, match=rf"grammar\[1\], the {grammar.kind} .*{cause}"):
        llm.submit(["a", "b"], grammar=[good, grammar])
    assert llm.num_pending == 1 and drain(llm)[id_].text == "one"


def test_mistakes_are_refused_by_name(llm):
    with pytest.raises(TypeError, match=r"grammar.*Grammar\.json_schema"):
        llm.generate("Go", grammar=SCHEMA)
    with pytest.raises(ValueError, match="grammar needs text"):
        toy_llm().generate([1], grammar=Grammar.regex("a"))
    with pytest.raises(ValueError, match="strings must be a list"):
        Grammar.choice("ab")
    with pytest.raises(TypeError, match="model_json_schema"):
        Grammar.json_schema(dict)
    with pytest.raises(TypeError, match="pattern must be a string"):
        Grammar.regex(re.compile("a"))
