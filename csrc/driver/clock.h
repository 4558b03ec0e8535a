#pragma once

#include <cstdint>

namespace cudagraph_ext::detail {

/// GPU time of the launches that have finished, in nanoseconds.
struct ClockReading {
  uint64_t count = 0;
  uint64_t total = 0;
  uint64_t last = 0;
  uint64_t shortest = 0;
};

struct ClockState;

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
