#pragma once

#include <memory>
#include <vector>

#include "captured_graph.h"
#include "overlap.h"
#include "transfer.h"

namespace cudagraph_ext::detail {

/// A launch attribute that a captured kernel is known to accept.
struct NodeAttribute {
  uint32_t node = 0;
  cudaLaunchAttributeID id = cudaLaunchAttributeIgnore;
  AttributeWords words{};
};

/// How a recording is to run.
struct LaunchPlan {
  std::vector<Copy> gather{};
  std::vector<Copy> scatter{};
  std::shared_ptr<const Overlap> overlap{};  ///< Null for the captured order.
  /// Whether another thread is to look for an overlap, once the graph has proved to be in use.
  bool overlap_later = false;
  /// Whether an overlapped graph raises its longest path.
  bool automatic_priorities = true;
  std::vector<NodeAttribute> attributes{};  ///< Later ones win.
};

/// The CUDA graph that is launched for a recording. Numbers of nodes are the captured ones.
struct Lowered {
  std::vector<cudaGraphNodeType> types;
  std::shared_ptr<const Clock> clock;
  cudaGraph_t graph = nullptr;
  GraphHandle owner;  ///< Null where `graph` is the recording's own.
  NodeMap nodes;
  /// The hidden nodes before all roots, which also set the RNG states, and after all leaves.
  Transfer head;
  Transfer tail;
  std::vector<GraphEdge> edges{};  ///< Without the hidden nodes'. Sorted by `to`, then `from`.
  uint64_t instantiation_flags = 0;
  bool automatic_priorities = false;

  [[nodiscard]] std::vector<uint32_t> dependencies(uint32_t node) const;
};

/// The recording's device must be current for these two.
std::shared_ptr<Lowered> lower(const CapturedGraph& captured, const LaunchPlan& plan,
                               std::shared_ptr<const Clock> clock);

/// Whether an update from one to the other would pair nodes by number and leave nothing stale.
bool are_interchangeable(const Lowered& one, const Lowered& other);

}  // namespace cudagraph_ext::detail
