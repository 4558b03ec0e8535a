#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

namespace cudagraph_ext::detail {

/// What the passes must know of a node, beyond its instruction.
struct NodeFacts {
  std::string kind = "kernel";
  bool understood = true;  ///< A kernel, or a copy or fill that stays in device memory.
  bool exclusive = false;  ///< May need all its blocks resident at once: no two may overlap.
  uint64_t blocks = 0;     ///< Zero for anything but a kernel.
  uint32_t threads_per_block = 0;
  /// Those of its instruction's addresses that it uses. Empty if that is not known.
  std::vector<uintptr_t> addresses{};
  bool urgent = false;  ///< A pass has found it on a longest path.
  /// Once fusion has given it a new number: the captured nodes whose work it does.
  std::vector<uint32_t> captured{};

  bool operator==(const NodeFacts&) const = default;
};

/// Node `to` waits for node `from`. Nodes are numbered in the order of their capture.
struct Edge {
  uint32_t from = 0;
  uint32_t to = 0;

  auto operator<=>(const Edge&) const = default;
};

}  // namespace cudagraph_ext::detail
