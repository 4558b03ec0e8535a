// Primitives that choose elements by their coordinates: ranges, concatenation, gathers and pooling.

#include <algorithm>
#include <array>

#include "dtypes.h"
#include "thread.h"
#include "views.h"

namespace cudagraph_ext::detail {
namespace {

/// An element of `indices` as a coordinate. One that is out of range fails as it does in torch.
Index look_up(Thread& thread, const View& indices, const Coordinates& at, int64_t size,
              bool wraps) {
  const Value index = thread.cast(thread.read(indices, at), "int64");
  const char* formula =
      wraps ? "checked(@0 < 0 ? @0 + @1 : @0, @1, checksum)" : "checked(@0, @1, checksum)";
  return thread.index_from(thread.apply("uint32", formula, {index, thread.count(size)}), size);
}

/// Its `window` says that it may need any element of its input.
Primitive gathering(const Invocation& call, decltype(Write::element) element) {
  return {.writes = {{call.result(), std::move(element)}}, .window = 1};
}

/// The window of a pooling over the last two dimensions.
struct Window {
  using Pair = std::array<int64_t, 2>;

  explicit Window(const Invocation& call) : input(call.tensor(0)) {
    const auto pair = [&](size_t operand, const Pair& otherwise) {
      const std::vector<int64_t> given = call.integers(operand);
      return given.empty() ? otherwise : Pair{given.front(), given.back()};
    };
    sizes = pair(1, {});
    strides = pair(2, sizes);
    padding = pair(3, {});
    constexpr int64_t kMostElements = 25;
    require_fusable(category_of(input.dtype) == Category::Floating && count() <= kMostElements);
  }

  [[nodiscard]] int64_t count() const { return sizes[0] * sizes[1]; }

  /// Calls `visit` with each element in torch's order, and with whether it is not padding.
  void for_each(Thread& thread, const Coordinates& at, const auto& visit) const {
    const size_t first = at.size() - 2;
    const auto place = [&](size_t axis, int64_t step) {
      return thread.bound(thread.indexer.add({.constant = step - padding.at(axis)},
                                             at[first + axis], strides.at(axis)),
                          input.sizes[first + axis]);
    };
    Coordinates from = at;
    for (int64_t step = 0; step < count(); ++step) {
      const auto [row, has_row] = place(0, step / sizes[1]);
      const auto [column, has_column] = place(1, step % sizes[1]);
      from[first] = row;
      from[first + 1] = column;
      visit(thread.read(input, from), thread.apply("bool", "@0 && @1", {has_row, has_column}));
    }
  }

