#include "lowering.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "../capture/recording.h"
#include "../driver/devices.h"
#include "../driver/error.h"

namespace cudagraph_ext::detail {
namespace {

bool try_set_priority(cudaGraphNode_t node, int priority) {
  return try_set_attribute(node, cudaLaunchAttributePriority, {priority, 0, 0}) == nullptr;
}

bool same_edge(const GraphEdge& one, const GraphEdge& other) {
  return one.from == other.from && one.to == other.to &&
         std::memcmp(&one.data, &other.data, sizeof(one.data)) == 0;
}

/// An update cannot be trusted to change these.
bool same_attributes(cudaGraphNode_t one, cudaGraphNode_t other, bool clusters) {
  const auto same = [&](cudaLaunchAttributeID id) {
    return get_attribute(one, id) == get_attribute(other, id);
  };
  return same(cudaLaunchAttributePriority) && same(cudaLaunchAttributeCooperative) &&
         (!clusters || (same(cudaLaunchAttributeClusterDimension) &&
                        same(cudaLaunchAttributeClusterSchedulingPolicyPreference)));
}

void set_edges(Lowered& lowered, const LaunchPlan& plan) {
  if (plan.overlap) replace_edges(lowered.graph, lowered.nodes, plan.overlap->edges);
  lowered.edges = read_edges(lowered.nodes);
  std::ranges::stable_sort(lowered.edges, {}, &GraphEdge::to);
}

void join_ends(Lowered& lowered) {
  const auto count = static_cast<uint32_t>(lowered.nodes.size());
  std::vector<bool> root(count, true);
  std::vector<bool> leaf(count, true);
  for (const GraphEdge& edge : lowered.edges) {
    leaf[edge.from] = false;
    root[edge.to] = false;
  }
  std::vector<cudaGraphNode_t> nodes = lowered.nodes;
  nodes.insert(nodes.end(), {lowered.head.last(), lowered.tail.first()});
  const uint32_t head = count;
  const uint32_t tail = count + 1;
  std::vector<GraphEdge> joins;
  for (uint32_t index = 0; index < count; ++index) {
    if (root[index]) joins.push_back({.from = head, .to = index});
    if (leaf[index]) joins.push_back({.from = index, .to = tail});
  }
  if (count == 0) joins.push_back({.from = head, .to = tail});
  add_edges(lowered.graph, nodes, joins);
}

void set_attributes(Lowered& lowered, const CapturedGraph& captured, const LaunchPlan& plan) {
  const int base = captured.recording().stream_priority;
  std::vector<int> asked(lowered.nodes.size(), base);
  if (plan.overlap && plan.automatic_priorities && base > current_priority_range().second) {
    for (const uint32_t node : plan.overlap->urgent) {
      lowered.automatic_priorities |= try_set_priority(lowered.nodes[node], base - 1);
    }
  }
  for (const auto& [node, id, words] : plan.attributes) {
    if (id == cudaLaunchAttributePriority) asked[node] = words[0];
    if (get_attribute(lowered.nodes[node], id) == words) continue;
    if (const char* refusal = try_set_attribute(lowered.nodes[node], id, words)) {
      throw GraphError("cannot set an attribute on " + captured.describe(node) + ": " + refusal);
    }
  }
  // Every node waits for the head, and the caller for the tail, so they must not be less urgent.
  const int highest = asked.empty() ? base : std::ranges::min(asked);
  if (highest != 0) {
    for (cudaGraphNode_t hidden : lowered.head.nodes()) try_set_priority(hidden, highest);
    for (cudaGraphNode_t hidden : lowered.tail.nodes()) try_set_priority(hidden, highest);
  }
  // The flag overrides the priority of the stream that launches, so it is set only where needed.
  if (highest != 0 || lowered.automatic_priorities) {
    lowered.instantiation_flags |= cudaGraphInstantiateFlagUseNodePriority;
  }
}

}  // namespace

std::shared_ptr<Lowered> lower(const CapturedGraph& captured, const LaunchPlan& plan,
                               std::shared_ptr<const Clock> clock) {
  GraphCopy copy = captured.copy(CapturedGraph::Purpose::Launch);
  std::vector<Copy> head_copies = plan.gather;
  append_placeholders(captured.recording().rng_states, head_copies);
  Transfer head(copy.graph, Transfer::End::Head, head_copies, *clock);
  Transfer tail(copy.graph, Transfer::End::Tail, plan.scatter, *clock);
  auto lowered = std::make_shared<Lowered>(Lowered{captured.types(), std::move(clock), copy.graph,
                                                   std::move(copy.owner), std::move(copy.nodes),
                                                   std::move(head), std::move(tail)});
  set_edges(*lowered, plan);
  join_ends(*lowered);
  set_attributes(*lowered, captured, plan);
  // Without it, a second launch fails if the graph allocates more than it frees.
  if (std::ranges::count(captured.types(), cudaGraphNodeTypeMemAlloc) > 0) {
    lowered->instantiation_flags |= cudaGraphInstantiateFlagAutoFreeOnLaunch;
  }
  return lowered;
}

std::vector<uint32_t> Lowered::dependencies(uint32_t node) const {
  std::vector<uint32_t> earlier;
  for (const GraphEdge& edge : std::ranges::equal_range(edges, node, {}, &GraphEdge::to)) {
    if (earlier.empty() || earlier.back() != edge.from) earlier.push_back(edge.from);
  }
  return earlier;
}

bool are_interchangeable(const Lowered& one, const Lowered& other) {
  if (!one.owner || !other.owner || one.instantiation_flags != other.instantiation_flags ||
      one.clock != other.clock || one.head.size() != other.head.size() ||
      one.types != other.types || !std::ranges::equal(one.edges, other.edges, same_edge)) {
    return false;
  }
  int device = 0;
  check(cudaGetDevice(&device), "read the current device");
  const bool clusters = has_clusters(device);
  std::unordered_map<cudaGraphNode_t, cudaGraphNode_t> twin = {
      {one.head.last(), other.head.last()}};
  for (size_t i = 0; i < one.nodes.size(); ++i) twin[one.nodes[i]] = other.nodes[i];
  const auto twin_of = [&](cudaGraphNode_t ours) { return twin.at(ours); };
  for (size_t i = 0; i < one.nodes.size(); ++i) {
    if (!std::ranges::equal(dependencies_of(one.nodes[i]), dependencies_of(other.nodes[i]), {},
                            twin_of) ||
        (one.types[i] == cudaGraphNodeTypeKernel &&
         !same_attributes(one.nodes[i], other.nodes[i], clusters))) {
      return false;
    }
  }
  return true;
}

}  // namespace cudagraph_ext::detail
