#include "node_log.h"

#include <utility>

#include "../driver/edges.h"
#include "../driver/kernel.h"

namespace cudagraph_ext::detail {

void NodeLog::add_stream(cudaStream_t stream) {
  for (cudaGraphNode_t node : last_captured(stream)) add_with_dependencies(node);
}

void NodeLog::add_graph(cudaGraph_t graph) {
  for (cudaGraphNode_t node : nodes_of(graph)) add_with_dependencies(node);
}

void NodeLog::add_with_dependencies(cudaGraphNode_t last) {
  if (known_.contains(last)) return;
  // Each node with whether its dependencies have been put above it.
  std::vector<std::pair<cudaGraphNode_t, bool>> open{{last, false}};
  while (!open.empty()) {
    const auto [node, expanded] = open.back();
    if (expanded || known_.contains(node)) {
      if (known_.insert(node).second) nodes_.push_back(node);
      open.pop_back();
      continue;
    }
    open.back().second = true;
    for (cudaGraphNode_t earlier : dependencies_of(node)) open.emplace_back(earlier, false);
  }
}

}  // namespace cudagraph_ext::detail
