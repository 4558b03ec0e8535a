#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <unordered_set>
#include <vector>

namespace cudagraph_ext::detail {

/// The nodes of a capture in progress, each after those that it waits for. CUDA takes as long to
/// count a graph's nodes as to list them, so they are found from the end of a stream instead.
class NodeLog {
 public:
  /// Adds the nodes that the next work on `stream` would wait for.
  void add_stream(cudaStream_t stream);
  /// Adds those of all streams, in time proportional to the whole graph.
  void add_graph(cudaGraph_t graph);

  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(nodes_.size()); }
  [[nodiscard]] const std::vector<cudaGraphNode_t>& nodes() const { return nodes_; }

 private:
  void add_with_dependencies(cudaGraphNode_t last);

  std::vector<cudaGraphNode_t> nodes_;
  std::unordered_set<cudaGraphNode_t> known_;
};

}  // namespace cudagraph_ext::detail
