#include "bind_script.h"

#include <pybind11/stl.h>

#include <utility>

#include "../graphed/wrapper.h"
#include "../ops/saved_wrapper.h"
#include "bind_graph.h"

namespace cudagraph_ext::detail {
namespace {

torch::jit::Module script(
    const torch::jit::Module& module, std::optional<std::string> name, int64_t warmup, bool strict,
    int64_t max_graphs, std::optional<int64_t> max_memory, bool optimize,
    const std::vector<std::pair<pybind11::object, KernelNodeAttribute>>& rules) {
  GraphedOptions options{std::move(name), warmup, strict, max_graphs, max_memory, optimize, {}};
  for (const auto& [filters, attribute] : rules) {
    options.attributes.emplace_back(to_filter(filters), attribute);
  }
  return with_saved_wrapper(module, std::move(options));
}

}  // namespace

void bind_script(pybind11::module_& module) {
  using pybind11::arg;
  module.def("_with_saved_wrapper", script, arg("module"), arg("name"), arg("warmup"),
             arg("strict"), arg("max_graphs"), arg("max_memory"), arg("optimize"),
             arg("attributes"));
  module.def("_saved_wrapper_of", saved_wrapper_of);
}

}  // namespace cudagraph_ext::detail
