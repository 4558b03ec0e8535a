#include "outside.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "../compat/extent.h"

namespace cudagraph_ext::detail {
namespace {

bool is_there(const OutsideStorage& guard) {
  return !guard.storage.expired() &&
         storage_data(*guard.storage._unsafe_get_target()) == guard.data;
}

}  // namespace

// A weak reference keeps the object's memory, so reading it is safe without the cost of locking.
bool Outside::holds() const {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (i + kPrefetchDistance < tensors.size()) {
      const OutsideTensor& later = tensors[i + kPrefetchDistance];
      prefetch(&later + kPrefetchDistance, sizeof later);
      prefetch(later.tensor._unsafe_get_target(), sizeof(c10::TensorImpl));
      prefetch(later.storage_record, 64);
      prefetch(later.autograd_record, 192);
    }
    const OutsideTensor& guard = tensors[i];
    const c10::TensorImpl& tensor = *guard.tensor._unsafe_get_target();
    if (guard.tensor.expired() || !guard.placement.matches(tensor) ||
        tensor.requires_grad() != guard.requires_grad) {
      return false;
    }
  }
  const auto checked = std::span(storages).first(checked_storages);
  return std::ranges::all_of(checked, [](const OutsideStorage& guard) {
    return is_there(guard) && (!guard.contents || std::memcmp(guard.data, guard.contents->data(),
                                                              guard.contents->size()) == 0);
  });
}

std::optional<std::string> Outside::missing() const {
  for (const OutsideStorage& guard : storages) {
    if (!guard.on_gpu || is_there(guard)) continue;
    return c10::str("a tensor of shape ", c10::IntArrayRef(guard.sizes), " that ",
                    guard.user.empty() ? "it" : guard.user, " uses");
  }
  return std::nullopt;
}

}  // namespace cudagraph_ext::detail
