#include "bind_script.h"

#include <pybind11/stl.h>

#include "../../wrapper/wrapper.h"
#include "../torchscript/saved_wrapper.h"
#include "../torchscript/script_code.h"
#include "../torchscript/script_watch.h"

namespace cudagraph_ext::detail {

std::shared_ptr<Watch> watch_script(pybind11::handle module) {
  return watch_script_module(module.cast<torch::jit::Module>());
}

void bind_script(pybind11::module_& module) {
  module.def("_with_saved_wrapper", with_saved_wrapper);
  module.def("_script_settling_calls", script_settling_calls);
  module.def("_saved_wrapper_of", saved_wrapper_of);
}

}  // namespace cudagraph_ext::detail
