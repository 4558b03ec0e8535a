#include "graph_memory.h"

#include <ATen/cuda/CUDAContextLight.h>

#include "../../graph/options.h"
#include "../../policy/sizes.h"

namespace cudagraph_ext::detail {

std::shared_ptr<void> GraphMemory::add(const std::string& module,
                                       const std::shared_ptr<Graph>& graph, size_t nodes,
                                       const std::shared_ptr<Pool>& pool) {
  const std::lock_guard lock(mutex_);
  if (items_.size() == items_.capacity()) {
    std::erase_if(items_, [](const Item& item) { return item.graph.expired(); });
    items_.reserve(2 * items_.size());
  }
  items_.push_back({module, graph});
  if (pools_.insert(pool).second) std::erase_if(pools_, [](auto& it) { return it.expired(); });
  const int64_t bytes = executable_bytes(nodes);
  *executable_bytes_ += bytes;
  return {nullptr, [total = executable_bytes_, bytes](void*) { *total -= bytes; }};
}

std::vector<std::pair<std::string, std::shared_ptr<Graph>>> GraphMemory::graphs() const {
  std::vector<std::pair<std::string, std::shared_ptr<Graph>>> live;
  const std::lock_guard lock(mutex_);
  for (const Item& item : items_) {
    if (auto graph = item.graph.lock()) live.emplace_back(item.module, std::move(graph));
  }
  return live;
}

int64_t GraphMemory::pool_bytes() const {
  int64_t bytes = 0;
  std::vector<std::shared_ptr<Pool>> pools;  // One may die with this, so not under the lock.
  const std::lock_guard lock(mutex_);
  for (const auto& weak : pools_) {
    if (const auto& pool = pools.emplace_back(weak.lock()))
      bytes += static_cast<int64_t>(pool->bytes());
  }
  return bytes;
}

int64_t GraphMemory::room_for_pools() const {
  const int64_t limit =
      limit_ ? *limit_
             : static_cast<int64_t>(at::cuda::getCurrentDeviceProperties()->totalGlobalMem / 4);
  return limit - pool_bytes();
}

std::shared_ptr<Pool> GraphMemory::shared_pool(c10::DeviceIndex device) const {
  const BackendOptions& backend = current_options();
  if (!backend.enable_memory_pooling) return nullptr;
  std::unique_lock lock(mutex_);
  const auto candidates = shared_pools_;
  lock.unlock();
  for (const auto& weak : candidates) {
    auto pool = weak.lock();
    if (pool && pool->device() == device && !pool->suspended() &&
        pool->managed() == backend.enable_unified_memory) {
      return pool;
    }
  }
  return nullptr;
}

void GraphMemory::share(const std::shared_ptr<Pool>& pool) {
  if (!current_options().enable_memory_pooling || shared_pool(pool->device())) return;
  const std::lock_guard lock(mutex_);
  std::erase_if(shared_pools_, [](const auto& weak) { return weak.expired(); });
  shared_pools_.push_back(pool);
}

void GraphMemory::clear() {
  const std::lock_guard lock(mutex_);
  items_.clear();
  pools_.clear();
  shared_pools_.clear();
}

}  // namespace cudagraph_ext::detail
