#include "disposal.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <pthread.h>

#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "capture_turn.h"
#include "pool.h"

namespace cudagraph_ext::detail {
namespace {

struct Item {
  std::shared_ptr<Pool> pool;
  std::shared_ptr<const void> resources;  ///< Destroyed first.
};

struct Deferred {
  std::mutex mutex;
  std::vector<Item> items;
};

Deferred& deferred() {
  static auto* instance = new Deferred;
  return *instance;
}

thread_local bool busy = false;
std::atomic<bool> forked = false;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] {
  // A child that is forked before CUDA has started may start it, and owns what it makes.
  forked = c10::cuda::CUDACachingAllocator::get()->initialized();
});

/// The items, unless this thread is in a capture of torch's own.
std::vector<Item> take_items() {
  const std::lock_guard lock(deferred().mutex);
  for (const Item& item : deferred().items) {
    if (item.pool && is_capturing(c10::cuda::getCurrentCUDAStream(item.pool->device()))) return {};
  }
  return std::exchange(deferred().items, {});
}

bool has_items() {
  const std::lock_guard lock(deferred().mutex);
  return !deferred().items.empty();
}

}  // namespace

void dispose(std::shared_ptr<Pool> pool, std::shared_ptr<const void> resources) noexcept {
  if (forked) {
    new Item{std::move(pool), std::move(resources)};  // NOLINT: the parent's, and not ours to free.
    return;
  }
  {
    const std::lock_guard lock(deferred().mutex);
    deferred().items.push_back({std::move(pool), std::move(resources)});
  }
  dispose_deferred();
}

DisposalPause::DisposalPause() noexcept : was_busy_(std::exchange(busy, true)) {}

DisposalPause::~DisposalPause() {
  busy = was_busy_;
  dispose_deferred();
}

void dispose_deferred() noexcept {
  if (forked || busy || !has_items()) return;
  busy = true;
  if (const auto turn = CaptureTurn::try_take()) {
    const RelaxedThread relaxed;
    // Destroying one item may hand in others.
    for (auto items = take_items(); !items.empty(); items = take_items()) {
      for (const Item& item : items) {
        if (item.pool) item.pool->wait();
      }
      items.clear();
    }
  }
  busy = false;
}

}  // namespace cudagraph_ext::detail
