"""An extension that reaches state that no guard can see runs eagerly."""

import ctypes
import os
import shutil
import subprocess

import pytest
from gain_library import FUNCTIONS, HEAD, PLAIN, SYSTEM_CALL, VECTOR, kept_in, load, objection_to
from native_programs import (
    SEES_EVERY_CALL,
    change_the_gain,
    current_stream,
    nvcc,
    on_a_tensor,
)
from programs import batches, compare

pytestmark = pytest.mark.usefixtures("no_grad")


def read_from_a_file(reading):
    reader = f"static float read() {{ float value = 1; {reading}; return value; }}"
    return reader + FUNCTIONS % ("std::ofstream(HERE) << value", "read()")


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
    "(syscall)": SYSTEM_CALL,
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


@pytest.mark.parametrize(
    ("linkage", "name", "is_runtimes"),
    [
        ("static", "cudaProfilerStart", True),
        ('[[gnu::visibility("hidden")]]', "libcudart_static_ask", True),
        ('[[gnu::visibility("default")]]', "libcudart_static_ask", False),
        ('[[gnu::visibility("default")]]', "cudaAsk", False),
        ('[[gnu::visibility("hidden")]]', "cudaAsk", False),
        ("static", "cuda_gain", False),
    ],
)
def test_only_the_cuda_runtime_inside_a_library_may_call_anything(
    build, linkage, name, is_runtimes
):
    function = f'extern "C" {{ {linkage} int {name}() {{ return getpid() > 0; }} }}'
    objection = objection_to(load(build(function + FUNCTIONS % ("", f"{name}()")))[1])
    assert objection == "" if is_runtimes else "(getpid)" in objection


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
