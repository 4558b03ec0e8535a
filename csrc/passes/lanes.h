#pragma once

#include <cstdint>
#include <vector>

#include "dag.h"
#include "tuning.h"

namespace cudagraph_ext::detail {

/// Tasks packed into lanes. A lane runs its tasks one after the other.
struct Schedule {
  std::vector<uint32_t> order;  ///< Every task, each after all that it waits for.
  std::vector<uint32_t> lanes;  ///< By task.
  double duration = 0;          ///< Estimated, with the last join.
};

/// Schedules the longest paths first, and leaves a lane only where that repays the edges out and
/// back. `dag` must be reduced, and `costs` positive.
Schedule pack_lanes(const Dag& dag, const std::vector<double>& costs, const Tuning& tuning);

/// One lane, in which the latest task that can run always runs next.
Schedule scrambled_lane(const Dag& dag);

}  // namespace cudagraph_ext::detail
