#include <pybind11/stl.h>

#include <variant>

#include "../../capture/capture_turn.h"
#include "../../trace/tracer.h"
#include "bind_graph.h"
#include "callee.h"
#include "python_call.h"
#include "python_monitor.h"

namespace cudagraph_ext::detail {
namespace {

bool is_worth_intercepting(py::handle callee) {
  const Callee::Fields& fields = *to_callee(callee).fields;
  return fields.segment && fields.wrapper->is_worth_intercepting(*fields.segment);
}

using PadArguments = std::vector<std::pair<std::variant<int64_t, std::string>, double>>;

Pad to_pad(const PadArguments& arguments, int64_t dim, std::vector<int64_t> sizes) {
  Pad pad{{}, dim, std::move(sizes)};
  for (const auto& [argument, value] : arguments) {
    const auto* name = std::get_if<std::string>(&argument);
    pad.arguments.push_back(name != nullptr
                                ? Pad::Argument{*name, 0, value}
                                : Pad::Argument{std::nullopt, std::get<int64_t>(argument), value});
  }
  pad.validate();
  return pad;
}

GraphedOptions to_options(std::optional<std::string> name, int64_t warmup, bool strict,
                          std::optional<int64_t> max_graphs, std::optional<int64_t> max_memory,
                          bool optimize, bool fuse,
                          const std::vector<std::pair<py::object, KernelNodeAttribute>>& rules,
                          std::vector<Pad> pads) {
  GraphedOptions options{std::move(name), warmup, strict,          max_graphs, max_memory,
                         optimize,        {},     std::move(pads), fuse};
  for (const auto& [filters, attribute] : rules) {
    options.attributes.emplace_back(to_filter(filters), attribute);
  }
  return options;
}

/// The fields of a `Report`, in its order.
py::tuple to_tuple(const Report& report) {
  py::list segments;
  for (const Segment& segment : report.segments) {
    segments.append(py::make_tuple(segment.module, segment.graphs, segment.replays));
  }
  py::list reasons;
  for (const auto& [module, cause, location, remedy, seconds] : report.reasons) {
    reasons.append(py::make_tuple(module, cause, location, remedy, seconds));
  }
  return py::make_tuple(report.name, report.calls, report.replays, segments, reasons, report.notes,
                        report.time_in_graphs(), report.memory_bytes, report.node_count,
                        report.launched_node_count, report.str());
}

Report explain_unlocked(const Wrapper& wrapper) {
  const py::gil_scoped_release unlocked;
  return wrapper.explain();
}

py::tuple explain_parts(
    std::string name, const std::vector<std::pair<std::string, std::shared_ptr<Wrapper>>>& parts) {
  Report report;
  report.name = std::move(name);
  for (const auto& [path, wrapper] : parts) report.include(explain_unlocked(*wrapper), path);
  return to_tuple(report);
}

/// The cause, if a call of this object by native code would be one.
std::optional<std::string> objection_to_unseen_call(py::handle callable) {
  const auto call = NativeCall::of(callable.ptr(), nullptr);
  if (!call) return std::nullopt;
  const std::string name = call->name();
  const NativeRole role = call->role(name);
  const bool launches = role == NativeRole::Launches || role == NativeRole::Extension;
  if (role == NativeRole::Pure || role == NativeRole::Reads || role == NativeRole::GetsAttribute ||
      (kHasCallEvents && launches)) {
    return std::nullopt;
  }
  return objection_to(role, name).cause;
}

/// A block in which no wrapper captures on another thread.
struct BetweenCaptures {
  void enter() {
    const Tracer* tracer = Tracer::current();
    const bool own = CaptureTurn::is_this_threads() || (tracer != nullptr && tracer->captures());
    if (own || (backward && is_in_backward_pass())) return;
    inside = (backward ? backward_gate() : device_gate()).enter();
  }

  bool backward = false;  ///< It runs a backward pass, and does not wait for the device.
  Gate::Inside inside{};
};

}  // namespace

void bind_wrapper(py::module_& module) {
  py::class_<Pad>(module, "_Pad").def(py::init(&to_pad));
  py::class_<GraphedOptions>(module, "GraphedOptions").def(py::init(&to_options));
  py::class_<Wrapper, std::shared_ptr<Wrapper>>(module, "Wrapper")
      .def(py::init<GraphedOptions, std::string>())
      .def("callee", make_callee)
      .def("graphs", &Wrapper::graphs)
      .def("explain", [](const Wrapper& self) { return to_tuple(explain_unlocked(self)); })
      .def_property_readonly("toggled", &Wrapper::toggled)
      .def_property_readonly("calls", &Wrapper::calls)
      .def("freeze", &Wrapper::freeze)
      .def("settle", &Wrapper::settle, WithoutGil())
      .def("reset", reset_with_stores);
  module.def("_explain_parts", explain_parts);
  module.attr("_MAX_GUARDED_BYTES") = Footprint::kMaxGuardedBytes;
  module.def("_is_worth_intercepting", is_worth_intercepting);
  module.def("_is_library_file",
             [](const py::str& file) { return author_of_file(utf8(file.ptr())) != Author::User; });
  module.def("_call_step", PythonMonitor::call_step);
  module.def("_hides_capture", [] {
    const Tracer* tracer = Tracer::current();
    return tracer != nullptr && tracer->hides_capture();
  });
  module.def("_stream_for_event", PythonMonitor::stream_for_event);
  module.attr("_HAS_CALL_EVENTS") = kHasCallEvents;
  module.def("_native_class_name", [](const py::type& type) {
    return native_class_name(reinterpret_cast<PyTypeObject*>(type.ptr()));
  });
  module.def("_objection_to_unseen_call", objection_to_unseen_call);
  py::class_<BetweenCaptures>(module, "_BetweenCaptures")
      .def(py::init<bool>())
      .def("__enter__", &BetweenCaptures::enter, WithoutGil())
      .def("__exit__", [](BetweenCaptures& self, const py::args&) { self.inside.reset(); });
  monitor_factory() = [] {
    const py::gil_scoped_acquire gil;
    // Torch puts off seeding until Python first uses the GPU, and cannot seed during a capture.
    py::module_::import("torch.cuda").attr("init")();
    return std::make_unique<PythonMonitor>(py::handle(Py_None), nullptr);
  };
}

}  // namespace cudagraph_ext::detail
