#pragma once

#include <memory>
#include <vector>

#include "../driver/edges.h"
#include "captured_graph.h"

namespace cudagraph_ext::detail {

/// Another order for a recording's nodes.
struct Overlap {
  std::vector<GraphEdge> edges;  ///< All of them. Any may point backwards.
  std::vector<uint32_t> urgent;  ///< Kernels on the longest path that accept a priority.
  bool scrambled = false;
};

/// Runs the passes. Null if nothing would be gained.
std::shared_ptr<const Overlap> plan_overlap(const CapturedGraph& captured);

/// For tests: sets `Choices::scramble` for all plans. It starts on if CUDAGRAPH_EXT_SCRAMBLE is 1.
void scramble_overlap(bool scrambled);
bool is_overlap_scrambled();

}  // namespace cudagraph_ext::detail
