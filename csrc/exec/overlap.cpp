#include "overlap.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "../capture/recording.h"
#include "../driver/error.h"
#include "../driver/handle.h"
#include "../driver/kernel.h"
#include "../passes/prologues.h"
#include "../passes/rewiring.h"

namespace cudagraph_ext::detail {
namespace {

std::atomic<bool>& scramble_switch() {
  static std::atomic<bool> scrambled = [] {
    const char* value = std::getenv("CUDAGRAPH_EXT_SCRAMBLE");
    return value != nullptr && std::string_view(value) == "1";
  }();
  return scrambled;
}

bool on_device(const void* pointer) {
  const cudaMemoryType type = memory_type(pointer);
  return type == cudaMemoryTypeDevice || type == cudaMemoryTypeManaged;
}

/// Whether a node is a copy or a fill that stays in device memory.
bool moves_device_memory(cudaGraphNode_t node, cudaGraphNodeType type) {
  if (type == cudaGraphNodeTypeMemcpy) {
    cudaMemcpy3DParms copy{};
    check(cudaGraphMemcpyNodeGetParams(node, &copy), "read a memcpy node");
    return copy.srcArray == nullptr && copy.dstArray == nullptr && on_device(copy.srcPtr.ptr) &&
           on_device(copy.dstPtr.ptr);
  }
  if (type == cudaGraphNodeTypeMemset) {
    cudaMemsetParams fill{};
    check(cudaGraphMemsetNodeGetParams(node, &fill), "read a memset node");
    return on_device(fill.dst);
  }
  return false;
}

/// Tries priorities on a clone, since a recording never changes.
class PriorityProbe {
 public:
  explicit PriorityProbe(cudaGraph_t graph) {
    cudaGraph_t clone = nullptr;
    check(cudaGraphClone(&clone, graph), "clone a graph");
    clone_.reset(clone);
    int lowest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest_), "read the range of priorities");
  }

  [[nodiscard]] bool accepted_by(cudaGraphNode_t node) {
    cudaGraphNode_t twin = nullptr;
    check(cudaGraphNodeFindInClone(&twin, node, clone_.get()), "find a node in a clone");
    return try_set_attribute(twin, cudaLaunchAttributePriority, {highest_, 0, 0}) == nullptr;
  }

 private:
  GraphHandle clone_;
  int highest_ = 0;
};

struct Survey {
  std::vector<NodeFacts> facts;
  std::vector<bool> takes_priority;
};

Survey survey_nodes(const Recording& recording, std::span<const GraphEdge> edges) {
  const size_t count = recording.nodes.size();
  Survey survey{std::vector<NodeFacts>(count), std::vector<bool>(count)};
  PriorityProbe probe(recording.graph);
  for (size_t i = 0; i < count; ++i) {
    cudaGraphNode_t node = recording.nodes[i];
    NodeFacts& facts = survey.facts[i];
    if (const cudaGraphNodeType type = node_type(node); type != cudaGraphNodeTypeKernel) {
      facts.understood = moves_device_memory(node, type);
      continue;
    }
    const Kernel kernel = describe_kernel(node);
    facts.blocks = uint64_t{kernel.grid[0]} * kernel.grid[1] * kernel.grid[2];
    facts.threads_per_block = kernel.block[0] * kernel.block[1] * kernel.block[2];
    survey.takes_priority[i] = probe.accepted_by(node);
    facts.exclusive =
        !survey.takes_priority[i] || get_attribute(node, cudaLaunchAttributeCooperative)[0] != 0;
  }
  // The planner takes order to be transitive. Over a programmatic edge it is: the later kernel
  // starts early, but waits for the earlier one before it touches memory. An edge that fires at
  // launch promises nothing of the kind, so its ends stay where they are.
  for (const GraphEdge& edge : edges) {
    if (edge.data.from_port == cudaGraphKernelNodePortLaunchCompletion) {
      survey.facts[edge.from].understood = survey.facts[edge.to].understood = false;
    }
  }
  return survey;
}

/// A copy's or a fill's addresses are exact. A kernel could find some in device memory, so only
/// those of batch norm, which are known not to, are read.
std::vector<Instruction> with_prologues(const Recording& recording,
                                        std::span<const GraphEdge> edges) {
  std::vector<bool> chained(recording.nodes.size() + 1, true);
  for (const GraphEdge& edge : edges) {
    if (edge.to != edge.from + 1) chained[edge.from] = chained[edge.to] = false;
  }
  std::vector<Instruction> operators;
  for (Instruction op : recording.operators) {
    const bool reads_kernels = op.name.find("batch_norm") != std::string::npos;
    const bool splits =
        op.understood && std::all_of(chained.begin() + op.first_node, chained.begin() + op.end_node,
                                     std::identity());
    std::vector<std::vector<uintptr_t>> leading;
    for (uint32_t i = op.first_node; splits && i + 1 < op.end_node; ++i) {
      cudaGraphNode_t node = recording.nodes[i];
      auto addresses = reads_kernels || node_type(node) != cudaGraphNodeTypeKernel
                           ? addresses_in(node)
                           : std::nullopt;
      if (!addresses) break;
      leading.push_back(*std::move(addresses));
    }
    if (auto prologue = find_prologue(op, leading)) {
      op.first_node = prologue->end_node;
      operators.push_back(*std::move(prologue));
    }
    operators.push_back(std::move(op));
  }
  return operators;
}

Edge ends_of(const GraphEdge& edge) { return {edge.from, edge.to}; }

}  // namespace

std::optional<Overlap> plan_overlap(const Recording& recording) {
  if (recording.nodes.size() < 2) return std::nullopt;
  const std::vector<GraphEdge> captured = read_edges(recording.graph, recording.nodes);
  std::vector<Edge> edges(captured.size());
  std::ranges::transform(captured, edges.begin(), ends_of);
  edges.erase(std::unique(edges.begin(), edges.end()), edges.end());
  // The planner relies on creation order, which CUDA lists nodes in but does not promise.
  if (std::ranges::any_of(edges, [](const Edge& edge) { return edge.from >= edge.to; })) {
    return std::nullopt;
  }

  const Survey survey = survey_nodes(recording, captured);
  const std::vector<Instruction> operators = with_prologues(recording, captured);
  const CapturedGraph graph{operators, survey.facts, edges};
  const std::optional<Rewiring> plan =
      overlap_scrambled() ? plan_scrambled(graph, Tuning{}) : plan_lanes(graph, Tuning{});
  if (!plan) return std::nullopt;

  Overlap overlap;
  for (const Edge& edge : plan->edges) {
    const auto before = std::ranges::equal_range(captured, edge, {}, ends_of);
    overlap.edges.insert(overlap.edges.end(), before.begin(), before.end());
    if (before.empty()) overlap.edges.push_back({edge.from, edge.to});
  }
  for (const uint32_t node : plan->urgent) {
    if (survey.takes_priority[node]) overlap.urgent.push_back(node);
  }
  return overlap;
}

void rewire(cudaGraph_t clone, std::span<const cudaGraphNode_t> clone_nodes,
            const Overlap& overlap) {
  replace_edges(clone, clone_nodes, overlap.edges);
}

void scramble_overlap(bool scrambled) { scramble_switch() = scrambled; }

bool overlap_scrambled() { return scramble_switch(); }

}  // namespace cudagraph_ext::detail
