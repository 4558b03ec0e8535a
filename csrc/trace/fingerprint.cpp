#include "fingerprint.h"

#include <ATen/core/Tensor.h>
#include <c10/util/hash.h>

#include <bit>
#include <string_view>

#include "../compat/extent.h"

namespace cudagraph_ext::detail {

uint64_t fingerprint_of_contents(const at::Tensor& tensor, uint64_t hash) {
  const Extent extent = extent_of(*tensor.unsafeGetTensorImpl());
  const std::string_view bytes(static_cast<const char*>(pointer(extent.begin)), extent.bytes());
  return c10::hash_combine(hash, std::hash<std::string_view>()(bytes));
}

uint64_t fingerprint_of(const c10::IValue& value, uint64_t hash) {
  const auto mix = [&](uint64_t word) { hash = c10::hash_combine(hash, word); };
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined() || !is_plain(*tensor.unsafeGetTensorImpl())) return hash;
    mix(static_cast<uint64_t>(tensor.scalar_type()));
    for (const int64_t size : tensor.sizes()) mix(size);
    // A Python number arrives as a tensor.
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number() && tensor.is_cpu()) {
      hash = fingerprint_of_contents(tensor, hash);
    }
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) hash = fingerprint_of(item, hash);
  } else if (value.isInt()) {
    mix(value.toInt());
  } else if (value.isDouble()) {
    mix(std::bit_cast<uint64_t>(value.toDouble()));
  } else if (value.isBool()) {
    mix(value.toBool() ? 1 : 0);
  }
  return hash;
}

}  // namespace cudagraph_ext::detail
