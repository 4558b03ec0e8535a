#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "basic_blocks.h"
#include "tuning.h"

namespace cudagraph_ext::detail {

/// New edges for a captured graph. They keep in order every two operators that share memory which
/// one of them writes, and every barrier with all that it was ordered with.
struct Rewiring {
  std::vector<Edge> edges;       ///< All of them. Those that continue a lane come first.
  std::vector<uint32_t> urgent;  ///< The nodes on the longest paths, ascending.
};

/// Lets independent operators overlap. Empty if too little would be gained.
std::optional<Rewiring> plan_lanes(const CapturedGraph& graph, const Tuning& tuning = {});

/// Chains the operators in the most reordered order that their dependencies allow. Empty if they
/// allow only the captured one.
std::optional<Rewiring> plan_scrambled(const CapturedGraph& graph, const Tuning& tuning = {});

}  // namespace cudagraph_ext::detail
