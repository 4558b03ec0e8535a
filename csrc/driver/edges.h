#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>
#include <vector>

namespace cudagraph_ext::detail {

/// An edge between two nodes, which are given by their places in a list of the graph's nodes.
struct GraphEdge {
  uint32_t from = 0;
  uint32_t to = 0;
  cudaGraphEdgeData data{};  ///< All zero: `to` starts when `from` has finished.
};

/// The nodes that the next work captured on `stream` would follow; none if it is not capturing.
std::vector<cudaGraphNode_t> last_captured(cudaStream_t stream);

std::vector<cudaGraphNode_t> nodes_of(cudaGraph_t graph);

/// The edges among `nodes`, sorted by `from` and `to`. Edges of other nodes are left out.
std::vector<GraphEdge> read_edges(std::span<const cudaGraphNode_t> nodes);

void add_edges(cudaGraph_t graph, std::span<const cudaGraphNode_t> nodes,
               std::span<const GraphEdge> edges);

/// Makes `edges` the only edges among `nodes`. Edges of other nodes stay.
void replace_edges(cudaGraph_t graph, std::span<const cudaGraphNode_t> nodes,
                   std::span<const GraphEdge> edges);

}  // namespace cudagraph_ext::detail
