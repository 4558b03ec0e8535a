#include "delayed_free.h"

#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "../compat/tensors.h"

namespace cudagraph_ext::detail {
namespace {

constexpr size_t kOperators = 48;
constexpr size_t kLargestScratch = size_t{1} << 20;  ///< Larger ones would split large blocks.
constexpr size_t kLeastBudget = size_t{4} << 20;
constexpr size_t kMostBudget = size_t{64} << 20;
constexpr size_t kBudgetShare = 32;  ///< Between those, the budget is this part of the peak.

}  // namespace

size_t DelayedFree::budget() const {
  return std::clamp(allocations_.peak_bytes() / kBudgetShare, kLeastBudget, kMostBudget);
}

void DelayedFree::hold(const c10::IValue& value) {
  for_each_tensor(value, [&](const at::Tensor& tensor) {
    if (!tensor.is_cuda() || !is_plain(*tensor.unsafeGetTensorImpl())) return;
    const c10::Storage& storage = tensor.storage();
    if (allocations_.find(address(storage_data(storage))).bytes() == 0) {
      return;
    }
    held_[storage.unsafeGetStorageImpl()] = {storage, now_};
  });
}

// Scratch memory, such as cuDNN's, is in no tensor and is free again by now. The allocator takes
// the best fit, so asking for the same size gets that block back.
void DelayedFree::hold_scratch(const Instruction& record) {
  for (const Access& access : record.accesses) {
    const size_t bytes = access.end - access.begin;
    if (access.use != Use::Allocate || bytes > kLargestScratch) continue;
    if (allocations_.find(access.begin).bytes() > 0) continue;
    const c10::Storage plug = allocate_storage(bytes);
    held_[plug.unsafeGetStorageImpl()] = {plug, now_};
  }
}

void DelayedFree::release() {
  if (std::exchange(swept_, now_) != now_) {
    std::erase_if(held_,
                  [&](const auto& entry) { return entry.second.last_use + kOperators < now_; });
  }
  std::vector<const Held*> dead;
  dead.reserve(held_.size());
  size_t bytes = 0;
  for (const auto& [_, held] : held_) {
    if (held.storage.use_count() > 1) continue;
    dead.push_back(&held);
    bytes += held.storage.nbytes();
  }
  if (bytes <= budget()) return;
  // Ties go by address, so that the same call gets the same plan.
  std::ranges::sort(dead, {}, [](const Held* held) {
    return std::pair(held->last_use, storage_data(held->storage));
  });
  for (const Held* held : dead) {
    if (bytes <= budget()) break;
    bytes -= held->storage.nbytes();
    held_.erase(held->storage.unsafeGetStorageImpl());
  }
}

void DelayedFree::before(const RunningOperator& op) {
  if (!op.is_outermost) return;
  if (!op.facts.views() || swept_ != now_) release();
  for (const c10::IValue& value : arguments_of(op.facts, op.event)) hold(value);
}

void DelayedFree::after(const RunningOperator& op) {
  for (const c10::IValue& value : results_of(op.facts, op.event)) hold(value);
  if (!op.is_outermost || op.outermost.first_node == op.outermost.end_node) return;
  hold_scratch(op.outermost);
  ++now_;
}

}  // namespace cudagraph_ext::detail
