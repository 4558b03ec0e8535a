#include "call_events.h"

#include "../../driver/error.h"

namespace cudagraph_ext::detail {
namespace {

struct Tool {
  py::object monitoring = py::module_::import("sys").attr("monitoring");
  py::object events = monitoring.attr("events");
  py::object missing = monitoring.attr("MISSING");
  int id = -1;
  int users = 0;
  CallEvents::Before before = nullptr;
  CallEvents::After after = nullptr;
};

Tool& tool() {
  static auto* instance = new Tool;
  return *instance;
}

/// The arguments are the code, the offset, the callable and its first argument.
PyObject* on_call(PyObject*, PyObject* const* arguments, Py_ssize_t) {
  PyObject* first = arguments[3] == tool().missing.ptr() ? nullptr : arguments[3];
  if (!tool().before(arguments[2], first)) return nullptr;
  Py_RETURN_NONE;
}

PyObject* on_return(PyObject*, PyObject* const*, Py_ssize_t) {
  tool().after();
  Py_RETURN_NONE;
}

template <auto Function>
void listen(const char* event) {
  static PyMethodDef definition{
      "on_event", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(Function)),
      METH_FASTCALL, nullptr};
  tool().monitoring.attr("register_callback")(tool().id, tool().events.attr(event),
                                              owned(PyCFunction_New(&definition, nullptr)));
}

/// Debuggers, coverage and profilers have the lowest by convention.
int take_free_id() {
  for (const int id : {4, 3, 5}) {
    if (!tool().monitoring.attr("get_tool")(id).is_none()) continue;
    tool().monitoring.attr("use_tool_id")(id, "torch_cudagraph_ext");
    return id;
  }
  throw GraphError("cannot follow a call: other tools hold the ids 3, 4 and 5 of sys.monitoring.");
}

}  // namespace

CallEvents::CallEvents(Before before, After after) {
  if (!kHasCallEvents) return;
  if (tool().id < 0) {
    tool().id = take_free_id();
    tool().before = before;
    tool().after = after;
    listen<on_call>("CALL");
    listen<on_return>("C_RETURN");
    listen<on_return>("C_RAISE");
  }
  if (tool().users == 0)
    tool().monitoring.attr("set_events")(tool().id, tool().events.attr("CALL"));
  ++tool().users;
}

CallEvents::~CallEvents() {
  if (!kHasCallEvents || --tool().users > 0) return;
  const py::error_scope pending;
  Py_XDECREF(PyObject_CallMethod(tool().monitoring.ptr(), "set_events", "ii", tool().id, 0));
}

}  // namespace cudagraph_ext::detail
