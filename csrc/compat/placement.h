#pragma once

#include <c10/core/TensorImpl.h>
#include <c10/core/UndefinedTensorImpl.h>
#include <c10/util/SmallVector.h>

#include <algorithm>

#include "extent.h"

namespace cudagraph_ext::detail {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

/// Where a tensor's elements lie and what they are.
struct Placement {
  const void* storage_data = nullptr;
  int64_t offset = 0;
  caffe2::TypeMeta dtype;
  c10::SmallVector<int64_t, 4> sizes;
  c10::SmallVector<int64_t, 4> strides;

  static Placement of(const c10::TensorImpl& tensor);
  [[nodiscard]] bool matches(const c10::TensorImpl& tensor) const;
};

inline Placement Placement::of(const c10::TensorImpl& tensor) {
  return {detail::storage_data(tensor.unsafe_storage()),
          tensor.storage_offset(),
          tensor.dtype(),
          {tensor.sizes().begin(), tensor.sizes().end()},
          {tensor.strides().begin(), tensor.strides().end()}};
}

inline bool Placement::matches(const c10::TensorImpl& tensor) const {
  return detail::storage_data(tensor.unsafe_storage()) == storage_data &&
         tensor.storage_offset() == offset && tensor.dtype() == dtype &&
         tensor.sizes().equals(sizes) && tensor.strides().equals(strides);
}

}  // namespace cudagraph_ext::detail
