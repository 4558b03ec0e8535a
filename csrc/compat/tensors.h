#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/util/SmallVector.h>

#include <cstring>
#include <optional>

#include "extent.h"
#include "placement.h"

namespace cudagraph_ext::detail {

using Tensors = c10::SmallVector<at::Tensor, 4>;

/// Whether a copy of its memory can stand in for a tensor.
inline bool is_replayable(const at::Tensor& tensor) {
  return is_plain(*tensor.unsafeGetTensorImpl()) && !tensor.is_conj() && !tensor.is_neg();
}

/// On the current device and stream.
inline c10::Storage allocate_storage(size_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes),
          c10::cuda::CUDACachingAllocator::get(), true};
}

/// A tensor on GPU or CPU storage, made without the dispatcher: quickly, and unseen by any trace.
/// It counts versions together with `sibling`, if one is given.
inline at::Tensor make_tensor(c10::Storage storage, const Placement& placement, int64_t offset,
                              bool inference, const at::Tensor* sibling = nullptr) {
  std::optional<c10::InferenceMode> mode;
  if (inference != c10::InferenceMode::is_enabled()) mode.emplace(inference);
  const bool on_cpu = storage.device_type() == at::kCPU;
  const c10::DispatchKeySet keys(on_cpu ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA);
  at::Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, placement.dtype);
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_sizes_and_strides(c10::IntArrayRef(placement.sizes), c10::IntArrayRef(placement.strides),
                             offset);
  if (sibling != nullptr && !inference && !sibling->is_inference()) {
    impl.set_version_counter(sibling->unsafeGetTensorImpl()->version_counter());
  }
  return tensor;
}

inline uint32_t version_of(const c10::TensorImpl& tensor) {
  return tensor.version_counter().enabled() ? tensor.version_counter().current_version() : 0;
}

/// Tensors that share a counter have the same one of these. Torch has no other way to ask.
inline const void* identity_of(const c10::VariableVersion& counter) {
  const void* record = nullptr;
  static_assert(sizeof counter == sizeof record);
  std::memcpy(static_cast<void*>(&record), &counter, sizeof record);
  return record;
}

inline void set_version(const c10::TensorImpl& tensor, uint32_t version) {
  if (!tensor.version_counter().enabled()) return;
  c10::VariableVersion(tensor.version_counter()).set_version(version);
}

}  // namespace cudagraph_ext::detail
