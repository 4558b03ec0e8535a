"""Settings that an extension keeps, and kernels that are registered after a capture."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch
from programs import DEVICE, WIDTH, batches, compare, mlp, run_in_fresh_process
from torch import nn
from torch.utils import cpp_extension

pytestmark = pytest.mark.gpu

# nvcc links the CUDA runtime statically, whose own variables are then the library's too.
KERNEL = """
static float gain = 1;
static int launches = 0;
__global__ void kernel(float* data, float factor) { data[threadIdx.x] *= factor; }
extern "C" void set_gain(float value) { gain = value; }
extern "C" int amplify(float* data, cudaStream_t stream) {
  kernel<<<1, 64, 0, stream>>>(data, gain);
  return ++launches;
}
"""

OPERATOR = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>
static double gain = 1;
TORCH_LIBRARY(settings, library) {
  library.def("set_gain", [](double value) { gain = value; });
  library.def("amplify", [](const at::Tensor& x) { return x.mul(gain); });
}
"""


def change_the_gain(amplify, set_gain):
    def program(wrap):
        fast, results = wrap(lambda x: amplify(x.exp()).sin()), []
        for gain in (2.0, 3.0, 2.0):
            set_gain(gain)
            results += [fast(x) for x in batches(12)]
        return results

    with torch.no_grad():
        compare(program, at_least=24)


def test_a_setting_of_a_function_may_change(tmp_path):
    (tmp_path / "gain.cu").write_text(KERNEL)
    nvcc = Path(cpp_extension.CUDA_HOME) / "bin" / "nvcc"
    flags = ["-shared", "-Xcompiler=-fPIC", "-o", "libgain.so"]
    subprocess.run([nvcc, *flags, "gain.cu"], cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "libgain.so"))
    launch, set_gain = library.amplify, library.set_gain
    launch.argtypes, set_gain.argtypes = [ctypes.c_void_p] * 2, [ctypes.c_float]

    def amplify(tensor):
        launch(tensor.data_ptr(), torch.cuda.current_stream().cuda_stream)
        return tensor

    change_the_gain(amplify, set_gain)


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
