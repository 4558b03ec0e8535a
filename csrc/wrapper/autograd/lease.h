#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "../../capture/pool.h"

namespace cudagraph_ext::detail {

class Pair;

/// The right to keep one call's activations in a pool, from its forward pass until autograd lets
/// go. Pairs that share the pool share this, and only whoever has taken it uses its fields.
class Lease {
 public:
  /// It starts out taken.
  explicit Lease(const std::shared_ptr<Pool>& pool) : pool(pool) {}

  [[nodiscard]] bool try_take() { return !busy_.exchange(true); }
  void release() { busy_ = false; }

  const std::weak_ptr<Pool> pool;
  std::vector<std::weak_ptr<Pair>> tenants;  ///< Those whose tapes still hold blocks of the pool.

 private:
  std::atomic<bool> busy_ = true;
};

}  // namespace cudagraph_ext::detail
