"""Prints the versions and the GPU, and tries each mechanism. A bug report needs this output."""

import argparse
import faulthandler
import os
import platform
import sys
import time
import traceback

import torch

from . import _C
from ._self_check import CHECKS, Check
from ._version import __version__

_SECONDS_UNTIL_HUNG = 120
_PREFIXES = ("CUDAGRAPH_EXT_", "CUBLAS", "PYTORCH_CUDA_", "PYTORCH_ALLOC_", "CUDA_LAUNCH_")


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}" if number else "none"


def _describe_gpu() -> str:
    if not torch.cuda.is_available():
        return "none"
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return (
        f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, "
        f"{gpu.total_memory / 2**30:.0f} GiB (one of {torch.cuda.device_count()})"
    )


def _print_environment() -> None:
    tried = "have" if _C._IS_TRIED_BUILD else "have not"
    facts = {
        "torch_cudagraph_ext": __version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "torch": f"{torch.__version__} (our tests {tried} run on a GPU with this release and CUDA)",
        "CUDA Toolkit": _cuda_version(_C._TOOLKIT_VERSION),
        "CUDA driver": _cuda_version(_C._driver_version()),
        "GPU": _describe_gpu(),
        **{name: repr(it) for name, it in os.environ.items() if name.startswith(_PREFIXES)},
    }
    for name, value in facts.items():
        print(f"{name:20} {value}")
    print()


def _passes(check: Check) -> bool:
    print(f"{check.name:32}", end=" ", flush=True)
    started = time.monotonic()
    faulthandler.dump_traceback_later(_SECONDS_UNTIL_HUNG, exit=True)
    try:
        check.run()
    except Exception:
        print("FAILED", traceback.format_exc(), sep="\n")
        return False
    finally:
        faulthandler.cancel_dump_traceback_later()
    print(f"ok ({time.monotonic() - started:.1f} s)")
    return True


def main() -> int:
    argparse.ArgumentParser("python -m torch_cudagraph_ext", description=__doc__).parse_args()
    faulthandler.enable()
    _print_environment()
    verdicts = []
    for check in CHECKS:
        if check.needs_gpu and not torch.cuda.is_available():
            print(f"{check.name:32} not tried: it needs a GPU")
        else:
            verdicts.append(_passes(check))
    passed, failed = verdicts.count(True), verdicts.count(False)
    print(f"\n{passed} passed, {failed} failed, {len(CHECKS) - len(verdicts)} not tried")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
