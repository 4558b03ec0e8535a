#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "../ir/program.h"

namespace cudagraph_ext::detail {

/// An enabled reader of memory that the graph allocates and no enabled node writes.
struct StarvedReader {
  std::optional<uint32_t> reader;  ///< Its first enabled node; empty for the wrapper's results.
  uint32_t writer = 0;             ///< A disabled node that used to write that memory.

  bool operator==(const StarvedReader&) const = default;
};

/// The first reader that is starved under the mask `after` and was not under `before`, so that a
/// change which was forced earlier does not block later ones. Each mask has an entry per node.
///
/// Updates in place may be disabled freely: the memory keeps its earlier value. An enabled node
/// reads what the earlier nodes of its operator wrote.
std::optional<StarvedReader> find_starved_reader(const Program& program,
                                                 const std::vector<bool>& before,
                                                 const std::vector<bool>& after);

/// `selected` and every node that needs their results, directly or not, in ascending order. It
/// follows data: an operator that only reuses an address does not depend on its last user.
std::vector<uint32_t> dependents(const Program& program, uint32_t node_count,
                                 std::span<const uint32_t> selected);

}  // namespace cudagraph_ext::detail
