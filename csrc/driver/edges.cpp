#include "edges.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "error.h"
#include "kernel.h"

namespace cudagraph_ext::detail {
namespace {

// CUDA 13 gave the plain names to the calls that carry edge data.
#if CUDART_VERSION >= 13000
constexpr auto get_capture_info = cudaStreamGetCaptureInfo;
constexpr auto add_dependencies = cudaGraphAddDependencies;
constexpr auto remove_dependencies = cudaGraphRemoveDependencies;
#else
constexpr auto get_capture_info = cudaStreamGetCaptureInfo_v3;
constexpr auto add_dependencies = cudaGraphAddDependencies_v2;
constexpr auto remove_dependencies = cudaGraphRemoveDependencies_v2;
#endif

void change_edges(decltype(add_dependencies) change, cudaGraph_t graph,
                  std::span<const cudaGraphNode_t> nodes, std::span<const GraphEdge> edges,
                  const char* action) {
  if (edges.empty()) return;
  std::vector<cudaGraphNode_t> from;
  std::vector<cudaGraphNode_t> to;
  std::vector<cudaGraphEdgeData> data;
  for (const GraphEdge& edge : edges) {
    from.push_back(nodes[edge.from]);
    to.push_back(nodes[edge.to]);
    data.push_back(edge.data);
  }
  check(change(graph, from.data(), to.data(), data.data(), edges.size()), action);
}

}  // namespace

std::vector<cudaGraphNode_t> last_captured(cudaStream_t stream) {
  auto status = cudaStreamCaptureStatusNone;
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* data = nullptr;
  size_t count = 0;
  if (get_capture_info(stream, &status, nullptr, nullptr, &nodes, &data, &count) != cudaSuccess) {
    cudaGetLastError();
  }
  return {nodes, nodes + (status == cudaStreamCaptureStatusActive ? count : 0)};
}

std::vector<cudaGraphNode_t> nodes_of(cudaGraph_t graph) {
  size_t count = 0;
  check(cudaGraphGetNodes(graph, nullptr, &count), "count a graph's nodes");
  std::vector<cudaGraphNode_t> nodes(count);
  if (count > 0) check(cudaGraphGetNodes(graph, nodes.data(), &count), "list a graph's nodes");
  return nodes;
}

// Asking for all of a graph's edges at once takes time in proportion to the square of their number.
std::vector<GraphEdge> read_edges(std::span<const cudaGraphNode_t> nodes) {
  std::unordered_map<cudaGraphNode_t, uint32_t> places(nodes.size());
  for (uint32_t i = 0; i < nodes.size(); ++i) places.emplace(nodes[i], i);
  std::vector<GraphEdge> edges;
  std::vector<cudaGraphEdgeData> data;
  for (uint32_t to = 0; to < nodes.size(); ++to) {
    const std::vector<cudaGraphNode_t> from = dependencies_of(nodes[to], &data);
    for (size_t i = 0; i < from.size(); ++i) {
      const auto source = places.find(from[i]);
      if (source != places.end()) edges.push_back({source->second, to, data[i]});
    }
  }
  std::ranges::sort(edges, {}, [](const GraphEdge& edge) { return std::pair(edge.from, edge.to); });
  return edges;
}

void add_edges(cudaGraph_t graph, std::span<const cudaGraphNode_t> nodes,
               std::span<const GraphEdge> edges) {
  change_edges(add_dependencies, graph, nodes, edges, "add edges to a graph");
}

void replace_edges(cudaGraph_t graph, std::span<const cudaGraphNode_t> nodes,
                   std::span<const GraphEdge> edges) {
  change_edges(remove_dependencies, graph, nodes, read_edges(nodes), "remove edges from a graph");
  add_edges(graph, nodes, edges);
}

}  // namespace cudagraph_ext::detail
