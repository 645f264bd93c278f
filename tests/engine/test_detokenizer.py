"""Incremental decoding gives the text of decoding all at once."""

import json

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders

from pkvjax.engine.detokenizer import TextStream
from pkvjax.hub.tokenizer import Tokenizer
from tests.engine.tiny_llm import END, byte_tokenizer

TEXT = "naïve 東京 👩‍🔬 ok"


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer(folder)


def pieces(tokenizer, tokens, *stop):
    stream, out = TextStream(tokenizer, stop), []
    for count, token in enumerate(tokens, start=1):
        out.append(stream.push(token, is_last=count == len(tokens)))
        if stream.stopped:
            break
    assert str(stream) == "".join(out)
    return out


def test_a_character_comes_whole_with_its_last_byte(tokenizer):
    want = [part for c in TEXT for part in [""] * (len(c.encode()) - 1) + [c]]
    assert pieces(tokenizer, tokenizer.encode(TEXT)) == want


def test_stray_bytes_and_special_tokens(tokenizer):
    rng = np.random.default_rng(0)
    lead, follower = tokenizer.encode("東")[:2]
    parts = [tokenizer.encode(c) for c in "a é東🔬"] + [[END], [lead], [lead] * 15, [follower] * 14]
    for _ in range(300):
        tokens = [token for i in rng.integers(len(parts), size=12) for token in parts[i]]
        tokens.insert(rng.integers(len(tokens)), END)
        assert "".join(pieces(tokenizer, tokens)) == tokenizer.decode(tokens)


def test_a_decoder_that_drops_the_first_space(tmp_path):
    vocab = ["▁", "▁a", "b", *(f"<0x{byte:02X}>" for byte in "東é".encode())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(vocab)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(["<s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer, rng = Tokenizer(tmp_path), np.random.default_rng(0)
    parts = [[0], [1], [2], [3, 4, 5], [6, 7], [8]]
    for _ in range(300):
        tokens = [token for i in rng.integers(len(parts), size=8) for token in parts[i]]
        assert "".join(pieces(tokenizer, tokens)) == tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("stop", "want"),
    [(["京 👩"], "naïve 東"), (["ok", "ï"], "na"), (["ok!", "東x"], TEXT), (["n"], "")],
)
def test_no_part_of_a_stop_string_is_given_out(tokenizer, stop, want):
    assert "".join(pieces(tokenizer, tokenizer.encode(TEXT), *stop)) == want


@pytest.mark.parametrize("kind", ["text", "stray bytes", "special tokens"])
def test_work_is_linear(tokenizer, monkeypatch, kind):
    unit = {"text": tokenizer.encode(TEXT), "stray bytes": tokenizer.encode("東")[:1]}
    tokens = (unit.get(kind, [END]) * 2000)[:2000]
    sizes, decode = [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: sizes.append(len(ids)) or decode(ids))
    assert "".join(pieces(tokenizer, tokens, "never")) == decode(tokens)
    assert sum(sizes) < 25 * len(tokens)


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({"eos_token": "<s>"}, "</s>|"),
        ({"eos_token": "<s>", "added_tokens_decoder": {}}, "<s>|"),
        ({"extra_special_tokens": {"eot_token": "<s>"}}, "</s>|<s>"),
    ],
)
def test_a_template_gets_the_special_tokens_that_transformers_gives_it(settings, want, tmp_path):
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    template = {"chat_template": "{{ eos_token }}|{{ eot_token }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | template))
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    assert Tokenizer(tmp_path).render_chat([{"role": "user", "content": "Hi"}]) == want
