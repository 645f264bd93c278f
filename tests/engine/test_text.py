"""Text through `LLM`, with a SentencePiece tokenizer and a model that is told what to say."""

import re

import jax
import jax.numpy as jnp
import pytest
import transformers

from pkvjax import LLM, CausalLM, Sampling
from tests.engine.tiny_llm import CONFIG
from tests.hub import words

BACKEND = words.sentencepiece()
SIZES = {"num_pages": 8, "max_seqs": 1, "max_batch_tokens": 1}
KEEP = {"skip_special_tokens": False}
FOX = [{"role": "user", "content": "the fox"}]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": {}}}]}


@pytest.fixture(scope="module")
def model():
    return CausalLM.from_config(CONFIG | {"vocab_size": 272, "num_hidden_layers": 1})


@pytest.fixture(scope="module")
def llm(model, tmp_path_factory):
    """Its tokenizer's folder is one that transformers saved, which has no config.json."""
    folder = tmp_path_factory.mktemp("words")
    tokenizer = transformers.PreTrainedTokenizerFast
    tokenizer(tokenizer_object=BACKEND, **words.SETTINGS).save_pretrained(folder)
    return LLM(model, tokenizer=folder, **SIZES)


def follow(script, logits, tokens, lengths):
    return jnp.where(jnp.arange(logits.shape[1])[None] == script[lengths][:, None], 0.0, -jnp.inf)


def saying(*parts, backend=BACKEND):
    """Options under which a model writes `parts`, which are pieces or runs of bytes."""
    ids = []
    for part in parts:
        pieces = [f"<0x{byte:02X}>" for byte in part] if isinstance(part, bytes) else [part]
        ids += map(backend.token_to_id, pieces)
    script = jax.tree_util.Partial(follow, jnp.array(ids + [0] * (16 - len(ids))))
    return {"max_new_tokens": len(ids), "sampling": Sampling(process_logits=script)}


@pytest.mark.parametrize(
    ("parts", "options", "text", "length", "reason"),
    [
        (["▁fox", "▁ran"], {}, " fox ran", 2, "length"),
        (["▁fox", "▁ran"], {"stop": " fox"}, "", 1, "stop"),
        (["雪山".encode() + "😀".encode()[:2]], {}, "雪山\ufffd", 8, "length"),
        (["es", "<|turn|>", "▁ran"], {}, "es ran", 3, "length"),
        (["es", "<|turn|>", "▁ran"], {"stop": "<|turn|>"}, "es", 2, "stop"),
        (["es", "</s>", "▁ran"], {}, "es", 2, "stop"),
        (["<|turn|>", "▁ran", "<|turn|>", "</s>"], KEEP, "<|turn|> ran<|turn|>", 4, "stop"),
        (["雪".encode()[:2], "<|turn|>"], KEEP, "\ufffd<|turn|>", 3, "length"),
        (["<s>", "es", "<|turn|>", "▁ran"], KEEP | {"stop": "<|turn|>"}, "<s>es", 3, "stop"),
        (["es", "<|tool|>", "▁ran"], {}, "es<|tool|> ran", 3, "length"),
        (["es", "<|tool|>"], {"eos_ids": BACKEND.token_to_id("<|tool|>")}, "es", 2, "stop"),
    ],
)
def test_text_is_what_the_tokens_add(llm, parts, options, text, length, reason):
    (result,) = llm.generate("the red", **saying(*parts), **options)
    assert (result.text, len(result.tokens), result.finish_reason) == (text, length, reason)
    assert "".join(c.text for c in llm.stream("the red", **saying(*parts), **options)) == text


@pytest.mark.slow
def test_reasoning_can_be_told_from_the_answer(model, tmp_path):
    backend = words.sentencepiece()
    backend.add_special_tokens(["<|channel|>", "<|message|>", "<|end|>"])
    llm = LLM(model, tokenizer=words.save(tmp_path, backend), **SIZES)
    said = "<|channel|> the<|message|> fox<|end|><|channel|> red<|message|> ran"
    pieces = re.findall(r"<\|\w+\|>|▁\w+", said.replace(" ", "▁"))
    options = saying(*pieces, backend=backend)
    (result,) = llm.generate("the", **options, **KEEP)
    assert result.text == llm.decode(result.tokens, **KEEP) == said
    assert "".join(chunk.text for chunk in llm.stream("the", **options, **KEEP)) == said
    assert llm.generate("the", **options)[0].text == " the fox red ran"


def test_the_tokenizers_end_token_joins_the_configs(model, tmp_path):
    words.save(tmp_path, BACKEND, eos_token="<|turn|>")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 2}')
    llm = LLM(model, tokenizer=tmp_path, **SIZES)
    for end in ("</s>", "<|turn|>"):
        (result,) = llm.generate("the", **saying("es", end, "▁ran"))
        assert (result.text, result.finish_reason) == ("es", "stop")


@pytest.mark.parametrize(
    ("prompt", "options", "want"),
    [
        (FOX, None, "user: the fox<|turn|>assistant:"),
        ("<s>user: the fox<|turn|>assistant:", None, "user: the fox<|turn|>assistant:"),
        (
            [{"role": "user", "content": [{"type": "text", "text": "a"}]}],
            {},
            "user: a<|turn|>assistant:",
        ),
        ([CALL], {}, "assistant: call clock<|turn|>assistant:"),
        (FOX, {"tools": [{"name": "clock"}]}, "tool clock;user: the fox<|turn|>assistant:"),
        (FOX, {"enable_thinking": False}, "user: the fox<|turn|>assistant:!"),
        (FOX, {"continue_final_message": True}, "user: the fox"),
        (FOX, {"add_generation_prompt": False}, "user: the fox<|turn|>"),
    ],
)
def test_conversations(llm, prompt, options, want):
    ids = BACKEND.encode(f"<s>{want}", add_special_tokens=False).ids
    assert llm.encode(prompt, chat_template_kwargs=options) == ids
    (result,) = llm.generate([prompt], chat_template_kwargs=options, **saying("es"))
    assert result.prompt_tokens == ids


@pytest.mark.parametrize(
    ("content", "options", "error", "message"),
    [
        ([{"type": "image_url", "image_url": "a"}], None, ValueError, "message 0.*image_url"),
        ({"type": "text", "text": "a"}, None, ValueError, "a string or a list of text parts"),
        (None, None, ValueError, "role and a content"),
        ("a", {"tokenize": True}, ValueError, "chat_template_kwargs has 'tokenize'"),
        ("a", "tools", TypeError, "chat_template_kwargs must be a dict"),
    ],
)
def test_bad_conversations(llm, content, options, error, message):
    for call in (llm.generate, llm.stream):
        with pytest.raises(error, match=message):
            messages = [{"role": "user", "content": content}]
            call(messages, max_new_tokens=1, chat_template_kwargs=options)


def test_encode_and_decode(llm, model):
    text = "the red 雪" * 100  # longer than the context
    assert llm.encode(text) == BACKEND.encode(text).ids
    assert llm.decode(llm.encode(text)) == llm.decode(jnp.array(llm.encode(text))) == text
    assert (llm.encode((5, 6)), llm.decode([])) == ([5, 6], "")
    assert llm.decode(llm.encode("the<|turn|>es"), **KEEP) == "<s> the<|turn|>es"
    with pytest.raises(TypeError, match="skip_special_tokens must be True or False"):
        llm.decode([5], skip_special_tokens="no")
    with pytest.raises(ValueError, match="tokens holds -1"):
        llm.decode([-1])
    with pytest.raises(ValueError, match="no tokenizer"):
        LLM(model, **SIZES).decode([5])
