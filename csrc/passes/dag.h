#pragma once

#include <cstdint>
#include <limits>
#include <vector>

namespace cudagraph_ext::detail {

/// Stands for no task.
constexpr uint32_t kNone = std::numeric_limits<uint32_t>::max();

/// For each task, the tasks that it waits for. They all have lower numbers.
using Dag = std::vector<std::vector<uint32_t>>;

/// Drops every edge that the others imply. Takes a bit of memory for each pair of tasks.
void reduce(Dag& dag);

/// For each task, the tasks that wait for it.
std::vector<std::vector<uint32_t>> successors(const Dag& dag);

/// For each task, the time along the longest path from its start to the end of the last task.
std::vector<double> time_to_end(const Dag& dag, const std::vector<double>& costs);

}  // namespace cudagraph_ext::detail
