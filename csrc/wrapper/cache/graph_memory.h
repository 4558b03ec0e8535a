#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "../../capture/pool.h"
#include "../../graph/graph.h"

namespace cudagraph_ext::detail {

/// A wrapper's live graphs, and the memory of their pools and executables. It holds them weakly.
/// Threads may share it.
class GraphMemory {
 public:
  /// `limit` is in bytes, and a quarter of the device's if it is not given.
  explicit GraphMemory(std::optional<int64_t> limit) : limit_(limit) {}

  /// The executable counts for as long as the result lives.
  [[nodiscard]] std::shared_ptr<void> add(const std::string& module,
                                          const std::shared_ptr<Graph>& graph, size_t nodes,
                                          const std::shared_ptr<Pool>& pool);
  /// With their segments' modules.
  [[nodiscard]] std::vector<std::pair<std::string, std::shared_ptr<Graph>>> graphs() const;
  [[nodiscard]] int64_t bytes() const { return pool_bytes() + *executable_bytes_; }
  /// The bytes that the limit still leaves on the current device. It may be negative.
  [[nodiscard]] int64_t room() const { return room_for_pools() - *executable_bytes_; }
  /// The same if executables took none.
  [[nodiscard]] int64_t room_for_pools() const;

  /// The pool of the graphs that leave nothing alive, if there is one that can take another.
  [[nodiscard]] std::shared_ptr<Pool> shared_pool(c10::DeviceIndex device) const;
  void share(const std::shared_ptr<Pool>& pool);

  void clear();

 private:
  struct Item {
    std::string module;
    std::weak_ptr<Graph> graph;
  };

  [[nodiscard]] int64_t pool_bytes() const;

  const std::optional<int64_t> limit_;
  mutable std::mutex mutex_;
  std::vector<Item> items_;
  std::set<std::weak_ptr<Pool>, std::owner_less<>> pools_;
  const std::shared_ptr<std::atomic<int64_t>> executable_bytes_ =
      std::make_shared<std::atomic<int64_t>>();
  std::vector<std::weak_ptr<Pool>> shared_pools_;
};

}  // namespace cudagraph_ext::detail
