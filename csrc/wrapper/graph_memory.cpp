#include "graph_memory.h"

#include <set>

#include "../graph/options.h"

namespace cudagraph_ext::detail {

void GraphMemory::add(const std::string& module, const std::shared_ptr<Graph>& graph,
                      const std::shared_ptr<Pool>& pool) {
  const std::lock_guard lock(mutex_);
  std::erase_if(items_, [](const Item& item) { return item.graph.expired(); });
  items_.push_back({module, graph, pool});
}

std::vector<std::pair<std::string, std::shared_ptr<Graph>>> GraphMemory::graphs() const {
  std::vector<std::pair<std::string, std::shared_ptr<Graph>>> live;
  const std::lock_guard lock(mutex_);
  for (const Item& item : items_) {
    if (auto graph = item.graph.lock()) live.emplace_back(item.module, std::move(graph));
  }
  return live;
}

int64_t GraphMemory::room() const {
  int64_t room = limit_.value_or(0);
  if (!limit_) {
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "read the device's memory size");
    room = static_cast<int64_t>(total / 4);
  }
  std::set<std::shared_ptr<Pool>> pools;  // One may die with this, so not under the lock.
  const std::lock_guard lock(mutex_);
  for (const Item& item : items_) {
    const auto pool = item.graph.expired() ? nullptr : item.pool.lock();
    if (pool && pools.insert(pool).second) room -= static_cast<int64_t>(pool->bytes());
  }
  return room;
}

std::shared_ptr<Pool> GraphMemory::shared_pool(c10::DeviceIndex device) const {
  const BackendOptions& backend = current_options();
  if (!backend.enable_memory_pooling) return nullptr;
  std::unique_lock lock(mutex_);
  const auto candidates = shared_pools_;
  lock.unlock();
  for (const auto& weak : candidates) {
    auto pool = weak.lock();
    if (pool && pool->device() == device && !pool->retired() &&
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
  shared_pools_.clear();
}

}  // namespace cudagraph_ext::detail
