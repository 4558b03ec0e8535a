#pragma once

#include <memory>
#include <vector>

#include "../driver/edges.h"
#include "captured_graph.h"
#include "survey.h"

namespace cudagraph_ext::detail {

/// Another order for a recording's nodes.
struct Overlap {
  std::vector<GraphEdge> edges;  ///< All of them. Any may point backwards.
  std::vector<uint32_t> urgent;  ///< Kernels on the longest path that accept a priority.
};

/// The passes need every edge to lead to a later node.
bool leads_forward(const Program& program);

/// The order that the passes have given a surveyed program, in captured nodes.
std::shared_ptr<const Overlap> describe_order(const Program& improved, const Survey& found);

/// Runs the passes, with nothing fused. Null if nothing would be gained.
std::shared_ptr<const Overlap> plan_overlap(const CapturedGraph& captured);

/// For tests: sets `Choices::scramble` for all plans. It starts on if CUDAGRAPH_EXT_SCRAMBLE is 1.
void scramble_overlap(bool scrambled);
bool is_overlap_scrambled();

}  // namespace cudagraph_ext::detail
