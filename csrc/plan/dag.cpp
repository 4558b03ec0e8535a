#include "dag.h"

#include <algorithm>
#include <functional>

namespace cudagraph_ext::detail {

void reduce(Dag& dag) {
  const size_t words = (dag.size() + 63) / 64;
  std::vector<uint64_t> ancestors(dag.size() * words);
  for (size_t task = 0; task < dag.size(); ++task) {
    uint64_t* const known = &ancestors[task * words];
    std::vector<uint32_t> kept;
    // Latest first: only a later task can lead to an earlier one.
    std::ranges::sort(dag[task], std::greater{});
    for (const uint32_t before : dag[task]) {
      const uint64_t bit = uint64_t{1} << (before % 64);
      if ((known[before / 64] & bit) != 0) continue;
      known[before / 64] |= bit;
      for (size_t w = 0; w <= before / 64; ++w) known[w] |= ancestors[before * words + w];
      kept.push_back(before);
    }
    dag[task] = std::move(kept);
  }
}

std::vector<std::vector<uint32_t>> successors(const Dag& dag) {
  std::vector<std::vector<uint32_t>> result(dag.size());
  for (uint32_t task = 0; task < dag.size(); ++task) {
    for (const uint32_t before : dag[task]) result[before].push_back(task);
  }
  return result;
}

std::vector<double> time_to_end(const Dag& dag, const std::vector<double>& costs) {
  std::vector<double> times(dag.size());
  for (size_t task = dag.size(); task-- > 0;) {
    times[task] += costs[task];
    for (const uint32_t before : dag[task]) times[before] = std::max(times[before], times[task]);
  }
  return times;
}

}  // namespace cudagraph_ext::detail
