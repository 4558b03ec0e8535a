#include "overlap.h"

#include <algorithm>
#include <atomic>

#include "../driver/environment.h"
#include "../passes/passes.h"

namespace cudagraph_ext::detail {
namespace {

std::atomic<bool>& scramble_switch() {
  static std::atomic<bool> scrambled = is_switched_on("CUDAGRAPH_EXT_SCRAMBLE");
  return scrambled;
}

Edge ends_of(const GraphEdge& edge) { return {edge.from, edge.to}; }

}  // namespace

bool leads_forward(const Program& program) {
  return std::ranges::all_of(program.edges, [](const Edge& edge) { return edge.from < edge.to; });
}

std::shared_ptr<const Overlap> describe_order(const Program& improved, const Survey& found) {
  auto overlap = std::make_shared<Overlap>();
  const auto captured_as = [&](const uint32_t& node) {
    const std::vector<uint32_t>& captured = improved.nodes[node].captured;
    return captured.empty() ? std::span(&node, 1) : std::span(captured);
  };
  for (const auto& [from, to] : improved.edges) {
    const Edge edge{captured_as(from).back(), captured_as(to).front()};
    const auto kept = std::ranges::equal_range(found.edges, edge, {}, ends_of);
    overlap->edges.insert(overlap->edges.end(), kept.begin(), kept.end());
    if (kept.empty()) overlap->edges.push_back({edge.from, edge.to});
  }
  for (uint32_t node = 0; node < improved.nodes.size(); ++node) {
    const std::span<const uint32_t> members = captured_as(node);
    for (size_t i = 0; i < members.size(); ++i) {
      if (i > 0) overlap->edges.push_back({members[i - 1], members[i]});
      if (improved.nodes[node].urgent && found.takes_priority[members[i]]) {
        overlap->urgent.push_back(members[i]);
      }
    }
  }
  return overlap;
}

std::shared_ptr<const Overlap> plan_overlap(const CapturedGraph& captured) {
  if (captured.size() < 2 || !captured.clonable()) return nullptr;
  Survey found = survey(captured);
  if (!leads_forward(found.program)) return nullptr;
  const std::vector<Edge> before = found.program.edges;
  const Choices choices{.scramble = scramble_switch()};
  const Program improved = improve(std::move(found.program), choices);
  return improved.edges == before ? nullptr : describe_order(improved, found);
}

void scramble_overlap(bool scrambled) { scramble_switch() = scrambled; }
bool is_overlap_scrambled() { return scramble_switch(); }

}  // namespace cudagraph_ext::detail
