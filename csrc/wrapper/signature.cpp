#include "signature.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "../compat/extent.h"
#include "inputs.h"

namespace cudagraph_ext::detail {

void Signature::add(std::string_view text) {
  add(static_cast<int64_t>(text.size()));
  for (size_t i = 0; i < text.size(); i += sizeof(int64_t)) {
    int64_t word = 0;
    std::memcpy(&word, text.data() + i, std::min(sizeof word, text.size() - i));
    add(word);
  }
}

void Signature::add_kind(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  add(static_cast<int64_t>(impl.key_set().raw_repr()));
  add(static_cast<int64_t>(tensor.scalar_type()) << 32 | impl.dim() << 16 |
      static_cast<uint8_t>(impl.device().index()) << 8 |
      (impl.requires_grad() ? 2 + (tensor.is_leaf() ? 1 : 0) : (impl.grad().defined() ? 1 : 0)));
}

void Signature::add_padded(const at::Tensor& tensor, c10::IntArrayRef sizes) {
  add_kind(tensor);
  add(~static_cast<int64_t>(tensor.suggest_memory_format()));
  for (const int64_t size : sizes) add_quantity(size);
}

void Signature::add_tensors(at::TensorList tensors) {
  const auto aliases = find_aliases(tensors);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const c10::TensorImpl& tensor = *tensors[i].unsafeGetTensorImpl();
    add_kind(tensors[i]);
    for (const int64_t size : tensor.sizes()) add_quantity(size);
    for (const int64_t stride : tensor.strides()) add_quantity(stride);
    // Libraries choose kernels by alignment. A CPU tensor's address decides nothing.
    const uintptr_t begin = tensor.is_cuda() ? aliases[i].extent.begin : 0;
    add_quantity(std::countr_zero(begin | kAlignment));
    if (tensors.size() == 1) continue;
    add(static_cast<int64_t>(aliases[i].leader) << 32 | aliases[i].twin);
    add_quantity(
        static_cast<int64_t>(aliases[i].extent.begin - aliases[aliases[i].leader].extent.begin));
  }
}

}  // namespace cudagraph_ext::detail
