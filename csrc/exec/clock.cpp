#include "clock.h"

#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "../driver/error.h"
#include "../driver/streams.h"

namespace cudagraph_ext::detail {
namespace {

constexpr size_t kClocksPerSlab = 1024;

/// Clocks are cut from slabs that are never freed, because `cudaFree` waits for the whole device.
struct Spares {
  std::mutex mutex;
  std::map<int, std::vector<std::pair<ClockState*, ClockReading*>>> by_device;
};

Spares& spares() {
  static auto* instance = new Spares;
  return *instance;
}

}  // namespace

Clock::Clock(int device) : device_(device) {
  const RelaxedThread relaxed;
  {
    const std::lock_guard lock(spares().mutex);
    auto& free = spares().by_device[device];
    if (free.empty()) {
      void* states = nullptr;
      void* readings = nullptr;
      check(cudaMalloc(&states, kClocksPerSlab * sizeof(ClockState)), "allocate graph clocks");
      check(cudaHostAlloc(&readings, kClocksPerSlab * sizeof(ClockReading),
                          cudaHostAllocMapped | cudaHostAllocPortable),
            "allocate graph clocks");
      for (size_t i = 0; i < kClocksPerSlab; ++i) {
        free.emplace_back(static_cast<ClockState*>(states) + i,
                          static_cast<ClockReading*>(readings) + i);
      }
    }
    std::tie(state_, published_) = free.back();
    free.pop_back();
  }
  *published_ = {};
  const BorrowedStream stream(device, 0);
  check(cudaMemsetAsync(state_, 0, sizeof(ClockState), stream.get()), "reset a graph clock");
  check(cudaStreamSynchronize(stream.get()), "reset a graph clock");
}

Clock::~Clock() {
  const std::lock_guard lock(spares().mutex);
  spares().by_device[device_].emplace_back(state_, published_);
}

ClockReading Clock::read() const {
  const volatile ClockReading& now = *published_;
  return {now.count, now.total, now.last, now.shortest, now.repeats};
}

}  // namespace cudagraph_ext::detail
