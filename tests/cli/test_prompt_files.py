"""Files of prompts, as people and programs save them."""

import csv
import io
import json

import pytest

from pkvjax.cli import prompt_files
from pkvjax.cli.prompt_files import read_prompts

CHAT = [{"role": "user", "content": "Hi"}]
LINES = ["Why?", '  "café", 東\u2028京']


def contents(data, name="standard input", kind=None):
    return [prompt.content for prompt in read_prompts(io.BytesIO(data), name, kind)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\t\n", "\n\ufeff"])
def test_files_as_people_save_them(encoding, newline):
    records = [json.dumps({"id": 1, "prompt": line}, ensure_ascii=False) for line in LINES]
    for lines in (LINES, records):
        for ending in ("", newline * 2, newline + "\x1a"):
            assert contents((newline.join(lines) + ending).encode(encoding)) == LINES


@pytest.mark.parametrize(
    ("text", "want"),
    [
        (json.dumps([{"prompt": "a"}, "b", CHAT, [1, 2]], indent=2), ["a", "b", CHAT, [1, 2]]),
        (f'"a"\n{json.dumps(CHAT)}\n[1, 2]\n{{"text": "b"}}', ["a", CHAT, [1, 2], "b"]),
        ('```json\n# note\n{"prompt": "#a", "messages": null},\n```', ["#a"]),
        ('{"messages": [{"role": " User", "content": "Hi"}]}', [CHAT]),
    ],
)
def test_other_shapes_of_json(text, want):
    assert contents(text.encode(), "prompts.JSON") == want


def test_the_format_can_be_forced():
    assert contents(b'{"prompt": "a"}', kind="text") == ['{"prompt": "a"}']
    assert contents(b'"a\\nb"', kind="jsonl") == ["a\nb"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"one\ncaf\xe9", "line 2: byte 0xe9 is not UTF-8"),
        (b"binary\0", "NUL"),
        (b'{"prompt": "a"}\n\n{"prompt": "b', "line 3: not valid JSON"),
        (b'["a", "b",', "not valid JSON"),
        (b'{"prompt": NaN}', "exactly one of"),
        (b'{"prompt": "a", "prompt": "b"}', "repeats a key"),
        (b'{"question": "a"}', "exactly one of.*question"),
        (b'{"prompt": "a", "text": "b"}', "exactly one of"),
        (b'[{"prompt": "a"}, {"prompt": 7}]', "line 1, item 2.*got 7"),
        (b"long " * 100, "past the limit of 400 bytes"),
    ],
)
def test_bad_files_name_the_cause(monkeypatch, data, message):
    monkeypatch.setattr(prompt_files, "MAX_BYTES", 400)
    with pytest.raises(ValueError, match=message):
        contents(data)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "prompts", [["a", 'b "c"'], [[1, 2], [3]], [CHAT, "a"], ["a", CHAT], [[7]]]
)
def test_json_is_json_without_a_name(prompts, indent):
    assert contents(json.dumps(prompts, indent=indent).encode()) == prompts
    assert contents("\n".join(map(json.dumps, prompts)).encode()) == prompts


@pytest.mark.parametrize(
    "text",
    [
        "[INST] Hi [/INST]",
        "[1] See\n[2]",
        "[3, 1, 2] sorted is",
        '"Hi," I said',
        "# Title",
        "text\nb",
        "Hi, prompt me",
    ],
)
def test_text_that_only_looks_like_data(text):
    assert contents(text.encode()) == text.split("\n")


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("above", ["", "sep=;\r\n", "Our prompts\r\n\r\n"])
def test_tables_as_spreadsheets_save_them(delimiter, above):
    cells = ['Say "a, b; c"\ntwice', "007", "long " * 30_000 + "end"]
    header, file = ["id", " Prompt ", "messages"], io.StringIO()
    rows = [header, *([1, cell] for cell in cells), ["", ""], header, [4, "", json.dumps(CHAT)]]
    csv.writer(file, delimiter=delimiter).writerows(rows)
    assert contents((above + file.getvalue()).encode("utf-8-sig"), "a.CSV") == [*cells, CHAT]


def test_other_tables():
    assert contents(b'text\na, text\n"c, d"\n', "a.csv") == ["a, text", "c, d"]
    assert contents(b"id,prompt\n1,a \n") == ["a"]
    assert contents(b"```csv\nprompt\na\n```\n", kind="csv") == ["a"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"id,question\n1,a", "no column named prompt.*id,question.*--format text"),
        (b"id,prompt\n1,a, b", "line 2: 3 cells under 2"),
        (b'id,prompt\n1,"a\nb"\n2,', "line 4: a record needs exactly one"),
        (b'id,prompt\n1,"a\n2,b', "line 2: not valid CSV"),
        (b"prompt,prompt\na,b", "several columns named prompt"),
        (b"messages\nHi", "line 2: messages is not valid JSON"),
    ],
)
def test_bad_tables_name_the_cause(data, message):
    with pytest.raises(ValueError, match=message):
        contents(data, "a.csv")
