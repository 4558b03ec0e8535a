"""An extension with state that no guard can see runs eagerly, unless its user vouches for it."""

import ctypes
import functools
import os
import shutil
import subprocess
import types

import numpy as np
import pytest
import torch
from native_programs import (
    BUILT_IN,
    SEES_EVERY_CALL,
    change_the_gain,
    current_stream,
    launcher,
    nvcc,
    on_a_tensor,
)
from programs import WIDTH, Watched, batches, compare, randn

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.usefixtures("no_grad")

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


def read_from_a_file(reading):
    reader = f"static float read() {{ float value = 1; {reading}; return value; }}"
    return reader + FUNCTIONS % ("std::ofstream(HERE) << value", "read()")


PLAIN = kept_in("static float gain = 1;", "gain")
VECTOR = kept_in("static std::vector<float> gains{1};", "gains[0]")

# By what the reason names.
HIDDEN = {
    "gains in": VECTOR,
    "settings[abi:cxx11]": kept_in("std::map<std::string, float> settings;", 'settings["gain"]'),
    "block in": kept_in("float* block = new float(1);", "*block"),
    "gain()::lazy": kept_in(
        "static float& gain() { static auto lazy = std::make_shared<float>(1); return *lazy; }",
        "gain()",
    ),
    "own in": kept_in("static thread_local auto own = std::make_unique<float>(1);", "*own"),
    "page in": kept_in(
        "static void* page = mmap(0, 4, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANON, -1, 0);",
        "*static_cast<float*>(page)",
    ),
    "plugged in": kept_in(
        'static void* plugged = dlsym(dlopen(PLUGIN, RTLD_NOW), "gain");',
        "*static_cast<float*>(plugged)",
    ),
    "pthread_getspecific": kept_in(
        "static pthread_key_t key; static float& gain() {"
        "  static int made = pthread_key_create(&key, 0) + pthread_setspecific(key, new float(1));"
        "  return *static_cast<float*>(pthread_getspecific(key)); }",
        "gain()",
    ),
    "fopen": read_from_a_file(
        'if (FILE* it = fopen(HERE, "r")) fscanf(it, "%f", &value), fclose(it)'
    ),
    "basic_ifstream": read_from_a_file("std::ifstream(HERE) >> value"),
    "(time)": FUNCTIONS % ("", "time(nullptr) > 0 ? 2 : 1"),
    "(syscall)": FUNCTIONS % ("", "syscall(SYS_getpid) > 0 ? 2 : 1"),
    "(getloadavg)": "static float load() { double it; return getloadavg(&it, 1); }"
    + FUNCTIONS % ("", "load()"),
    "(drand48)": FUNCTIONS % ("srand48(value)", "drand48()"),
    "random_device": FUNCTIONS % ("", "std::random_device().max() ? 2 : 1"),
    "(getppid)": "pid_t (*ask)() = getppid;" + FUNCTIONS % ("", "ask() < 0 ? 1 : 2"),
    "looked up a function by itself (ask in": 'void* ask = dlsym(RTLD_DEFAULT, "getppid");'
    + FUNCTIONS % ("", "reinterpret_cast<pid_t (*)()>(ask)() < 0 ? 1 : 2"),
}

REPEATABLE = """
static float gain = 1;
static float worked_out() {
  static std::mutex mutex;
  static std::once_flag once;
  const std::lock_guard<std::mutex> lock(mutex);
  std::call_once(once, [] {});
  char digits[32];
  snprintf(digits, sizeof digits, "%f", std::pow(gain, getenv("GAIN") ? 3.f : 2.f));
  std::ostringstream text;
  text << std::string(digits) << 0;
  std::map<std::string, std::vector<float>> table{{"gain", {std::stof(text.str())}}};
  try { return table.at("other")[0]; } catch (const std::out_of_range&) { return table["gain"][0]; }
}
"""

HANDLES = """
extern "C" float* create() { return new float(1); }
extern "C" void set_gain(float value, float* handle) { *handle = value; }
extern "C" void amplify(float* handle, float* data, void* stream) { launch(data, *handle, stream); }
"""


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    (folder / "kernel.cu").write_text(BUILT_IN + KERNEL)
    (folder / "plugin.cpp").write_text("float gain = 1;")
    nvcc(folder / "kernel.o", "-c", folder / "kernel.cu")
    nvcc(folder / "libplugin.so", "-shared", folder / "plugin.cpp")
    return folder


