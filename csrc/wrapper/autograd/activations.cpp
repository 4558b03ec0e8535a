#include "activations.h"

#include <c10/core/Storage.h>

namespace cudagraph_ext::detail {
namespace {

/// A block that is reused at once would chain its new writer to the reader just before it.
constexpr uint64_t kLag = 24;

}  // namespace

// Autograd runs one thread's nodes from the highest sequence number down, and a node saves only
// tensors that exist by the end of its own operator.
void Activations::release_after(uint64_t sequence_number) {
  while (!births_.empty() && births_.back().first > sequence_number + kLag) release_last();
}

void Activations::release_all() {
  while (!births_.empty()) release_last();
}

void Activations::release_last() {
  if (const auto storage = births_.back().second.lock()) {
    at::DataPtr& owner = storage->_mutable_data_ptr_no_checks();
    owner = at::DataPtr(owner.get(), owner.device());
    released_ = true;
  }
  births_.pop_back();
}

}  // namespace cudagraph_ext::detail
