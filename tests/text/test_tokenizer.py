"""Tokenizers and chat templates give what transformers gives."""

import json

import pytest
import transformers
from tokenizers import AddedToken

from pkvjax.text.encoding import encode
from pkvjax.text.tokenizer import Tokenizer
from tests.hub import words

HI = [{"role": "user", "content": "Hi"}]
NEW = {"content": "<new>", "normalized": False, "special": False, "rstrip": True}
NAMES = "{{ bos_token }}|{{ eos_token }}|{{ eot_token }}"
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "clock"}}]}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"added_tokens_decoder": {"269": NEW}}, {}),
        ({"added_tokens_decoder": {"269": NEW | {"special": True}}, "eos_token": "<new>"}, {}),
        ({"additional_special_tokens": ["<new>"]}, {}),
        ({"bos_token": {"__type": "AddedToken", "content": "<s>"}, "pad_token": "<new>"}, {}),
        ({"split_special_tokens": True}, {}),
        ({}, {"added_tokens": {"<new>": 269}}),
        ({"eos_token": "<s>"}, {"special_tokens_map": {"eos_token": {"content": "</s>"}}}),
        (
            {"eos_token": "<s>", "added_tokens_decoder": {}},
            {"special_tokens_map": {"eos_token": "</s>"}},
        ),
        ({"extra_special_tokens": {"eot_token": "<|turn|>"}}, {}),
    ],
)
def test_the_files_beside_a_tokenizer(settings, files, tmp_path):
    words.save(tmp_path, words.sentencepiece(), chat_template=NAMES, **settings)
    for name, fields in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(fields))
    ours = Tokenizer(tmp_path)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    text = "the<new> fox<|turn|><|tool|>"
    assert (ours.encode(text), ours.eos_id) == (theirs.encode(text), theirs.eos_token_id)
    assert ours.render_chat(HI, {}) == theirs.apply_chat_template(HI, tokenize=False)


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({"tokenizer_class": "LlamaTokenizer"}, "<s>|</s>|"),
        ({"tokenizer_class": "LlamaTokenizerFast", "bos_token": None}, "|</s>|"),
        ({"tokenizer_class": "GemmaTokenizer"}, "||"),  # whose tokens this vocabulary lacks
        ({"tokenizer_class": "RemoteTokenizer"}, "||"),
    ],
)
def test_special_tokens_left_to_the_class(settings, want, tmp_path):
    words.save(tmp_path, words.sentencepiece(), chat_template=NAMES, **settings)
    assert Tokenizer(tmp_path).render_chat(HI, {}) == want


def test_files_with_byte_order_marks(tmp_path):
    words.save(tmp_path, words.sentencepiece(), bos_token="<s>")
    (tmp_path / "chat_template.jinja").write_text(NAMES)
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert Tokenizer(tmp_path).render_chat(HI, {}) == "<s>||"


def test_tools_choose_their_own_template(tmp_path):
    named = [{"name": name, "template": name} for name in ("default", "tool_use")]
    listed = Tokenizer(words.save(tmp_path, words.sentencepiece(), chat_template=named))
    transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).save_pretrained(tmp_path)
    for tokenizer in (listed, Tokenizer(tmp_path)):
        assert tokenizer.render_chat(HI, {}) == "default"
        assert tokenizer.render_chat(HI, {"tools": [{"name": "clock"}]}) == "tool_use"


@pytest.mark.parametrize(
    ("body", "message", "want"),
    [
        ("{{ m.content }}", {"content": parts("a ", "b")}, "a b"),
        ("{{ m.content }}", {"content": []}, ""),
        ("{{ m.content + '.' }}", {"content": parts("a ", "b")}, "a b."),
        ("{{ m.content if m.content is string }}", {"content": parts("a")}, "a"),
        ("{% for p in m.content %}{{ p.text }};{% endfor %}", {"content": parts("a", "b")}, "a;b;"),
        ("{{ m.content | tojson }}", {"role": "tool", "content": parts("a")}, '"a"'),
        ("{{ m.content | tojson }}", {"role": "tool", "content": [{"a": 1}]}, '[{"a": 1}]'),
        ("{{ m.content }}.", CALL | {"content": None}, ".+"),
        ("{{ m.content + '.' }}", CALL, ".+"),
        ("{{ 'content' in m }}", CALL, "False+"),
    ],
)
def test_a_template_gets_content_in_a_form_that_it_reads(body, message, want, tmp_path):
    template = "{% for m in messages %}" + body + "{{ '+' if m.tool_calls }}{% endfor %}"
    tokenizer = Tokenizer(words.save(tmp_path, words.sentencepiece(), chat_template=template))
    assert tokenizer.render_chat([{"role": "user"} | message], {}) == want


