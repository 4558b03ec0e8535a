#pragma once

#include <cstdint>

namespace cudagraph_ext::detail {

/// GPU time of the launches that have finished, in nanoseconds.
struct ClockReading {
  uint64_t count = 0;
  uint64_t total = 0;
  uint64_t last = 0;
  uint64_t shortest = 0;
  uint64_t repeats = 0;  ///< How many other launches were within 5% of the shortest.
};

/// A clock's side on the device.
struct ClockState {
  uint64_t started = 0;
  ClockReading reading;
};

}  // namespace cudagraph_ext::detail
