#pragma once

#include <c10/core/Allocator.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/SmallVector.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "../capture/capture_mode.h"
#include "../driver/error.h"
#include "../ir/node_filter.h"
#include "debug_print_options.h"
#include "kernel_node_attribute.h"
#include "node.h"
#include "statistics.h"

namespace cudagraph_ext {

namespace detail {
class Catalog;
class Editor;
class Launcher;
class ManualCapture;
class Registry;
class WrapperRules;
struct AttributeRule;

/// That of the latest capture. Throws GraphError without one.
std::shared_ptr<const Catalog> catalog_of(const Graph& graph);
const Launcher& launcher_of(const Graph& graph);

}  // namespace detail

/// The arguments of `Graph::make`.
struct GraphOptions {
  std::optional<c10::DeviceIndex> device{};  ///< torch's current device if not given.
  CaptureMode capture_mode = CaptureMode::THREAD_LOCAL;
  std::optional<c10::MempoolId_t> pool{};  ///< A torch pool handle, to share memory with others.
};

/// A CUDA graph whose nodes can be found by name, toggled and given attributes. Threads may share
/// one.
class Graph : public std::enable_shared_from_this<Graph> {
 public:
  /// An empty graph, or the one that torch.ops made under this name. Where live graphs share a
  /// name, torch.ops addresses the newest. The default name is unique.
  static std::shared_ptr<Graph> make(std::optional<std::string> name = std::nullopt,
                                     const GraphOptions& options = {});
  ~Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  /// Records the GPU work of `block` without running it. On a graph that is captured already, it
  /// updates the executable in place where CUDA can. If it throws, the graph is as it was.
  void capture(const std::function<void()>& block,
               std::optional<c10::cuda::CUDAStream> stream = std::nullopt);
  /// `capture` in steps, all on one thread. Waits while another thread captures.
  void capture_begin(std::optional<c10::cuda::CUDAStream> stream = std::nullopt);
  void capture_end();
  /// Drops the capture that this thread began, if there is one.
  void capture_abandon() noexcept;

  /// Launches on torch's current stream.
  void replay();
  [[nodiscard]] NodeSelection nodes(NodeFilter filter = {});
  /// Lets independent work overlap, in later captures too. Returns whether it changed the graph.
  /// With `fuse` it also compiles fused kernels, which run once the next replay has checked them.
  bool optimize(bool fuse = false);
  /// The same memory, with its own executable, toggles and attributes, and fresh statistics.
  [[nodiscard]] std::shared_ptr<Graph> clone(std::optional<std::string> name = std::nullopt);
  [[nodiscard]] GraphStatistics statistics() const;
  /// Writes the driver's DOT dump of `raw_cuda_graph`.
  void debug_dot_print(const std::filesystem::path& path, const DebugPrintOptions& options = {});
  /// Drops the capture, its memory and the rules. The graph can be captured again.
  void reset();

  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] c10::Device device() const;
  /// Whether it holds a capture. Takes no lock.
  [[nodiscard]] bool captured() const;
  [[nodiscard]] c10::MempoolId_t pool() const;
  /// These two include the hidden nodes at both ends. They are valid until the next capture,
  /// `optimize`, `reset`, change of an attribute, toggle of a fused node or replay on a stream of
  /// higher priority. A fusion that is still under way is given up.
  [[nodiscard]] cudaGraph_t raw_cuda_graph();
  [[nodiscard]] cudaGraphExec_t raw_cuda_graph_exec();

 private:
  friend class Node;
  friend std::shared_ptr<const detail::Catalog> detail::catalog_of(const Graph& graph);
  friend const detail::Launcher& detail::launcher_of(const Graph& graph);
  friend class NodeSelection;
  friend class detail::ManualCapture;
  friend class detail::Registry;
  friend class detail::WrapperRules;

  /// With `options` it is made by hand. Without, it is a view of a launcher that a wrapper uses.
  Graph(std::shared_ptr<detail::Launcher> launcher, const std::optional<GraphOptions>& options);

  /// On a wrapper's graph these two become rules of the wrapper.
  void set_enabled(const std::shared_ptr<const detail::Selector>& selector, bool enabled,
                   bool force);
  size_t set_attribute(const detail::AttributeRule& rule);

  detail::Launcher* launcher_;  ///< The editor's.
  std::shared_ptr<detail::Editor> editor_;
  std::unique_ptr<detail::ManualCapture> manual_;
  std::weak_ptr<detail::WrapperRules> rules_;  ///< A clone has none.
  std::chrono::system_clock::time_point created_at_ = std::chrono::system_clock::now();
  std::optional<std::string> cloned_from_;
};

namespace detail {

/// Every graph that is alive, oldest first.
std::vector<std::shared_ptr<Graph>> live_graphs();

}  // namespace detail
}  // namespace cudagraph_ext
