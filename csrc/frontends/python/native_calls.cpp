#include "native_calls.h"

#include <dlfcn.h>

#include <cstring>
#include <fstream>
#include <unordered_map>
#include <vector>

#include "../../ir/words.h"
#include "code_roles.h"
#include "native_roles.h"

namespace cudagraph_ext::detail {
namespace {

/// `dladdr` searches all of a library's symbols. Python never unloads one, and the GIL guards this.
const Dl_info& library_at(const void* address) {
  static auto& known = *new std::unordered_map<const void*, Dl_info>;
  static const Dl_info kNone{};
  if (const auto found = known.find(address); found != known.end()) return found->second;
  Dl_info library{};
  return dladdr(address, &library) == 0 ? kNone : known[address] = library;
}

/// A library that links CUDA or torch's part for it, or that loads the driver by itself, has the
/// name among its strings.
bool names_cuda(const char* path) {
  constexpr size_t kPiece = size_t{1} << 20;
  constexpr size_t kOverlap = 16;
  std::ifstream file(path, std::ios::binary);
  std::vector<char> piece(kOverlap + kPiece);
  while (file.read(piece.data() + kOverlap, kPiece).gcount() > 0) {
    const std::string_view text(piece.data(), kOverlap + file.gcount());
    if (has_one_of(text, {"libcuda", "_cuda.so"})) return true;
    std::memmove(piece.data(), piece.data() + kPiece, kOverlap);
  }
  return false;
}

/// What is not listed can be harmless only by launching kernels, and never a collective's.
NativeRole role_of_code_at(const void* code) {
  static auto& known = *new std::unordered_map<std::string, NativeRole>;
  const char* path = library_at(code).dli_fname;
  if (path == nullptr) return NativeRole::Unknown;
  const auto [entry, fresh] = known.try_emplace(path, NativeRole::Unknown);
  const std::string_view file = entry->first.c_str() + entry->first.rfind('/') + 1;
  if (fresh && file.starts_with("_ctypes.")) entry->second = NativeRole::Plumbing;
  if (fresh && !has_one_of(file, {"nccl"}) && names_cuda(path)) {
    entry->second = NativeRole::Extension;
  }
  return entry->second;
}

/// Those written in Python have no module in their names, and neither have the interpreter's own.
bool is_native(const PyTypeObject* type) {
  return (type->tp_flags & Py_TPFLAGS_HEAPTYPE) == 0 || has_one_of(type->tp_name, {"."});
}

bool is_descriptor(PyObject* object) {
  return Py_TYPE(object) == &PyMethodDescr_Type || Py_TYPE(object) == &PyClassMethodDescr_Type ||
         Py_TYPE(object) == &PyWrapperDescr_Type;
}

/// The functions of Cython and nanobind.
bool is_function_object(PyObject* object) {
  return has_one_of(Py_TYPE(object)->tp_name, {"cython_function", "nanobind.nb_"});
}

/// Null unless it is a function of ctypes.
const void* foreign_function(PyObject* object) {
  Py_buffer view;
  if (native_class_name(Py_TYPE(object)) != "_ctypes.CFuncPtr" ||
      PyObject_GetBuffer(object, &view, PyBUF_SIMPLE) != 0) {
    PyErr_Clear();
    return nullptr;
  }
  const void* code = *static_cast<const void* const*>(view.buf);
  PyBuffer_Release(&view);
  return code;
}

std::string text_attribute(PyObject* object, const char* name) {
  const auto value = py::reinterpret_steal<py::object>(PyObject_GetAttrString(object, name));
  PyErr_Clear();
  return value && PyUnicode_Check(value.ptr()) ? std::string(utf8(value.ptr())) : "?";
}

/// pybind11 binds each function to a record of its own.
bool is_bound(const PyCFunctionObject& function) {
  PyObject* self = function.m_self;
  return self != nullptr && !PyModule_Check(self) && !PyCapsule_CheckExact(self) &&
         !std::string_view(Py_TYPE(self)->tp_name).starts_with("pybind11_builtins.pybind11_detail");
}

/// Null unless it is a function of pybind11's. Its `data` lies in the same place in every version.
const py::detail::function_record* record_of(PyObject* callable) {
  PyObject* self = PyCFunction_Check(callable) ? PyCFunction_GET_SELF(callable) : nullptr;
  if (self == nullptr) return nullptr;
  if (has_one_of(Py_TYPE(self)->tp_name, {"pybind11_detail_function_record"})) {
    return reinterpret_cast<py::detail::function_record_PyObject*>(self)->cpp_func_rec;
  }
  if (!PyCapsule_CheckExact(self)) return nullptr;
  const auto* record = static_cast<const py::detail::function_record*>(
      PyCapsule_GetPointer(self, PyCapsule_GetName(self)));
  const PyMethodDef& method = *reinterpret_cast<PyCFunctionObject*>(callable)->m_ml;
  return method.ml_flags == (METH_VARARGS | METH_KEYWORDS) && record->name == method.ml_name
             ? record
             : nullptr;
}

std::string owner_of(PyCFunctionObject& function) {
  PyObject* self = function.m_self;
  if (self != nullptr && PyModule_Check(self)) return text_attribute(self, "__name__");
  if (is_bound(function)) {
    // A method of `type` itself, such as `mro`, is bound to a class too.
    const bool is_class =
        PyType_Check(self) && (function.m_ml->ml_flags & (METH_CLASS | METH_STATIC));
    const bool is_new = PyType_Check(self) && std::string_view(function.m_ml->ml_name) == "__new__";
    return native_class_name(is_class || is_new ? reinterpret_cast<PyTypeObject*>(self)
                                                : Py_TYPE(self));
  }
  const bool named = function.m_module != nullptr && PyUnicode_Check(function.m_module);
  return named ? std::string(utf8(function.m_module)) : "?";
}

}  // namespace

std::string native_class_name(PyTypeObject* type) {
  while (!is_native(type)) type = type->tp_base;
  const std::string name = type->tp_name;
  // Some extensions leave their module out, or let it default to this one.
  const bool claims_core = !has_one_of(name, {"."}) || name.starts_with("builtins.");
  if (!claims_core) return name;
  const bool is_core = library_at(type).dli_fbase == library_at(&PyList_Type).dli_fbase;
  return (is_core ? "builtins." : "?.") + name;
}

std::optional<NativeCall> NativeCall::of(PyObject* callable, PyObject* first_argument) {
  if (PyFunction_Check(callable)) return std::nullopt;
  if (PyMethod_Check(callable)) {
    return of(PyMethod_GET_FUNCTION(callable), PyMethod_GET_SELF(callable));
  }
  if (PyInstanceMethod_Check(callable)) {
    return of(PyInstanceMethod_GET_FUNCTION(callable), first_argument);
  }
  // The bound form of a slot, such as `super().__setitem__`.
  if (std::string_view(Py_TYPE(callable)->tp_name) == "method-wrapper") {
    const auto part = [&](const char* name) {
      return owned(PyObject_GetAttrString(callable, name));
    };
    auto* owner = reinterpret_cast<PyTypeObject*>(part("__objclass__").ptr());
    return of(_PyType_Lookup(owner, part("__name__").ptr()), part("__self__").ptr());
  }
  if (PyCFunction_Check(callable)) {
    const auto& function = *reinterpret_cast<PyCFunctionObject*>(callable);
    return NativeCall{callable, is_bound(function) ? function.m_self : first_argument,
                      function.m_ml};
  }
  if (PyType_Check(callable) || is_descriptor(callable) || is_function_object(callable)) {
    return NativeCall{callable, first_argument, callable};
  }
  static const py::handle kCall = PyUnicode_InternFromString("__call__");
  PyObject* method = _PyType_Lookup(Py_TYPE(callable), kCall.ptr());
  if (method == nullptr) return std::nullopt;
  if (Py_TYPE(method) != &PyWrapperDescr_Type) {
    return Py_TYPE(method) == Py_TYPE(callable) ? std::nullopt : of(method, callable);
  }
  if (std::string_view(PyDescr_TYPE(method)->tp_name) == "functools.partial") {
    return of(owned(PyObject_GetAttrString(callable, "func")).ptr(), nullptr);
  }
  const void* code = foreign_function(callable);
  return code != nullptr ? NativeCall{callable, first_argument, code}
                         : NativeCall{method, callable, method};
}

std::string NativeCall::name() const {
  if (PyCFunction_Check(callable)) {
    auto& function = *reinterpret_cast<PyCFunctionObject*>(callable);
    return owner_of(function) + "." + function.m_ml->ml_name;
  }
  if (PyType_Check(callable)) {
    return native_class_name(reinterpret_cast<PyTypeObject*>(callable)) + ".__new__";
  }
  if (is_descriptor(callable)) {
    return native_class_name(PyDescr_TYPE(callable)) + "." +
           std::string(utf8(PyDescr_NAME(callable)));
  }
  return is_function_object(callable) ? text_attribute(callable, "__module__") + "." +
                                            text_attribute(callable, "__qualname__")
                                      : "ctypes." + text_attribute(callable, "__name__");
}

NativeRole NativeCall::role(std::string_view name) const {
  const auto listed = listed_role(name);
  return listed ? *listed : role_of_code_at(code());
}

const void* NativeCall::code() const {
  if (PyType_Check(callable)) return nullptr;
  const auto address = [](auto* function) { return reinterpret_cast<const void*>(function); };
  if (PyCFunction_Check(callable)) return address(PyCFunction_GET_FUNCTION(callable));
  if (Py_TYPE(callable) == &PyWrapperDescr_Type) {
    return reinterpret_cast<PyWrapperDescrObject*>(callable)->d_wrapped;
  }
  if (is_descriptor(callable)) {
    return address(reinterpret_cast<PyMethodDescrObject*>(callable)->d_method->ml_meth);
  }
  if (!is_function_object(callable)) return key;
  // Such a function's type may be another module's, so it goes by its own module's file.
  const std::string module_name = text_attribute(callable, "__module__");
  PyObject* module = PyDict_GetItemString(PyImport_GetModuleDict(), module_name.c_str());
  return module != nullptr && PyModule_Check(module) ? PyModule_GetDef(module) : nullptr;
}

NativeFunction NativeCall::function() const {
  NativeFunction function{{code()}};
  const py::detail::function_record* record = record_of(callable);
  PyObject* self = PyCFunction_Check(callable) ? PyCFunction_GET_SELF(callable) : nullptr;
  if (record == nullptr && (self == nullptr || !PyCapsule_CheckExact(self))) return function;
  static const py::handle kept = PySet_New(nullptr);
  PySet_Add(kept.ptr(), callable);
  // A capsule's pointer follows its head.
  if (record == nullptr)
    function.closures.push_back({address(self + 1), address(self + 1) + sizeof(void*)});
  // The overloads follow at a place that only our own version is known to have.
  const bool is_ours = py::detail::is_function_record_PyObject(self);
  for (; record != nullptr; record = is_ours ? record->next : nullptr) {
    function.closures.push_back({address(&record->data), address(&record->data + 1)});
  }
  return function;
}

Reason objection_to(NativeRole role, const std::string& name) {
  switch (role) {
    case NativeRole::Prints:
      return *objection_to(Role::Logs);
    case NativeRole::UsesThreads:
      return *objection_to(Role::Queues);
    case NativeRole::DrawsInPython:
      return because("uses Python's random numbers",
                     "Draw on the GPU with torch, or outside the call.");
    case NativeRole::DrawsInNumpy:
      return because("uses NumPy's random numbers",
                     "Draw on the GPU with torch, or outside the call.");
    case NativeRole::Seeds:
    case NativeRole::SavesSeed:
      return because("makes a generator, or sets or reads its seed or state",
                     "Do that outside the call.");
    case NativeRole::AsksIfCapturing:
      return because("asks whether it is being captured (" + name + ")",
                     "Ask with torch.cuda.is_current_stream_capturing().");
    case NativeRole::Waits:
      return because("waits for the GPU", "Synchronize outside the call.");
    case NativeRole::Identifies:
    case NativeRole::TakesAddress:
    case NativeRole::TakesStorage:
      return because("asks which object an input is, or where it lies (" + name + ")",
                     "Ask outside the call, and pass the answer as an argument.");
    case NativeRole::RecordsEvent:
    case NativeRole::AwaitsEvent:
      return because("shares a CUDA event with the code outside it",
                     "Use it outside the call, or keep it inside, on torch.cuda's streams.");
    default:
      return because("calls " + name + ", which is not known to do the same every time",
                     "Call it outside the wrapped call, and pass its result as an argument.");
  }
}

}  // namespace cudagraph_ext::detail
