#pragma once

#include <torch/csrc/jit/api/module.h>

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "../../graph/graph.h"
#include "../../wrapper/graphed_options.h"
#include "../../wrapper/report.h"

namespace cudagraph_ext {

namespace detail {

class Wrapper;

/// What the two wrappers have in common. Copies share their graphs, and threads may share either.
class WrapperHandle {
 public:
  /// The graphs that it holds now.
  [[nodiscard]] std::vector<std::shared_ptr<Graph>> graphs() const;
  /// What it has done, and why it has not done more.
  [[nodiscard]] Report explain() const;
  /// It keeps replaying and captures nothing new, until `reset`.
  void freeze() const;
  /// Waits for the work on other threads, so that its graphs take their final form. A graph's next
  /// replay checks its fused kernels, and those after that run them.
  void settle() const;
  /// Drops its graphs and their memory.
  void reset() const;

 protected:
  explicit WrapperHandle(std::shared_ptr<Wrapper> wrapper) : wrapper_(std::move(wrapper)) {}
  ~WrapperHandle() = default;
  WrapperHandle(const WrapperHandle&) = default;
  WrapperHandle& operator=(const WrapperHandle&) = default;

  std::shared_ptr<Wrapper> wrapper_;
};

}  // namespace detail

/// Runs a scripted, traced or frozen module as CUDA graphs, with the module's own results. A call
/// is captured whole or runs eagerly. The module is shared, and changes to it are seen.
class GraphedModule : public detail::WrapperHandle {
 public:
  /// For a module from `cg.script`, this is a handle on the wrapper that it already has, with the
  /// options that were saved.
  explicit GraphedModule(torch::jit::Module module);
  /// Always a new wrapper. Throws `std::invalid_argument` for an option that is out of range.
  GraphedModule(torch::jit::Module module, GraphedOptions options);

  c10::IValue forward(std::vector<c10::IValue> inputs, const torch::jit::Kwargs& kwargs = {}) const;

  /// As `torch::jit::Module::run_method`.
  template <class... Arguments>
  c10::IValue run_method(const std::string& name, Arguments&&... arguments) const {
    return call(name, {c10::IValue(std::forward<Arguments>(arguments))...}, {});
  }

  [[nodiscard]] const torch::jit::Module& module() const { return module_; }

 private:
  c10::IValue call(const std::string& name, std::vector<c10::IValue> inputs,
                   const torch::jit::Kwargs& kwargs) const;

  torch::jit::Module module_;
};

/// Runs any callable on tensors as CUDA graphs. Nothing can look into a C++ callable, so its
/// contract is that its work depends on its tensors alone: a replay does not call it, and a capture
/// calls it again to try the graph. Call `reset` after changing anything else that it reads, such
/// as which tensor a variable refers to.
class GraphedFunction : public detail::WrapperHandle {
 public:
  using Callable = std::function<std::vector<at::Tensor>(std::vector<at::Tensor>)>;

  /// Throws `std::invalid_argument` for an empty callable, or an option that is out of range.
  explicit GraphedFunction(Callable callable, GraphedOptions options = {});

  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& inputs) const;

 private:
  std::shared_ptr<torch::jit::Function> function_;
};

}  // namespace cudagraph_ext
