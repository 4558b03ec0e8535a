#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "../driver/edges.h"

namespace cudagraph_ext::detail {

struct Recording;

/// Another order for a recording's nodes, which are given by their places in `Recording::nodes`.
struct Overlap {
  std::vector<GraphEdge>
      edges;  ///< All of them, those that stay included. Any may point backwards.
  std::vector<uint32_t> urgent;  ///< Kernels on the longest path that accept a priority.
};

/// Empty if nothing would be gained. The recording's device must be the current one.
std::optional<Overlap> plan_overlap(const Recording& recording);

/// Gives a clone of the recording's graph the planned edges. The result may have several roots and
/// several leaves, so add nodes that must come first or last afterwards, and join them to all.
/// Priorities are left to the caller.
void rewire(cudaGraph_t clone, std::span<const cudaGraphNode_t> clone_nodes,
            const Overlap& overlap);

/// For tests: plans become one chain in the most reordered order that the dependencies allow, so
/// that a missing dependency fails every time. It starts on if CUDAGRAPH_EXT_SCRAMBLE is 1.
void scramble_overlap(bool scrambled);
bool overlap_scrambled();

}  // namespace cudagraph_ext::detail
