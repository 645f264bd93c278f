"""Loading from a hub whose branches move, which fails, or which is out of reach."""

import contextlib
import json

import pytest
from huggingface_hub import errors, hf_hub_download

from pkvjax import LLM, CacheSpec, CausalLM
from pkvjax.engine.loading import load
from pkvjax.hub.files import Source, weight_files
from tests.engine.tiny_llm import CONFIG, END, SIZES, save_checkpoint
from tests.hub import words

HI = [{"role": "user", "content": "Hi"}]


def publish(hub, number=1, ref="main"):
    """A commit of a/model whose config, end token and template all tell its number."""
    folder = save_checkpoint(hub.commit("model", ref))
    config = CONFIG | {"max_position_embeddings": 90 + number}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": number}))
    (folder / "tokenizer_config.json").write_text("{}")
    (folder / "chat_template.jinja").write_text(str(number))
    return folder


def numbers(**options):
    model, tokenizer, ends = load("a/model", **options)
    return {model.max_context - 90, int(tokenizer.render_chat(HI, {})), *ends}


@pytest.mark.parametrize(
    ("name", "kind", "named"),
    [
        ("a/gated", PermissionError, "gated.*HF_TOKEN"),
        ("a/absent", FileNotFoundError, "a/absent"),
        ("a/model", FileNotFoundError, "Only safetensors"),
        ("a/gguf", FileNotFoundError, "no config.json.*GGUF"),
        ("./no/such/folder", FileNotFoundError, "existing folder"),
    ],
)
def test_what_the_hub_refuses(hub, name, kind, named):
    (publish(hub) / "model.safetensors").unlink()
    hub.commit("gguf")
    with pytest.raises(kind, match=named):
        CausalLM.from_pretrained(name)


def test_a_download_shows_progress_and_is_not_repeated(hub, capsys):
    publish(hub)
    CausalLM.from_pretrained("a/model")
    assert "model.safetensors" in capsys.readouterr().err
    hub.asked.clear()
    assert (numbers(), hub.asked) == ({1}, ["config.json"])
    hub.faults["config.json"] = 503
    assert numbers() == {1}
    hub.go_offline()
    assert numbers() == {1}
    with pytest.raises(ConnectionError, match="offline"):
        CausalLM.from_pretrained("a/other")


@pytest.mark.parametrize(
    ("filename", "fault"),
    [
        ("generation_config.json", 503),
        ("generation_config.json", "drop"),
        ("chat_template.jinja", 403),
        ("chat_template.jinja", "cut"),
        ("adapter_config.json", 429),
        ("model.safetensors", "cut"),
    ],
)
def test_a_failure_is_no_absence(hub, filename, fault):
    publish(hub)
    hub.faults[filename] = fault
    with pytest.raises(ConnectionError, match=filename):
        numbers()
    hub.faults.clear()
    assert numbers() == {1}


def test_a_mirrors_bare_404_is_absence_offline_too(hub):
    publish(hub)
    hub.faults["generation_config.json"] = 404
    assert numbers() == {1, END}
    hub.go_offline()
    assert numbers() == {1, END}


def test_a_branch_that_moves_during_a_load(hub):
    new = publish(hub, 2)
    publish(hub, 1)
    hub.after_answer = lambda: hub.refs.update({("model", "main"): new.name})
    assert numbers(tokenizer="a/model") == {1}
    assert numbers() == {2}


def test_the_cached_model_stays_until_a_newer_one_is_whole(hub):
    publish(hub, 1)
    model = CausalLM.from_pretrained("a/model")
    publish(hub, 2)
    CacheSpec.from_config("a/model")
    assert load(model, tokenizer="a/model").eos_ids == {2}
    hub.faults["model.safetensors"] = 500
    with pytest.raises(ConnectionError):
        numbers()
    hub.faults = {"config.json": "drop"}
    assert numbers() == {1}
    hub.faults.clear()
    assert numbers() == {2}
    hub.go_offline()
    assert numbers() == {2}


