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

std::vector<Stage> plan_stages(const CapturedGraph& captured, size_t steps) {
  std::vector<Stage> stages(1);
  for (const Stop& stop : captured.program().stops) {
    const size_t step = stages.back().step + (stop.kind == Stop::Kind::Call ? 1 : 0);
    if (step == steps) break;
    stages.back().end_node = stop.node;
    stages.emplace_back().step = step;
    stages.back().first_node = stop.node;
  }
  stages.back().end_node = captured.size();
  return stages;
}

/// Returns the stage's edges, with nodes counted from its first.
std::vector<GraphEdge> take_nodes(Lowered& lowered, Stage& stage, const CapturedGraph& captured,
                                  const LaunchPlan& plan) {
  GraphCopy copy;
  if (stage.first_node < stage.end_node) {
    copy = captured.copy(CapturedGraph::Purpose::Launch);
  } else {
    check(cudaGraphCreate(&copy.graph, 0), "make a graph");
    copy.owner.reset(copy.graph);
  }
  stage.graph = copy.graph;
  stage.owner = std::move(copy.owner);
  const auto has = [&](uint32_t node) { return stage.first_node <= node && node < stage.end_node; };
  for (uint32_t node = 0; node < copy.nodes.size(); ++node) {
    if (has(node)) {
      lowered.nodes.push_back(copy.nodes[node]);
    } else {
      check(cudaGraphDestroyNode(copy.nodes[node]), "part a graph");
    }
  }
  const auto nodes = std::span(lowered.nodes).subspan(stage.first_node);
  if (plan.overlap) {
    std::vector<GraphEdge> edges;
    for (const auto& [from, to, data] : plan.overlap->edges) {
      if (has(from) && has(to))
        edges.push_back({from - stage.first_node, to - stage.first_node, data});
    }
    replace_edges(stage.graph, nodes, edges);
  }
  return read_edges(nodes);
}

void join_ends(const Stage& stage, std::vector<cudaGraphNode_t> nodes,
               std::span<const GraphEdge> edges) {
  const auto count = static_cast<uint32_t>(nodes.size());
  std::vector<bool> root(count, stage.head.has_value());
  std::vector<bool> leaf(count, stage.tail.has_value());
  for (const GraphEdge& edge : edges) {
    leaf[edge.from] = false;
    root[edge.to] = false;
  }
  nodes.push_back(stage.head ? stage.head->last() : nullptr);
  nodes.push_back(stage.tail ? stage.tail->first() : nullptr);
  const uint32_t head = count;
  const uint32_t tail = count + 1;
  std::vector<GraphEdge> joins;
  for (uint32_t index = 0; index < count; ++index) {
    if (root[index]) joins.push_back({.from = head, .to = index});
    if (leaf[index]) joins.push_back({.from = index, .to = tail});
  }
  if (count == 0 && stage.head && stage.tail) joins.push_back({.from = head, .to = tail});
  add_edges(stage.graph, nodes, joins);
}

/// The clock runs from the first stage to the last.
void add_transfers(Lowered& lowered, size_t index, const Recording& recording,
                   const LaunchPlan& plan) {
  Stage& stage = lowered.stages[index];
  const bool first = index == 0;
  const bool last = index + 1 == lowered.stages.size();
  const Clock* clock = lowered.clock.get();
  if (first || lowered.stages[index - 1].step != stage.step) {
    std::vector<Copy> copies = plan.steps[stage.step].gather;
    append_placeholders(recording.rng_states_of(stage.step), copies);
    stage.head.emplace(stage.graph, Transfer::End::Head, copies, first ? clock : nullptr);
  }
  if (last || lowered.stages[index + 1].step != stage.step) {
    stage.tail.emplace(stage.graph, Transfer::End::Tail, plan.steps[stage.step].scatter,
                       last ? clock : nullptr);
  }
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
  for (const Stage& stage : lowered.stages) {
    for (const auto* transfer : {&stage.head, &stage.tail}) {
      if (highest == 0 || !*transfer) continue;
      for (cudaGraphNode_t hidden : (*transfer)->nodes()) try_set_priority(hidden, highest);
    }
  }
  // The flag overrides the priority of the stream that launches, so it is set only where needed.
  if (highest != 0 || lowered.automatic_priorities) {
    lowered.instantiation_flags |= cudaGraphInstantiateFlagUseNodePriority;
  }
}

}  // namespace

std::shared_ptr<Lowered> lower(const CapturedGraph& captured, const LaunchPlan& plan,
                               std::shared_ptr<const Clock> clock) {
  auto lowered = std::make_shared<Lowered>(
      Lowered{captured.types(), std::move(clock), plan_stages(captured, plan.steps.size())});
  if (lowered->stages.size() > 1 && !captured.clonable()) {
    throw CaptureError("CUDA cannot part a graph that has allocation or conditional nodes");
  }
  for (size_t index = 0; index < lowered->stages.size(); ++index) {
    Stage& stage = lowered->stages[index];
    const std::vector<GraphEdge> edges = take_nodes(*lowered, stage, captured, plan);
    add_transfers(*lowered, index, captured.recording(), plan);
    join_ends(stage, {lowered->nodes.begin() + stage.first_node, lowered->nodes.end()}, edges);
    for (const auto& [from, to, data] : edges) {
      lowered->edges.push_back({from + stage.first_node, to + stage.first_node, data});
    }
  }
  std::ranges::stable_sort(lowered->edges, {}, &GraphEdge::to);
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

size_t Lowered::stage_of(uint32_t node) const {
  return std::ranges::upper_bound(stages, node, {}, &Stage::end_node) - stages.begin();
}

const Stage& Lowered::only_stage() const {
  if (stages.size() > 1) {
    throw GraphError("it has no single CUDA graph: a replay stops for a check or a call step.");
  }
  return stages[0];
}

bool are_interchangeable(const Lowered& one, const Lowered& other) {
  const Transfer& head = one.only_stage().head.value();
  const Transfer& other_head = other.only_stage().head.value();
  if (!one.stages[0].owner || !other.stages[0].owner ||
      one.instantiation_flags != other.instantiation_flags || one.clock != other.clock ||
      head.size() != other_head.size() || one.types != other.types ||
      !std::ranges::equal(one.edges, other.edges, same_edge)) {
    return false;
  }
  int device = 0;
  check(cudaGetDevice(&device), "read the current device");
  const bool clusters = has_clusters(device);
  std::unordered_map<cudaGraphNode_t, cudaGraphNode_t> twin = {{head.last(), other_head.last()}};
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
