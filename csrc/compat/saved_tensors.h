#pragma once

#include <set>
#include <utility>
#include <vector>

#include "tensors.h"

namespace cudagraph_ext::detail {

/// Copies of some plain tensors' values, which can be put back. Autograd and traces notice none of
/// this. The copies lie on the CPU where the GPU has no room.
class SavedTensors {
 public:
  /// Does nothing for elements that it holds already.
  void save(const at::Tensor& tensor);
  [[nodiscard]] bool holds_all_of(const c10::Storage& storage) const;
  /// Writes only the tensors that differ, as another thread or stream may be using the others.
  void restore() const;

  /// For each saved tensor, a copy of its present values if those differ, and else undefined.
  [[nodiscard]] Tensors changes() const;
  [[nodiscard]] size_t size() const { return saved_.size(); }
  [[nodiscard]] const at::Tensor& saved(size_t index) const { return saved_[index].second; }

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> saved_;  ///< An alias, and its copy.
  /// Extents, each with the layout that leaves gaps in it, if one does.
  std::set<std::tuple<uintptr_t, uintptr_t, std::vector<int64_t>>> known_;
};

/// For tensors of one shape and dtype.
bool have_same_bits(const at::Tensor& one, const at::Tensor& other);

}  // namespace cudagraph_ext::detail
