"""What every test may rely on: the gpu marker, deterministic kernels, and restored settings."""

import dataclasses
import gc
import os

import pytest
import torch

import torch_cudagraph_ext as cg

pytest.register_assert_rewrite("programs")


def pytest_configure(config):
    # The models are tiny and the suite runs in many processes at once.
    torch.set_num_threads(1)


def lacks_gpu(reason):
    if os.environ.get("CUDAGRAPH_EXT_REQUIRE_GPU") == "1":
        pytest.fail("no CUDA device, and CUDAGRAPH_EXT_REQUIRE_GPU=1", pytrace=False)
    pytest.skip(reason)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        lacks_gpu("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    from programs import compared_without_a_gpu

    compared_without_a_gpu.clear()
    result = yield
    if compared_without_a_gpu:
        lacks_gpu("without a CUDA device, `compare` holds eager against eager")
    return result


@pytest.fixture(autouse=True)
def restored_settings():
    """Seeds torch, makes cuDNN deterministic, and undoes what a test does to global settings."""
    options = cg.options()
    precision = torch.get_float32_matmul_precision()
    deterministic = torch.are_deterministic_algorithms_enabled()
    dtype = torch.get_default_dtype()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    with torch.enable_grad():
        yield
    torch.backends.cudnn.enabled = True
    torch.backends.cudnn.allow_tf32 = True
    torch.set_default_dtype(dtype)
    if torch.are_deterministic_algorithms_enabled() != deterministic:
        torch.use_deterministic_algorithms(deterministic)
    torch.set_float32_matmul_precision(precision)
    cg.configure(**dataclasses.asdict(options))


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def walks(monkeypatch):
    """Gets an item for each walk over Python state."""
    from torch_cudagraph_ext._guards.state import State

    made, walk = [], State.__init__
    monkeypatch.setattr(State, "__init__", lambda *it: (made.append(1), walk(*it))[1])
    return made
