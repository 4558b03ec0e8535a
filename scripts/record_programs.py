"""Records the workloads' programs on a GPU, for the tests that run the passes without one.

python -m scripts.record_programs tests/data/programs.tar.xz
"""

import io
import sys
import tarfile

import torch_cudagraph_ext as cg
from benchmarks.peers import MAKERS, SETTLING_CALLS
from benchmarks.timing import time_calls
from benchmarks.workloads import WORKLOADS, configure_torch


def record(name: str) -> str:
    workload = WORKLOADS[name]
    configure_torch(gradients=workload.trains)
    inputs = workload.inputs(2)
    peer = MAKERS["wrapped"](workload.model(), inputs[0])
    time_calls(peer.call, inputs, SETTLING_CALLS)
    return cg._C._program_text(cg.graphs(peer.wrapper)[-1])


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "w:xz") as archive:
        for name in WORKLOADS:
            text = record(name).encode()
            member = tarfile.TarInfo(f"{name}.txt")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text))
