#pragma once

#include <ATen/core/TensorBody.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <string_view>

namespace cudagraph_ext::detail {

/// Everything about a call's arguments and modes that decides which kernels it launches, as a list
/// of words. Signatures that differ only in quantities (shapes, numbers) are of one shape group.
class Signature {
 public:
  /// Adds structure: a type, a flag, the length of a container.
  void add(int64_t word) {
    add_quantity(word);
    shape_group_ = mix(shape_group_, word);
  }
  void add(std::string_view text);
  void add_quantity(int64_t word) {
    words_.push_back(word);
    hash_ = mix(hash_, word);
  }

  /// Adds each tensor's layout, alignment and place in autograd, and how they alias.
  void add_tensors(at::TensorList tensors);

  /// Adds a tensor that is to be copied into a fresh one of these sizes.
  void add_padded(const at::Tensor& tensor, c10::IntArrayRef sizes);

  [[nodiscard]] uint64_t hash() const { return hash_; }
  [[nodiscard]] uint64_t shape_group() const { return shape_group_; }
  bool operator==(const Signature& other) const { return words_ == other.words_; }

 private:
  void add_kind(const at::Tensor& tensor);

  static uint64_t mix(uint64_t hash, int64_t word) {
    hash = (hash ^ static_cast<uint64_t>(word)) * 0x9e3779b97f4a7c15ULL;
    return hash ^ (hash >> 29);
  }

  c10::SmallVector<int64_t, 96> words_;
  uint64_t hash_ = 1;
  uint64_t shape_group_ = 1;
};

}  // namespace cudagraph_ext::detail
