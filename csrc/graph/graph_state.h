#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "../exec/executable.h"
#include "graph.h"
#include "toggle_mask.h"

namespace cudagraph_ext::detail {

struct OpenCapture;
struct StaticTensors;
class WrapperRules;

/// The same options with a device that has been chosen and checked.
GraphOptions resolve(const GraphOptions& options);

/// All that a Graph is. Its members are defined by topic: graph_state.cpp has queries and changes,
/// graph_capture.cpp the ways to get a recording, and graph_launch.cpp the launch.
///
/// `mutex_` is taken before a catalog's or a pool's lock. Nothing is disposed of under it, since
/// that waits for the GPU and may need Python's lock: what must go is moved to a local that is
/// declared before the lock.
class GraphState {
 public:
  /// `options` are resolved.
  GraphState(std::string name, const GraphOptions& options);
  ~GraphState();

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] c10::DeviceIndex device() const { return device_; }
  [[nodiscard]] GraphOptions options_for_clone() const {
    return {.device = device_, .pool = given_pool_};
  }
  [[nodiscard]] bool captured() const { return captured_.load(std::memory_order_acquire); }
  /// Whether it is a wrapper's own graph, and not a clone or one made by hand.
  [[nodiscard]] bool has_rules() const { return !rules_.expired(); }

  /// `self` is kept alive until the capture ends, since only its thread can end it.
  void begin_capture(std::shared_ptr<Graph> self, std::optional<c10::cuda::CUDAStream> stream,
                     std::optional<CaptureMode> mode);
  void end_capture(std::shared_ptr<StaticTensors> static_tensors);
  void abandon_capture() noexcept;
  /// These two fill a new graph.
  void adopt(std::shared_ptr<const Recording> recording, std::span<const Copy> gather,
             std::span<const Copy> scatter, bool optimize,
             const std::shared_ptr<WrapperRules>& rules);
  void copy_from(GraphState& original);
  void reset();

  void replay();
  void launch(c10::SmallVectorImpl<Copy>& gather, std::span<const Copy> scatter,
              c10::cuda::CUDAStream stream);

  /// On a wrapper's graph these two become rules of the wrapper.
  void set_enabled(const std::shared_ptr<const Selector>& selector, bool enabled, bool force);
  size_t set_attribute(const AttributeRule& rule);
  bool optimize();

  // How a wrapper's rules reach this graph. A selection may be empty for all but the first.
  [[nodiscard]] std::shared_ptr<const Selector> portable(std::shared_ptr<const Selector> selector);
  /// Returns the number of nodes, and changes nothing.
  size_t check_toggle(const Selector& selector, bool enabled, bool force);
  void apply_toggle(const std::shared_ptr<const Selector>& selector, bool enabled);
  /// Throws GraphError if a reader is starved.
  void require_fed();
  size_t apply_attribute(const AttributeRule& rule);
  /// Takes these attributes, if they are not those that it was adopted with.
  void catch_up(const std::vector<AttributeRule>& attributes);

  /// That of the latest capture. Throws GraphError without one, as the queries below do.
  [[nodiscard]] std::shared_ptr<const Catalog> catalog();
  /// The same, if it has this node.
  [[nodiscard]] std::shared_ptr<const Catalog> catalog_with(uint32_t node);
  [[nodiscard]] std::shared_ptr<StaticTensors> static_tensors();
  [[nodiscard]] std::vector<uint32_t> dependencies(uint32_t node);
  [[nodiscard]] bool enabled(uint32_t node);
  [[nodiscard]] uint64_t flags();
  [[nodiscard]] KernelNodeAttribute attribute(uint32_t node, AttributeKind kind);
  [[nodiscard]] std::pair<cudaGraph_t, cudaGraphExec_t> raw();
  [[nodiscard]] c10::MempoolId_t pool_id();
  [[nodiscard]] GraphStatistics statistics();
  void print_dot(const std::string& path, unsigned flags);

  /// Set once, by `adopt`.
  [[nodiscard]] const Catalog& adopted() const { return *adopted_; }

 private:
  using Retired = c10::SmallVector<Executable::Pointer, 2>;
  enum class Errors : uint8_t { Counted, Uncounted };

  /// Rethrows the exception that is being handled, with the graph's name if it is one of ours.
  [[noreturn]] void rethrow(Errors errors);
  /// Runs `work(retired)` on a captured graph, under the lock and on its device.
  template <class Work>
  auto locked(Errors errors, Work work);
  /// A wrapped call that does this to a graph must do it every time, so it cannot be replayed.
  void object_if_traced() const;
  void require_captured() const;
  void require_node(uint32_t node) const;

  std::optional<StarvedReader> require_allowed(std::span<const uint32_t> nodes, bool enabled,
                                               bool force);
  void switch_nodes(const std::shared_ptr<const Selector>& selector,
                    std::span<const uint32_t> nodes, bool enabled, bool forced, Retired& retired);

  std::unique_ptr<OpenCapture> take_open_capture();
  std::shared_ptr<Pool> pool_for_capture();
  void install(std::shared_ptr<const Catalog> catalog, CaptureMode mode,
               std::shared_ptr<StaticTensors> static_tensors);
  std::shared_ptr<const Clock> new_clock();
  Executable::Pointer instantiate(std::shared_ptr<Wiring> wiring);
  void replace(std::shared_ptr<Wiring> wiring, Recipe recipe, Retired& retired);

  Executable& next_contestant(Retired& retired);
  [[nodiscard]] bool contest_decided() const;
  void settle(Retired& retired);
  void yield_to(cudaStream_t stream, Retired& retired);

  const std::string name_;
  const c10::DeviceIndex device_;
  const std::optional<c10::MempoolId_t> given_pool_;
  std::atomic<bool> captured_ = false;
  std::atomic<bool> of_wrapper_ = false;
  std::atomic<int64_t> error_count_ = 0;
  std::shared_ptr<const Catalog> adopted_;
  std::weak_ptr<WrapperRules> rules_;

  std::mutex mutex_;
  std::unique_ptr<OpenCapture> open_;
  std::shared_ptr<const Catalog> catalog_;
  std::shared_ptr<StaticTensors> static_tensors_;
  Recipe recipe_;  ///< Of `current_`.
  bool overlap_wanted_ = false;
  ToggleMask toggles_;
  Executable::Pointer current_;
  /// The plain form, while it is timed against an overlapped `current_`. Any change ends that.
  Executable::Pointer rival_;
  int trials_ = 0;
  /// The last stream that was found to have no more than the default priority.
  std::optional<cudaStream_t> ordinary_stream_;
  std::vector<std::shared_ptr<const Clock>> clocks_;
  const Clock* last_clock_ = nullptr;
  /// The counts, and the times of the clocks that `reset` has dropped.
  GraphStatistics statistics_;
};

}  // namespace cudagraph_ext::detail