  View input;
  Pair sizes{};
  Pair strides{};
  Pair padding{};
};

}  // namespace

Primitive lift_arange(const Invocation& call) {
  const View& result = call.result();
  require_fusable(call.has_destination && call.operands.size() == 3 && result.sizes.size() == 1);
  require_fusable(result.dtype == "int64" || result.dtype == "float32");
  const auto element = [start = call.operands[0], step = call.operands[2], dtype = result.dtype](
                           Thread& thread, const Coordinates& at) {
    return thread.apply(dtype, "madd(@0, @1, @2)",
                        {thread.number(step, dtype), thread.cast(thread.value_of(at[0]), dtype),
                         thread.number(start, dtype)});
  };
  return {{{result, element}}};
}

Primitive lift_cat(const Invocation& call) {
  const auto& parts = Invocation::get<std::vector<Operand>>(call.operands, 0);
  View slice = call.result();
  const size_t dim = wrap_dimension(call.integer(1), slice.sizes.size());
  Primitive cat;
  for (size_t i = 0; i < parts.size(); ++i) {
    const View& part = Invocation::get<View>(parts, i);
    if (part.span_bytes() == 0) continue;
    slice.sizes = part.sizes;
    const auto element = [part](Thread& thread, const Coordinates& at) {
      return thread.read(part, at);
    };
    cat.writes.push_back({slice, element, cat.writes.empty() && !call.has_destination});
    slice.offset += part.sizes.at(dim) * slice.strides[dim];
  }
  return cat;
}

Primitive lift_gather(const Invocation& call) {
  const View& input = call.tensor(0);
  const View& indices = call.tensor(2);
  require_fusable(input.sizes.size() == indices.sizes.size());
  const size_t dim = wrap_dimension(call.integer(1), input.sizes.size());
  return gathering(call, [=](Thread& thread, const Coordinates& at) {
    Coordinates from = at;
    from[dim] = look_up(thread, indices, at, input.sizes[dim], false);
    return thread.read(input, from);
  });
}

Primitive lift_index_select(const Invocation& call) {
  const View& input = call.tensor(0);
  const size_t dim = wrap_dimension(call.integer(1), input.sizes.size());
  return gathering(call, [=, indices = call.tensor(2)](Thread& thread, const Coordinates& at) {
    Coordinates from = at;
    from[dim] = look_up(thread, indices, {at[dim]}, input.sizes[dim], false);
    return thread.read(input, from);
  });
}

// Only for tensors of integers that index neighbouring dimensions.
Primitive lift_index(const Invocation& call) {
  const View& input = call.tensor(0);
  const auto& list = Invocation::get<std::vector<Operand>>(call.operands, 1);
  const auto is_given = [](const Operand& it) { return it != Operand(); };
  const auto first = std::ranges::find_if(list, is_given) - list.begin();
  std::vector<View> indices;
  ptrdiff_t rank = 0;
  for (size_t i = first; i < list.size(); ++i) {
    const View& view = indices.emplace_back(Invocation::get<View>(list, i));
    require_fusable(view.dtype == "int64");
    rank = std::max(rank, std::ssize(view.sizes));
  }
  return gathering(call, [=](Thread& thread, const Coordinates& at) {
    Coordinates from(at.begin(), at.begin() + first);
    const Coordinates among(at.begin() + first, at.begin() + first + rank);
    for (const View& view : indices) {
      from.push_back(look_up(thread, view, among, input.sizes[from.size()], true));
    }
    from.insert(from.end(), at.begin() + first + rank, at.end());
    return thread.read(input, from);
  });
}

Primitive lift_average_pool(const Invocation& call) {
  const Window window(call);
  require_fusable(!call.flag(4) && !call.has(6));  // Neither `ceil_mode` nor a divisor.
  const auto element = [window, counts_padding = call.flag(5)](Thread& thread,
                                                               const Coordinates& at) {
    const std::string_view type = widened(window.input.dtype);
    Value sum = thread.apply(type, "0");
    Value count = counts_padding ? thread.number({window.count()}, type) : sum;
    window.for_each(thread, at, [&](Value value, Value inside) {
      sum = thread.apply(type, "@2 ? add(@0, $1) : @0", {sum, value, inside});
      if (!counts_padding) count = thread.apply(type, "add(@0, @1)", {count, inside});
    });
    return thread.apply(type, "@0 / @1", {sum, count});
  };
  return {.writes = {{call.result(), element}}, .window = window.count()};
}

Primitive lift_max_pool(const Invocation& call) {
  const Window window(call);
  require_fusable(element_count(call.integers(4)) == 1);  // No dilation.
  const auto element = [window](Thread& thread, const Coordinates& at) {
    const std::string& dtype = window.input.dtype;
    Value best = thread.cast(thread.apply("float32", "-infinity()"), dtype);
    window.for_each(thread, at, [&](Value value, Value inside) {
      best = thread.apply(dtype, "@2 && ($1 > $0 || $1 != $1) ? @1 : @0", {best, value, inside});
    });
    return best;
  };
  // Torch's kernels disagree on the index where a window holds nothing but minus infinity.
  const auto index = [](Thread&, const Coordinates&) -> Value { throw Unfusable(); };
  return {.writes = {{call.result(0), element}, {call.result(1), index}}, .window = window.count()};
}

}  // namespace cudagraph_ext::detail
