"""On a machine with a GPU, the interpreter runs as it does on one without."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp

from pkvjax.attention.dispatch import why_not_kernels
from tests.cases import Shape, make_case
from tests.kernels.backends import as_on_a_gpu, default_device_of_every_thread, kernel_backend


def test_its_threads_compute_on_the_cpu():
    cpu, *_, gpu = jax.devices("cpu")  # the last one stands in for a GPU

    def devices_in_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(jnp.zeros, ()).result().devices()

    with default_device_of_every_thread(gpu):
        with kernel_backend("interpret"):
            assert devices_in_a_new_thread() == {cpu}
        assert devices_in_a_new_thread() == {gpu}


def test_the_kernels_take_its_arrays_on_the_cpu():
    with as_on_a_gpu(), kernel_backend("interpret"):
        case = make_case(Shape(rows=1, tokens=1, max_kv_len=16), [9])
        assert why_not_kernels(jnp.asarray(case.q), case.pages, None) is None
