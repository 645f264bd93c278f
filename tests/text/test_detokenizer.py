"""Streamed and whole text are equal, and are what the tokens add to the decoded prompt."""

import functools
import random

import pytest
import tokenizers
from tokenizers import decoders
from transformers.convert_slow_tokenizer import bytes_to_unicode

from pkvjax.text.detokenizer import Detokenizer, detokenize
from pkvjax.text.tokenizer import Tokenizer
from tests.hub import words

TEXT = "naïve 東京 👩‍🔬 ok"
PADDING = 300  # an id that the model has and the tokenizer lacks


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(words.save(tmp_path_factory.mktemp("words"), words.byte_level()))


def pieces(tokenizer, tokens, *stop, prompt=(), ended=False):
    stream, out = Detokenizer(tokenizer, prompt, stop), []
    for count, token in enumerate(tokens, start=1):
        is_last = count == len(tokens)
        out.append(stream.push(token, is_end=ended and is_last, is_last=is_last))
        if stream.stopped:
            break
    assert stream.text == "".join(out)
    return out


@functools.cache
def byte_of_letter():
    letters = bytes_to_unicode()
    return {letter: byte for byte, letter in letters.items()}


def spelled(backend, kind, ids):
    """The text of `ids` by joining their bytes, with no decoder."""
    found = [
        piece for piece in map(backend.id_to_token, ids) if piece not in (None, *words.SPECIAL)
    ]
    if kind == "bytes":
        return bytes(byte_of_letter()[letter] for letter in "".join(found)).decode(errors="replace")
    if kind == "metaspace" and found:
        found[0] = found[0].replace("▁", "")
    text = b"".join(
        bytes.fromhex(piece[3:5]) if piece.startswith("<0x") else piece.replace("▁", " ").encode()
        for piece in found
    ).decode(errors="replace")
    return text.removeprefix(" ") if kind == "strip" else text


@pytest.mark.parametrize("kind", ["strip", "keep", "metaspace", "bytes"])
def test_text_is_what_the_tokens_add_to_the_prompt(kind, tmp_path):
    backend = words.byte_level() if kind == "bytes" else words.sentencepiece(kind)
    tokenizer, rng = Tokenizer(words.save(tmp_path, backend)), random.Random(0)
    characters = [backend.encode(f"<s>{c}", add_special_tokens=False).ids[1:] for c in "a\né雪😀"]
    others = [[i] for i in (1, 2, 3, *range(260, backend.get_vocab_size()), PADDING)]
    for _ in range(1500):
        ids = []
        for _ in range(8):
            part = rng.choice(rng.choice([characters, others]))
            ids += rng.choices([part, part[:-1], part[1:], [rng.randrange(260)]], [9, 1, 1, 1])[0]
        ids.append(rng.choice(others)[0])
        cut, ended = rng.randrange(len(ids)), rng.random() < 0.5
        prompt, tokens = ids[:cut], ids[cut:]
        whole, before = (
            spelled(backend, kind, ids[:-1] if ended else ids),
            spelled(backend, kind, prompt),
        )
        if "\ufffd" not in whole:
            assert whole == backend.decode(ids[:-1] if ended else ids)
        # A character that the prompt began belongs to the tokens that finish it.
        want = whole[len(before) - (not whole.startswith(before)) :]
        assert detokenize(tokenizer, prompt, tokens, ended=ended) == want
        assert "".join(pieces(tokenizer, tokens, prompt=prompt, ended=ended)) == want
        if stop := want[rng.randrange(len(want) + 1) :][:3]:
            got = pieces(tokenizer, tokens, stop, prompt=prompt, ended=ended)
            assert "".join(got) == want.partition(stop)[0]


@pytest.mark.parametrize("decoder", [None, decoders.WordPiece(), decoders.BPEDecoder()])
def test_decoders_that_put_spaces_between_words(decoder, tmp_path):
    vocab = {piece: i for i, piece in enumerate(["a", "##b", "c</w>", "."])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "a"))
    backend.decoder = decoder
    tokenizer, rng = Tokenizer(words.save(tmp_path, backend)), random.Random(0)
    for _ in range(50):
        prompt, tokens = rng.choices(range(4), k=2), rng.choices(range(4), k=5)
        text = "".join(pieces(tokenizer, tokens, prompt=prompt))
        assert backend.decode(prompt) + text == backend.decode(prompt + tokens)
        assert text == detokenize(tokenizer, prompt, tokens, ended=False)


def test_a_character_comes_whole_with_its_last_byte(tokenizer):
    want = [part for c in TEXT for part in [""] * (len(c.encode()) - 1) + [c]]
    assert pieces(tokenizer, tokenizer.encode(TEXT)) == want


@pytest.mark.parametrize(
    ("text", "stop", "want"),
    [
        (TEXT, ["京 👩"], "naïve 東"),
        (TEXT, ["ok", "ï"], "na"),
        (TEXT, ["ok!", "東x"], TEXT),
        (TEXT, ["n"], ""),
        ("aaab", ["aab", "ac"], "a"),
        ("a<s>b<|turn|>c", ["<|turn|>"], "ab"),
        ("a<|turn|>b<|turn|>cd", ["<|turn|>c"], "ab"),
        ("a<|turn|>b<|turn|>c", ["b<|turn|>"], "a"),
        ("a<|turn|>b", ["turn", "<"], "ab"),
        ("ca<|turn|>b", ["ab"], "c"),
        ("a<|tu<s>rn|>b", ["<|turn|>"], "a"),
        ("a<|tool|>b", ["<|tool|>"], "a"),
    ],
)
def test_no_part_of_a_stop_string_is_given_out(tokenizer, text, stop, want):
    assert "".join(pieces(tokenizer, tokenizer.encode(text), *stop)) == want


def test_work_is_linear_and_a_whole_result_is_one_call(tokenizer, monkeypatch):
    prompt, tokens = tokenizer.encode("prompt" * 100), tokenizer.encode("text" * 500)
    detokenize(tokenizer, prompt, tokens, ended=False)  # single tokens are remembered
    sizes, decode = [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: sizes.append(len(ids)) or decode(ids))
    assert detokenize(tokenizer, prompt, tokens, ended=False) == "text" * 500
    assert sizes == [1, 2001]
    assert "".join(pieces(tokenizer, tokens, "never", prompt=prompt)) == "text" * 500
    assert max(sizes[2:]) == 2
