#include "allocations.h"

#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <atomic>
#include <utility>

namespace cudagraph_ext::detail {
namespace {

/// A block may be freed on any thread, so a free is offered to every listener.
struct Listeners {
  std::atomic<size_t> count = 0;
  std::mutex mutex;
  std::vector<Allocations*> all;
};

Listeners& listeners() {
  static auto* instance = new Listeners;
  return *instance;
}

thread_local std::vector<Extent> recent;
thread_local int unheard_depth = 0;

}  // namespace

Allocations::Unheard::Unheard() { ++unheard_depth; }
Allocations::Unheard::~Unheard() { --unheard_depth; }

Allocations::Allocations(Allocations* (*current)(), BufferLog* log) : log_(log) {
  using c10::CachingDeviceAllocator::TraceEntry;
  // A tracker cannot be detached, so there is one, and it returns at once when nobody listens.
  static std::once_flag attached;
  const auto track = [current](const TraceEntry& e) {
    if (listeners().count.load(std::memory_order_relaxed) == 0) return;
    if (e.action_ == TraceEntry::ALLOC && unheard_depth == 0) {
      if (Allocations* listener = current()) listener->add({e.addr_, e.addr_ + e.size_});
    } else if (e.action_ == TraceEntry::SEGMENT_ALLOC || e.action_ == TraceEntry::SEGMENT_MAP) {
      // An expandable segment grows in place, so its size says nothing.
      const size_t bytes = e.action_ == TraceEntry::SEGMENT_ALLOC ? e.size_ : 1;
      if (Allocations* listener = current()) {
        listener->growth_ = std::max(listener->growth_.load(), bytes);
      }
    } else if (e.action_ == TraceEntry::FREE_REQUESTED) {
      const std::lock_guard lock(listeners().mutex);
      for (Allocations* listener : listeners().all) {
        listener->forget(e.addr_);
        if (listener->log_ != nullptr) listener->log_->freed(e.addr_);
      }
    }
  };
  auto& allocator = *c10::cuda::CUDACachingAllocator::get();
  if (allocator.initialized()) {
    std::call_once(attached, [&] { allocator.attachAllocatorTraceTracker(track); });
  }
  const std::lock_guard lock(listeners().mutex);
  listeners().all.push_back(this);
  ++listeners().count;
}

Allocations::~Allocations() {
  const std::lock_guard lock(listeners().mutex);
  std::erase(listeners().all, this);
  --listeners().count;
}

void Allocations::add(Extent block) {
  recent.push_back(block);
  if (log_ != nullptr) log_->allocated(block);
  const std::lock_guard lock(mutex_);
  live_[block.begin] = block.end;
  latest_.assign({block.begin, block.end}, block);
  ++total_;
  bytes_ += block.bytes();
  peak_ = std::max(peak_, bytes_);
}

void Allocations::forget(uintptr_t address) {
  const std::lock_guard lock(mutex_);
  const auto found = live_.find(address);
  if (found == live_.end()) return;
  bytes_ -= found->second - found->first;
  live_.erase(found);
}

Extent Allocations::find(uintptr_t address) const {
  const std::lock_guard lock(mutex_);
  auto after = live_.upper_bound(address);
  if (after == live_.begin() || (--after)->second <= address) return {};
  return {after->first, after->second};
}

Extent Allocations::find_latest(uintptr_t address) const {
  const std::lock_guard lock(mutex_);
  const Extent* block = latest_.find(address);
  return block == nullptr ? Extent{} : *block;
}

std::vector<uintptr_t> Allocations::live() const {
  const std::lock_guard lock(mutex_);
  std::vector<uintptr_t> begins;
  begins.reserve(live_.size());
  for (const auto& [begin, _] : live_) begins.push_back(begin);
  return begins;
}

size_t Allocations::live_count() const {
  const std::lock_guard lock(mutex_);
  return live_.size();
}

size_t Allocations::total_count() const {
  const std::lock_guard lock(mutex_);
  return total_;
}

size_t Allocations::peak_bytes() const {
  const std::lock_guard lock(mutex_);
  return peak_;
}

std::vector<Extent> Allocations::take_recent() { return std::exchange(recent, {}); }

}  // namespace cudagraph_ext::detail
