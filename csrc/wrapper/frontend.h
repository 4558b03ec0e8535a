#pragma once

#include <c10/util/FunctionRef.h>

#include <exception>
#include <optional>
#include <string>

namespace torch::autograd {
struct FunctionPreHook;
}

namespace cudagraph_ext::detail {

/// A way into the engine: Python, or TorchScript and C++. There is one of each, for good, and any
/// thread may use it. What belongs to one call is in `Call`.
class Frontend {
 public:
  virtual ~Frontend() = default;

  /// Tells the user of a fallback. The engine calls it once per cause.
  virtual void warn(const std::string& message) = 0;
  /// Runs `work`, which may block, without the interpreter's lock.
  virtual void unlocked(c10::function_ref<void()> work) { work(); }
  /// Frees what only the garbage collector would.
  virtual void collect() {}
  /// Whether an exception asks the program to stop, and so must not lead to another try.
  virtual bool is_interrupt(const std::exception&) { return false; }
  /// Which of a node's results a hook of this frontend's is on.
  virtual std::optional<size_t> hooked_output(const torch::autograd::FunctionPreHook&) {
    return std::nullopt;
  }
};

}  // namespace cudagraph_ext::detail
