#pragma once

#include "clock.h"

namespace cudagraph_ext::detail {

/// A clock's side on the device.
struct ClockState {
  uint64_t started = 0;
  ClockReading reading;
};

}  // namespace cudagraph_ext::detail