def rendered_call(folder, expression, arguments):
    template = "{% set a = messages[0].tool_calls[0].function.arguments %}" + expression
    tokenizer = Tokenizer(words.save(folder, words.sentencepiece(), chat_template=template))
    call = {"function": {"name": "tide", "arguments": arguments}}
    text = tokenizer.render_chat([{"role": "assistant", "tool_calls": [call]}], {})
    assert call["function"]["arguments"] is arguments
    return text


@pytest.mark.parametrize(
    ("expression", "arguments", "want"),
    [
        ("{{ a | tojson }}", '{"port":"Brest"}', '{"port": "Brest"}'),
        ("{{ a | tojson }}", {"port": "Brest"}, '{"port": "Brest"}'),
        ("{{ a | tojson }}", "", "{}"),
        (
            "{% for k, v in a | items %}{{ k }}={{ v }}{% endfor %}",
            '{"port":"Brest"}',
            "port=Brest",
        ),
        ("{{ a }}", '{"port":"Brest"}', '{"port":"Brest"}'),
        ("{{ '(' + a + ')' }}", '{"port":"Brest"}', '({"port":"Brest"})'),
        ("{{ a }}", {"é": True}, '{"é": true}'),
        ("{{ '(' + a + ')' }}", {"port": "Brest"}, '({"port": "Brest"})'),
        ("{{ '(' + a.port + ')' }}", {"port": "Brest"}, "(Brest)"),
        ("{{ a if a is string else a | tojson }}", '{"port":', '{"port":'),
    ],
)
def test_a_template_gets_arguments_in_a_form_that_it_reads(expression, arguments, want, tmp_path):
    assert rendered_call(tmp_path, expression, arguments) == want


@pytest.mark.parametrize("arguments", ['{"port":', "[1]"])
def test_arguments_that_are_no_object_are_refused(arguments, tmp_path):
    with pytest.raises(ValueError, match="tool call in message 0 must be a dict"):
        rendered_call(tmp_path, "{{ a | tojson }}", arguments)


@pytest.mark.parametrize("name", ["tools", "documents"])
def test_what_a_template_would_drop_is_refused(name, tmp_path):
    tokenizer = Tokenizer(words.save(tmp_path, words.sentencepiece(), chat_template="plain"))
    with pytest.raises(ValueError, match=f"has {name}, but the chat template ignores them"):
        tokenizer.render_chat(HI, {name: [{"name": "clock"}]})
    assert tokenizer.render_chat(HI, {name: []}) == "plain"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("m.content", CALL),
        (
            "m.tool_calls[0].function.name if m.tool_calls",
            CALL | {"tool_calls": CALL["tool_calls"] * 2},
        ),
        ("m.content if m.role != 'tool'", {"role": "tool", "content": "7"}),
        ("m.content if m.content is string", {"role": "tool", "content": {"hour": 7}}),
    ],
)
def test_calls_and_results_that_a_template_would_drop_are_refused(body, message, tmp_path):
    template = "{% for m in messages %}{{ m.role }}{{ " + body + " }}{% endfor %}"
    tokenizer = Tokenizer(words.save(tmp_path, words.sentencepiece(), chat_template=template))
    with pytest.raises(ValueError, match=r"message 1 has a tool's .* the chat template ignores"):
        tokenizer.render_chat([*HI, message, *HI], {})


def test_a_huge_prompt_is_refused_from_its_beginning(tmp_path, monkeypatch):
    tokenizer = Tokenizer(words.save(tmp_path, words.sentencepiece()))
    sizes, real = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text: sizes.append(len(text)) or real(text))
    with pytest.raises(ValueError, match=r"20000000 characters.*max_seq_len=131072"):
        encode("prompt", "the fox " * 2_500_000, tokenizer, vocab_size=300, max_seq_len=2**17)
    assert sum(sizes) < 700_000


@pytest.mark.parametrize(
    ("text", "length"),
    [(" ".join(["the"] * 29_999), 30_000), ("the" + " " * 200_000 + "<mask>", 1000)],
    ids=["to the last token", "spaces that a token absorbs"],
)
def test_a_long_prompt_that_fits_is_taken(text, length, tmp_path):
    backend = words.sentencepiece()
    backend.add_tokens([AddedToken("<mask>", lstrip=True, normalized=False)])
    tokenizer = Tokenizer(words.save(tmp_path, backend))
    tokens = encode("prompt", text, tokenizer, vocab_size=300, max_seq_len=length)
    assert tokens.tolist() == backend.encode(text).ids
