#include "wiring.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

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

}  // namespace

Wiring::Wiring(const Catalog& catalog, const Recipe& recipe, std::shared_ptr<const Clock> clock)
    : clock_(std::move(clock)),
      copy_(catalog.copy()),
      head_(copy_.graph, Transfer::End::Head, recipe.head, *clock_),
      tail_(copy_.graph, Transfer::End::Tail, recipe.tail, *clock_),
      head_copies_(recipe.head.size()) {
  for (uint32_t index = 0; index < catalog.size(); ++index) types_.push_back(catalog.type(index));
  if (recipe.overlapped) rewire(copy_.graph, copy_.nodes, *catalog.overlap());
  edges_ = read_edges(copy_.graph, copy_.nodes);
  std::ranges::stable_sort(edges_, {}, &GraphEdge::to);
  join_ends();
  set_attributes(catalog, recipe);
  // Without it, a second launch fails if the graph allocates more than it frees.
  if (std::ranges::count(types_, cudaGraphNodeTypeMemAlloc) > 0) {
    flags_ |= cudaGraphInstantiateFlagAutoFreeOnLaunch;
  }
}

void Wiring::join_ends() {
  const auto count = static_cast<uint32_t>(copy_.nodes.size());
  std::vector<bool> root(count, true);
  std::vector<bool> leaf(count, true);
  for (const GraphEdge& edge : edges_) {
    leaf[edge.from] = false;
    root[edge.to] = false;
  }
  std::vector<cudaGraphNode_t> nodes = copy_.nodes;
  nodes.insert(nodes.end(), {head_.last(), tail_.first()});
  const uint32_t head = count;
  const uint32_t tail = count + 1;
  std::vector<GraphEdge> joins;
  for (uint32_t index = 0; index < count; ++index) {
    if (root[index]) joins.push_back({.from = head, .to = index});
    if (leaf[index]) joins.push_back({.from = index, .to = tail});
  }
  if (count == 0) joins.push_back({.from = head, .to = tail});
  add_edges(copy_.graph, nodes, joins);
}

void Wiring::set_attributes(const Catalog& catalog, const Recipe& recipe) {
  const int base = catalog.stream_priority();
  std::vector<int> asked(catalog.size(), base);

  if (recipe.overlapped && recipe.automatic_priorities && base > current_priority_range().second) {
    for (const uint32_t index : catalog.overlap()->urgent) {
      automatic_priorities_ |= try_set_priority(node(index), base - 1);
    }
  }
  for (const AttributeRule& rule : recipe.attributes) {
    const std::vector<uint32_t> changed = apply_rule(rule, catalog, copy_.nodes);
    last_rule_count_ = changed.size();
    if (rule.value.attribute() != AttributeKind::PRIORITY) continue;
    for (const uint32_t index : changed) asked[index] = rule.value.int_value();
  }

  // Every node waits for the head, and the caller for the tail, so they must not be less urgent.
  const int highest = asked.empty() ? base : std::ranges::min(asked);
  if (highest != 0) {
    for (cudaGraphNode_t hidden : head_.nodes()) try_set_priority(hidden, highest);
    for (cudaGraphNode_t hidden : tail_.nodes()) try_set_priority(hidden, highest);
  }
  // The flag overrides the priority of the stream that launches, so it is set only where needed.
  if (highest != 0 || automatic_priorities_) flags_ |= cudaGraphInstantiateFlagUseNodePriority;
}

std::vector<uint32_t> Wiring::dependencies(uint32_t index) const {
  std::vector<uint32_t> nodes;
  for (const GraphEdge& edge : std::ranges::equal_range(edges_, index, {}, &GraphEdge::to)) {
    if (nodes.empty() || nodes.back() != edge.from) nodes.push_back(edge.from);
  }
  return nodes;
}

bool Wiring::interchangeable_with(const Wiring& other) const {
  if (!copy_.owner || !other.copy_.owner || flags_ != other.flags_ || clock_ != other.clock_ ||
      head_copies_ != other.head_copies_ || types_ != other.types_ ||
      !std::ranges::equal(edges_, other.edges_, same_edge)) {
    return false;
  }
  int device = 0;
  check(cudaGetDevice(&device), "read the current device");
  const bool clusters = has_clusters(device);

  std::unordered_map<cudaGraphNode_t, cudaGraphNode_t> twin = {{head_.last(), other.head_.last()}};
  for (uint32_t index = 0; index < types_.size(); ++index) twin[node(index)] = other.node(index);
  const auto twin_of = [&](cudaGraphNode_t ours) { return twin.at(ours); };
  for (uint32_t index = 0; index < types_.size(); ++index) {
    if (!std::ranges::equal(dependencies_of(node(index)), dependencies_of(other.node(index)), {},
                            twin_of) ||
        (types_[index] == cudaGraphNodeTypeKernel &&
         !same_attributes(node(index), other.node(index), clusters))) {
      return false;
    }
  }
  return true;
}

}  // namespace cudagraph_ext::detail
