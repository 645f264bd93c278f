"""Going on from a reply, and reading one."""

import dataclasses
import json
import shutil

import pytest

from tests.engine.tiny_llm import END, engine

CHAT = [{"role": "user", "content": "Hi"}]
TOOL = {"role": "tool", "content": "42"}
RESPONSE = {
    "start_anchor": "<s>",
    "defaults": {"role": "assistant"},
    "fields": {
        "reasoning_content": {"open": "[", "close": "]", "content": "text"},
        "tool_calls": {"open": "(", "close": ")", "content": "json", "repeats": True},
        "content": {"close": "</s>", "content": "text"},
    },
}


def reply(llm, text):
    """As a model might draw it: in tokens that the text alone would not get."""
    (result,) = llm.score([CHAT], [text])
    return dataclasses.replace(result, tokens=[*result.tokens[:1], 257, *result.tokens[1:]])


@pytest.mark.parametrize("text", ["Yes</s>", "Cut sho"])
def test_the_next_turn_keeps_every_token_and_closes_the_reply_once(llm, text):
    result = reply(llm, text)
    before = result.prompt_tokens + result.tokens
    tokens = llm.next_turn(result, [TOOL, CHAT[0]])
    assert tokens[: len(before)] == before
    closing = [] if before[-1] == END else [END]
    assert tokens[len(before) :] == closing + llm.encode("<s>t:42</s><s>u:Hi</s><s>")


def test_a_template_that_must_see_the_call_and_one_without_an_end_token(llm):
    strict = (
        "{% for m in messages %}{% if m.role == 'tool' and not loop.previtem.tool_calls %}"
        "{{ raise_exception('no call') }}{% endif %}"
        "<s>{{ m.content }}{{ '(call)' if m.tool_calls }}</s>{% endfor %}<s>"
    )
    result = reply(llm, "Yes</s>")
    tokens = llm.next_turn(result, [TOOL], chat_template_kwargs={"chat_template": strict})
    assert tokens == result.prompt_tokens + result.tokens + llm.encode("<s>42</s><s>")
    endless = {"chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}
    with pytest.raises(ValueError, match="does not close a reply"):
        llm.next_turn(result, [TOOL], chat_template_kwargs=endless)
    with pytest.raises(TypeError, match="messages must be a list"):
        llm.next_turn(result, TOOL)


def test_a_reply_gives_its_reasoning_and_tool_calls(llm, model, folder, tmp_path):
    (result,) = llm.score([CHAT], ['[Hm]Wait({"name": "add"})</s>'])
    want = {"role": "assistant", "reasoning_content": "Hm", "content": "Wait"}
    want["tool_calls"] = [{"name": "add"}]
    assert llm.parse(result, template=RESPONSE) == want
    with pytest.raises(ValueError, match="has no response_template"):
        llm.parse(result)
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "tokenizer_config.json").write_text(json.dumps({"response_template": RESPONSE}))
    assert engine(model, tokenizer=copy).parse(result) == want
