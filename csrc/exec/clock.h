#pragma once

#include "../driver/clock_state.h"

namespace cudagraph_ext::detail {

/// Times a graph's launches on the GPU. Transfer kernels stamp it, add up on the device and
/// publish to mapped host memory, so reading never waits. It must outlive the launches that use it.
class Clock {
 public:
  explicit Clock(int device);
  ~Clock();
  Clock(const Clock&) = delete;
  Clock& operator=(const Clock&) = delete;

  [[nodiscard]] ClockReading read() const;

 private:
  friend class Transfer;
  int device_;
  ClockState* state_ = nullptr;
  ClockReading* published_ = nullptr;
};

}  // namespace cudagraph_ext::detail
