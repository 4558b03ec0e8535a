#pragma once

#include <ATen/core/TensorBody.h>

#include <optional>
#include <string>
#include <vector>

#include "../compat/placement.h"

namespace cudagraph_ext::detail {

/// Between two calls the records of a large model's tensors leave the processor's caches, and
/// waiting for them one after another would take most of a replay's time.
constexpr size_t kPrefetchDistance = 8;

inline void prefetch(const void* record, size_t bytes) {
  for (size_t at = 0; at < bytes; at += 64)
    __builtin_prefetch(static_cast<const char*>(record) + at);
}

struct OutsideTensor {
  WeakTensor tensor;
  Placement placement;
  bool requires_grad = false;
  uint32_t version = 0;  ///< When it was first seen.
  /// Where its storage and autograd records were then. Only for `prefetch`.
  const void* storage_record = nullptr;
  const void* autograd_record = nullptr;
};

struct OutsideStorage {
  WeakStorage storage;
  const void* data = nullptr;
  size_t bytes = 0;
  bool on_gpu = false;
  bool written = false;

  std::optional<std::string> contents;  ///< Kernels get CPU data by value, so that is guarded.
  std::vector<int64_t> sizes;           ///< Of the first tensor seen in it, and who used that.
  std::string user;
};

/// The tensors that a call uses and did not make. A graph holds their addresses but not them, so
/// they are held weakly and checked before a replay.
struct Outside {
  std::vector<OutsideTensor> tensors;
  std::vector<OutsideStorage> storages;
  size_t checked_storages = 0;  ///< These come first; the guards on `tensors` imply the others.

  /// Whether every one is alive, where it was and as it was.
  [[nodiscard]] bool holds() const;
  /// Describes the first whose GPU memory is freed or moved, as in "a tensor of shape [4, 8] that
  /// aten::linear in 'encoder' uses". A graph made by hand needs no more than that.
  [[nodiscard]] std::optional<std::string> missing() const;
};

}  // namespace cudagraph_ext::detail
