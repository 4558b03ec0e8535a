#pragma once

#include <optional>
#include <string>

#include "../driver/task.h"
#include "../passes/fusion/fused_kernel.h"

namespace cudagraph_ext::detail {

/// A generated kernel on one device. There is one for each source, and it lives for ever.
class CompiledKernel {
 public:
  /// A new one is read from disk or compiled, on another thread.
  static CompiledKernel& of(const FusedKernel& kernel, int device);

  [[nodiscard]] bool done() const { return task_->done(); }
  void wait() { task_->wait(); }

  /// Once it is done: its CUfunction, or null and why.
  [[nodiscard]] void* function() const { return function_; }
  [[nodiscard]] const std::string& failure() const { return failure_; }

 private:
  void load(const std::string& source, const std::string& name, int device);

  void* function_ = nullptr;
  std::string failure_ = "the process is ending";
  std::optional<Task> task_;
};

}  // namespace cudagraph_ext::detail
