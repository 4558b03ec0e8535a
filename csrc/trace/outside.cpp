#include "outside.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cstring>

#include "extent.h"

namespace cudagraph_ext::detail {
namespace {

const void* data_of(const c10::TensorImpl& tensor) { return storage_data(tensor.unsafe_storage()); }

bool is_there(const OutsideStorage& guard) {
  return !guard.storage.expired() &&
         storage_data(*guard.storage._unsafe_get_target()) == guard.data;
}

}  // namespace

Placement Placement::of(const c10::TensorImpl& tensor) {
  return {data_of(tensor),
          tensor.storage_offset(),
          tensor.dtype(),
          {tensor.sizes().begin(), tensor.sizes().end()},
          {tensor.strides().begin(), tensor.strides().end()}};
}

bool Placement::matches(const c10::TensorImpl& tensor) const {
  return data_of(tensor) == storage_data && tensor.storage_offset() == offset &&
         tensor.dtype() == dtype && tensor.sizes().equals(sizes) &&
         tensor.strides().equals(strides);
}

// A weak reference keeps the object's memory, so reading it is safe without the cost of locking.
bool Outside::holds() const {
  const bool tensors_hold = std::ranges::all_of(tensors, [](const OutsideTensor& guard) {
    const c10::TensorImpl& tensor = *guard.tensor._unsafe_get_target();
    return !guard.tensor.expired() && guard.placement.matches(tensor) &&
           tensor.requires_grad() == guard.requires_grad;
  });
  return tensors_hold && std::ranges::all_of(storages, [](const OutsideStorage& guard) {
           if (!guard.covered && !is_there(guard)) return false;
           return !guard.contents ||
                  std::memcmp(guard.data, guard.contents->data(), guard.contents->size()) == 0;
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
