#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "../passes/fusion/fusion.h"
#include "captured_graph.h"
#include "overlap.h"
#include "transfer.h"

namespace cudagraph_ext::detail {

/// A launch attribute that a captured kernel is known to accept.
struct NodeAttribute {
  uint32_t node = 0;
  cudaLaunchAttributeID id = cudaLaunchAttributeIgnore;
  AttributeWords words{};

  bool operator==(const NodeAttribute&) const = default;
};

/// A generated kernel that is launched in place of a group's nodes.
struct FusedNode {
  std::shared_ptr<const Group> group;
  void* function = nullptr;
  /// If set, the group's nodes stay, and it runs before and after them to compare its bits.
  std::shared_ptr<uint64_t> checksum{};
};

/// The copies before and after the nodes of one launch step.
struct Transfers {
  std::vector<Copy> gather{};
  std::vector<Copy> scatter{};
};

/// How a recording is to run.
struct LaunchPlan {
  /// Its calls part it into launch steps. The last of those may be left out if they have no nodes.
  std::vector<Transfers> steps = std::vector<Transfers>(1);
  std::vector<Copy> undo{};                  ///< Made when a check fails.
  std::shared_ptr<const Overlap> overlap{};  ///< Null for the captured order.
  /// Whether another thread is to look for an overlap, once the graph has proved to be in use.
  bool overlap_later = false;
  /// Whether an overlapped graph raises its longest path.
  bool automatic_priorities = true;
  std::vector<NodeAttribute> attributes{};  ///< Later ones win.
  /// `overlap` has each one's nodes as a chain.
  std::vector<FusedNode> fused{};
  /// The launches after which other threads are to fuse it.
  std::optional<int64_t> fuse_after{};
  /// For tests of the scrambled order: launches wait for those threads, and there is no contest.
  bool is_hurried = false;
};

/// The CUDA graph for the captured nodes [first_node, end_node), which lie between two stops.
struct Stage {
  size_t step = 0;
  uint32_t first_node = 0;
  uint32_t end_node = 0;
  cudaGraph_t graph = nullptr;
  GraphHandle owner{};  ///< Null where `graph` is the recording's own.
  /// The hidden nodes before all roots, which also set the RNG states, and after all leaves. Only
  /// the first stage of a step has a head, and only the last a tail.
  std::optional<Transfer> head{};
  std::optional<Transfer> tail{};
};

/// What is launched for a recording. Numbers of nodes are the captured ones.
struct Lowered {
  std::vector<cudaGraphNodeType> types;
  std::shared_ptr<const Clock> clock;
  std::vector<Stage> stages{};
  NodeMap nodes{};  ///< Those of a fused group are all the same.
  int64_t launched_nodes = 0;
  std::vector<FusedNode> fused{};
  std::vector<GraphEdge> edges{};  ///< Without the hidden nodes'. Sorted by `to`, then `from`.
  uint64_t instantiation_flags = 0;
  bool automatic_priorities = false;

  [[nodiscard]] std::vector<uint32_t> dependencies(uint32_t node) const;
  /// The others that run in one kernel with it.
  [[nodiscard]] std::vector<uint32_t> fused_with(uint32_t node) const;
  [[nodiscard]] size_t stage_of(uint32_t node) const;
  /// Throws GraphError if there are several.
  [[nodiscard]] const Stage& only_stage() const;
};

/// The recording's device must be current for these two.
std::shared_ptr<Lowered> lower(const CapturedGraph& captured, const LaunchPlan& plan,
                               std::shared_ptr<const Clock> clock);

/// Whether an update from one to the other would pair nodes by number and leave nothing stale.
bool are_interchangeable(const Lowered& one, const Lowered& other);

}  // namespace cudagraph_ext::detail
