#pragma once

#include <algorithm>
#include <string>
#include <unordered_map>
#include <vector>

#include "../compat/tensors.h"

namespace cudagraph_ext::detail {

/// Some tensors' elements, each with the operator that they come from, for as long as they live.
class MarkedMemory {
 public:
  void mark(const at::Tensor& tensor, const std::string& source) {
    const c10::Storage& storage = tensor.storage();
    marks_.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl())
        .first->second.parts.emplace_back(extent_of(*tensor.unsafeGetTensorImpl()), source);
  }

  /// Drops the marks that lie within the tensor.
  void unmark(const at::Tensor& tensor) {
    const auto found = marks_.find(tensor.storage().unsafeGetStorageImpl());
    if (found == marks_.end()) return;
    const Extent extent = extent_of(*tensor.unsafeGetTensorImpl());
    std::erase_if(found->second.parts, [&](const auto& part) {
      return extent.begin <= part.first.begin && part.first.end <= extent.end;
    });
  }

  /// The source of any of the tensor's elements, or null.
  [[nodiscard]] const std::string* find(const at::Tensor& tensor) const {
    const auto found = marks_.find(tensor.storage().unsafeGetStorageImpl());
    if (found == marks_.end()) return nullptr;
    const Extent extent = extent_of(*tensor.unsafeGetTensorImpl());
    for (const auto& [part, source] : found->second.parts) {
      if (part.begin < extent.end && extent.begin < part.end) return &source;
    }
    return nullptr;
  }

  /// The source of any marked tensor that is still alive, or null.
  [[nodiscard]] const std::string* find_any() const {
    for (const auto& [_, marks] : marks_) {
      if (!marks.storage.expired() && !marks.parts.empty()) return &marks.parts[0].second;
    }
    return nullptr;
  }

 private:
  struct Marks {
    explicit Marks(WeakStorage storage) : storage(std::move(storage)) {}

    WeakStorage storage;  ///< It pins the address that is the key.
    std::vector<std::pair<Extent, std::string>> parts;
  };

  std::unordered_map<const c10::StorageImpl*, Marks> marks_;
};

}  // namespace cudagraph_ext::detail
