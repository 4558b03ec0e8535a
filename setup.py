"""Builds the extension with CMake, which holds the one description of the build."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    def run(self) -> None:
        if importlib.util.find_spec("torch") is None:
            raise SystemExit(
                "torch_cudagraph_ext must be compiled against the torch that it will run with, and "
                "none is visible here. Install a CUDA build of torch 2.11 or later, then pass "
                "--no-build-isolation to pip (or --no-isolation to `python -m build`)."
            )
        # pip may run from an environment that is not activated.
        path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        cmake = shutil.which("cmake", path=path)
        if cmake is None:
            raise SystemExit("CMake was not found. Run `pip install cmake ninja` and try again.")
        ninja = shutil.which("ninja", path=path)

        package = Path(self.get_ext_fullpath("torch_cudagraph_ext._C")).resolve().parent
        configure = [
            *(["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"] if ninja else []),
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DCUDAGRAPH_EXT_PACKAGE_DIR={package}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
        subprocess.run([cmake, "-S", str(ROOT), "-B", self.build_temp, *configure], check=True)
        subprocess.run([cmake, "--build", self.build_temp, "--parallel", jobs], check=True)


setup(
    ext_modules=[Extension("torch_cudagraph_ext._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
