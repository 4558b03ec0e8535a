#include "code_roles.h"

#include <algorithm>
#include <string>
#include <vector>

#include "../plan/words.h"

namespace cudagraph_ext::detail {
namespace {

/// The folders are set at import: these functions run inside a profile hook, and call no Python.
std::string folder(const char* name) { return package_name("_code", name).cast<std::string>(); }

bool derives_from(PyObject* object, Words prefixes) {
  for (PyTypeObject* type = object == nullptr ? nullptr : Py_TYPE(object); type != nullptr;
       type = type->tp_base) {
    if (starts_with_one_of(type->tp_name, prefixes)) return true;
  }
  return false;
}

/// The dotted name of a built-in function's module, or of the native class that it is a method of.
std::string_view origin_of(const PyCFunctionObject& function) {
  if (function.m_module != nullptr && PyUnicode_Check(function.m_module)) {
    return utf8(function.m_module);
  }
  PyObject* self = function.m_self;
  if (self == nullptr) return "builtins";  // A static method, such as `str.maketrans`.
  if (PyModule_Check(self) || PyCapsule_CheckExact(self)) return {};
  // Python's own types, and the classes written in Python, have no module in their names.
  const PyTypeObject* type =
      PyType_Check(self) ? reinterpret_cast<PyTypeObject*>(self) : Py_TYPE(self);
  while (type != nullptr && !has_one_of(type->tp_name, {"."})) type = type->tp_base;
  return type == nullptr ? "builtins" : type->tp_name;
}

Role role_in_torch(std::string_view file, std::string_view name) {
  if (file == "nn/modules/module.py" && name == "_call_impl") return Role::ModuleCall;
  if (file == "cuda/graphs.py" && name == "is_current_stream_capturing")
    return Role::AsksIfCapturing;
  if (file == "cuda/graphs.py" && is_one_of(name, {"replay", "capture_begin"}))
    return Role::TorchGraph;
  if (file == "utils/checkpoint.py" && name == "checkpoint") return Role::Checkpoint;
  if (file == "_dynamo/eval_frame.py" && name == "compile_wrapper") return Role::CompiledCall;
  if (file == "_dynamo/convert_frame.py")
    return name == "_compile" ? Role::Compiler : Role::Machinery;
  if (file == "_inductor/cudagraph_trees.py" && name == "deferred_cudagraphify") {
    return Role::ReduceOverhead;
  }
  return file.starts_with("distributed/fsdp/") ? Role::Fsdp : Role::None;
}

}  // namespace

std::string_view utf8(PyObject* text) {
  const char* data = PyUnicode_AsUTF8(text);
  if (data == nullptr) PyErr_Clear();
  return data == nullptr ? "?" : data;
}

bool is_library(PyCodeObject* code) {
  static const std::string kTorch = folder("TORCH_FOLDER");
  static const std::string kOwn = folder("OWN_FOLDER");
  static const std::string kStandard = folder("STANDARD_FOLDER");
  const std::string_view file = utf8(code->co_filename);
  return file.starts_with(kTorch) || file.starts_with(kOwn) || file.starts_with("<frozen") ||
         (file.starts_with(kStandard) && file.find("-packages/") == file.npos);
}

Role role_of(PyCodeObject* code) {
  static const std::string kTorch = folder("TORCH_FOLDER");
  const std::string_view file = utf8(code->co_filename);
  const std::string_view name = utf8(code->co_name);
  if (file.starts_with(kTorch)) return role_in_torch(file.substr(kTorch.size()), name);
  if (file.starts_with("<frozen importlib")) return Role::Machinery;
  if (name == "callHandlers" && file.ends_with("logging/__init__.py")) return Role::Logs;
  if (name == "put" && file.ends_with("/queue.py")) return Role::Queues;
  for (const py::handle used : py::handle(code->co_names)) {
    if (is_one_of(utf8(used.ptr()),
                  {"getattr", "hasattr", "setattr", "vars", "__dict__", "attrgetter"})) {
      return Role::ComputesNames;
    }
  }
  return Role::None;
}

bool is_self_contained_call(PyObject* builtin) {
  if (!PyCFunction_Check(builtin)) return false;
  const std::string_view origin = origin_of(*reinterpret_cast<PyCFunctionObject*>(builtin));
  return is_one_of(
      origin.substr(0, origin.find('.')),
      {"torch",     "builtins",  "math",        "cmath",        "sys",          "re",
       "_sre",      "itertools", "collections", "_collections", "functools",    "_functools",
       "_operator", "_abc",      "_bisect",     "_heapq",       "_contextvars", "_thread",
       "_typing",   "types",     "_warnings",   "weakref",      "_weakref"});
}

std::optional<Reason> objection_to(Role role) {
  switch (role) {
    case Role::Logs:
      return because("prints, logs or writes to a file, which no GPU graph repeats",
                     "Print and log outside the call.");
    case Role::Queues:
      return because("starts a thread or uses a queue", "Hand work over outside the call.");
    case Role::TorchGraph:
      return because("uses a CUDA graph of its own", "Let the wrapper capture that work instead.");
    default:
      return std::nullopt;
  }
}

std::optional<Reason> objection_to(PyObject* builtin, bool checkpointing) {
  if (!PyCFunction_Check(builtin)) return std::nullopt;
  const auto* function = reinterpret_cast<PyCFunctionObject*>(builtin);
  const std::string_view name = function->m_ml->ml_name;
  PyObject* self = function->m_self;
  if (name == "print" ||
      (is_one_of(name, {"write", "writelines"}) && derives_from(self, {"_io."}))) {
    return objection_to(Role::Logs);
  }
  if (is_one_of(name, {"start_new_thread", "start_joinable_thread"}) ||
      derives_from(self, {"_queue."})) {
    return objection_to(Role::Queues);
  }
  if (name == "urandom" || (is_one_of(name, {"random", "getrandbits", "seed"}) &&
                            derives_from(self, {"_random.Random"}))) {
    return because("uses Python's random numbers",
                   "Draw on the GPU with torch, or outside the call.");
  }
  const bool seeds =
      is_one_of(name, {"manual_seed", "seed", "set_offset", "get_offset"}) ||
      (!checkpointing && is_one_of(name, {"set_state", "get_state", "initial_seed"}));
  if (seeds && derives_from(self, {"torch._C.Generator"})) {
    return because("sets or reads a generator's seed", "Seed outside the call.");
  }
  if (is_one_of(name,
                {"_cuda_synchronize", "_accelerator_synchronizeDevice", "_cuda_emptyCache"}) ||
      (is_one_of(name, {"synchronize", "query", "elapsed_time"}) &&
       derives_from(self, {"torch._C._Cuda", "torch.Stream", "torch.Event"}))) {
    return because("waits for the GPU", "Synchronize outside the call.");
  }
  return std::nullopt;
}

}  // namespace cudagraph_ext::detail
