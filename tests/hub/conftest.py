import pytest

from tests.hub.mock_hub import serving


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as hub:
        yield hub
