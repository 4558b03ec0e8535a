"""The state in an extension's lambdas, objects and handles, with pybind11 and as operators."""

import dataclasses
import functools
import struct
import sys

import pytest
import torch
from native_programs import SEES_EVERY_CALL, change_the_gain
from programs import ON_GPU, Watched, batches, randn, run_in_fresh_process
from torch.utils import cpp_extension

import torch_cudagraph_ext as cg

SOURCE = """
#include <malloc.h>
#include <torch/extension.h>
using at::Tensor;
const char* const volatile kGpuLibrary = "libcuda";  // It launches through ATen alone.
static double gain = 1;
Tensor plain(const Tensor& x) { return x * gain; }
Tensor dispatched(const Tensor& x) {
  static auto op = c10::Dispatcher::singleton().findSchemaOrThrow("closures::plain", "");
  return op.typed<decltype(plain)>().call(x);
}
struct Gain : torch::CustomClassHolder { double value = 1; };
enum class Mode { Fast, Exact };

template <class Define>
void define_all(Define def) {
  def("set_plain", [](double value) { gain = value; });
  def("plain", &plain);
  def("dispatched", &dispatched);
  def("stateless", [](const Tensor& x, std::optional<std::vector<int64_t>>) { return plain(x); });
  auto shared = std::make_shared<double>(1);
  def("set_shared", [shared](double value) { *shared = value; });
  def("shared", [shared](const Tensor& x) { return x * *shared; });
  auto* raw = new double(1);
  def("set_raw", [raw](double value) { *raw = value; });
  def("raw", [raw](const Tensor& x) { return x * *raw; });
  def("create", [] { return reinterpret_cast<int64_t>(new double(1)); });
  def("set_handle", [](int64_t at, double value) { *reinterpret_cast<double*>(at) = value; });
  def("handle", [](int64_t at, const Tensor& x) { return x * *reinterpret_cast<double*>(at); });
}

// What a lambda's padding holds is chance. Here it has all the room that malloc may add, and is
// full of stale pointers to Python's strings.
static bool is_registering = false;
extern "C" void* __wrap__Znwm(size_t bytes) {
  if (!is_registering || bytes != 24) return malloc(bytes);
  PyObject** block;
  do block = static_cast<PyObject**>(malloc(40)); while (malloc_usable_size(block) != 40);
  std::generate_n(block, 5, [] { return PyUnicode_FromString("stale"); });
  return block;
}

TORCH_LIBRARY(closures, library) {
  is_registering = true;
  define_all([&](const char* name, auto function) { library.def(name, std::move(function)); });
  // No other operator has the same pointer as one of these.
  auto* gains = new double[4]{1, 1, 1, 1};
  library.def("set_gains", [last = gains + 3](double value) { last[-3] = last[-2] = value; });
  library.def("first", [gains](const Tensor& x) { return x * *gains; });
  library.def("second", [at = gains + 1](const Tensor& x) { return x * *at; });
  PyObject* listed = Py_BuildValue("[d]", 1.0);
  PySys_SetObject("listed_gains", listed);
  library.def("listed", [listed](const Tensor& x) {
    return x * PyFloat_AS_DOUBLE(PyList_GET_ITEM(listed, 0));
  });
  PyObject* packed = PyByteArray_FromStringAndSize(reinterpret_cast<char*>(gains), sizeof *gains);
  PySys_SetObject("packed_gains", packed);
  auto* bytes = reinterpret_cast<double*>(PyByteArray_AS_STRING(packed));
  library.def("packed", [bytes](const Tensor& x) { return x * *bytes; });
  library.def("locked", [](const Tensor& x) {
    const py::gil_scoped_acquire gil;
    return x * PyFloat_AS_DOUBLE(PyList_GET_ITEM(PySys_GetObject("listed_gains"), 0));
  });
  is_registering = false;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  define_all([&](const char* name, auto function) { module.def(name, std::move(function)); });
  py::enum_<Mode>(module, "Mode").value("FAST", Mode::Fast);
  py::class_<Gain>(module, "Gain").def(py::init()).def_readwrite("value", &Gain::value)
      .def("__call__", [](const Gain& self, const Tensor& x) { return x * self.value; });
  module.def("configured", [](const Tensor& x, py::object it) {
    return x * it.attr("strength").cast<double>();
  });
  module.def("keyed", [](const Tensor& x, const py::kwargs& given) {
    return plain(x) * given["scale"].cast<double>();
  });
  module.def("capsule", [] { return py::capsule(new double(1)); });
  module.def("set_in", [](py::capsule it, double value) { *it.get_pointer<double>() = value; });
  module.def("inside", [](py::capsule it, const Tensor& x) {
    return x * *it.get_pointer<double>();
  });
}
"""

UNSEEN = "calls closures.__call__"


@dataclasses.dataclass
class Config:
    strength: float = 1


def cases_of(api):
    """A call, what changes its gain, and a part of the reason against it."""
    handle = api.create()
    plain, dispatched, stateless = api.plain, api.dispatched, api.stateless
    shared, raw, with_handle = api.shared, api.raw, api.handle
    yield lambda x: plain(x), api.set_plain, ""
    yield lambda x: dispatched(x), api.set_plain, ""
    yield lambda x: stateless(x, [1]), api.set_plain, ""
    yield lambda x: shared(x), api.set_shared, "a lambda's capture"
    yield lambda x: raw(x), api.set_raw, "a lambda's capture"
    yield lambda x: with_handle(handle, x), functools.partial(api.set_handle, handle), "a handle"


def operator_cases_of(operators):
    first, second = operators.first, operators.second
    listed, packed, locked = operators.listed, operators.packed, operators.locked
    set_listed = functools.partial(sys.listed_gains.__setitem__, 0)
    set_packed = functools.partial(struct.pack_into, "d", sys.packed_gains, 0)
    yield lambda x: first(x), operators.set_gains, "a lambda's capture"
    yield lambda x: second(x), operators.set_gains, "a lambda's capture"
    yield lambda x: listed(x), set_listed, "a lambda's capture"
    yield lambda x: packed(x), set_packed, "a lambda's capture"
    yield lambda x: locked(x), set_listed, "AcquireThread"


def python_cases_of(module):
    gain, config, capsule = module.Gain(), Config(), module.capsule()
    reason = "a handle" if SEES_EVERY_CALL else UNSEEN
    yield lambda x: gain(x), functools.partial(setattr, gain, "value"), reason
    yield (
        lambda x: module.configured(x, config),
        functools.partial(setattr, config, "strength"),
        "PyObject_GetAttr",
    )
    yield lambda x: module.keyed(x, scale=2), module.set_plain, ""
    yield lambda x: module.inside(capsule, x), functools.partial(module.set_in, capsule), "a handle"


@torch.no_grad()
def try_each_way_to_keep_a_gain(folder):
    options = {"no_implicit_headers": True, "build_directory": folder}
    module = cpp_extension.load_inline(
        "closures", SOURCE, extra_ldflags=["-Wl,--wrap=_Znwm"], **options
    )
    cases = [*cases_of(module), *python_cases_of(module)]
    cases += [*cases_of(torch.ops.closures), *operator_cases_of(torch.ops.closures)]
    for index, (call, set_gain, reason) in enumerate(cases):
        call(batches(1)[0])
        objection = Watched(call, batches(1)[0]).objection
        assert reason in objection and bool(reason) == bool(objection), (index, objection)
        if ON_GPU:
            change_the_gain(call, set_gain, replayed=not reason)
    cg.trust_extension(module)
    for index, (call, _, reason) in enumerate(cases):
        objection = Watched(call, batches(1)[0]).objection
        assert UNSEEN in objection if reason == UNSEEN else objection == "", (index, objection)


def test_only_a_gain_that_is_guarded_is_replayed(tmp_path):
    run_in_fresh_process(try_each_way_to_keep_a_gain, str(tmp_path), timeout=400)


def test_the_operators_of_torchvision_keep_no_state(no_grad):
    ops = pytest.importorskip("torchvision.ops")
    boxes = randn(1, 5).abs().mul(0)
    objections = [
        Watched(lambda x: ops.roi_pool(x, boxes, 2), randn(1, 2, 8, 8)).objection for _ in range(2)
    ]
    assert objections[1] == ""  # The first call sets up its static variables.
