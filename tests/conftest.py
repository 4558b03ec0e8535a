"""What every test may rely on: the gpu marker, deterministic kernels, and restored settings."""

import os

import pytest
import torch

import torch_cudagraph_ext as cg

pytest.register_assert_rewrite("programs")

OPTION_FIELDS = (
    "enable_cuda_graphs",
    "enable_stream_capture",
    "enable_memory_pooling",
    "enable_error_checking",
    "enable_synchronous_execution",
    "log_kernel_launches",
    "default_stream_priority",
    "enable_unified_memory",
    "enable_multi_device",
    "device_selection_strategy",
    "preferred_device_id",
)


def pytest_configure(config):
    # The models are tiny and the suite runs in many processes at once.
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if os.environ.get("CUDAGRAPH_EXT_REQUIRE_GPU") == "1":
            pytest.fail("no CUDA device, and CUDAGRAPH_EXT_REQUIRE_GPU=1", pytrace=False)
        pytest.skip("needs a CUDA device")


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
    cg.configure(**{field: getattr(options, field) for field in OPTION_FIELDS})


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield
