#pragma once

#include <vector>

#include "../graph/pool.h"
#include "../trace/tracer.h"
#include "inputs.h"

namespace cudagraph_ext::detail {

/// How the tensors that a graph leaves reach the caller, with eager's layout and aliasing.
///
/// Results are copied into fresh storage. Gradients are as large as the model and are usually
/// dropped before the next call, so they are lent instead: the caller gets the graph's own
/// storage, and if it still holds that at the next launch, its data is moved out of the way.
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
  /// If `tensor` is in the storage lent for that output, the next `reclaim` does not count it.
  bool excuse(size_t output, const at::Tensor& tensor);
  /// Moves what the caller still holds of the lent storage, before a launch overwrites it.
  void reclaim(Pool& pool, cudaStream_t stream);

  [[nodiscard]] bool lends() const { return lends_; }
  /// Whether somebody else holds any of the lent storage.
  [[nodiscard]] bool on_loan() const;
  /// Whether the tensor is one of the call's own making, and not an input or an outside tensor.
  [[nodiscard]] bool is_new(size_t index) const { return tensors_[index].kind == Kind::New; }
  /// Whether it is the very tensor that the caller passed or that the model holds.
  [[nodiscard]] bool is_passed_through(size_t index) const;
  [[nodiscard]] std::vector<Access> reads() const;

 private:
  enum class Kind : uint8_t { New, Repeated, Input, InputView, Kept, KeptView, CpuConstant };

  struct Output {
    Kind kind = Kind::Kept;
    uint32_t index = 0;    ///< Of its buffer, its input, or the output that it repeats.
    uint32_t sibling = 0;  ///< The first output in the same buffer.
    int64_t bytes_in = 0;  ///< For a view of an input, from that input's first element.
    bool inference = false;
    Placement placement;
    at::Tensor kept;
  };

  struct Buffer {
    const void* address = nullptr;
    size_t bytes = 0;
    c10::Storage lent;
    size_t excused = 0;
  };

  std::vector<Output> tensors_;
  std::vector<Buffer> buffers_;
  bool lends_ = false;
};

}  // namespace cudagraph_ext::detail
