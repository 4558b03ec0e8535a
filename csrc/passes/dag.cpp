#include "dag.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace cudagraph_ext::detail {

void reduce(Dag& dag) {
  const size_t words = (dag.size() + 63) / 64;
  std::vector<uint64_t> ancestors(dag.size() * words);
  std::vector<uint64_t> direct(words);
  for (size_t task = 0; task < dag.size(); ++task) {
    std::ranges::fill(direct, 0);
    for (const uint32_t before : std::exchange(dag[task], {})) {
      direct[before / 64] |= uint64_t{1} << (before % 64);
    }
    uint64_t* const known = &ancestors[task * words];
    // Latest first: only a later task can lead to an earlier one.
    for (size_t word = task / 64 + 1; word-- > 0;) {
      while (const uint64_t unreached = direct[word] & ~known[word]) {
        const uint64_t bit = std::bit_floor(unreached);
        const size_t before = word * 64 + static_cast<size_t>(std::countr_zero(bit));
        known[word] |= bit;
        for (size_t w = 0; w <= word; ++w) known[w] |= ancestors[before * words + w];
        dag[task].push_back(static_cast<uint32_t>(before));
      }
    }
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
