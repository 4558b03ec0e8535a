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

void Signature::add_tensors(at::TensorList tensors) {
  const auto aliases = find_aliases(tensors);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const c10::TensorImpl& tensor = *tensors[i].unsafeGetTensorImpl();
    add(static_cast<int64_t>(tensor.key_set().raw_repr()));
    add(static_cast<int64_t>(tensors[i].scalar_type()) << 32 | tensor.dim() << 16 |
        static_cast<uint8_t>(tensor.device().index()) << 8 |
        (tensor.requires_grad() ? 2 + (tensors[i].is_leaf() ? 1 : 0)
                                : (tensor.grad().defined() ? 1 : 0)));
    for (const int64_t size : tensor.sizes()) add_quantity(size);
    for (const int64_t stride : tensor.strides()) add_quantity(stride);
    // Libraries choose kernels by alignment. A CPU tensor's address decides nothing.
    const uintptr_t begin = tensor.is_cuda() ? aliases[i].extent.begin : 0;
    add_quantity(std::countr_zero(begin | kAlignment));
    if (tensors.size() == 1) continue;
    add_quantity(static_cast<int64_t>(aliases[i].leader) << 32 | aliases[i].twin);
    add_quantity(
        static_cast<int64_t>(aliases[i].extent.begin - aliases[aliases[i].leader].extent.begin));
  }
}

}  // namespace cudagraph_ext::detail