@pytest.fixture
def build(parts, tmp_path):
    def build(source, *flags, name="libgain.so"):
        paths = f'#define HERE "{tmp_path}/gain"\n#define PLUGIN "{parts}/libplugin.so"\n'
        (tmp_path / "gain.cpp").write_text(paths + HEAD + source)
        return nvcc(tmp_path / name, "-shared", tmp_path / "gain.cpp", parts / "kernel.o", *flags)

    return build


def load(path):
    library = ctypes.CDLL(str(path))
    return library, on_a_tensor(library), lambda it: library.set_gain(ctypes.c_float(it))


def objection_to(call, *more):
    Watched(call, batches(1)[0], *more)  # CUDA sets itself up in the first call.
    return Watched(call, batches(1)[0], *more).objection


@pytest.mark.parametrize("name", HIDDEN)
def test_the_way_to_hidden_state_is_named(build, name):
    _, amplify, set_gain = load(build(HIDDEN[name]))
    set_gain(2)
    assert name in objection_to(amplify)


@pytest.mark.gpu
@pytest.mark.parametrize("name", HIDDEN)
def test_a_hidden_setting_may_change(build, name):
    _, amplify, set_gain = load(build(HIDDEN[name]))
    assert name in change_the_gain(amplify, set_gain, replayed=False).explanation()


@pytest.mark.parametrize("binding", ["lazy", "now"])
def test_the_variables_of_cudas_runtime_are_no_objection(build, binding):
    _, amplify, set_gain = load(build(PLAIN, f"-Xlinker=-z,relro,-z,{binding}"))
    assert objection_to(amplify) == ""
    change_the_gain(amplify, set_gain)


@pytest.mark.parametrize("flags", [["-O0"], ["-O2", "-Xcompiler=-fno-plt,-D_FORTIFY_SOURCE=2"]])
def test_calls_that_follow_from_their_arguments_are_no_objection(build, flags):
    source = REPEATABLE + FUNCTIONS % ("gain = value", "worked_out()")
    _, amplify, set_gain = load(build(source, *flags))
    assert objection_to(amplify) == ""
    change_the_gain(amplify, set_gain)


@pytest.mark.parametrize("visibility", ["hidden", "default"])
def test_only_the_cuda_runtime_inside_a_library_may_call_anything(build, visibility):
    head = f'extern "C" [[gnu::visibility("{visibility}")]] int cudaAsk()'
    source = head + "{ return getpid() > 0; }" + FUNCTIONS % ("", "cudaAsk()")
    objection = objection_to(load(build(source))[1])
    assert objection == "" if visibility == "hidden" else "(getpid)" in objection


def test_a_call_is_seen_in_a_library_that_is_bound_lazily(build):
    path, dlopen = build(HIDDEN["(syscall)"], "-Xlinker=-z,lazy"), ctypes.CDLL(None).dlopen
    dlopen.restype = ctypes.c_void_p
    library = ctypes.CDLL(str(path), handle=dlopen(bytes(path), os.RTLD_LAZY))
    assert "(syscall)" in objection_to(on_a_tensor(library))


def test_a_size_or_a_float_is_no_address(build):
    """Some of these lie in the heap of a Python that is not position-independent."""
    sizes = ", ".join(f"{step}ul << 24, {step} * 10000000ul" for step in range(1, 128, 5))
    floats = "".join(f"alignas(8) float scale{step} = {2.0**-step * 1.37}f;" for step in range(99))
    _, amplify, _ = load(build(f"size_t sizes[] = {{{sizes}}}; {floats} {PLAIN}"))
    assert objection_to(amplify) == ""


def test_a_function_of_ctypes_is_allowed_only_where_its_calls_are_seen(build):
    launch = ctypes.CDLL(str(build(PLAIN))).amplify
    launch.argtypes = [ctypes.c_void_p] * 2
    objection = objection_to(lambda x: [launch(x.data_ptr(), current_stream()), x][1])
    assert objection == "" if SEES_EVERY_CALL else "calls ctypes.amplify" in objection


