#pragma once

#include <cstdint>

namespace cudagraph_ext::detail {

/// What the overlap planner must know of a node, beyond its operator.
struct NodeFacts {
  bool understood = true;  ///< A kernel, or a copy or fill that stays in device memory.
  bool exclusive = false;  ///< May need all its blocks resident at once: no two may overlap.
  uint64_t blocks = 0;     ///< Zero for anything but a kernel.
  uint32_t threads_per_block = 0;
};

}  // namespace cudagraph_ext::detail
