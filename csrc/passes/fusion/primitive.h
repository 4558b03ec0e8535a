#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "../../ir/program.h"
#include "fused_kernel.h"
#include "index.h"

namespace cudagraph_ext::detail {

class Thread;

/// Thrown when no one kernel can do some primitives' work.
struct Unfusable {};

/// A tensor that a primitive writes, and how a thread computes the element at some coordinates.
struct Write {
  View view;
  std::function<Value(Thread&, const Coordinates&)> element;
  /// The rest of its buffer is written after it, or never read.
  bool is_first = false;
};

/// The shape of a reduction. One block takes each row.
struct Rows {
  int64_t count = 0;
  int64_t length = 0;
  uint32_t least_threads = 0;

  [[nodiscard]] bool matches(const Rows& other) const {
    return count == other.count && length == other.length;
  }
};

/// An operator whose arithmetic is known to the last bit.
struct Primitive {
  std::vector<Write> writes{};
  std::optional<Rows> rows{};
  /// Zero unless it picks elements by their coordinates. Then how many go into one of the result: 1
  /// for a gather, and more for a pooling.
  int64_t window = 0;

  // `lift` sets these.
  std::string name{};  ///< "add", for aten::add_.
  std::vector<View> reads{};
  uint32_t node_count = 0;
};

/// Nothing if the operator, or this use of it, is not known.
std::optional<Primitive> lift(const Instruction& instruction, std::span<const Buffer> buffers);

/// An instruction as the functions below see it. They throw Unfusable for what they cannot take.
struct Invocation {
  std::string name;
  std::span<const Operand> operands;  ///< Without an `out`.
  std::span<const Operand> results;
  std::span<const Buffer> buffers;
  bool has_destination = false;  ///< It works in place, or has an `out`.

  [[nodiscard]] bool has(size_t operand) const;
  [[nodiscard]] const View& tensor(size_t operand) const { return get<View>(operands, operand); }
  [[nodiscard]] const View& result(size_t index = 0) const { return get<View>(results, index); }
  [[nodiscard]] bool flag(size_t operand) const { return get<bool>(operands, operand); }
  [[nodiscard]] int64_t integer(size_t operand) const { return get<int64_t>(operands, operand); }
  [[nodiscard]] std::vector<int64_t> integers(size_t operand) const;

  template <class Kind>
  static const Kind& get(std::span<const Operand> list, size_t index) {
    const Kind* found = index < list.size() ? std::get_if<Kind>(&list[index].value) : nullptr;
    if (found == nullptr) throw Unfusable();
    return *found;
  }
};

inline void require_fusable(bool holds) {
  if (!holds) throw Unfusable();
}

/// A dimension that may count from the end.
inline size_t wrap_dimension(int64_t dim, size_t count) {
  require_fusable(count > 0);
  return dim < 0 ? dim + count : dim;
}

// In formulas.cpp.
std::optional<Primitive> lift_elementwise(const Invocation& call);
// In indexing.cpp.
Primitive lift_arange(const Invocation& call);
Primitive lift_cat(const Invocation& call);
Primitive lift_gather(const Invocation& call);
Primitive lift_index(const Invocation& call);
Primitive lift_index_select(const Invocation& call);
Primitive lift_average_pool(const Invocation& call);
Primitive lift_max_pool(const Invocation& call);
// In reductions.cpp.
Primitive lift_batch_norm(const Invocation& call);
Primitive lift_layer_norm(const Invocation& call);
Primitive lift_rms_norm(const Invocation& call);
Primitive lift_softmax(const Invocation& call);
Primitive lift_sum(const Invocation& call);

}  // namespace cudagraph_ext::detail
