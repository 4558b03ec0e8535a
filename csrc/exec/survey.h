#pragma once

#include "../driver/edges.h"
#include "captured_graph.h"

namespace cudagraph_ext::detail {

/// A recording's program with its nodes and edges, and what else is needed to act on a pass's plan.
struct Survey {
  Program program;
  std::vector<GraphEdge> edges;  ///< With their data, sorted by their ends.
  std::vector<bool> takes_priority;
};

/// Asks CUDA about every node. The graph must be clonable.
Survey survey(const CapturedGraph& captured);

}  // namespace cudagraph_ext::detail
