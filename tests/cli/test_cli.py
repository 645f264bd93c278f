"""The command, on a tiny checkpoint, and the files that it reads."""

import io
import json
import re
import subprocess
import sys

import jax
import pytest

from pkvjax import CausalLM
from pkvjax.cli import main, prompt_files
from pkvjax.cli.prompt_files import read_prompts
from tests.engine.tiny_llm import CONFIG, byte_tokenizer, save_checkpoint

CHAT = [{"role": "user", "content": "Hi"}]
LINES = ["Why?", '  "café", 東\u2028京']


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture
def command(capsys, monkeypatch):
    def run(*argv, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            status = main([str(arg) for arg in argv])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def generate(command, folder):
    def run(*argv, **options):
        status, out, err = command("generate", "-m", folder, "--max-new-tokens=6", *argv, **options)
        assert status == 0, err
        last = err.splitlines()[-1]
        assert jax.default_backend() in last
        assert re.search(r"xla attention.* \d+ tokens at [\d.]+ tokens/s", last)
        return [json.loads(line) for line in out.splitlines()] if "--json" in argv else out

    return run


def test_one_prompt_goes_through_the_chat_template_unless_told_not_to(generate):
    (result,) = generate("Hi", "--json")
    assert result["text"] == byte_tokenizer().decode(result["tokens"])
    assert (len(result["logprobs"]), result["finish_reason"]) == (6, "length")
    assert generate("Hi") == result["text"] + "\n"
    assert generate("<s>u:Hi</s><s>", "--no-chat") == result["text"] + "\n"
    assert generate(stdin=b"Hi\n") == result["text"] + "\n"
    stop = result["text"][2:4]
    assert generate(f"--stop={stop}", "Hi") == result["text"].partition(stop)[0] + "\n"


def test_samples_from_a_file(generate, tmp_path):
    system = [{"role": "system", "content": "Be"}]
    ids = byte_tokenizer().encode("<s>s:Be</s><s>u:Hi</s><s>").ids
    records = [{"prompt": "Hi"}, {"messages": CHAT}, {"messages": system + CHAT}, {"prompt": ids}]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\r\n\r\n".join(map(json.dumps, records)), encoding="utf-8-sig")
    flags = ("-f", path, "--system=Be", "-n2", "--temperature=1")
    likeliest = generate(*flags, "--top-k=1", "--json")
    assert [(r["index"], r["sample"]) for r in likeliest] == [divmod(i, 2) for i in range(8)]
    assert [r["prompt"] for r in likeliest[::2]] == ["Hi", CHAT, system + CHAT, ids]
    assert len({tuple(r["tokens"]) for r in likeliest}) == 1
    assert generate(*flags, "--seed=1") == generate(*flags, "--seed=1") != generate(*flags)
    assert f"==> {path}, line 7, sample 2 <==" in generate(*flags)


def test_beams(generate, folder):
    # Sixteen beams make two prompts a group, so the third has a group to itself.
    flags = ("--no-chat", "--num-beams=16", "--length-penalty=0.5", "-n2", "--json")
    results = generate("a", "bcd", "a", *flags)
    assert [(r["index"], r["sample"]) for r in results] == [divmod(i, 2) for i in range(6)]
    assert [r["tokens"] for r in results[:2]] == [r["tokens"] for r in results[4:]]
    best, ids = results[2], byte_tokenizer().encode("bcd").ids
    text = ids + best["tokens"]
    total = CausalLM.from_pretrained(folder).score([text], [len(text)])[0, 2:].sum().item()
    assert best["score"] == pytest.approx(total / len(best["tokens"]) ** 0.5, abs=1e-3)
    assert best["score"] >= results[3]["score"]


def test_info(command, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(CONFIG))
    status, out, _ = command("info", tmp_path)
    assert status == 0
    for line in (
        "head_dim +16",
        "KV heads +1",
        "bytes a token +256",
        "implementation +xla, because",
    ):
        assert re.search(line, out)
    config.write_text(json.dumps({"model_type": "gpt2"}))
    facts = json.loads(command("info", config, "--json", "--dtype=bfloat16")[1])
    assert (facts["head_dim"], facts["bytes_per_token"]) == (64, 12 * 2 * 12 * 64 * 2)
    assert "gpt2" in facts["cannot_generate"].lower()


@pytest.mark.parametrize(
    ("argv", "status", "message"),
    [
        ([], 1, "standard input holds no prompts"),
        ([""], 2, "prompt 1 is empty"),
        (["a", "-f", "b"], 2, "not both"),
        (["-f", "missing.txt"], 1, "No such file.*missing.txt"),
        (["a", "-n0"], 2, "-n: must be at least 1"),
        (["a", "--top-p=0.5"], 2, "--top-p needs a --temperature"),
        (["a", "--temperature=-1"], 1, "temperature must be"),
        (["a", "--num-beams=2", "--temperature=1"], 2, "does not apply to beam search"),
        (["a", "--num-beams=2", "-n3"], 2, "only 2 beams"),
        (["a", "--num-beams=2", "--length-penalty=nan"], 1, "length_penalty"),
        (["a", "--no-chat", "--system=b"], 2, "cannot go with"),
        (["a", "b" * 99, "--no-chat"], 1, "prompt 2 has 99 tokens.*96"),
        (["a" * 20, "--num-pages=1"], 1, "need 2 pages"),
        (["a", "-m", "/no/such/folder"], 1, "/no/such/folder"),
    ],
)
def test_errors_are_one_line(command, folder, argv, status, message):
    found, out, err = command("generate", "-m", folder, "--max-new-tokens=6", *argv)
    assert (found, out) == (status, "")
    assert re.fullmatch(f"pkvjax: error: .*{message}.*\n", err)


def test_help_does_not_wait_for_jax():
    argv = [sys.executable, "-X", "importtime", "-m", "pkvjax", "generate", "--help"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert "SmolLM2-135M-Instruct" in re.sub(r"\s", "", done.stdout)
    assert "jaxlib" not in done.stderr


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
