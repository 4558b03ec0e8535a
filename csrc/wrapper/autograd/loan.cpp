#include "loan.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/record_stream_ops.h>
#include <torch/library.h>

#include <unordered_map>
#include <utility>

#include "../../trace/outside.h"

namespace cudagraph_ext::detail {
namespace {

struct Loans {
  std::mutex mutex;
  std::unordered_map<const c10::StorageImpl*, Loan*> by_block;
};

Loans& loans() {
  static auto* instance = new Loans;
  return *instance;
}

const void* context_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get_context();
}

/// Once a storage has had a Python object, as for `deepcopy`, the two keep each other for good.
bool is_held(const c10::Storage& storage, size_t expected) {
  const size_t count = storage.use_count();
  return count > expected &&
         (count > expected + 1 ||
          !storage.unsafeGetStorageImpl()->pyobj_slot()->has_unique_reference());
}

/// The allocator heeds this when a block is freed, which a lent one never is.
void record_stream(c10::DispatchKeySet keys, at::Tensor& tensor, c10::Stream stream) {
  if (tensor.has_storage()) {
    const std::lock_guard lock(loans().mutex);
    const auto found = loans().by_block.find(tensor.storage().unsafeGetStorageImpl());
    if (found != loans().by_block.end()) found->second->lose_track();
  }
  const c10::DispatchKeySet after(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  at::_ops::record_stream::redispatch(keys & after, tensor, stream);
}

}  // namespace

// Every call of an operator passes this key, where this one has no kernel of torch's.
TORCH_LIBRARY_IMPL(aten, BackendSelect, library) { library.impl("record_stream", record_stream); }

Loan::~Loan() {
  const std::lock_guard lock(loans().mutex);
  for (const Block& block : blocks_) loans().by_block.erase(block.storage.unsafeGetStorageImpl());
}

size_t Loan::add(c10::Storage storage) {
  const std::lock_guard lock(loans().mutex);
  loans().by_block[storage.unsafeGetStorageImpl()] = this;
  const void* context = context_of(storage);
  blocks_.push_back({std::move(storage), context});
  return blocks_.size() - 1;
}

bool Loan::is_over(c10::Stream stream) {
  bool over = !lost_ && stream_.value_or(stream) == stream;
  for (size_t i = 0; i < blocks_.size(); ++i) {
    if (i + kPrefetchDistance < blocks_.size()) {
      prefetch(blocks_[i + kPrefetchDistance].storage.unsafeGetStorageImpl(), 64);
    }
    Block& block = blocks_[i];
    const size_t expected = 1 + std::exchange(block.excused, 0);
    over = over && !is_held(block.storage, expected) && context_of(block.storage) == block.context;
  }
  return over;
}

}  // namespace cudagraph_ext::detail
