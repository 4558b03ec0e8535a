#pragma once

#include <torch/csrc/autograd/python_hook.h>

#include <optional>
#include <string_view>

#include "../../wrapper/frontend.h"
#include "held.h"

namespace cudagraph_ext::detail {

/// Each member takes the GIL, or gives it up, as it needs.
class PythonFrontend final : public Frontend {
 public:
  static PythonFrontend& get() {
    static auto& frontend = *new PythonFrontend;
    return frontend;
  }

  void unlocked(c10::function_ref<void()> work) override {
    std::optional<py::gil_scoped_release> released;
    if (PyGILState_Check() != 0) released.emplace();
    work();
  }

  bool is_interrupt(const std::exception& error) override {
    const auto* raised = dynamic_cast<const py::error_already_set*>(&error);
    return raised != nullptr && !raised->matches(PyExc_Exception);
  }

  // Torch does not export the class of Python's hooks, so it is known by its name.
  std::optional<size_t> hooked_output(const torch::autograd::FunctionPreHook& hook) override {
    if (!std::string_view(typeid(hook).name()).ends_with("PyFunctionTensorPreHookE"))
      return std::nullopt;
    return static_cast<const torch::autograd::PyFunctionTensorPreHook&>(hook).value_idx;
  }

  void collect() override {
    const py::gil_scoped_acquire gil;
    py::module_::import("gc").attr("collect")();
  }

  void warn(const std::string& message) override {
    const py::gil_scoped_acquire gil;
    owned_name("_report", "warn")(message);
  }
};

}  // namespace cudagraph_ext::detail
