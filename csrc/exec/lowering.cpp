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

/// A stage's nodes, counted from its first. Each is entered through one of CUDA's and left through
/// one, which differ for a group that is being checked.
struct Wiring {
  std::vector<cudaGraphNode_t> entries;
  std::vector<cudaGraphNode_t> exits;
  std::vector<GraphEdge> edges{};  ///< As the user sees them, with each group as a chain.
};

cudaGraphNode_t add_generated(cudaGraph_t graph, const FusedNode& fused, bool afterwards,
                              int priority) {
  const FusedKernel& kernel = fused.group->kernel;
  std::vector<uint64_t> words = {reinterpret_cast<uintptr_t>(fused.checksum.get()), afterwards};
  for (const Parameter& parameter : kernel.parameters) words.push_back(parameter.bits);
  cudaGraphNode_t node = add_kernel_node(
      graph, {{kernel.blocks, 1, 1}, {kernel.threads, 1, 1}, kernel.shared_bytes, fused.function},
      words);
  if (priority != 0) try_set_priority(node, priority);
  return node;
}

/// Puts generated kernels in place of their groups, or around them, and adds all edges.
void wire(Lowered& lowered, const Stage& stage, int priority, Wiring& wiring) {
  const auto nodes = std::span(lowered.nodes).subspan(stage.first_node);
  replace_edges(stage.graph, nodes, {});
  std::vector<bool> generated(nodes.size());
  std::vector<cudaGraphNode_t> inner;
  std::vector<GraphEdge> inner_edges;
  for (const FusedNode& fused : lowered.fused) {
    const std::vector<uint32_t>& members = fused.group->nodes;
    if (members[0] < stage.first_node || members[0] >= stage.end_node) continue;
    cudaGraphNode_t kernel = add_generated(stage.graph, fused, false, priority);
    for (const uint32_t member : members) generated[member - stage.first_node] = true;
    if (fused.checksum) {
      cudaGraphNode_t after = add_generated(stage.graph, fused, true, priority);
      const auto next = static_cast<uint32_t>(inner.size());
      inner.insert(inner.end(),
                   {kernel, lowered.nodes[members.front()], lowered.nodes[members.back()], after});
      inner_edges.insert(inner_edges.end(), {{next, next + 1}, {next + 2, next + 3}});
      wiring.entries[members.front() - stage.first_node] = kernel;
      wiring.exits[members.back() - stage.first_node] = after;
      continue;
    }
    for (const uint32_t member : members) {
      check(cudaGraphDestroyNode(std::exchange(lowered.nodes[member], kernel)), "fuse nodes");
      wiring.entries[member - stage.first_node] = wiring.exits[member - stage.first_node] = kernel;
    }
    lowered.launched_nodes -= std::ssize(members) - 1;
  }
  add_edges(stage.graph, inner, inner_edges);

  std::vector<cudaGraphNode_t> ends = wiring.entries;
  ends.insert(ends.end(), wiring.exits.begin(), wiring.exits.end());
  std::vector<GraphEdge> edges;
  for (GraphEdge& edge : wiring.edges) {
    if (generated[edge.to]) edge.data = {};  // Such a kernel would not wait by itself.
    if (wiring.exits[edge.from] == wiring.entries[edge.to]) continue;
    edges.push_back({static_cast<uint32_t>(nodes.size()) + edge.from, edge.to, edge.data});
  }
  add_edges(stage.graph, ends, edges);
}

Wiring take_nodes(Lowered& lowered, Stage& stage, const CapturedGraph& captured,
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
  const std::vector nodes(lowered.nodes.begin() + stage.first_node, lowered.nodes.end());
  if (!plan.overlap) return {nodes, nodes, read_edges(nodes)};
  Wiring wiring{nodes, nodes};
  for (const auto& [from, to, data] : plan.overlap->edges) {
    if (has(from) && has(to)) {
      wiring.edges.push_back({from - stage.first_node, to - stage.first_node, data});
    }
  }
  wire(lowered, stage, captured.recording().stream_priority, wiring);
  std::ranges::stable_sort(wiring.edges, {}, &GraphEdge::from);
  return wiring;
}

void join_ends(const Stage& stage, const Wiring& wiring) {
  const size_t count = wiring.entries.size();
  std::vector<bool> root(count, stage.head.has_value());
  std::vector<bool> leaf(count, stage.tail.has_value());
  for (const GraphEdge& edge : wiring.edges) {
    leaf[edge.from] = false;
    root[edge.to] = false;
  }
  constexpr uint32_t kHead = 0;
  constexpr uint32_t kTail = 1;
  std::vector<cudaGraphNode_t> nodes = {stage.head ? stage.head->last() : nullptr,
                                        stage.tail ? stage.tail->first() : nullptr};
  const auto add = [&](cudaGraphNode_t node) {
    nodes.push_back(node);
    return static_cast<uint32_t>(nodes.size() - 1);
  };
  std::vector<GraphEdge> joins;
  for (uint32_t index = 0; index < count; ++index) {
    if (root[index]) joins.push_back({.from = kHead, .to = add(wiring.entries[index])});
    if (leaf[index]) joins.push_back({.from = add(wiring.exits[index]), .to = kTail});
  }
  if (count == 0 && stage.head && stage.tail) joins.push_back({.from = kHead, .to = kTail});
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
  lowered->launched_nodes = captured.size();
  lowered->fused = plan.fused;
  if (lowered->stages.size() > 1 && !captured.clonable()) {
    throw CaptureError("CUDA cannot part a graph that has allocation or conditional nodes");
  }
  for (size_t index = 0; index < lowered->stages.size(); ++index) {
    Stage& stage = lowered->stages[index];
    const Wiring wiring = take_nodes(*lowered, stage, captured, plan);
    add_transfers(*lowered, index, captured.recording(), plan);
    join_ends(stage, wiring);
    for (const auto& [from, to, data] : wiring.edges) {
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

std::vector<uint32_t> Lowered::fused_with(uint32_t node) const {
  for (const FusedNode& kernel : fused) {
    if (!std::ranges::binary_search(kernel.group->nodes, node)) continue;
    std::vector<uint32_t> others = kernel.group->nodes;
    std::erase(others, node);
    return others;
  }
  return {};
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
