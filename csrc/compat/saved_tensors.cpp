#include "saved_tensors.h"

#include <ATen/ops/equal.h>
#include <ATen/record_function.h>

namespace cudagraph_ext::detail {
namespace {

struct Unnoticed {
  c10::InferenceMode no_autograd;
  at::DisableRecordFunctionGuard no_trace;
};

/// The same elements, each only once, with no place in autograd.
at::Tensor alias_of(const at::Tensor& tensor) {
  Placement placement = Placement::of(*tensor.unsafeGetTensorImpl());
  for (size_t i = 0; i < placement.sizes.size(); ++i) {
    if (placement.strides[i] == 0) placement.sizes[i] = std::min<int64_t>(placement.sizes[i], 1);
  }
  return make_tensor(tensor.storage(), placement, placement.offset, true);
}

/// Its elements as integers, two for each of the widest.
at::Tensor bits_of(const at::Tensor& tensor) {
  Placement placement = Placement::of(*tensor.unsafeGetTensorImpl());
  const size_t width = std::min<size_t>(tensor.itemsize(), 8);
  const auto words = static_cast<int64_t>(tensor.itemsize() / width);
  placement.dtype = c10::scalarTypeToTypeMeta(width == 8   ? at::kLong
                                              : width == 4 ? at::kInt
                                              : width == 2 ? at::kShort
                                                           : at::kByte);
  for (int64_t& stride : placement.strides) stride *= words;
  placement.sizes.push_back(words);
  placement.strides.push_back(1);
  return make_tensor(tensor.storage(), placement, placement.offset * words, true);
}

/// Which elements of its extent it has. Empty for all of them.
std::vector<int64_t> gaps_of(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return {};
  std::vector<int64_t> layout = tensor.sizes().vec();
  layout.insert(layout.end(), tensor.strides().begin(), tensor.strides().end());
  layout.push_back(static_cast<int64_t>(tensor.itemsize()));
  return layout;
}

at::Tensor copy_of(const at::Tensor& tensor) {
  try {
    return tensor.clone();
  } catch (const c10::OutOfMemoryError&) {
    return tensor.cpu();
  }
}

}  // namespace

bool have_same_bits(const at::Tensor& one, const at::Tensor& other) {
  const Unnoticed unnoticed;
  const at::Device device = one.is_cpu() ? one.device() : other.device();
  return at::equal(bits_of(one).to(device), bits_of(other).to(device));
}

void SavedTensors::save(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!tensor.defined() || !is_plain(impl) || !(tensor.is_cuda() || tensor.is_cpu())) return;
  const Extent extent = extent_of(impl);
  // A storage may have been given up under its tensors, as FSDP does.
  const uintptr_t end = address(storage_data(tensor.storage())) + tensor.storage().nbytes();
  if (extent.bytes() == 0 || extent.end > end ||
      !known_.emplace(extent.begin, extent.end, gaps_of(tensor)).second) {
    return;
  }
  const Unnoticed unnoticed;
  const at::Tensor alias = alias_of(tensor);
  saved_.emplace_back(alias, copy_of(alias));
}

bool SavedTensors::holds_all_of(const c10::Storage& storage) const {
  const uintptr_t begin = address(storage_data(storage));
  return known_.contains({begin, begin + storage.nbytes(), {}});
}

void SavedTensors::restore() const {
  const Unnoticed unnoticed;
  for (auto entry = saved_.rbegin(); entry != saved_.rend(); ++entry) {
    if (!have_same_bits(entry->first, entry->second)) entry->first.copy_(entry->second);
  }
}

Tensors SavedTensors::changes() const {
  const Unnoticed unnoticed;
  Tensors changes;
  for (const auto& [alias, copy] : saved_) {
    changes.push_back(have_same_bits(alias, copy) ? at::Tensor() : copy_of(alias));
  }
  return changes;
}

}  // namespace cudagraph_ext::detail
