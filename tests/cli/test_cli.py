"""The command, on a tiny checkpoint."""

import io
import json
import re
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from pkvjax import LLM, CausalLM
from pkvjax.cli import main, output
from pkvjax.engine.results import Completion
from tests.engine.tiny_llm import CONFIG, byte_tokenizer, save_checkpoint
from tests.hub import mock_hub, words

CHAT = [{"role": "user", "content": "Hi"}]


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


@pytest.mark.slow
def test_one_prompt_goes_through_the_chat_template_unless_told_not_to(generate):
    (result,) = generate("Hi", "--json")
    assert result["text"] == byte_tokenizer().decode(result["tokens"])
    assert (len(result["logprobs"]), result["finish_reason"]) == (6, "length")
    assert generate("Hi") == result["text"] + "\n"
    assert generate("<s>u:Hi</s><s>", "--no-chat") == result["text"] + "\n"
    assert generate(stdin=b"Hi\n") == result["text"] + "\n"
    stop = result["text"][2:4]
    assert generate(f"--stop={stop}", "Hi") == result["text"].partition(stop)[0] + "\n"


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_beams_keep_their_first_space_and_end_at_the_tokenizers_token(generate, tmp_path):
    """The tokenizer's few words lie on the ids that this model's best beam takes."""
    folder = save_checkpoint(tmp_path)
    flags = ("-m", folder, "--num-beams=2", "--json")
    (free,) = generate(*flags, stdin=b"[7]")
    vocab = {f"▁{i}": i for i in range(258)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "▁0"))
    backend.decoder = tokenizers.decoders.Metaspace()
    words.save(folder, backend, eos_token=f"▁{free['tokens'][1]}")
    results = generate(*flags, "-n2", "--length-penalty=0", stdin=b"[7]")
    ended = [r for r in results if r["tokens"] == free["tokens"][:2]]
    assert [(r["text"], r["finish_reason"]) for r in ended] == [(f" {free['tokens'][0]}", "stop")]


@pytest.mark.parametrize("flags", [(), ("--num-beams=2",)], ids=["samples", "beams"])
@pytest.mark.slow
def test_suppressed_and_special_tokens(generate, tmp_path, flags):
    only_start = {"suppress_tokens": list(range(257))}
    (save_checkpoint(tmp_path) / "generation_config.json").write_text(json.dumps(only_start))
    assert generate("Hi", "-m", tmp_path, "--keep-special-tokens", *flags) == "<s>" * 6 + "\n"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_drafts_change_nothing(generate, folder):
    flags = ("abababab", "--temperature=0.7", "--max-new-tokens=12")
    assert (
        generate(*flags, "--draft=ngram") == generate(*flags, "--draft", folder) == generate(*flags)
    )


@pytest.mark.slow
def test_options_of_the_chat_template(generate):
    options = '--chat-template-kwargs={"continue_final_message": true}'
    assert generate("Hi", "--chat", options) == generate("<s>u:Hi", "--no-chat") != generate("Hi")


@pytest.mark.slow
def test_a_revision(command, generate, tmp_path, monkeypatch):
    want = generate("Hi")
    with mock_hub.serving(tmp_path, monkeypatch) as hub:
        save_checkpoint(hub.commit("model", "v1"))
        assert generate("Hi", "-m", "a/model", "--revision=v1") == want
        assert command("info", "a/model", "--revision=v1")[0] == 0
        assert "no revision 'v2'" in command("info", "a/model", "--revision=v2")[2]


@pytest.mark.parametrize(
    "flags", [(), ("--json",), pytest.param(("--num-beams=2",), marks=pytest.mark.slow)]
)
def test_escape_codes_do_not_reach_a_terminal(generate, tmp_path, monkeypatch, flags):
    vocab = {f"\x1b[2J\r\x9b\t{i}\n": i for i in range(258)}
    words.save(save_checkpoint(tmp_path), tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab)))
    piped = generate("-m", tmp_path, *flags, stdin=b"[7]")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = generate("-m", tmp_path, *flags, stdin=b"[7]")
    if "--json" in flags:
        assert shown == piped
    else:
        assert shown == piped.replace("\x1b[2J\r\x9b", r"\x1b[2J\r\x9b") != piped


