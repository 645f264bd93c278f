import jax
import pytest

from pkvjax import CausalLM
from tests.sharding.meshes import save_checkpoint


@pytest.fixture(autouse=True)
def _on_the_cpu(request):
    """The simulated devices are CPUs, so what they are compared with runs on one too."""
    platform = None if request.node.get_closest_marker("gpu") else "cpu"
    with jax.default_device(jax.devices(platform)[0]):
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("sharding"))


@pytest.fixture(scope="session")
def plain(checkpoint):
    """The model on one device."""
    with jax.default_device(jax.devices("cpu")[0]):
        return CausalLM.from_pretrained(checkpoint)
