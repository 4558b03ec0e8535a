#pragma once

#include <cstdint>

#include "clock_state.h"
#include "copy.h"

namespace cudagraph_ext::detail {

constexpr uint32_t kCopyThreads = 256;
constexpr uint64_t kCopyBlockBytes = 16384;
/// Most calls have few tensors, and a launch is quicker with small parameters.
constexpr uint32_t kFewCopies = 4;
constexpr uint32_t kManyCopies = 59;  ///< As many as fit in 4 KiB of parameters.

template <uint32_t Capacity>
struct CopyParameters {
  ClockState* clock;        ///< Null in a node that does not stamp it.
  ClockReading* published;  ///< Null where the clock starts, and not where it stops.
  uint32_t count;
  uint32_t first_block[Capacity];
  Copy copies[Capacity];
};

/// The kernel that takes a `CopyParameters` of this capacity.
const void* copy_kernel(uint32_t capacity);

}  // namespace cudagraph_ext::detail
