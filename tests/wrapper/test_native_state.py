"""Settings that an extension keeps, and kernels that are registered after a capture."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from native_programs import BUILT_IN, change_the_gain, nvcc, on_a_tensor
from programs import DEVICE, WIDTH, batches, compare, mlp, run_in_fresh_process
from torch import nn
from torch.utils import cpp_extension

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.gpu

# nvcc links the CUDA runtime statically, whose own variables are then the library's too.
KERNEL = """
#include <cstdlib>
static float gain = 1;
static thread_local float own_gain = 1;
static int counted = 0;
__global__ void kernel(float* data, float factor) { data[threadIdx.x] *= factor; }
extern "C" void set_gain(float value) { gain = value; }
extern "C" void set_own_gain(float value) { own_gain = value; }
extern "C" void amplify(float* data, cudaStream_t stream) {
  const char* more = getenv("GAIN");
  kernel<<<1, 64, 0, stream>>>(data, gain * own_gain * (more ? atof(more) : 1));
}
extern "C" void amplify_anew(float* data, cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  cudaStreamIsCapturing(stream, &status);
  if (status == cudaStreamCaptureStatusActive && gain == 2) gain = 3;
  amplify(data, stream);
}
extern "C" void restart() { counted = 0; }
extern "C" void count(float* data, cudaStream_t stream) {
  kernel<<<1, 64, 0, stream>>>(data, ++counted > 9 ? 2 : 1);
}
"""

OPERATOR = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>
static double gain = 1;
TORCH_LIBRARY(settings, library) {
  library.def("set_gain", [](double value) { gain = value; });
  library.def("amplify", +[](const at::Tensor& x) { return x.mul(gain); });
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gain")
    (folder / "gain.cu").write_text(BUILT_IN + KERNEL)
    library = ctypes.CDLL(str(nvcc(folder / "libgain.so", "-shared", folder / "gain.cu")))
    library.set_gain.argtypes = library.set_own_gain.argtypes = [ctypes.c_float]
    return library


@pytest.fixture
def amplify(library):
    return on_a_tensor(library)


def test_a_function_that_counts_its_calls_runs_once_in_each(library, no_grad):
    count = on_a_tensor(library, "count")

    def program(wrap):
        library.restart()
        fast = wrap(lambda x: count(x.exp()))
        return [fast(x) for x in batches(24)]

    assert "variable that an extension keeps" in compare(program, replayed="never").explanation()


def test_an_extension_beside_sums_with_atomics_is_replayed(amplify, no_grad):
    values, bins = torch.randn(1 << 20, device=DEVICE), torch.arange(1 << 20, device=DEVICE) % 64

    def call(x):
        return amplify(x.exp().view(-1).index_add_(0, bins, values))

    fast = cg.graphed(call)
    for x in batches(12):
        torch.testing.assert_close(fast(x), call(x), rtol=1e-3, atol=0.1)
    assert cg.explain(fast).replays >= 8


@pytest.mark.parametrize("setter", ["set_gain", "set_own_gain"])
def test_a_setting_of_a_function_may_change(library, amplify, setter):
    change_the_gain(amplify, getattr(library, setter))


def test_a_setting_that_changes_during_a_capture_is_still_guarded(library, no_grad):
    amplify, x = on_a_tensor(library, "amplify_anew"), batches(1)[0]  # As another thread might.
    fast = cg.graphed(lambda x: amplify(x.exp()))
    library.set_gain(2)
    for _ in range(3):
        fast(x)
    library.set_gain(5)
    assert all(torch.equal(fast(x), amplify(x.exp())) for _ in range(12))
    assert cg.explain(fast).replays >= 4


@pytest.fixture
def export_gain():
    """Python's own copy of the environment does not see what this sets."""
    yield lambda gain: os.putenv("GAIN", str(gain))
    os.unsetenv("GAIN")


def test_a_function_may_read_the_environment(amplify, export_gain):
    change_the_gain(amplify, export_gain)


def test_a_call_step_may_change_a_setting_before_a_kernel(amplify, export_gain, no_grad):
    def program(wrap):
        gains = iter([2] * 8 + [3] * 8)
        step = cg.eager(lambda: export_gain(next(gains)))

        def call(x):
            hidden = x.exp()
            step()
            return amplify(hidden)

        fast = wrap(call)
        return [fast(x) for x in batches(16)]

    compare(program, replayed="never")  # A call step beside an extension rules a graph out.


def test_each_thread_may_have_a_setting_of_its_own(library, amplify):
    def program(wrap):
        fast = torch.no_grad()(wrap(lambda x: amplify(x.exp()).sin()))
        with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
            one.submit(library.set_own_gain, 2).result()
            other.submit(library.set_own_gain, 3).result()
            turns = [one] * 8 + [other] * 8 + [one, other] * 8
            return [
                thread.submit(fast, x).result()
                for thread, x in zip(turns, batches(len(turns)), strict=True)
            ]

    compare(program, at_least=20)


def use_an_operator_with_a_setting(folder):
    options = {"is_python_module": False, "no_implicit_headers": True, "build_directory": folder}
    cpp_extension.load_inline("settings", OPERATOR, **options)
    change_the_gain(torch.ops.settings.amplify, torch.ops.settings.set_gain)


def test_a_setting_of_an_operator_may_change(tmp_path):
    run_in_fresh_process(use_an_operator_with_a_setting, str(tmp_path))


def replace_a_kernel_for_a_while(trains):
    def program(wrap):
        model = nn.Sequential(mlp(), nn.Hardswish(), nn.Linear(WIDTH, WIDTH, device=DEVICE))
        fast = wrap(model)

        def calls():
            if trains:
                return [
                    torch.autograd.grad(fast(x).sum(), [*model.parameters()]) for x in batches(8)
                ]
            with torch.no_grad():
                return [fast(x) for x in batches(8)]

        results = calls()
        with torch.library._scoped_library("aten", "IMPL") as library:
            if trains:
                library.impl("hardswish_backward", lambda gradient, x: gradient * x, "CUDA")
            else:
                library.impl("hardswish", lambda x: x.sin(), "CUDA")
            results += calls()
        return results + calls()

    compare(program, replayed="somehow", at_least=8)


@pytest.mark.parametrize("trains", [False, True])
def test_another_kernel_may_be_registered_for_an_operator(trains):
    run_in_fresh_process(replace_a_kernel_for_a_while, trains)
