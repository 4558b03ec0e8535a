#include "guards.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <string_view>

#include "dict_watch.h"

namespace cudagraph_ext::detail {
namespace {

/// Stands for a cell, a slot or a context variable with no value.
PyObject* or_missing(PyObject* value) {
  if (value != nullptr) return value;
  PyErr_Clear();
  return py::ellipsis().release().ptr();
}

/// A segment's interceptor stands in a module's dict only while its parent runs.
bool is_interceptor(PyObject* value) {
  static const py::handle interceptor = package_name("_segments", "Interceptor");
  return reinterpret_cast<PyObject*>(Py_TYPE(value)) == interceptor.ptr();
}

/// Attributes have no order that matters, and one that is deleted and set again changes its place.
void read_dict(PyObject* dict, PyObject* names, std::vector<py::object>& values) {
  c10::SmallVector<std::pair<PyObject*, PyObject*>, 32> items;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value) != 0;) {
    if (is_named(names, key) && !is_interceptor(value)) items.emplace_back(key, value);
  }
  if (names != Py_None && PyTuple_GET_ITEM(names, 0) != Py_None) {
    std::ranges::sort(items, {}, [](const auto& item) { return PyObject_Hash(item.first); });
  }
  for (const auto& item : items)
    values.insert(values.end(), {borrowed(item.first), borrowed(item.second)});
}

/// A cache with a limit maps its keys to links. It shows the collector each link's key, and then
/// its result.
void read_cache(PyObject* cache, PyObject* dict, std::vector<py::object>& values) {
  std::vector<PyObject*> shown;
  const auto show = [](PyObject* object, void* list) {
    static_cast<std::vector<PyObject*>*>(list)->push_back(object);
    return 0;
  };
  Py_TYPE(cache)->tp_traverse(cache, show, &shown);
  std::erase_if(shown, [](PyObject* it) {
    return PyType_Check(it) && std::string_view(reinterpret_cast<PyTypeObject*>(it)->tp_name)
                                   .starts_with("functools._lru_");
  });
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0, i = 0; PyDict_Next(dict, &at, &key, &value) != 0; i += 2) {
    const bool linked = std::string_view(Py_TYPE(value)->tp_name) == "functools._lru_list_elem";
    values.push_back(borrowed(linked ? shown.at(i) : key));
    values.push_back(borrowed(linked ? shown.at(i + 1) : value));
  }
}

}  // namespace

void bind_guard_kinds(py::module_& module) {
  py::enum_<GuardKind>(module, "_GuardKind")
      .value("DICT", GuardKind::Dict)
      .value("SEQUENCE", GuardKind::Sequence)
      .value("CELL", GuardKind::Cell)
      .value("CONTEXT_VAR", GuardKind::ContextVar)
      .value("SLOT", GuardKind::Slot)
      .value("ATTRIBUTES", GuardKind::Attributes)
      .value("OBJECT", GuardKind::Object)
      .value("BUFFER", GuardKind::Buffer)
      .value("CACHE", GuardKind::Cache)
      .value("TENSOR", GuardKind::Tensor)
      .value("SCRIPT_MODULE", GuardKind::ScriptModule)
      .value("INPUT_IDENTITY", GuardKind::InputIdentity)
      .value("INPUT_VERSION", GuardKind::InputVersion)
      .value("INPUT_BASE", GuardKind::InputBase)
      .value("GRADIENTS", GuardKind::Gradients)
      .value("GRADIENT_PRESENCE", GuardKind::GradientPresence);
}

void read_guarded(GuardKind kind, PyObject* object, PyObject* detail,
                  std::vector<py::object>& values) {
  const auto take = [&](PyObject* value) {
    values.push_back(py::reinterpret_steal<py::object>(or_missing(value)));
  };
  switch (kind) {
    case GuardKind::Dict:
      return read_dict(object, detail, values);
    case GuardKind::Attributes:
      return read_dict(owned(PyObject_GetAttrString(object, "__dict__")).ptr(), detail, values);
    case GuardKind::Sequence: {
      // The base type's iterator, so that no subclass's code runs.
      PyTypeObject* base = Py_TYPE(object);
      while (base->tp_base != &PyBaseObject_Type && base != &PyODict_Type) base = base->tp_base;
      for (const py::handle item : owned(base->tp_iter(object)))
        values.push_back(borrowed(item.ptr()));
      return;
    }
    case GuardKind::Cell:
      return take(PyCell_Get(object));
    case GuardKind::ContextVar: {
      PyObject* value = nullptr;
      PyContextVar_Get(object, nullptr, &value);
      return take(value);
    }
    case GuardKind::Slot:
      return take(Py_TYPE(detail)->tp_descr_get(detail, object, nullptr));
    case GuardKind::Object:
      values.push_back(borrowed(reinterpret_cast<PyObject*>(Py_TYPE(object))));
      if (detail != Py_None) take(PyObject_GenericGetDict(object, nullptr));
      return;
    case GuardKind::Cache:
      return read_cache(object, detail, values);
    default:
      return;
  }
}

}  // namespace cudagraph_ext::detail
