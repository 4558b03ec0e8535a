#include <cuda_runtime_api.h>
#include <pybind11/stl.h>
#include <torch/csrc/jit/api/module.h>

#include "../../exec/self_check.h"
#include "../torchscript/saved_wrapper.h"
#include "../torchscript/script_code.h"
#include "bind_graph.h"
#include "callee.h"
#include "guards/guards.h"

namespace cudagraph_ext::detail {
namespace {

void bind_self_check(py::module_& module) {
  const auto bind = [&](const char* name, Mechanism mechanism) {
    module.def(
        name, [=](int device) { try_mechanism(mechanism, static_cast<c10::DeviceIndex>(device)); },
        WithoutGil());
  };
  bind("_try_capture", Mechanism::Capture);
  bind("_try_random_numbers", Mechanism::RandomNumbers);
  bind("_try_recovery", Mechanism::Recovery);
  module.attr("_IS_TRIED_BUILD") = is_tried_build();
  module.attr("_TOOLKIT_VERSION") = CUDART_VERSION;
  module.def("_driver_version", [] {
    int version = 0;
    cudaDriverGetVersion(&version);
    return version;
  });
}

/// The cause, if a replay would skip something that this ScriptFunction or ScriptMethod does.
std::optional<std::string> script_side_effect(py::handle callable) {
  std::optional<Reason> reason;
  if (py::isinstance<torch::jit::Method>(callable)) {
    const auto& method = callable.cast<const torch::jit::Method&>();
    if (!method.function().isGraphFunction()) return "calls a method of a C++ class";
    reason = first_side_effect(method.function(), method.raw_owner());
  } else {
    const auto& function = callable.cast<const torch::jit::StrongFunctionPtr&>();
    reason = first_side_effect(*function.function_, std::nullopt);
  }
  return reason ? std::optional(reason->cause) : std::nullopt;
}

}  // namespace
}  // namespace cudagraph_ext::detail

PYBIND11_MODULE(_C, module) {
  using namespace cudagraph_ext::detail;
  bind_graph(module);
  bind_wrapper(module);
  bind_profiler(module);
  bind_guard_kinds(module);
  bind_dry_run(module);
  bind_self_check(module);
  module.def("_with_saved_wrapper", with_saved_wrapper);
  module.def("_script_settling_calls", script_settling_calls);
  module.def("_script_side_effect", script_side_effect);
  module.def("_saved_wrapper_of", saved_wrapper_of);
}
