#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "../exec/launch_options.h"
#include "../policy/device_ranking.h"

namespace cudagraph_ext {

/// The options of the whole process. Each starts from an environment variable: `CUDAGRAPH_EXT_`
/// and its name in capitals.
struct BackendOptions {
  /// If false, wrappers run eagerly and a capture by hand is an error.
  bool enable_cuda_graphs = true;
  /// If false, existing graphs replay and nothing new is captured.
  bool enable_stream_capture = true;
  /// Whether a wrapper's graphs share memory.
  bool enable_memory_pooling = true;
  /// Whether `Graph::replay` first checks its tensors and reports a pending CUDA error.
  bool enable_error_checking = true;
  /// Whether each replay waits, so that a fault is raised by the call that caused it.
  bool enable_synchronous_execution = false;
  /// Whether each replay lists its enabled kernels on standard error.
  bool log_kernel_launches = false;
  /// The capture stream's priority, and so each kernel node's.
  int default_stream_priority = 0;
  /// Whether graph memory is CUDA managed memory.
  bool enable_unified_memory = false;
  /// Whether a model spread over GPUs is captured as segments; otherwise it runs eagerly.
  bool enable_multi_device = false;
  /// How `select_device` chooses.
  DeviceSelectionStrategy device_selection_strategy = DeviceSelectionStrategy::DEFAULT;
  /// The choice of the default strategy, and the winner of ties in the others.
  int preferred_device_id = 0;

  bool operator==(const BackendOptions&) const = default;
};

/// The current options. Throws `std::invalid_argument` if the environment holds a bad value.
[[nodiscard]] BackendOptions options();
/// Replaces them. Throws `std::invalid_argument`, and changes nothing, if one is out of range.
void configure(const BackendOptions& options);

/// Vouches that what an extension launches follows from its arguments and variables alone, so that
/// it is replayed even if it keeps state on the heap. `path` is a loaded library's, or a folder's
/// with some. Throws `std::invalid_argument` if it is neither.
void trust_extension(const std::string& path);

/// The index of the GPU that the options choose. It does not become the current one.
[[nodiscard]] int select_device();
/// A device's (lowest, highest) priority, such as (0, -5); by default the current device's.
[[nodiscard]] std::pair<int, int> priority_range(std::optional<int> device = std::nullopt);

namespace detail {

extern std::atomic<const BackendOptions*> published_options;
const BackendOptions& load_options();

/// `options()` for the hot path. The reference stays valid for good, and its values never change.
inline const BackendOptions& current_options() {
  const BackendOptions* options = published_options.load(std::memory_order_acquire);
  return options != nullptr ? *options : load_options();
}

inline LaunchOptions launch_options() {
  const BackendOptions& options = current_options();
  return {options.log_kernel_launches, options.enable_synchronous_execution};
}

/// Calls `visit(name, field)` for each option.
template <class Visit>
void for_each_option(BackendOptions& options, Visit visit) {
  visit("enable_cuda_graphs", options.enable_cuda_graphs);
  visit("enable_stream_capture", options.enable_stream_capture);
  visit("enable_memory_pooling", options.enable_memory_pooling);
  visit("enable_error_checking", options.enable_error_checking);
  visit("enable_synchronous_execution", options.enable_synchronous_execution);
  visit("log_kernel_launches", options.log_kernel_launches);
  visit("default_stream_priority", options.default_stream_priority);
  visit("enable_unified_memory", options.enable_unified_memory);
  visit("enable_multi_device", options.enable_multi_device);
  visit("device_selection_strategy", options.device_selection_strategy);
  visit("preferred_device_id", options.preferred_device_id);
}

/// The options that an environment asks for. `variable` returns null for one that is not set.
BackendOptions options_from(const std::function<const char*(const char*)>& variable);

/// Throws `std::invalid_argument`, starting with `subject`, unless a device has this priority.
void check_priority(const std::string& subject, int priority, std::optional<int> device);

/// Throws `std::invalid_argument`, starting with `subject`, if this cannot be a device's index.
void check_device(const std::string& subject, int64_t device);

/// Throws GraphError, saying that `action` needs one, on a machine without a GPU.
void require_gpu(const char* action);

}  // namespace detail
}  // namespace cudagraph_ext
