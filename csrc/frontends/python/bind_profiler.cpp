#include <pybind11/stl.h>

#include "../../exec/profiler.h"
#include "../../wrapper/wrapper.h"
#include "bind_graph.h"

namespace cudagraph_ext::detail {
namespace {

namespace py = pybind11;

/// As `_profile.py` takes it.
py::tuple as_tuple(const Profiler::Node& node) {
  py::list origins;
  for (const auto& [index, module, op, region] : node.origins) {
    origins.append(py::make_tuple(index, module, op, region));
  }
  py::list runs;
  for (const auto& [launch, start, end] : node.runs)
    runs.append(py::make_tuple(launch, start, end));
  return py::make_tuple(node.kernel, origins, node.dependencies, runs);
}

py::list stop_profiler() {
  std::vector<Profiler::Part> parts;
  {
    const py::gil_scoped_release unlocked;
    parts = Profiler::stop();
  }
  Profiler::detach();
  py::list found;
  for (const Profiler::Part& part : parts) {
    py::list nodes;
    for (const Profiler::Node& node : part.nodes) nodes.append(as_tuple(node));
    found.append(py::make_tuple(part.graph, nodes));
  }
  return found;
}

}  // namespace

void bind_profiler(py::module_& module) {
  const WithoutGil unlocked;
  module.def(
      "_start_profiler", [](Wrapper& wrapper) { Profiler::start(&wrapper.rules()); }, unlocked);
  module.def(
      "_start_profiler", [](Graph& graph) { Profiler::start(&launcher_of(graph)); }, unlocked);
  module.def("_stop_profiler", stop_profiler);
}

}  // namespace cudagraph_ext::detail
