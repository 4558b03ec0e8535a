"""Checks the compilers and fills .venv with what a make target needs.

The environment sees the packages of the interpreter that runs this script if they include a
suitable torch. Only what is missing is downloaded, so a complete machine needs no network.
"""

import argparse
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"

# Prints torch's version and its CUDA version, without the seconds that importing it takes.
DESCRIBE_TORCH = """
import importlib.util, pathlib, runpy
found = runpy.run_path(pathlib.Path(importlib.util.find_spec("torch").origin).parent / "version.py")
print(found["__version__"], found["cuda"])
"""


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def release(text: str) -> tuple[int, ...]:
    """The first major and minor version in `text`."""
    found = re.search(r"(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


def check_compilers() -> int:
    """Exits with advice if one is missing, and returns the toolkit's major version."""
    compiler = os.environ.get("CXX") or "c++"
    if not shutil.which(compiler.split()[0]):
        sys.exit(
            f"No C++ compiler was found (tried {compiler}). Install GCC 12 or later (Debian and "
            "Ubuntu: apt-get install g++), or name one with CXX=."
        )
    homes = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    path = os.pathsep.join([*os.get_exec_path(), *(f"{home}/bin" for home in homes if home)])
    nvcc = shutil.which("nvcc", path=path)
    if not nvcc:
        sys.exit(
            "The CUDA Toolkit was not found. Install version 12.6 or later from "
            "https://developer.nvidia.com/cuda-downloads, and put nvcc on PATH or set CUDA_HOME. "
            "Building needs no GPU."
        )
    version = output_of(nvcc, "--version").partition("release")[2]
    if release(version) < (12, 6):
        sys.exit(f"{nvcc} is too old. Install version 12.6 or later of the CUDA Toolkit.")
    return release(version)[0]


def suitable_torch(python: str | Path, cuda: int) -> str | None:
    """The version of the torch that `python` imports, if it is recent and built for this CUDA."""
    version, _, built_for = output_of(python, "-c", DESCRIBE_TORCH).partition(" ")
    return version if release(version) >= (2, 11) and release(built_for)[:1] == (cuda,) else None


def create_environment(inherit: bool) -> None:
    """Makes .venv, unless this interpreter has already made it the same way."""
    # --system-site-packages would not do: it passes over the environment that we may be running in.
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    inherited = [folder for folder in sys.path if inherit and folder in folders]
    paths = "".join(f"import site; site.addsitedir({folder!r})\n" for folder in inherited)
    paths = f"# Made by {sys.executable}\n{ROOT}\n{paths}"
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(VENV)}))
    record = packages / "torch_cudagraph_ext_checkout.pth"
    ours = any(VENV.glob(f"lib/*/site-packages/{record.name}"))  # Of any version of Python.
    if PYTHON.exists() and not ours:
        print(f"Using the existing {VENV}.")
    elif not (PYTHON.exists() and record.exists()) or record.read_text() != paths:
        venv.create(VENV, clear=ours, symlinks=True)
        record.write_text(paths)
        for folder in ("build", "build/tidy"):  # CMake would keep the earlier Python's headers.
            (ROOT / folder / "CMakeCache.txt").unlink(missing_ok=True)
    if not output_of(PYTHON, "-m", "pip", "--version"):
        if subprocess.run([PYTHON, "-m", "ensurepip"], stdout=subprocess.DEVNULL).returncode:
            sys.exit("This Python has no pip. On Debian and Ubuntu: apt-get install python3-venv.")


def install(*arguments: str) -> None:
    if subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", *arguments]).returncode:
        sys.exit(f"pip could not install {' '.join(arguments)}. Its reason is above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help="names of files in requirements/")
    groups = parser.parse_args().groups
    cuda = check_compilers()
    if Path(sys.prefix).resolve() != VENV:
        create_environment(inherit=suitable_torch(sys.executable, cuda) is not None)

    torch = suitable_torch(PYTHON, cuda)
    if torch is None:
        print(f"Installing torch 2.11 for CUDA {cuda} into {VENV}: several gigabytes.", flush=True)
        # PyPI's build is for CUDA 13.
        index = ["--index-url", "https://download.pytorch.org/whl/cu128"] if cuda == 12 else []
        install("torch==2.11.*", "torchvision==0.26.*", *index)
        torch = suitable_torch(PYTHON, cuda)
    if torch is None:
        sys.exit(
            f"{VENV} has no torch 2.11 or later for CUDA {cuda}. Delete it and try again, or "
            "name an interpreter that has one: make PYTHON=/path/to/python."
        )

    # Naming torch keeps pip from replacing it to suit another package.
    wanted = [f"torch=={torch.partition('+')[0]}"]
    wanted += [f"--requirement={ROOT / 'requirements' / group}.txt" for group in groups]
    if not shutil.which("cmake") or release(output_of("cmake", "--version")) < (3, 24):
        wanted.append("cmake>=3.24")
    if not shutil.which("ninja"):
        wanted.append("ninja")
    install(*wanted)


if __name__ == "__main__":
    main()
