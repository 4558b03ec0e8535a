#pragma once

#include <vector>

#include "../../ir/program.h"
#include "../tuning.h"
#include "fused_kernel.h"

namespace cudagraph_ext::detail {

/// Nodes whose work one generated kernel does.
struct Group {
  std::vector<uint32_t> nodes;  ///< Captured ones, in ascending order.
  FusedKernel kernel;
};

/// A program that was reordered so that each group's nodes are a chain with nothing in between.
/// Its nodes have new numbers, and `NodeFacts::captured` has the old.
struct Grouping {
  Program program;
  std::vector<Group> groups{};
};

/// Takes a surveyed program. Every edge must lead to a later node.
Grouping find_groups(Program program, const Tuning& tuning = {});

/// Makes each of these groups one instruction with one node. The program must be their grouping's.
Program fuse(Program program, std::span<const Group* const> groups);

}  // namespace cudagraph_ext::detail
