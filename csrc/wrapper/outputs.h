#pragma once

#include <torch/csrc/autograd/variable.h>

#include <memory>
#include <vector>

#include "../trace/tracer.h"
#include "autograd/loan.h"
#include "inputs.h"

namespace cudagraph_ext::detail {

/// How the tensors that a graph leaves reach the caller, with eager's layout and aliasing. They are
/// copied into fresh storage, but for the gradients that are lent.
class Outputs {
 public:
  using Storages = c10::SmallVector<c10::Storage, 4>;

  /// `tensors` from `first_lent` on are lent; they may be undefined. The blocks that are lent are
  /// no longer counted as live. With `copy_outside`, views of outside memory are copied too.
  Outputs(at::TensorList tensors, size_t first_lent, at::TensorList staged, const Inputs& inputs,
          Tracer& tracer, bool copy_outside);

  /// Allocates one call's storage, and appends the copies into it.
  [[nodiscard]] Storages allocate(Copies& copies) const;
  [[nodiscard]] Tensors build(const Storages& storages, at::TensorList inputs) const;
  /// If `tensor` is in the storage lent for that output, the loan's next check does not count it.
  bool excuse(size_t output, const at::Tensor& tensor) const;
  /// That output as the last launch left it, if it is lent.
  [[nodiscard]] at::Tensor lent(size_t output) const;
  /// The copy back into graph memory of a new tensor that `build` gave for this output.
  [[nodiscard]] Copy refill(size_t output, const at::Tensor& tensor) const;

  [[nodiscard]] size_t size() const { return tensors_.size(); }
  /// Null if nothing is lent.
  [[nodiscard]] Loan* loan() const { return loan_.get(); }
  /// Whether the tensor is one of the call's own making, and not an input or an outside tensor.
  [[nodiscard]] bool is_new(size_t index) const { return tensors_[index].kind == Kind::New; }
  [[nodiscard]] bool is_kept(size_t index) const { return tensors_[index].kind == Kind::Kept; }
  /// Whether it is the very tensor that the caller passed or that the model holds.
  [[nodiscard]] bool is_passed_through(size_t index) const;
  /// Which input it is a view of, if any.
  [[nodiscard]] std::optional<size_t> viewed_input(size_t index) const;
  [[nodiscard]] const Placement& placement(size_t index) const { return tensors_[index].placement; }
  /// Whether it is copied out, and is contiguous and alone in its storage.
  [[nodiscard]] bool is_solid(size_t index) const;
  [[nodiscard]] std::vector<Access> reads() const;

 private:
  enum class Kind : uint8_t { New, Repeated, Input, InputView, Kept, KeptView, CpuConstant };

  /// What autograd takes an output to be a view of, where the caller has a second way to that.
  struct Base {
    std::optional<uint32_t> output;  ///< If the base is an output too.
    Placement placement;
    torch::autograd::CreationMeta creation;
  };

  struct Output {
    Kind kind = Kind::Kept;
    uint32_t index = 0;    ///< Of its buffer, its input, or the output that it repeats.
    uint32_t sibling = 0;  ///< The first output in the same buffer.
    int64_t bytes_in = 0;  ///< For a view of an input, from that input's first element.
    bool inference = false;
    Placement placement;
    std::optional<Base> base;
    at::Tensor kept;
  };

  struct Buffer {
    const void* address = nullptr;
    size_t bytes = 0;
    std::optional<size_t> lent;  ///< Its block in the loan.
  };

  void find_bases(at::TensorList tensors);
  void restore_views(Tensors& built, at::TensorList inputs) const;

  std::vector<Output> tensors_;
  std::vector<Buffer> buffers_;
  std::unique_ptr<Loan> loan_;
  bool has_views_ = false;
};

}  // namespace cudagraph_ext::detail
