#include <pybind11/stl.h>

#include "../torchscript/saved_wrapper.h"
#include "../torchscript/script_code.h"
#include "bind_graph.h"
#include "callee.h"
#include "guards.h"

PYBIND11_MODULE(_C, module) {
  using namespace cudagraph_ext::detail;
  bind_graph(module);
  bind_wrapper(module);
  bind_guard_kinds(module);
  bind_dry_run(module);
  module.def("_with_saved_wrapper", with_saved_wrapper);
  module.def("_script_settling_calls", script_settling_calls);
  module.def("_saved_wrapper_of", saved_wrapper_of);
}
