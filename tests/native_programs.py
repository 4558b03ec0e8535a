"""Builds small extensions, and runs programs that change their settings."""

import ctypes
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from programs import ON_GPU, batches, compare
from torch.utils import cpp_extension

# Earlier Pythons report only the calls of functions that are built in, so the others run eagerly.
SEES_EVERY_CALL = sys.version_info >= (3, 12)

# Gives a library such a function, which calls its first argument with up to three addresses.
BUILT_IN = """
#include <Python.h>
static PyObject* call(PyObject*, PyObject* const* given, Py_ssize_t count) {
  void* words[4] = {};
  for (Py_ssize_t i = 0; i < count; ++i) words[i] = PyLong_AsVoidPtr(given[i]);
  reinterpret_cast<void (*)(void*, void*, void*)>(words[0])(words[1], words[2], words[3]);
  Py_RETURN_NONE;
}
static PyMethodDef method{"call", reinterpret_cast<PyCFunction>(call), METH_FASTCALL};
extern "C" PyObject* built_in() { return PyCFunction_New(&method, nullptr); }
"""


def nvcc(output, *arguments):
    program = Path(cpp_extension.CUDA_HOME) / "bin" / "nvcc"
    flags = "-Xcompiler=-fPIC", f"-I{sysconfig.get_path('include')}"
    subprocess.run([program, *flags, "-o", output, *arguments], check=True)
    return output


def current_stream():
    return torch.cuda.current_stream().cuda_stream if ON_GPU else 0


def launcher(library, name, count):
    """A function that takes `count` addresses, in a form whose calls this Python reports."""
    function = getattr(library, name)
    function.argtypes = [ctypes.c_void_p] * count
    if SEES_EVERY_CALL:
        return function
    call = ctypes.PYFUNCTYPE(ctypes.py_object)(("built_in", library))()
    code = ctypes.cast(function, ctypes.c_void_p).value
    return lambda *given: call(code, *[getattr(it, "value", it) for it in given])


def on_a_tensor(library, name="amplify"):
    """For a function that takes an address and a stream. Without a GPU it idles."""
    launch = launcher(library, name, 2)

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
