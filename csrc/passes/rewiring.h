#pragma once

#include "../ir/program.h"
#include "basic_blocks.h"
#include "tuning.h"

namespace cudagraph_ext::detail {

// These give a program new edges. They keep in order every two instructions that share memory
// which one of them writes, and every barrier with all that it was ordered with. Every edge that
// they are given must lead to a later node.

/// Lets independent instructions overlap, and marks the nodes on the longest paths as urgent. Edges
/// that continue a lane come first. It changes nothing if too little would be gained.
Program assign_lanes(Program program, const Tuning& tuning = {});

/// Chains the instructions in the most reordered order that their dependencies allow.
Program scramble(Program program, const Tuning& tuning = {});

/// The edges that chain each of its blocks in the order given, which the caller has found safe.
std::vector<Edge> chain(const Program& program, std::span<const BasicBlock> blocks);

}  // namespace cudagraph_ext::detail
