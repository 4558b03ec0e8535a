#include "views.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "../../ir/words.h"

namespace cudagraph_ext::detail {
namespace {

std::string_view promote_two(std::string_view one, std::string_view other) {
  constexpr std::array<std::string_view, 10> kOrder = {
      "", "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32"};
  if (std::ranges::find(kOrder, one) > std::ranges::find(kOrder, other)) std::swap(one, other);
  if (one == "uint8" && other == "int8") return "int16";
  return one == "float16" && other == "bfloat16" ? "float32" : other;
}

}  // namespace

bool is_16_bit_float(std::string_view dtype) { return dtype == "float16" || dtype == "bfloat16"; }

Category category_of(std::string_view dtype) {
  if (dtype == "bool") return Category::Boolean;
  if (is_one_of(dtype, {"uint8", "int8", "int16", "int32", "int64"})) return Category::Integer;
  return widened(dtype) == "float32" ? Category::Floating : Category::Unknown;
}

// A tensor without dimensions, and after it a number, counts only if it is of a higher category. A
// floating number then gives the default dtype, which a program does not record.
std::string promote(std::span<const Operand* const> operands) {
  std::array<std::string_view, 3> ranks{};
  for (const Operand* operand : operands) {
    const auto* view = std::get_if<View>(&operand->value);
    std::string_view& rank = ranks.at(view == nullptr ? 2 : view->sizes.empty() ? 1 : 0);
    rank = promote_two(rank, view != nullptr ? std::string_view(view->dtype)
                             : std::holds_alternative<double>(operand->value)  ? "float32"
                             : std::holds_alternative<int64_t>(operand->value) ? "int64"
                                                                               : "bool");
  }
  const auto best = std::ranges::max_element(ranks, {}, category_of);
  return std::string(best == &ranks.back() && *best == "float32" ? "" : *best);
}

int64_t element_count(std::span<const int64_t> sizes) {
  return std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

std::vector<size_t> memory_order(const View& view) {
  std::vector<size_t> dims;
  for (size_t dim = 0; dim < view.sizes.size(); ++dim) {
    if (view.sizes[dim] > 1) dims.push_back(dim);
  }
  std::ranges::stable_sort(dims, std::greater(), [&](size_t dim) { return view.strides[dim]; });
  return dims;
}

bool is_nested(const View& view) {
  const std::vector<size_t> dims = memory_order(view);
  int64_t span = 1;
  for (size_t i = dims.size(); i-- > 0;) {
    if (view.strides[dims[i]] < span) return false;
    span += (view.sizes[dims[i]] - 1) * view.strides[dims[i]];
  }
  return true;
}

bool is_dense(const View& view) {
  return view.span_bytes() == element_count(view.sizes) * view.item_bytes() && is_nested(view);
}

bool is_contiguous(const View& view) {
  return is_dense(view) && std::ranges::is_sorted(memory_order(view));
}

bool have_same_elements(const View& one, const View& other) {
  return one.buffer == other.buffer && one.offset == other.offset && one.sizes == other.sizes &&
         one.strides == other.strides && one.dtype == other.dtype;
}

Access access_to(const View& view, std::span<const Buffer> buffers, Use use) {
  const uintptr_t begin = buffers[view.buffer].address + view.offset * view.item_bytes();
  return {begin, begin + view.span_bytes(), use};
}

bool covers(const View& outer, const View& inner) {
  if (outer.buffer != inner.buffer || outer.dtype != inner.dtype) return false;
  const int64_t before = (inner.offset - outer.offset) * outer.item_bytes();
  return have_same_elements(outer, inner) ||
         (before >= 0 && before + inner.span_bytes() <= outer.span_bytes() && is_dense(outer));
}

}  // namespace cudagraph_ext::detail
