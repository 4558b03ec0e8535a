"""The pieces of a library that multiplies by a gain, which the `build` fixture compiles."""

import ctypes

from native_programs import on_a_tensor
from programs import Watched, batches

KERNEL = """
__global__ void kernel(float* data, float factor) { data[threadIdx.x] *= factor; }
void launch(float* data, float factor, void* stream) {
  kernel<<<1, 64, 0, static_cast<cudaStream_t>(stream)>>>(data, factor);
}
"""

HEAD = """
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <cmath>
#include <cstdio>
#include <ctime>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <sstream>
#include <vector>
void launch(float* data, float factor, void* stream);
"""

FUNCTIONS = """
extern "C" void set_gain(float value) { %s; }
extern "C" void amplify(float* data, void* stream) { launch(data, %s, stream); }
"""


def kept_in(declaration, place):
    return declaration + FUNCTIONS % (f"{place} = value", place)


PLAIN = kept_in("static float gain = 1;", "gain")
SYSTEM_CALL = FUNCTIONS % ("", "syscall(SYS_getpid) > 0 ? 2 : 1")
VECTOR = kept_in("static std::vector<float> gains{1};", "gains[0]")


def load(path):
    library = ctypes.CDLL(str(path))
    return library, on_a_tensor(library), lambda it: library.set_gain(ctypes.c_float(it))


def objection_to(call, *more):
    Watched(call, batches(1)[0], *more)  # CUDA sets itself up in the first call.
    return Watched(call, batches(1)[0], *more).objection
