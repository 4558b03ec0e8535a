#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

#include "../ir/instruction.h"
#include "../ir/node_facts.h"

namespace cudagraph_ext::detail {

/// Node `to` waits for node `from`. Nodes are numbered in creation order.
struct Edge {
  uint32_t from = 0;
  uint32_t to = 0;

  auto operator<=>(const Edge&) const = default;
};

/// A captured graph as plain data. Every edge leads to a later node.
struct CapturedGraph {
  std::span<const Instruction> operators;
  std::span<const NodeFacts> nodes;
  std::span<const Edge> edges;
};

/// Understood operators that were captured one directly after the other, with no other stream
/// leaving or joining between them. Nothing outside can tell in which order they run, so only
/// they are reordered: that is what makes everything else a barrier.
using BasicBlock = std::vector<const Instruction*>;

/// The blocks of two to `longest` operators, in order. Operators without nodes are left out.
std::vector<BasicBlock> find_basic_blocks(const CapturedGraph& graph, uint32_t longest);

}  // namespace cudagraph_ext::detail