def test_lines_come_in_order_as_they_finish(command, folder, monkeypatch):
    """The samples finish in the order 1, 0, 3, and then Ctrl-C comes."""

    def step(llm):
        for id in order:
            return [(id, Completion(str(id), [id], [0.0], "length", 0, [7]))]
        raise KeyboardInterrupt

    order = iter([1, 0, 3])
    monkeypatch.setattr(LLM, "step", step)
    status, out, err = command("generate", "-m", folder, "--max-new-tokens=6", "--json", *"abcd")
    assert (status, err) == (130, "\npkvjax: interrupted\n")
    lines = [json.loads(line) for line in out.splitlines()]
    assert [(line["prompt"], line["text"]) for line in lines] == [("a", "0"), ("b", "1")]


@pytest.mark.parametrize(
    "flags", [(), ("--json",), pytest.param(("--json", "--num-beams=2"), marks=pytest.mark.slow)]
)
def test_logits_that_are_not_finite(command, tmp_path, flags):
    weights = load_file(save_checkpoint(tmp_path) / "model.safetensors")
    weights["model.norm.weight"] = np.full(32, np.nan, np.float32)
    save_file(weights, tmp_path / "model.safetensors")
    status, out, err = command(
        "generate", "-m", tmp_path, "--max-new-tokens=6", *flags, stdin=b"[7]"
    )
    assert (status, out) == (1, "")
    assert re.fullmatch("pkvjax: error: .*not finite.*bfloat16.*\n", err)


def test_an_adapter(command, folder, tmp_path):
    config = {"peft_type": "LORA", "base_model_name_or_path": str(folder), "use_dora": True}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    status, _, err = command("generate", "Hi", "-m", folder, "--adapter", tmp_path)
    assert status == 1 and "DoRA" in err
    facts = json.loads(command("info", tmp_path, "--json")[1])
    assert facts["head_dim"] == CONFIG["head_dim"] and "DoRA" in facts["cannot_generate"]


def test_json_has_no_nan(capsys):
    with pytest.raises(ValueError, match="float values are not JSON compliant"):
        output.write_json({"score": float("nan")})
    assert capsys.readouterr().out == ""


ENDLESS = """
import signal, sys, time, jax
from pkvjax.cli import generate, main

def search(args):
    endless = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 0, jax.numpy.cos, x))
    compiled = endless.lower(1.0).compile()
    print("running", flush=True)
    if sys.argv[1] == "worker":
        time.sleep(0.5)  # for the main thread to fall asleep
        signal.raise_signal(signal.SIGINT)
    jax.device_get(compiled(1.0))

# A shell's background job inherits a SIGINT that is ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
generate.generate = search
sys.exit(main(["generate", "Hi"]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("receiver", ["process", "worker"])
def test_ctrl_c_does_not_wait_for_a_computation(receiver):
    """The system may give a process's signal to any of its threads."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", ENDLESS, receiver], **pipes) as process:
        try:
            assert process.stdout.readline() == "running\n"
            if receiver == "process":
                process.send_signal(signal.SIGINT)
            assert process.wait(timeout=120) == 130
            assert process.stderr.read().endswith("pkvjax: interrupted\n")
        finally:
            process.kill()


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
    ("model_type", "lines"),
    [
        ("deepseek_v3", ["KV heads +1\n", r"576 \(latent 512 \+ rope 64\)", "token +70272 "]),
        ("gemma4_text", ["256 on 25 layers; 512 on 5 layers", "past the window +40960 with"]),
        ("gemma3n_text", ["borrowed keys +on 15 layers", "token +40960 "]),
        ("qwen3_5_text", ["recurrent +24 layers", "token +32768 ", r"of a row +\d+ \(91.\d MiB"]),
    ],
)
def test_info_on_layers_of_other_kinds(command, tmp_path, model_type, lines):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    status, out, _ = command("info", tmp_path, "--dtype=bfloat16")
    assert status == 0
    for line in lines:
        assert re.search(line, out), out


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
        (["a", "--revision=v1"], 1, "revision='v1' is for hub names"),
        (["a", "--chat-template-kwargs=[]"], 2, "must be a JSON object"),
        (["a", "--no-chat", '--chat-template-kwargs={"a": 1}'], 1, "no prompt is a chat"),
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
