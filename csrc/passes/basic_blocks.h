#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

#include "../ir/program.h"

namespace cudagraph_ext::detail {

/// Understood operators that were captured one directly after the other, with no other stream
/// leaving or joining between them. Nothing outside can tell in which order they run, so only
/// they are reordered: that is what makes everything else a barrier.
using BasicBlock = std::vector<const Instruction*>;

/// The blocks of two to `longest` operators, in order. Operators without nodes are left out.
std::vector<BasicBlock> find_basic_blocks(const Program& program, uint32_t longest);

}  // namespace cudagraph_ext::detail