@pytest.mark.skipif(not SEES_EVERY_CALL, reason="the calls of ctypes are not followed")
def test_a_library_and_a_function_of_numpys_are_no_handles(build):
    library, root = load(build(PLAIN))[0], np.sqrt

    def call(x, name):
        getattr(library, name)(x.data_ptr(), current_stream())
        return x * root(2.0)

    assert objection_to(call, "amplify") == ""


def test_a_file_is_seen_in_a_library_whose_imports_are_read_only(build):
    path = build(HIDDEN["fopen"], "-Xlinker=-z,relro,-z,now", "-Xcompiler=-fno-plt")
    assert "fopen" in objection_to(load(path)[1])


@pytest.mark.parametrize("linked", [True, False])
def test_the_heap_of_a_library_that_it_uses_counts(build, tmp_path, linked):
    getter = f"get_{linked}"
    (tmp_path / "core.cpp").write_text(
        f"{HEAD} static std::vector<float> gains{{1}}; float {getter}() {{ return gains[0]; }}"
    )
    core = nvcc(tmp_path / "libcore.so", "-shared", tmp_path / "core.cpp")
    source = f"float {getter}();" + FUNCTIONS % ("", f"{getter}()")
    if not linked:
        ctypes.CDLL(str(core), ctypes.RTLD_GLOBAL)
    run = load(build(source, *[core] * linked))[1]
    assert "gains in libcore.so" in objection_to(run)


@pytest.mark.parametrize("how", ["stripped", "replaced"])
def test_a_library_without_its_symbols_is_doubted(build, how):
    path = build(VECTOR)
    if how == "stripped":
        subprocess.run(["strip", path], check=True)
    amplify = load(path)[1]
    if how == "replaced":
        path.unlink()
        shutil.copy(build(PLAIN, name="libother.so"), path)
    assert "no symbols" in objection_to(amplify)


def with_a_handle(library, holder):
    library.create.restype = ctypes.c_void_p
    library.set_gain.argtypes = [ctypes.c_float, ctypes.c_void_p]
    handle, launch = library.create(), launcher(library, "amplify", 3)
    pointer, listed, table = ctypes.c_void_p(handle), [handle], np.array([handle], np.uint64)
    space, bound = types.SimpleNamespace(context=handle), functools.partial(launch, handle)
    run = {
        "a number": lambda *more: launch(handle, *more),
        "a pointer": lambda *more: launch(pointer, *more),
        "a list": lambda *more: launch(listed[0], *more),
        "an array": lambda *more: launch(int(table[0]), *more),
        "an attribute": lambda *more: launch(space.context, *more),
        "a partial": lambda *more: bound(*more),
    }[holder]

    def amplify(x):
        run(x.data_ptr(), current_stream())
        return x

    return amplify, lambda value: library.set_gain(value, handle)


@pytest.mark.parametrize(
    "holder", ["a number", "a pointer", "a list", "an array", "an attribute", "a partial"]
)
def test_a_handle_in_the_state_is_found(build, holder):
    amplify, set_gain = with_a_handle(ctypes.CDLL(str(build(HANDLES))), holder)
    assert "a handle to state on the heap" in objection_to(amplify)
    change_the_gain(amplify, set_gain, replayed=False)


@pytest.mark.parametrize("size", [4, 4096])
def test_a_tensor_on_the_cpu_is_guarded_or_taken_for_a_handle(build, size):
    launch, gains = launcher(ctypes.CDLL(str(build(HANDLES))), "amplify", 3), torch.ones(size)

    def amplify(x):
        launch(gains.data_ptr(), x.data_ptr(), current_stream())
        return x

    assert ("gains)" in objection_to(amplify)) == (size > 4)
    change_the_gain(amplify, gains.numpy().fill, replayed=size == 4)


@pytest.mark.gpu
def test_a_handle_that_only_a_backward_pass_uses_is_found(build):
    amplify, set_gain = with_a_handle(ctypes.CDLL(str(build(HANDLES))), "a number")

    class Amplified(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.exp())
        backward = staticmethod(lambda ctx, gradient: amplify(gradient.contiguous().clone()))

    @torch.enable_grad()
    def program(wrap):
        weight, gradients = randn(WIDTH, requires_grad=True), []
        fast = wrap(lambda x: Amplified.apply(x * weight).sin())
        for gain in (2, 3):
            set_gain(gain)
            gradients += [torch.autograd.grad(fast(x).sum(), weight) for x in batches(12)]
        return gradients

    assert "a handle" in compare(program, replayed=None).explanation()


