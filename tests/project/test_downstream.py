"""examples/deploy, built as a project of its own against the package's CMake files."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_cudagraph_ext as cg

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "deploy"
VERSION_1 = Path(__file__).parents[1] / "data" / "scripted_v1.pt"

ONLY_LOADS = """
#include <torch/csrc/jit/serialization/import.h>
int main(int, char** argv) { return torch::jit::load(argv[1]).find_method("forward") ? 0 : 1; }
"""

RUNS_A_PACKAGE = """
#include <ATen/ops/ones.h>
#include <cudagraph_ext/cudagraph_ext.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <iostream>
int main(int, char** argv) {
  torch::inductor::AOTIModelPackageLoader package(argv[1], "model", /*run_single_threaded=*/true);
  cudagraph_ext::GraphedFunction fast([&](std::vector<at::Tensor> in) { return package.run(in); });
  std::cout << "sum " << fast({at::ones({3}).mul(2)})[0].sum().item<float>() << ".";
}
"""


def run(*command, status=0):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=500)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def build(source, folder):
    # torch lies beside an installed package, but not beside a checkout that has been moved.
    prefixes = f"{cg.cmake_prefix_path};{torch.utils.cmake_prefix_path}"
    flags = [f"-DCMAKE_PREFIX_PATH={prefixes}", "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--as-needed"]
    run("cmake", "-S", source, "-B", folder, *flags)
    run("cmake", "--build", folder)
    return folder / "run_model"


def build_from_text(text, folder):
    (folder / "CMakeLists.txt").write_text((EXAMPLE / "CMakeLists.txt").read_text())
    (folder / "main.cpp").write_text(text)
    return build(folder, folder / "build")


def replays(output):
    assert "The results equal plain TorchScript's." in output
    return int(re.search(r"(\d+) of \d+ were replayed", output)[1])


def test_the_example_runs_saved_models_without_python(tmp_path):
    program = build(EXAMPLE, tmp_path / "build")
    libraries = run("ldd", program)
    assert "libcudagraph_ext.so" in libraries
    assert not re.search(r"libpython|libtorch_python|not found", libraries), libraries

    for model, shape in {"resnet50": (1, 3, 64, 64), "transformer": (1, 16, 256)}.items():
        path = tmp_path / f"{model}.pt"
        run(sys.executable, EXAMPLE / "export.py", path, "--model", model)
        output = run(program, path, *shape)
        assert replays(output) >= 5 if torch.cuda.is_available() else replays(output) == 0, output

    assert "missing.pt" in run(program, tmp_path / "missing.pt", 1, status=1)
    assert "not 'wide'" in run(program, path, "wide", status=1)


def test_a_program_that_names_nothing_in_the_library_still_loads_it(tmp_path):
    run(build_from_text(ONLY_LOADS, tmp_path), VERSION_1)


def test_an_aotinductor_package_finds_the_libraries_that_it_needs(tmp_path):
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(3),))
    package = tmp_path / "model.pt2"
    torch._inductor.aoti_compile_and_package(program, package_path=str(package))
    assert "sum 6." in run(build_from_text(RUNS_A_PACKAGE, tmp_path), package)


@pytest.mark.parametrize(
    ("libraries", "message"),
    [
        (["cpu"], "was built without CUDA"),
        (["cpu", "cuda"], "was built against torch"),
    ],
)
def test_an_unsuitable_libtorch_is_refused(tmp_path, libraries, message):
    root = tmp_path / "libtorch"
    (root / "lib").mkdir(parents=True)
    for library in libraries:
        (root / "lib" / f"libtorch_{library}.so").touch()
    (root / "share/cmake/Torch").mkdir(parents=True)
    (root / "share/cmake/Torch/TorchConfigVersion.cmake").write_text('set(PACKAGE_VERSION "2.0.1")')

    flags = [f"-DCMAKE_PREFIX_PATH={cg.cmake_prefix_path}", f"-DTORCH_ROOT={root}"]
    output = run("cmake", "-S", EXAMPLE, "-B", tmp_path / "build", *flags, status=1)
    assert message in " ".join(output.split())
