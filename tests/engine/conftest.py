import pytest

from pkvjax import CausalLM
from tests.engine.tiny_llm import engine, save_checkpoint


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("tiny_llm"))


@pytest.fixture(scope="session")
def model(folder):
    return CausalLM.from_pretrained(folder)


@pytest.fixture
def llm(model, folder):
    return engine(model, tokenizer=folder)
