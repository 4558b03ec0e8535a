#pragma once

#include <c10/core/TensorImpl.h>

#include <cstdint>
#include <cstring>

namespace cudagraph_ext::detail {

/// The addresses [begin, end) from a tensor's first element through its last.
struct Extent {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  [[nodiscard]] size_t bytes() const { return end - begin; }
  [[nodiscard]] bool has(uintptr_t at) const { return at - begin < bytes(); }
};

/// Whether a tensor's elements lie in its own storage as its strides say: it is not sparse,
/// nested, quantized or a subclass that answers operators itself.
inline bool is_plain(const c10::TensorImpl& tensor) {
  return tensor.has_storage() && !tensor.is_nested() && !tensor.is_quantized() &&
         !tensor.is_python_dispatch() && !tensor._is_zerotensor() &&
         !tensor.key_set().has_any(c10::functorch_transforms_ks) &&
         !tensor.key_set().has(c10::DispatchKey::Functionalize);
}

inline const void* storage_data(const c10::StorageImpl& storage) {
  return const_cast<c10::StorageImpl&>(storage)._mutable_data_ptr_no_checks().get();
}

inline const void* storage_data(const c10::Storage& storage) {
  return storage ? storage_data(*storage.unsafeGetStorageImpl()) : nullptr;
}

inline uintptr_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

inline void* pointer(uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline uintptr_t word_at(uintptr_t at) {
  uintptr_t word = 0;
  std::memcpy(&word, pointer(at), sizeof word);
  return word;
}

/// For a plain tensor.
inline Extent extent_of(const c10::TensorImpl& tensor) {
  if (tensor.numel() == 0) return {};
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  int64_t elements = 1;
  for (size_t i = 0; i < sizes.size(); ++i) elements += (sizes[i] - 1) * strides[i];
  const uintptr_t begin =
      address(storage_data(tensor.unsafe_storage())) + tensor.storage_offset() * tensor.itemsize();
  return {begin, begin + elements * tensor.itemsize()};
}

}  // namespace cudagraph_ext::detail
