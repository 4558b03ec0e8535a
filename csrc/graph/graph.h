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
#include "../driver/copy.h"
#include "../driver/error.h"
#include "../ir/node_filter.h"
#include "debug_print_options.h"
#include "kernel_node_attribute.h"
#include "node.h"
#include "statistics.h"

namespace cudagraph_ext {

namespace detail {
struct Recording;
struct Engine;
class GraphState;
class Registry;
class WrapperRules;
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
  bool optimize();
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
  /// `optimize`, `reset` or change of an attribute.
  [[nodiscard]] cudaGraph_t raw_cuda_graph();
  [[nodiscard]] cudaGraphExec_t raw_cuda_graph_exec();

 private:
  friend struct detail::Engine;
  friend class detail::Registry;
  explicit Graph(std::unique_ptr<detail::GraphState> state);

  std::unique_ptr<detail::GraphState> state_;
};

namespace detail {

/// What a wrapper does with its graphs, as in `Engine::launch(*graph, gather, scatter, stream)`.
/// Users cannot replay or capture such a graph, or its clone.
struct Engine {
  /// A graph that starts with the `gather` copies and ends with the `scatter` ones. A number is
  /// added to `name` if it is taken. It has the attributes of `rules`, and gets their toggles from
  /// `attach`; a priority out of range throws `std::invalid_argument`. With `optimize`, the first
  /// launches time the plain and the overlapped form, and the faster is kept.
  static std::shared_ptr<Graph> adopt(std::string name, std::shared_ptr<const Recording> recording,
                                      std::span<const Copy> gather, std::span<const Copy> scatter,
                                      bool optimize, const std::shared_ptr<WrapperRules>& rules);

  /// Launches with this call's copies, after appending the draws' to `gather`. The graph's device
  /// must be current. Throws GraphError once a user has reset the graph; see `captured`.
  static void launch(Graph& graph, c10::SmallVectorImpl<Copy>& gather,
                     std::span<const Copy> scatter, c10::cuda::CUDAStream stream);

  /// An adopted graph's recording, which is valid for as long as the graph lives, even once reset.
  /// This and `size` take no lock.
  static const Recording& recording(const Graph& graph);
  /// An adopted graph's number of nodes.
  static size_t size(const Graph& graph);

  static GraphState& state(Graph& graph) { return *graph.state_; }
};

/// Every graph that is alive, oldest first.
std::vector<std::shared_ptr<Graph>> live_graphs();

}  // namespace detail
}  // namespace cudagraph_ext
