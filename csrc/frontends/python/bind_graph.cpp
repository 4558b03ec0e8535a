#include "bind_graph.h"

#include <pybind11/stl.h>

#include "../../driver/streams.h"
#include "../../exec/overlap.h"
#include "../../exec/survey.h"
#include "../../graph/catalog.h"
#include "../../graph/graph.h"
#include "../../graph/options.h"
#include "../../ir/printable.h"
#include "../../ir/text.h"
#include "../../trace/regions.h"

namespace cudagraph_ext::detail {
namespace {

namespace py = pybind11;
using namespace py::literals;

py::module_ torch_module() { return py::module_::import("torch"); }
py::module_ pictures() { return py::module_::import("torch_cudagraph_ext._pictures.dot"); }
std::string shown(py::handle value) { return py::repr(value); }

std::optional<c10::DeviceIndex> to_device(py::handle given) {
  if (given.is_none()) return std::nullopt;
  auto index = py::reinterpret_borrow<py::object>(given);
  if (PyIndex_Check(given.ptr()) == 0) {
    const py::object device = torch_module().attr("device")(
        py::isinstance<py::str>(given) ? given.attr("lower")() : index);
    if (device.attr("type").cast<std::string>() != "cuda") {
      throw py::value_error("the device must be a CUDA device; found " + shown(given));
    }
    index = device.attr("index");
    if (index.is_none()) return std::nullopt;
  }
  const py::ssize_t number = PyNumber_AsSsize_t(index.ptr(), nullptr);
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();
  check_device("the device", number);
  return static_cast<c10::DeviceIndex>(number);
}

std::optional<c10::MempoolId_t> to_pool(py::handle given) {
  if (given.is_none()) return std::nullopt;
  try {
    return py::getattr(given, "id", given).cast<c10::MempoolId_t>();
  } catch (const py::cast_error&) {
    throw py::type_error(
        "pool must come from torch.cuda.graph_pool_handle() or a graph's pool(); found " +
        shown(given));
  }
}

std::optional<c10::cuda::CUDAStream> to_stream(py::handle given) {
  if (given.is_none()) return std::nullopt;
  if (!py::isinstance(given, torch_module().attr("Stream")) ||
      given.attr("device_type").cast<int>() != static_cast<int>(c10::kCUDA)) {
    throw py::type_error("stream must be a torch.cuda.Stream; found " + shown(given));
  }
  return c10::cuda::CUDAStream::unpack3(given.attr("stream_id").cast<c10::StreamId>(),
                                        given.attr("device_index").cast<c10::DeviceIndex>(),
                                        c10::kCUDA);
}

py::object from_time(const std::optional<GraphStatistics::Time>& time) {
  if (!time) return py::none();
  const py::module_ datetime = py::module_::import("datetime");
  return datetime.attr("datetime")
      .attr("fromtimestamp")(std::chrono::duration<double>(time->time_since_epoch()).count(),
                             datetime.attr("timezone").attr("utc"));
}

py::object statistics_of(const Graph& graph) {
  const GraphStatistics now = graph.statistics();
  return value_class("GraphStatistics")(
      "name"_a = now.name, "capture_mode"_a = from_enum("CaptureMode", now.capture_mode),
      "cloned_from"_a = now.cloned_from, "created_at"_a = from_time(now.created_at),
      "last_executed_at"_a = from_time(now.last_executed_at), "node_count"_a = now.node_count,
      "launched_node_count"_a = now.launched_node_count, "edge_count"_a = now.edge_count,
      "execution_count"_a = now.execution_count, "instantiation_count"_a = now.instantiation_count,
      "update_count"_a = now.update_count, "optimization_count"_a = now.optimization_count,
      "error_count"_a = now.error_count, "total_execution_time_ms"_a = now.total_execution_time_ms,
      "last_execution_time_ms"_a = now.last_execution_time_ms, "memory_bytes"_a = now.memory_bytes);
}

void debug_dot_print(Graph& graph, py::handle path, py::handle options) {
  if (!options.is_none() && !py::isinstance(options, value_class("DebugPrintOptions"))) {
    throw py::type_error("options must be a DebugPrintOptions; found " + shown(options));
  }
  const int64_t flags = options.is_none() ? 0 : options.attr("flags").cast<int64_t>();
  const auto file = py::module_::import("os").attr("fsencode")(path).cast<std::string>();
  const py::gil_scoped_release released;
  graph.debug_dot_print(file, DebugPrintOptions::from_flags(flags));
}

/// Turns torch's or CUDA's complaint about a capture into a CaptureError that says what to do.
void blame_capture(const Graph& graph, py::handle error) {
  const py::object ours = py::module_::import("torch_cudagraph_ext").attr("GraphError");
  if (!py::isinstance(error, PyExc_RuntimeError) || py::isinstance(error, ours)) return;
  const auto text = py::str(error).cast<std::string>();
  if (!blames_capture(text)) return;
  throw CaptureError(
      "graph '" + graph.name() + "': the block did something that cannot be captured (" +
      first_line(text) +
      "). Read from the GPU, wait for it and copy from the CPU outside the capture.");
}

/// What `Graph.capture` returns.
struct CaptureBlock {
  std::shared_ptr<Graph> graph;
  std::optional<c10::cuda::CUDAStream> stream;
};

void bind_capture_block(py::module_& module) {
  py::class_<CaptureBlock>(module, "_CaptureBlock")
      .def(
          "__enter__",
          [](const CaptureBlock& self) {
            self.graph->capture_begin(self.stream);
            return self.graph;
          },
          WithoutGil())
      .def("__exit__", [](const CaptureBlock& self, py::handle, py::handle error, py::handle) {
        const bool failed = !error.is_none();
        {
          const py::gil_scoped_release released;
          failed ? self.graph->capture_abandon() : self.graph->capture_end();
        }
        if (failed) blame_capture(*self.graph, error);
      });
}

void bind_graph_class(py::module_& module) {
  py::class_<Graph, std::shared_ptr<Graph>> type(
      module, "Graph", py::release_gil_before_calling_cpp_dtor(),
      "A CUDA graph whose nodes can be found by name, toggled and given attributes.\n\n"
      "`name` is how `torch.ops.cudagraph_ext` addresses it; where live graphs share one, that is\n"
      "the newest. `device` defaults to torch's current one. `pool` is a torch pool handle.");
  type.def(py::init([](std::optional<std::string> name, py::handle device, py::handle capture_mode,
                       py::handle pool) {
             return Graph::make(std::move(name),
                                {.device = to_device(device),
                                 .capture_mode = to_enum<CaptureMode>("CaptureMode", capture_mode),
                                 .pool = to_pool(pool)});
           }),
           "name"_a = py::none(), py::kw_only(), "device"_a = py::none(),
           "capture_mode"_a = from_enum("CaptureMode", CaptureMode::THREAD_LOCAL),
           "pool"_a = py::none())
      .def(
          "capture",
          [](std::shared_ptr<Graph> self, py::handle stream) {
            return CaptureBlock{std::move(self), to_stream(stream)};
          },
          "stream"_a = py::none(),
          "Record the GPU work of a `with` block without running it.\n\n"
          "A graph that is captured already is updated in place where CUDA can. If the capture\n"
          "fails, the graph is as it was.")
      .def("replay", &Graph::replay, WithoutGil(), "Launch on torch's current stream.")
      .def(
          "nodes",
          [](Graph& self, const py::kwargs& filters) { return self.nodes(to_filter(filters)); },
          "The nodes that match all the filters: kind, op, module, region, kernel and index.\n\n"
          "Text filters are globs, and `module` includes descendants.")
      .def("optimize", &Graph::optimize, "fuse"_a = false, WithoutGil(),
           "Let independent work overlap; return whether that changed the graph.\n\n"
           "With `fuse` it also compiles fused kernels, which run once the next replay has checked "
           "them.")
      .def("clone", &Graph::clone, "name"_a = py::none(), WithoutGil(),
           "A graph on the same memory, with its own toggles, attributes and statistics.")
      .def("statistics", &statistics_of, "Its counts and GPU times, without waiting for a replay.")
      .def("debug_dot_print", &debug_dot_print, "path"_a, "options"_a = py::none(),
           "Write the driver's DOT dump of `raw_cuda_graph()`.")
      .def(
          "to_dot", [](py::handle self) { return pictures().attr("to_dot")(self); },
          "A picture for people, as DOT text, with operators grouped by module.")
      .def(
          "draw", [](py::handle self, py::handle path) { pictures().attr("draw")(self, path); },
          "path"_a, "Write that picture to a file, in the format that its suffix names.")
      .def("_repr_mimebundle_",
           [](py::handle self, const py::args&, const py::kwargs&) -> py::object {
             if (!self.cast<Graph&>().captured()) return py::none();
             return pictures().attr("mimebundle")(self);
           })
      .def_property_readonly("name", &Graph::name, "Its name.")
      .def_property_readonly(
          "device",
          [](const Graph& self) { return torch_module().attr("device")(self.device().str()); },
          "The GPU that it runs on.")
      .def("pool", &Graph::pool, "The handle of its memory pool, which another graph can share.")
      .def("reset", &Graph::reset, WithoutGil(),
           "Drop the capture, its memory, and all toggles and attributes.")
      .def(
          "raw_cuda_graph",
          [](Graph& self) { return reinterpret_cast<uintptr_t>(self.raw_cuda_graph()); },
          "The `cudaGraph_t` as it now runs, with the hidden nodes at both ends.")
      .def(
          "raw_cuda_graph_exec",
          [](Graph& self) { return reinterpret_cast<uintptr_t>(self.raw_cuda_graph_exec()); },
          "The `cudaGraphExec_t`. A capture, `optimize()`, an attribute, a toggle of a fused node "
          "or a replay on a stream of higher priority may replace it.")
      // `Graph(name)` may give a second Python object for a graph that torch.ops made.
      .def(
          "__eq__", [](const Graph& self, const Graph& other) { return &self == &other; },
          py::is_operator())
      .def("__hash__", [](const Graph& self) { return std::hash<const void*>()(&self); })
      .def("__repr__", [](const Graph& self) {
        const std::string nodes = std::to_string(self.statistics().node_count) + " nodes";
        return "<Graph " + shown(py::str(self.name())) + " on " + self.device().str() + ", " +
               (self.captured() ? nodes : "not captured") + ">";
      });
  publish(type);
}

/// Options cross as dicts of bools and ints, which `_options.py` checks and dresses.
void bind_options(py::module_& module) {
  module.def("_get_options", [] {
    BackendOptions current = options();
    py::dict fields;
    for_each_option(current, [&]<class Field>(const char* name, Field field) {
      fields[name] = static_cast<std::conditional_t<std::is_enum_v<Field>, int, Field>>(field);
    });
    return fields;
  });
  module.def("_set_options", [](const py::dict& fields) {
    BackendOptions wanted;
    for_each_option(wanted, [&]<class Field>(const char* name, Field& field) {
      field = static_cast<Field>(fields[name].cast<int>());
    });
    configure(wanted);
  });
  module.def("_trust_extension", &trust_extension);
  module.def("select_device", &select_device,
             "The index of the GPU that the options choose. It does not become the current one.");
  module.def(
      "priority_range", [](py::handle device) { return priority_range(to_device(device)); },
      "device"_a = py::none(), "A device's (lowest, highest) priority, such as (0, -5).");
}

void bind_errors(py::module_& module) {
  auto& graph_error = py::register_exception<GraphError>(module, "GraphError", PyExc_RuntimeError);
  graph_error.doc() = "A graph could not do what was asked.";
  publish(graph_error);
  auto& capture_error = py::register_exception<CaptureError>(module, "CaptureError", graph_error);
  capture_error.doc() = "Work could not be captured.";
  publish(capture_error);
}

}  // namespace

void bind_graph(py::module_& module) {
  bind_errors(module);
  bind_nodes(module);
  bind_capture_block(module);
  bind_graph_class(module);
  bind_options(module);
  module.def("_begin_region", &begin_region);
  module.def("_end_region", &end_region);
  module.def("_live_graphs", &live_graphs);
  module.def("_scramble_overlap", &scramble_overlap);
  module.def("_program_text", [](const Graph& graph) {
    return to_text(survey(catalog_of(graph)->graph()).program);
  });
}

}  // namespace cudagraph_ext::detail
