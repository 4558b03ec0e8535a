#include "bind_graph.h"
#include "bind_script.h"
#include "callee.h"

PYBIND11_MODULE(_C, module) {
  cudagraph_ext::detail::bind_graph(module);
  cudagraph_ext::detail::bind_wrapper(module);
  cudagraph_ext::detail::bind_dry_run(module);
  cudagraph_ext::detail::bind_script(module);
}
