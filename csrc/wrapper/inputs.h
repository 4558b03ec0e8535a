#pragma once

#include <vector>

#include "../compat/extent.h"
#include "../compat/tensors.h"
#include "../driver/copy.h"
#include "../trace/footprint.h"

namespace cudagraph_ext::detail {

/// The widest alignment by which cuBLAS or cuDNN chooses a kernel.
constexpr uintptr_t kAlignment = 256;

struct Alias {
  Extent extent;
  uint32_t leader = 0;  ///< The lowest in memory of the inputs that overlap this one.
  uint32_t twin = 0;    ///< The first input that is the very same tensor.
};

c10::SmallVector<Alias, 4> find_aliases(at::TensorList tensors);

using Copies = c10::SmallVector<Copy, 8>;

/// How a call's tensors get into a graph and, if it writes them, out again. Inputs that overlap
/// are copied as one span, so their stand-ins overlap alike.
class Inputs {
 public:
  struct Span {
    uint32_t leader = 0;
    size_t bytes = 0;
    uintptr_t address = 0;  ///< Of the stand-in.
    const c10::StorageImpl* storage = nullptr;
    /// If there is other memory between its elements: where a second copy lies, by which the bytes
    /// that the call has changed are told from those that it must leave alone.
    uintptr_t original = 0;
    bool written = false;
    bool copied_back = true;
  };

  explicit Inputs(at::TensorList real);

  /// The spans of a call's own tensors.
  [[nodiscard]] std::vector<Extent> extents(at::TensorList real) const;
  /// Allocates the stand-ins, with the real ones' layout and alignment and no autograd history.
  [[nodiscard]] Tensors stage(at::TensorList real, Footprint& footprint);
  /// Makes the stand-ins views of the real tensors, for a call that goes on without its graph.
  void join(at::TensorList staged, at::TensorList real) const;
  /// Notes what the call did to them. An `opaque` call may have written any without a trace.
  void settle(at::TensorList staged, const Footprint& footprint, bool opaque);

  void gather(at::TensorList real, Copies& copies) const;
  /// The copy of the span that holds one input, if that has elements.
  [[nodiscard]] std::optional<Copy> gather_one(at::TensorList real, size_t input) const;
  void scatter(at::TensorList real, Copies& copies) const;
  void bump_versions(at::TensorList real) const;

  [[nodiscard]] const std::vector<Span>& spans() const { return spans_; }
  [[nodiscard]] size_t bytes() const;

 private:
  c10::SmallVector<Alias, 4> aliases_;
  std::vector<Span> spans_;
  std::vector<uint32_t> first_versions_;
  std::vector<std::pair<uint32_t, uint32_t>> version_bumps_;  ///< An input, and by how much.
};

}  // namespace cudagraph_ext::detail