def test_a_handle_among_the_arguments_is_found_and_another_number_is_not(build):
    library = ctypes.CDLL(str(build(PLAIN + 'extern "C" float* create() { return new float; }')))
    library.create.restype, amplify = ctypes.c_void_p, on_a_tensor(library)
    assert "an argument" in objection_to(lambda x, _: amplify(x), {"handle": library.create()})
    assert objection_to(lambda x, _: amplify(x), {"seed": 1 << 40}) == ""


@pytest.mark.gpu
def test_a_counter_on_the_heap_counts_once_in_each_call(build):
    source = "static int* count = new int;" + FUNCTIONS % ("*count = value", "1 + ++*count / 9")
    _, amplify, set_count = load(build(source))
    change_the_gain(amplify, set_count, replayed=False)


@pytest.mark.gpu
def test_a_setting_may_move_to_the_heap_just_before_the_capture(build):
    setter = "value == 1 ? gain.clear(), gain.shrink_to_fit() : gain.assign(1, value)"
    source = "static std::vector<float> gain;" + FUNCTIONS % (setter, "gain.empty() ? 1 : gain[0]")
    _, amplify, set_gain = load(build(source))
    set_gain(1)
    amplify(batches(1)[0])

    def program(wrap):
        fast, results = wrap(lambda x: amplify(x.exp())), []
        for gain, x in zip([1, 1, 2, 2, 3, 4, 5, 6], batches(8), strict=True):
            set_gain(gain)
            results.append(fast(x))
        return results

    compare(program, replayed="never")


@pytest.mark.parametrize("form", ["library", "path", "text", "folder", "link", "name"])
def test_an_extension_is_trusted_in_any_form(build, tmp_path, form):
    path = build(VECTOR, name=f"lib{form}.so")
    library, amplify, _ = load(path)
    (tmp_path / "link").symlink_to(path)
    assert "heap" in objection_to(amplify)
    forms = {"library": library, "path": path, "text": str(path), "folder": f"{tmp_path}/"}
    cg.trust_extension({**forms, "link": tmp_path / "link", "name": path.name}[form])
    assert objection_to(amplify) == ""


def test_trust_may_come_after_the_objection_to_a_call(build):
    library, asks, _ = load(build(HIDDEN["(syscall)"], name="libasks.so"))
    plain = load(build(PLAIN))[1]
    assert "(syscall)" in objection_to(lambda x: plain(asks(x)))
    cg.trust_extension(library)
    assert objection_to(lambda x: plain(asks(x))) == ""


def test_trust_in_one_extension_is_none_in_another(build):
    trusted, doubted = (load(build(VECTOR, name=name)) for name in ("libone.so", "libone.so.2"))
    cg.trust_extension(trusted[0])
    assert "libone.so.2" in objection_to(lambda x: doubted[1](trusted[1](x)))


@pytest.mark.gpu
def test_a_trusted_extension_is_replayed_and_its_variables_are_still_guarded(build):
    library, amplify, set_gain = load(build("std::vector<float> table{1};" + PLAIN))
    assert "cg.trust_extension" in change_the_gain(amplify, set_gain, replayed=False).explanation()
    cg.trust_extension(library)
    change_the_gain(amplify, set_gain)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::torch_cudagraph_ext.FallbackWarning")
def test_a_trusted_generator_on_the_heap_is_not_frozen(build):
    source = "static int* const drawn = new int();" + FUNCTIONS % ("", "1 + 1e-4 * ++*drawn")
    (library, draw, _), x = load(build(source)), batches(1)[0]
    cg.trust_extension(library)  # So only the trial stands in the way.
    fast = cg.graphed(lambda x: draw(x.exp()))
    assert len({fast(x).sum().item() for _ in range(24)}) == 24


def test_only_what_is_loaded_can_be_trusted(build):
    for wrong in (build(PLAIN), "", pytest):
        with pytest.raises(ValueError, match="no loaded library"):
            cg.trust_extension(wrong)
    with pytest.raises(TypeError, match="native module"):
        cg.trust_extension(torch.sin)
