#pragma once

#include <cstddef>
#include <cstdint>

#include "cache_policy.h"

namespace cudagraph_ext::detail {

// What a call's size means for its graph.

struct CallSize {
  size_t launches = 0;  ///< Operators that did work on the GPU.
  size_t allocations = 0;
  size_t copied_bytes = 0;  ///< Of its inputs and results.
};

/// `None` if a graph would pay for a segment of this size.
FallbackKind weigh_segment(const CallSize& size);

/// Whether a capture may spend memory on overlap, if `max_memory` leaves `room` beyond its needs.
bool has_room_for_overlap(int64_t room);

/// A capture cannot use the blocks that torch has cached, nor free them. Whether they must go first
/// if the pool is to grow by `growth`, with `free` bytes left on the device.
bool must_empty_cache(int64_t growth, int64_t free);

}  // namespace cudagraph_ext::detail
