"""Builds small extensions, and runs programs that change their settings."""

import ctypes
import subprocess
from pathlib import Path

import torch
from programs import ON_GPU, batches, compare
from torch.utils import cpp_extension


def nvcc(output, *arguments):
    program = Path(cpp_extension.CUDA_HOME) / "bin" / "nvcc"
    subprocess.run([program, "-Xcompiler=-fPIC", "-o", output, *arguments], check=True)
    return output


def current_stream():
    return torch.cuda.current_stream().cuda_stream if ON_GPU else 0


def on_a_tensor(launch):
    """For a function of ctypes that takes an address and a stream. Without a GPU it idles."""
    launch.argtypes = [ctypes.c_void_p] * 2

    def call(tensor):
        launch(tensor.data_ptr(), current_stream())
        return tensor

    return call


def change_the_gain(amplify, set_gain, replayed=True):
    def program(wrap):
        fast, results = wrap(lambda x: amplify(x.exp()).sin()), []
        for gain in (2.0, 3.0, 2.0):
            set_gain(gain)
            results += [fast(x) for x in batches(12)]
        return results

    with torch.no_grad():
        return compare(program, at_least=24) if replayed else compare(program, replayed="never")
