#include "callee.h"

#include <torch/csrc/Exceptions.h>

#include <cstddef>
#include <unordered_set>

#include "python_call.h"

namespace cudagraph_ext::detail {
namespace {

Callee& as_callee(PyObject* self) { return *reinterpret_cast<Callee*>(self); }

/// The GIL protects it.
std::unordered_set<Callee::Fields*>& all_fields() {
  static auto& fields = *new std::unordered_set<Callee::Fields*>;
  return fields;
}

PyObject* call(PyObject* self, PyObject* const* values, size_t count, PyObject* keywords) {
  try {
    const Callee::Fields& fields = *as_callee(self).fields;
    const size_t named = keywords == nullptr ? 0 : PyTuple_GET_SIZE(keywords);
    LiveCall call(as_callee(self), {values, PyVectorcall_NARGS(count) + named}, keywords);
    if (fields.segment) {
      fields.wrapper->call_segment(*fields.segment, call);
    } else {
      fields.wrapper->call(call);
    }
    return call.result.release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(std::current_exception());
  } catch (const std::exception&) {
    py::detail::try_translate_exceptions();
  }
  return nullptr;
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  const Callee::Fields* fields = as_callee(self).fields;
  if (fields == nullptr) return 0;
  Py_VISIT(fields->target.ptr());
  Py_VISIT(fields->info.ptr());
  Py_VISIT(fields->stores.ptr());
  for (const Held* held : *fields->held) {
    if (const int stop = held->traverse(visit, arg)) return stop;
  }
  return 0;
}

void destroy(PyObject* self) {
  PyObject_GC_UnTrack(self);
  PyObject_ClearWeakRefs(self);
  all_fields().erase(as_callee(self).fields);
  delete as_callee(self).fields;
  PyObject_GC_Del(self);
}

PyTypeObject* callee_type() {
  static PyTypeObject type = [] {
    PyTypeObject made{};
    Py_SET_REFCNT(reinterpret_cast<PyObject*>(&made), 1);
    made.tp_name = "torch_cudagraph_ext._C.Callee";
    made.tp_basicsize = sizeof(Callee);
    made.tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL;
    made.tp_vectorcall_offset = offsetof(Callee, vectorcall);
    made.tp_weaklistoffset = offsetof(Callee, weak_references);
    made.tp_call = PyVectorcall_Call;
    made.tp_traverse = traverse;
    made.tp_dealloc = destroy;
    return made;
  }();
  if (PyType_Ready(&type) < 0) throw py::error_already_set();
  return &type;
}

}  // namespace

py::object make_callee(const std::shared_ptr<Wrapper>& wrapper, py::object target, py::object info,
                       std::optional<std::string> segment) {
  py::object self = owned(PyType_GenericAlloc(callee_type(), 0));
  as_callee(self.ptr()).vectorcall = call;
  as_callee(self.ptr()).fields =
      new Callee::Fields{wrapper, segment ? wrapper->add_segment(*segment) : nullptr,
                         std::move(target), std::move(info)};
  if (!segment) all_fields().insert(as_callee(self.ptr()).fields);
  return self;
}

void reset_with_stores(Wrapper& wrapper) {
  wrapper.reset();
  std::vector<py::object> stores;  // Their end may be that of other callees.
  for (Callee::Fields* fields : all_fields()) {
    if (fields->wrapper.get() == &wrapper) stores.push_back(std::move(fields->stores));
  }
}

Callee& to_callee(py::handle object) {
  if (Py_TYPE(object.ptr()) != callee_type()) throw py::type_error("expected a wrapper's callee");
  return as_callee(object.ptr());
}

}  // namespace cudagraph_ext::detail
