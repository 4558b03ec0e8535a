#include "overlap.h"

#include <algorithm>
#include <atomic>

#include "../driver/environment.h"
#include "../passes/passes.h"
#include "survey.h"

namespace cudagraph_ext::detail {
namespace {

std::atomic<bool>& scramble_switch() {
  static std::atomic<bool> scrambled = is_switched_on("CUDAGRAPH_EXT_SCRAMBLE");
  return scrambled;
}

Edge ends_of(const GraphEdge& edge) { return {edge.from, edge.to}; }

}  // namespace

std::shared_ptr<const Overlap> plan_overlap(const CapturedGraph& captured) {
  if (captured.size() < 2 || !captured.clonable()) return nullptr;
  Survey found = survey(captured);
  const std::vector<Edge> before = found.program.edges;
  if (std::ranges::any_of(before, [](const Edge& edge) { return edge.from >= edge.to; }))
    return nullptr;

  const Choices choices{.scramble = scramble_switch()};
  const Program improved = improve(std::move(found.program), choices);
  if (improved.edges == before) return nullptr;

  auto overlap = std::make_shared<Overlap>();
  overlap->scrambled = choices.scramble;
  for (const Edge& edge : improved.edges) {
    const auto kept = std::ranges::equal_range(found.edges, edge, {}, ends_of);
    overlap->edges.insert(overlap->edges.end(), kept.begin(), kept.end());
    if (kept.empty()) overlap->edges.push_back({edge.from, edge.to});
  }
  for (uint32_t node = 0; node < captured.size(); ++node) {
    if (improved.nodes[node].urgent && found.takes_priority[node]) overlap->urgent.push_back(node);
  }
  return overlap;
}

void scramble_overlap(bool scrambled) { scramble_switch() = scrambled; }
bool is_overlap_scrambled() { return scramble_switch(); }

}  // namespace cudagraph_ext::detail
