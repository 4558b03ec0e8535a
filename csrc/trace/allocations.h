#pragma once

#include <atomic>
#include <cstddef>
#include <map>
#include <mutex>
#include <vector>

#include "../compat/extent.h"
#include "../ir/range_map.h"
#include "buffer_log.h"

namespace cudagraph_ext::detail {

/// The GPU blocks that one call has allocated and not yet freed. The allocator reports under its
/// own lock, so nothing here allocates GPU memory or waits for an interpreter.
class Allocations {
 public:
  /// Starts to note the blocks allocated on any thread for which `current` returns this object.
  /// `current` is the same function every time. Throws if the allocator cannot report.
  /// `log`, if there is one, is told of them too.
  Allocations(Allocations* (*current)(), BufferLog* log);
  ~Allocations();
  Allocations(const Allocations&) = delete;
  Allocations& operator=(const Allocations&) = delete;

  /// The live block that holds `address`, or an empty extent.
  [[nodiscard]] Extent find(uintptr_t address) const;
  /// The same for the latest block there, which may have been freed.
  [[nodiscard]] Extent find_latest(uintptr_t address) const;
  [[nodiscard]] size_t live_count() const;
  [[nodiscard]] size_t total_count() const;
  [[nodiscard]] size_t peak_bytes() const;
  /// Where the live blocks begin.
  [[nodiscard]] std::vector<uintptr_t> live() const;
  /// The size of the largest segment that torch has taken from the device for the call since this
  /// was last asked, or zero.
  size_t take_growth() { return growth_.exchange(0); }
  /// Leaves a block out of `live_count`, as it is meant to outlive the call.
  void forget(uintptr_t address);

  /// The blocks that this thread has allocated since it last asked.
  static std::vector<Extent> take_recent();

  /// While it lives, what this thread allocates is no part of any call.
  class Unheard {
   public:
    Unheard();
    ~Unheard();
    Unheard(const Unheard&) = delete;
    Unheard& operator=(const Unheard&) = delete;
  };

 private:
  void add(Extent block);

  BufferLog* log_;
  mutable std::mutex mutex_;
  std::map<uintptr_t, uintptr_t> live_;
  RangeMap<Extent> latest_;
  size_t total_ = 0;
  size_t bytes_ = 0;
  size_t peak_ = 0;
  std::atomic<size_t> growth_ = 0;
};

}  // namespace cudagraph_ext::detail
