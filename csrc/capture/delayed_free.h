#pragma once

#include <c10/core/Storage.h>

#include <unordered_map>

#include "../trace/tracer.h"

namespace cudagraph_ext::detail {

/// Holds a capture's blocks back for a while after their last use. The allocator would hand a
/// freed block to the very next operator, and so chain it to work that it does not need.
class DelayedFree {
 public:
  explicit DelayedFree(const Allocations& allocations) : allocations_(allocations) {}

  void before(const RunningOperator& op);
  void after(const RunningOperator& op);

 private:
  struct Held {
    c10::Storage storage;
    size_t last_use = 0;
  };

  [[nodiscard]] size_t budget() const;
  void hold(const c10::IValue& value);
  void hold_scratch(const Instruction& record);
  void release();

  const Allocations& allocations_;
  std::unordered_map<const c10::StorageImpl*, Held> held_;
  size_t now_ = 0;
  size_t swept_ = 0;
};

}  // namespace cudagraph_ext::detail
