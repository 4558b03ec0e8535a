#pragma once

#include <ATen/core/TensorBody.h>

#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "../ir/instruction.h"
#include "allocations.h"
#include "outside.h"

namespace cudagraph_ext::detail {

struct Touched {
  bool read = false;
  bool written = false;
};

/// Sorts the memory that a call touches into what it allocated, what was declared beforehand (its
/// inputs and gradients), and the rest, which is outside. Not thread-safe.
class Footprint {
 public:
  /// CPU data beyond this is too slow to compare before every replay.
  static constexpr size_t kMaxGuardedBytes = 4096;

  explicit Footprint(const Allocations& allocations) : allocations_(allocations) {}

  void declare(Extent extent);
  /// The caller keeps them alive.
  void declare_inputs(at::TensorList inputs);
  [[nodiscard]] Touched touched(Extent declared) const;

  /// Notes a plain tensor that `user` reads or writes; with no user, one that is only guarded.
  void use(const at::Tensor& tensor, bool writes, const Instruction* user);
  /// Notes an address that a kernel outside any operator was given.
  void point_at(uintptr_t address);
  /// Whether the address is in memory that is declared, or that a guard covers.
  [[nodiscard]] bool covers(uintptr_t address) const;
  /// Whether the tensor shares its storage with one of the call's inputs.
  [[nodiscard]] bool is_input(const at::Tensor& tensor) const;
  /// Notes a plain tensor that an operator returned.
  void made(const at::Tensor& tensor);

  /// For a tensor that is not in memory which the call allocated on the GPU: whether the call made
  /// it, and whether it also made its memory.
  [[nodiscard]] bool is_made(const at::Tensor& tensor) const;
  [[nodiscard]] bool is_made_on_cpu(const c10::Storage& storage) const;

  /// The outside tensors that are still alive, and all outside memory. CPU memory that has been
  /// freed is left out: it can only have been the call's own.
  [[nodiscard]] Outside outside() const;
  /// The outside memory that has been written. Nothing if a declared gradient has.
  [[nodiscard]] std::optional<std::vector<OutsideStorage>> written() const;

 private:
  struct Declared {
    uintptr_t end = 0;
    Touched touched;
  };

  Declared* find_declared(uintptr_t address);

  const Allocations& allocations_;
  std::map<uintptr_t, Declared> declared_;
  std::unordered_set<const c10::StorageImpl*> inputs_;
  RangeMap<bool> covered_;
  bool wrote_gradient_ = false;
  Outside outside_;
  std::unordered_map<const c10::StorageImpl*, size_t> storage_index_;
  /// Weak references pin the addresses that are the keys.
  std::unordered_map<const c10::TensorImpl*, WeakTensor> made_;
  std::unordered_set<const c10::TensorImpl*> from_outside_;
  std::unordered_map<const c10::StorageImpl*, WeakStorage> made_on_cpu_;
};

}  // namespace cudagraph_ext::detail