def test_revisions(hub):
    first = publish(hub, 1, ref="v1")
    (publish(hub, 2) / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": 3}))
    for revision in ("v1", first.name):
        assert numbers(revision=revision) == {1}
    with pytest.raises(FileNotFoundError, match="no revision 'v9'"):
        LLM("a/model", revision="v9")
    assert CacheSpec.from_config("a/model").num_layers == 3
    hub.go_offline()
    assert CacheSpec.from_config("a/model").num_layers == 3
    assert CacheSpec.from_config("a/model", revision="v1").num_layers == 2
    for make in (CausalLM.from_config, CausalLM.from_pretrained):
        model = make("a/model", revision="v1")
        assert model.max_context == 91
    assert LLM("a/model", revision="v1", **SIZES).model.max_context == 91
    assert load(model, tokenizer="a/model", revision="v1").eos_ids == {1}
    for call, source in ((LLM, first), (LLM, model), (CacheSpec.from_config, CONFIG)):
        with pytest.raises(ValueError, match="revision='v1' is for hub names"):
            call(source, revision="v1")


@pytest.mark.parametrize(
    "lost", ["generation_config.json", "chat_template.jinja", "model.safetensors"]
)
def test_offline_with_a_partial_cache(hub, lost):
    publish(hub)
    (Source("a/model").weights() / lost).unlink()
    hub.go_offline()
    with pytest.raises(ConnectionError, match=f"{lost} is not cached.*offline"):
        numbers()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("absent", [[], ["special_tokens_map.json", "chat_template.json"]])
def test_offline_with_a_cache_that_others_filled(hub, absent):
    """Such a cache has no record of some or all of the files that do not exist."""
    for filename in [path.name for path in publish(hub).iterdir()] + absent:
        with contextlib.suppress(errors.EntryNotFoundError):
            folder = hf_hub_download("a/model", filename).removesuffix(filename)
    hub.go_offline()
    assert numbers() == {1}
    if not absent:
        (Source(folder).folder / "generation_config.json").unlink()
        with pytest.warns(UserWarning, match=r"lacks generation_config\.json"):
            assert numbers() == {1, END}


def test_an_unknown_adapter_is_refused_before_any_weights_come(hub):
    config = {"peft_type": "IA3", "base_model_name_or_path": "a/model"}
    (publish(hub) / "adapter_config.json").write_text(json.dumps(config))
    for call in (CausalLM.from_pretrained, LLM):
        with pytest.raises(ValueError, match="peft_type is 'IA3'"):
            call("a/model")
    assert "model.safetensors" not in hub.asked


def test_a_single_file_wins_over_a_stale_index(hub):
    folder = publish(hub)
    index = '{"weight_map": {"lm_head.weight": "one.safetensors"}}'
    (folder / "model.safetensors.index.json").write_text(index)
    assert [file.name for file in weight_files(Source("a/model").weights())] == [
        "model.safetensors"
    ]
    folder = publish(hub)
    (folder / "model.safetensors.index.json").write_text(index)
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    assert [file.name for file in weight_files(Source("a/model").weights())] == ["one.safetensors"]


def test_a_tokenizer_needs_no_model_beside_it(hub):
    words.save(hub.commit("words"), words.byte_level(), eos_token="</s>")
    _, tokenizer, ends = load(publish(hub), tokenizer="a/words")
    assert (len(tokenizer.encode("abc")), ends) == (3, {1, 2})
    assert "model.safetensors" not in hub.asked


def test_a_tokenizer_that_is_only_a_sentencepiece_model(hub):
    folder = publish(hub)
    (folder / "tokenizer.json").rename(folder / "tokenizer.model")
    for source in ("a/model", folder):
        with pytest.warns(UserWarning, match=r"only tokenizer\.model.*token ids"):
            assert load(source).tokenizer is None
        with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json.*save_pretrained"):
            load(folder, tokenizer=source)
