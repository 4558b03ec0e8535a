#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "../capture/pool.h"
#include "../graph/graph.h"

namespace cudagraph_ext::detail {

/// A wrapper's live graphs, and the pools that they take. It holds them weakly. Threads may share
/// it.
class GraphMemory {
 public:
  /// `limit` is in bytes, and a quarter of the device's if it is not given.
  explicit GraphMemory(std::optional<int64_t> limit) : limit_(limit) {}

  void add(const std::string& module, const std::shared_ptr<Graph>& graph,
           const std::shared_ptr<Pool>& pool);
  /// With their segments' modules.
  [[nodiscard]] std::vector<std::pair<std::string, std::shared_ptr<Graph>>> graphs() const;
  /// The bytes that the limit still leaves on the current device. It may be negative.
  [[nodiscard]] int64_t room() const;

  /// The pool of the graphs that leave nothing alive, if there is one that can take another.
  [[nodiscard]] std::shared_ptr<Pool> shared_pool(c10::DeviceIndex device) const;
  void share(const std::shared_ptr<Pool>& pool);

  void clear();

 private:
  struct Item {
    std::string module;
    std::weak_ptr<Graph> graph;
    std::weak_ptr<Pool> pool;
  };

  const std::optional<int64_t> limit_;
  mutable std::mutex mutex_;
  std::vector<Item> items_;
  std::vector<std::weak_ptr<Pool>> shared_pools_;
};

}  // namespace cudagraph_ext::detail
