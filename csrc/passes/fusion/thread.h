#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "primitive.h"

namespace cudagraph_ext::detail {

/// Writes down what one thread of a section computes, with each value once. An element that an
/// earlier primitive of the group has written is computed again, and only the others are loaded.
class Thread {
 public:
  /// An element that comes from memory.
  struct Load {
    View view;
    Index offset;
  };

  /// An index that was forced into a range, and whether it was there already.
  struct Bounded {
    Index index;
    Value inside = 0;
  };

  /// It takes `width` neighbouring elements.
  Thread(std::span<const Primitive* const> group, std::span<const Buffer> buffers,
         std::vector<Parameter>& parameters, int64_t width);

  Value apply(std::string_view type, std::string formula, std::vector<Value> operands = {});
  Value cast(Value value, std::string_view dtype);
  /// A bool, an integer or a floating number, as C++ converts it to `dtype`.
  Value number(const Operand& operand, std::string_view dtype);
  Value count(int64_t number) { return parameter("uint32", static_cast<uint32_t>(number)); }
  Value pointer_to(const View& view);
  Value value_of(const Index& index);
  /// Takes a "uint32" that lies in [0, extent).
  Index index_from(Value value, int64_t extent);
  Bounded bound(const Index& index, int64_t extent);
  /// Appends the coordinates of an element that is counted in row-major order.
  void unflatten(Index flat, std::span<const int64_t> sizes, Coordinates& coordinates);
  /// From the start of its buffer. It broadcasts as torch does.
  [[nodiscard]] Index offset_of(const View& view, const Coordinates& at) const;

  /// An element, as the primitive that is being computed finds it; outside any, as they all leave
  /// it.
  Value read(const View& view, const Coordinates& at);
  /// The same, by the offset of one of the view's elements.
  Value read_at(const View& view, const Index& offset);

  /// Makes it one of a block that takes a row. Returns its first column.
  Index enter_row(int64_t length);
  /// Calls a function of the whole block, with the row of floats that `element` gives by column,
  /// its length, and `more`. All threads must name the same `row`.
  Value reduce(std::string_view type, const std::string& function, const Coordinates& row,
               const std::function<Value(const Index&)>& element, std::vector<Value> more = {});

  /// The most elements of a view, up to its width, that one access at this offset could take.
  [[nodiscard]] int64_t pack_size(const View& view, const Index& offset) const;
  [[nodiscard]] const std::vector<Load>& loads() const { return loads_; }
  /// Without its stores and its blocks.
  Section finish() &&;

  Indexer indexer;

 private:
  struct Ordered {
    const Write* write;
    size_t earlier;  ///< The writes of the primitives before its own.
  };

  struct Traits {
    bool varies = false;    ///< Among the threads of a block.
    uint32_t barriers = 0;  ///< The reductions, one after the other, that it must wait for.
  };

  Value parameter(std::string type, uint64_t bits, uint32_t buffer = 0);
  Value quotient(uint32_t variable, int64_t divisor);
  Value compute(size_t write, const Coordinates& at);
  Value find(const View& view, const Index& offset, size_t earlier);
  std::optional<Value> locate(const View& view, Index offset, Coordinates& at);
  Value load(const View& view, const Index& offset);

  std::span<const Buffer> buffers_;
  std::vector<Parameter>& parameters_;
  int64_t width_;
  std::vector<Ordered> writes_;
  size_t visible_ = 0;  ///< How many of those have happened.
  std::optional<std::pair<Index, int64_t>> row_;

  std::vector<Line> lines_;
  std::vector<Traits> traits_;
  std::map<Line, Value> known_;
  std::map<std::pair<size_t, Coordinates>, Value> elements_;
  std::map<uint32_t, Value> variables_;
  std::map<Value, std::map<int64_t, Value>> packs_;  ///< The elements taken from each.
  std::vector<Load> loads_;
};

}  // namespace cudagraph_ext::detail
