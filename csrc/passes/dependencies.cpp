#include "dependencies.h"

#include <algorithm>

namespace cudagraph_ext::detail {
namespace {

/// The addresses between two neighbouring ends of accesses. Every access covers whole cells.
struct Cell {
  uint32_t writer = kNone;
  std::vector<uint32_t> readers;  ///< Since that write.
};

std::vector<uintptr_t> cell_bounds(std::span<const Instruction* const> operators) {
  std::vector<uintptr_t> bounds;
  for (const Instruction* op : operators) {
    for (const Access& access : op->accesses)
      bounds.insert(bounds.end(), {access.begin, access.end});
  }
  std::ranges::sort(bounds);
  bounds.erase(std::unique(bounds.begin(), bounds.end()), bounds.end());
  return bounds;
}

}  // namespace

Dag memory_dependencies(std::span<const Instruction* const> operators) {
  const std::vector<uintptr_t> bounds = cell_bounds(operators);
  std::vector<Cell> cells(bounds.size());
  std::vector<uint32_t> last_waiter(operators.size(), kNone);
  Dag dag(operators.size());

  for (uint32_t task = 0; task < operators.size(); ++task) {
    const auto wait_for = [&](uint32_t other) {
      if (other == kNone || other == task || last_waiter[other] == task) return;
      last_waiter[other] = task;
      dag[task].push_back(other);
    };
    for (const Access& access : operators[task]->accesses) {
      const auto first = std::ranges::lower_bound(bounds, access.begin) - bounds.begin();
      for (auto i = static_cast<size_t>(first); bounds[i] < access.end; ++i) {
        Cell& cell = cells[i];
        wait_for(cell.writer);
        if (access.use != Use::Read) {
          for (const uint32_t reader : cell.readers) wait_for(reader);
          cell.readers.clear();
          cell.writer = task;
        } else if (cell.readers.empty() || cell.readers.back() != task) {
          cell.readers.push_back(task);
        }
      }
    }
  }
  return dag;
}

}  // namespace cudagraph_ext::detail
