#pragma once

#include <vector>

#include "../basic_blocks.h"
#include "pieces.h"

namespace cudagraph_ext::detail {

/// Instructions of an opened program, in ascending order: primitives that may become one kernel,
/// or any one instruction.
using Cluster = std::vector<uint32_t>;

/// Parts a block into clusters, and puts those in an order that memory allows.
std::vector<Cluster> find_clusters(const Opened& opened, const BasicBlock& block);

}  // namespace cudagraph_ext::detail
