#include "code_roles.h"

#include <frameobject.h>

#include <algorithm>
#include <string>
#include <vector>

#include "../../ir/words.h"

namespace cudagraph_ext::detail {
namespace {

/// A monitor asks for each folder before it starts, as its profile hook must not import.
std::string folder(const char* name) { return py::str(package_name("_guards.authors", name)); }

Role role_in_torch(std::string_view file, std::string_view name) {
  if (file == "nn/modules/module.py" && name == "_call_impl") return Role::ModuleCall;
  if (file == "optim/optimizer.py" && name == "wrapper") return Role::OptimizerStep;
  if (file == "cuda/graphs.py" && is_one_of(name, {"replay", "capture_begin"}))
    return Role::TorchGraph;
  if (file == "utils/checkpoint.py" && is_one_of(name, {"checkpoint", "recompute_fn"}))
    return Role::Checkpoint;
  if (file == "utils/checkpoint.py" && name == "__init__") return Role::BuildsInCheckpoint;
  if (file == "cuda/random.py" && name == "get_rng_state") return Role::SavesRngState;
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

PyCodeObject* code_of(PyFrameObject* frame) {
  PyCodeObject* code = PyFrame_GetCode(frame);
  Py_DECREF(code);
  return code;
}

PyFrameObject* caller_of(PyFrameObject* frame) {
  PyFrameObject* caller = PyFrame_GetBack(frame);
  Py_XDECREF(caller);
  return caller;
}

py::object local_of(PyFrameObject* frame, const char* name) {
#if PY_VERSION_HEX >= 0x030C0000
  auto value = py::reinterpret_steal<py::object>(PyFrame_GetVarString(frame, name));
#else
  const py::object locals =
      owned(PyObject_GetAttrString(reinterpret_cast<PyObject*>(frame), "f_locals"));
  auto value = py::reinterpret_steal<py::object>(PyMapping_GetItemString(locals.ptr(), name));
#endif
  PyErr_Clear();
  return value;
}

Author author_of(PyCodeObject* code) { return author_of_file(utf8(code->co_filename)); }

Author author_of_file(std::string_view file) {
  static const std::string kTorch = folder("TORCH_FOLDER");
  static const std::string kTriton = folder("TRITON_FOLDER");  // "None" begins no path.
  static const std::string kOwn = folder("OWN_FOLDER");
  static const std::string kStandard = folder("STANDARD_FOLDER");
  if (file.starts_with(kOwn) || file.starts_with(kTriton)) return Author::Compiler;
  if (!file.starts_with(kTorch)) {
    const bool standard = file.starts_with(kStandard) && file.find("-packages/") == file.npos;
    return standard || file.starts_with("<frozen") ? Author::Python : Author::User;
  }
  file.remove_prefix(kTorch.size());
  if (starts_with_one_of(file, {"_dynamo/", "_inductor/", "_functorch/"})) return Author::Compiler;
  const bool core =
      starts_with_one_of(file, {"_", "amp/", "autograd/", "distributed/", "fx/", "jit/", "nn/",
                                "optim/", "utils/_", "utils/checkpoint", "overrides", "library"});
  return core && !starts_with_one_of(file, {"__init__", "autograd/profiler"}) ? Author::TorchCore
                                                                              : Author::Torch;
}

Role role_of(PyCodeObject* code) {
  static const std::string kTorch = folder("TORCH_FOLDER");
  const std::string_view file = utf8(code->co_filename);
  const std::string_view name = utf8(code->co_name);
  if (file.starts_with(kTorch)) return role_in_torch(file.substr(kTorch.size()), name);
  if (file.starts_with("<frozen importlib")) return Role::Machinery;
  if (is_one_of(name, {"_log", "callHandlers"}) && file.ends_with("logging/__init__.py"))
    return Role::Logs;
  if (name == "_showwarnmsg" && file.ends_with("warnings.py")) return Role::Logs;
  if (name == "put" && file.ends_with("/queue.py")) return Role::Queues;
  if (name == "__getitem__" && file.ends_with("transformers/tokenization_utils_base.py"))
    return Role::IndexesTokens;
  for (const py::handle used : py::handle(code->co_names)) {
    if (is_one_of(utf8(used.ptr()), {"getattr", "hasattr", "setattr", "vars", "__dict__",
                                     "attrgetter", "__getattribute__", "__getattr__"})) {
      return Role::ComputesNames;
    }
  }
  return Role::None;
}

std::optional<Reason> objection_to(Role role) {
  switch (role) {
    case Role::Logs:
      return because("prints, logs, warns or writes to a file, which no GPU graph repeats",
                     "Print and log outside the call.");
    case Role::Queues:
      return because("starts a thread or uses a queue", "Hand work over outside the call.");
    case Role::TorchGraph:
      return because("uses a CUDA graph of its own", "Let the wrapper capture that work instead.");
    default:
      return std::nullopt;
  }
}

}  // namespace cudagraph_ext::detail
